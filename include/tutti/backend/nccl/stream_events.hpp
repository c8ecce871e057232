#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include <tutti/backend/nccl/per_capture.hpp>

namespace tutti::detail::nccl {

/// Events behind the copies and kernels that tutti itself puts on users' streams, which may be gone by the
/// time that a thread waits for them. Any thread may call it, with the device current.
class StreamEvents {
 public:
  void record(cudaStream_t stream) {
    const std::lock_guard lock{mutex_};
    Event* const of_capture = captured_.find(stream);
    if (of_capture == nullptr && eager_.size() > most_kept) forget_finished();
    Event& event = of_capture != nullptr
                       ? *of_capture
                       : eager_[{stream, stream == cudaStreamPerThread ? std::this_thread::get_id()
                                                                       : std::thread::id{}}];
    if (!event) event = make_event();
    expect(cudaEventRecordWithFlags(event.get(), stream,
                                    of_capture != nullptr ? cudaEventRecordExternal : cudaEventRecordDefault),
           "record an event");
  }

  /// Answers as cudaEventQuery does, for all of them.
  cudaError_t query() {
    const std::lock_guard lock{mutex_};
    cudaError_t result = cudaSuccess;
    const auto ask = [&](const Event& event) {
      if (result == cudaSuccess && event) result = cudaEventQuery(event.get());
    };
    for (const auto& [stream, event] : eager_) ask(event);
    captured_.for_each(ask);
    return result;
  }

 private:
  static constexpr std::size_t most_kept = 32;

  void forget_finished() {
    const RelaxedCapture relaxed;
    std::erase_if(eager_, [](const auto& entry) {
      return !entry.second || cudaEventQuery(entry.second.get()) == cudaSuccess;
    });
  }

  std::mutex mutex_;
  std::map<std::pair<cudaStream_t, std::thread::id>, Event> eager_;
  PerCapture<Event> captured_;
};

}  // namespace tutti::detail::nccl
