#pragma once

#include <cstddef>
#include <string_view>
#include <thread>

#include <tutti/backend/cpu/cache.hpp>
#include <tutti/backend/cpu/kernels.hpp>
#include <tutti/backend/cpu/row_kernels.hpp>
#include <tutti/comm/backend.hpp>
#include <tutti/core/stream_id.hpp>
#include <tutti/os/host_memory.hpp>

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

  static Allocation allocate(std::size_t bytes, int /*device*/) { return allocate_on_host(bytes); }
};

}  // namespace tutti::detail::cpu

template <>
inline constexpr std::string_view tutti::detail::stream_type_name<tutti::detail::cpu::Stream> = "CPU stream";
