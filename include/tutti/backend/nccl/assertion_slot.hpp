#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <new>
#include <optional>
#include <utility>

#include <tutti/comm/backend.hpp>

namespace tutti::detail::nccl {

/// The record of a communicator's kernel assertions, in mapped host memory that is allocated at its first
/// use. Any thread may call it.
class AssertionSlot {
 public:
  AssertionRecord* record_on(int device, Allocation (*allocate)(std::size_t, int)) {
    if (const std::lock_guard lock{mutex_}; record_ != nullptr) return record_;
    const Allocation memory = allocate(sizeof(AssertionRecord), device);  // it may wait for the device
    const std::lock_guard lock{mutex_};
    if (record_ == nullptr) {
      memory_ = memory;
      record_ = new (memory_.get()) AssertionRecord{};
    }
    return record_;
  }

  /// Empty unless an assertion has failed.
  [[nodiscard]] std::optional<AssertionRecord> find_failure() const {
    const std::lock_guard lock{mutex_};
    if (record_ == nullptr || std::atomic_ref{record_->has_failed}.load() == 0) return std::nullopt;
    return *record_;
  }

  void release() {
    Allocation released;  // freed after the lock, since that waits for the device
    const std::lock_guard lock{mutex_};
    released = std::move(memory_);
    record_ = nullptr;
  }

 private:
  mutable std::mutex mutex_;
  Allocation memory_;
  AssertionRecord* record_ = nullptr;
};

}  // namespace tutti::detail::nccl
