#pragma once

#include <algorithm>
#include <concepts>
#include <deque>
#include <memory>

#include <tutti/backend/nccl/cuda.hpp>
#include <tutti/core/dtype.hpp>

namespace tutti::detail::nccl {

/// One `T` for each stream in each capture. Once the graph has been destroyed, a later capture gets its `T`.
template <Object T>
class PerCapture {
 public:
  /// Null unless `stream` is being captured.
  T* find(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    cudaGraph_t graph = nullptr;
#if CUDART_VERSION >= 12000
    expect(cudaStreamGetCaptureInfo(stream, &status, &capture, &graph),
           "ask whether a stream is being captured");
#else
    expect(cudaStreamGetCaptureInfo_v2(stream, &status, &capture, &graph),
           "ask whether a stream is being captured");
#endif
    if (status == cudaStreamCaptureStatusNone) return nullptr;
    if (status != cudaStreamCaptureStatusActive)
      raise_cuda(cudaErrorStreamCaptureInvalidated, {"capture a call"});
    for (Slot& slot : slots_) {
      if (slot.capture == capture && slot.stream == stream) return &slot.value;
    }
    const auto unused = std::ranges::find_if(slots_, [](const Slot& slot) { return slot.graph.expired(); });
    Slot& slot = unused != slots_.end() ? *unused : slots_.emplace_back();
    slot.graph = lifetime_of(graph);
    slot.capture = capture;
    slot.stream = stream;
    return &slot.value;
  }

  template <std::invocable<T&> Function>
  void for_each(Function function) {
    for (Slot& slot : slots_) function(slot.value);
  }

  /// The same for those whose graphs have been destroyed.
  template <std::invocable<T&> Function>
  void for_each_destroyed(Function function) {
    for (Slot& slot : slots_) {
      if (slot.graph.expired()) function(slot.value);
    }
  }

 private:
  struct Slot {
    unsigned long long capture = 0;
    cudaStream_t stream = nullptr;
    std::weak_ptr<void> graph;
    T value{};
  };

  /// Expires when the graph, its executables and their launches are gone.
  static std::weak_ptr<void> lifetime_of(cudaGraph_t graph) {
    using Owner = std::shared_ptr<char>;
    auto owner = std::make_unique<Owner>(std::make_shared<char>());
    std::weak_ptr<void> lifetime = *owner;
    cudaUserObject_t object = nullptr;
    expect(cudaUserObjectCreate(
               &object, owner.get(), [](void* owned) { delete static_cast<Owner*>(owned); }, 1,
               cudaUserObjectNoDestructorSync),
           "create a user object");
    static_cast<void>(owner.release());  // NOLINT(bugprone-unused-return-value): the object has it now
    expect(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
           "attach a user object to a graph");
    return lifetime;
  }

  std::deque<Slot> slots_;
};

}  // namespace tutti::detail::nccl
