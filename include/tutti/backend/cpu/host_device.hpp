#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <string_view>
#include <thread>

#include <sys/mman.h>

#include <tutti/backend/cpu/cache.hpp>
#include <tutti/backend/cpu/kernels.hpp>
#include <tutti/backend/cpu/row_kernels.hpp>
#include <tutti/comm/backend.hpp>
#include <tutti/core/stream_id.hpp>

namespace tutti::detail::cpu {

/// The host has one stream, the calling thread.
struct Stream {};

/// The host in the role of an engine's device: its memory, stream, copies and kernels.
struct HostDevice {
  static int device() { return 0; }
  static int current_device() { return 0; }

  template <DType dtype>
  static constexpr Kernel kernel() {
    return reduce<dtype>;
  }

  template <DType dtype>
  static constexpr ScaledKernel scaled_kernel() {
    return scaled_sum<dtype>;
  }

  static StreamId stream_id(Stream /*stream*/) {
    return {.thread = std::hash<std::thread::id>{}(std::this_thread::get_id())};
  }

  static void copy(const Copy& copy, Stream /*stream*/, std::string_view /*what*/, const Site& /*site*/) {
    copy_on_host(copy);
  }
  template <RowKernel Kernel>
  static void run_kernel(const Kernel& kernel, const KernelContext<Stream>& /*context*/) {
    RowKernelRunner<Kernel>::run(widest_vectors(), kernel);
  }
  /// The calling thread's copies and kernels have finished when they return.
  static void finish(Stream /*stream*/, std::string_view /*what*/, const Site& /*site*/) {}

  /// Starts on a cache line, or on a huge page if it fills one.
  static Allocation allocate(std::size_t bytes, int /*device*/) {
    if (bytes == 0) return nullptr;
    constexpr std::size_t huge_page = std::size_t{2} << 20;
    void* data = nullptr;
    errno = ::posix_memalign(&data, bytes < huge_page ? cache_line : huge_page, bytes);
    if (data == nullptr) raise_errno({"allocate ", bytes, " bytes"});
    if (bytes >= huge_page) ::madvise(data, bytes, MADV_HUGEPAGE);
    return {static_cast<std::byte*>(data), [](std::byte* owned) { std::free(owned); }};
  }
};

}  // namespace tutti::detail::cpu

template <>
inline constexpr std::string_view tutti::detail::stream_type_name<tutti::detail::cpu::Stream> = "CPU stream";
