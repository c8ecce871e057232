#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/backend/nccl/watchdog/comm_control_plane.hpp>
#include <tutti/core/failure_texts.hpp>

namespace tutti::detail::nccl {

/// Whether a communicator has failed, and why. Any thread may call it.
class FailureState {
 public:
  /// `on_failure` runs once, before any peer is told. It must not block.
  FailureState(const CommInfo& info, CommControlPlane& control, std::function<void()> on_failure)
      : info_{info}, control_{control}, on_failure_{std::move(on_failure)} {
    control.serve(Topic::failure, [this](int /*sender*/, ByteReader body) {
      const auto kind = body.take<ErrorKind>();
      const auto is_inherited = body.take<bool>();
      fail_locally({kind, std::string{body.rest()}, is_inherited, kind == ErrorKind::argument});
      return std::string{};
    });
  }

  [[nodiscard]] TUTTI_FORCE_INLINE bool has_failed() const { return failed_.load(std::memory_order_acquire); }

  /// True already while the peers are being told.
  [[nodiscard]] bool has_cause() const { return has_cause_; }

  /// The first failure, and when it came. They may be read once `has_cause`.
  [[nodiscard]] const Failure& failure() const { return failure_; }
  [[nodiscard]] Clock::time_point failed_at() const { return failed_at_; }

  TUTTI_FORCE_INLINE void check(std::string_view what, const Site& site) const {
    if (has_failed()) [[unlikely]]
      raise(what, site);
  }

  /// Whether `check` has thrown.
  [[nodiscard]] bool was_thrown() const { return was_thrown_; }

  /// Fails on all ranks, unless it already has. The others are told first, since this rank may abort its
  /// kernels or exit as soon as it knows.
  void fail(const Failure& failure) {
    const std::lock_guard lock{notifying_};
    if (claim(failure) && control_) control_.call_others(Topic::failure, for_peers());
    failed_.store(true, std::memory_order_release);
  }

  /// The same without telling the others.
  void fail_locally(const Failure& failure) {
    claim(failure);
    failed_.store(true, std::memory_order_release);
  }

  /// For a rank that leaves after a failure. One that has yet to hear of that would take it for dead.
  void pass_on_to(int rank) const { control_.call_once(rank, Topic::failure, for_peers()); }

 private:
  [[noreturn, gnu::noinline]] void raise(std::string_view what, const Site& site) const {
    was_thrown_ = true;
    info_.raise(failure_.kind, what, site, {failure_.message});
  }

  /// CUDA or NCCL refusing this rank is, to the others, a peer that cannot go on.
  [[nodiscard]] std::string for_peers() const {
    const bool is_local =
        failure_.kind == ErrorKind::backend || (failure_.kind == ErrorKind::argument && !failure_.is_common);
    const Failure sent = is_local ? failures::cannot_go_on(info_, failure_.message) : failure_;
    return text({bytes_of(sent.kind), bytes_of(failure_.is_inherited), sent.message});
  }

  /// True if `failure` is the first.
  bool claim(const Failure& failure) {
    const std::lock_guard lock{mutex_};
    if (has_cause_) return false;
    failure_ = failure;
    failed_at_ = Clock::now();
    has_cause_ = true;
    on_failure_();
    return true;
  }

  const CommInfo& info_;
  const CommControlPlane& control_;
  std::function<void()> on_failure_;
  std::mutex notifying_;
  std::mutex mutex_;
  Failure failure_;  // written once, before the flags
  Clock::time_point failed_at_{};
  std::atomic<bool> has_cause_{false};
  std::atomic<bool> failed_{false};
  mutable std::atomic<bool> was_thrown_{false};
};

}  // namespace tutti::detail::nccl
