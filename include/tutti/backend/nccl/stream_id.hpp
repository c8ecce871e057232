#pragma once

#include <cstdint>
#include <string_view>

#include <sys/syscall.h>
#include <unistd.h>

#include <tutti/backend/nccl/cuda.hpp>
#include <tutti/core/stream_id.hpp>

template <>
inline constexpr std::string_view tutti::detail::stream_type_name<cudaStream_t> = "cudaStream_t";

namespace tutti::detail::nccl {

/// A graph may be replayed on any stream, so each capture counts as a stream of its own.
inline StreamId identify_stream(cudaStream_t stream, int device) {
  StreamId id{.handle = reinterpret_cast<std::uintptr_t>(stream)};
  // Null is the per-thread stream in files that are compiled so. A pthread_t would not do: the next thread
  // gets it while the last one's stream may still be busy.
  if (stream == cudaStreamPerThread || stream == nullptr)
    id.thread = static_cast<std::uint64_t>(::syscall(SYS_gettid));
  if (stream == cudaStreamLegacy || stream == nullptr) return id;
  const DeviceScope scope{device};
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  expect(cudaStreamGetCaptureInfo(stream, &status, &capture), "ask whether a stream is being captured");
  if (status != cudaStreamCaptureStatusNone) id.capture = capture + 1;
  return id;
}

}  // namespace tutti::detail::nccl
