#pragma once

#include <concepts>
#include <optional>

#include <tutti/backend/nccl/cuda.hpp>
#include <tutti/backend/nccl/fast_path/kernel_args.hpp>

namespace tutti::detail::fast_path {

/// One form of the kernel, and its second argument if it has one.
struct KernelEntry {
  const void* address;
  const void* epilogue = nullptr;
};

/// Launches the kernel so that one launch runs at a time, in the order of the calls, whatever their streams.
/// CUDA cannot order a graph after what is outside it; there the kernel itself detects an overlap.
class OrderedLauncher {
 public:
  /// Its device is the current one, here and in `launch`.
  explicit OrderedLauncher(unsigned threads) : threads_{threads} {}

  /// What `after_kernel` enqueues is a part of the launch.
  template <std::invocable AfterKernel>
  void launch(const KernelEntry& kernel, KernelArgs& args, cudaStream_t stream, AfterKernel after_kernel) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    nccl::expect(cudaStreamGetCaptureInfo(stream, &status, &capture),
                 "ask whether a stream is being captured");
    const bool captured = status != cudaStreamCaptureStatusNone;
    // Outside a capture, equal handles prove nothing: one may be reused, or name each thread's own stream.
    const bool waits = !captured || (capture == capture_ && stream != captured_stream_);
    cudaEvent_t last = (captured ? last_captured_ : last_direct_).get();
    if (waits) nccl::expect(cudaStreamWaitEvent(stream, last, 0), "make a stream wait");

    void* arguments[] = {&args, const_cast<void*>(kernel.epilogue)};
    nccl::expect(
        cudaLaunchKernel(kernel.address, dim3{args.plan.blocks}, dim3{threads_}, arguments, 0, stream),
        "launch the fast path's kernel");
    after_kernel();
    // Now, because the stream may be gone by the next call.
    nccl::expect(cudaEventRecord(last, stream), "record an event");
    if (!captured) return;
    capture_ = capture;
    captured_stream_ = stream;
  }

 private:
  unsigned threads_;
  nccl::Event last_direct_ = nccl::make_event();
  nccl::Event last_captured_ = nccl::make_event();
  std::optional<unsigned long long> capture_;  // of the last launch that was captured
  cudaStream_t captured_stream_ = nullptr;
};

}  // namespace tutti::detail::fast_path
