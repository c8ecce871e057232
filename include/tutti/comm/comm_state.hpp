#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/comm/backend.hpp>
#include <tutti/comm/work.hpp>
#include <tutti/core/failure_texts.hpp>
#include <tutti/os/exit_hooks.hpp>

namespace tutti::detail {

/// What a Communicator owns. Targets point here, so they survive its being moved.
template <Backend B>
class CommState : public std::enable_shared_from_this<CommState<B>> {
 public:
  using Engine = typename B::Engine;

  explicit CommState(std::unique_ptr<Engine> engine) : engine_{std::move(engine)} {}

  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] const CommInfo& info() const { return engine_->info(); }

  /// Throws ArgumentError for a valid Op that only this back end cannot run.
  [[gnu::always_inline]] void inspect(const Op& op) const {
    if constexpr (InspectingEngine<Engine>) engine_->inspect(op);
  }

  /// Lets the engine's `check` know of failures that nothing has reported yet.
  void look_for_failure() const {
    if constexpr (PollingEngine<Engine>) engine_->look_for_failure();
  }

  /// Keeps other threads out of the engine. It throws ArgumentError if one is in a call.
  class CallGuard {
   public:
    CallGuard(CommState& state, std::string_view what, const Site& site) : busy_{&state.busy_} {
      if (!state.try_enter()) [[unlikely]] {
        state.info().refuse(what, site,
                            {"another thread is in a call on this communicator; give each thread its own, "
                             "with split, or let them take turns"});
      }
    }
    CallGuard(CallGuard&& other) noexcept : busy_{std::exchange(other.busy_, nullptr)} {}
    ~CallGuard() {
      if (busy_ != nullptr) busy_->store(false, std::memory_order_release);
    }

   private:
    std::atomic<bool>* busy_;
  };

  /// Runs `op` in the order of `stream`, under a CallGuard or the engine's own lock.
  [[gnu::always_inline]] void run(const Op& op, typename B::Stream stream, std::string_view what) {
    if constexpr (LockingEngine<Engine, typename B::Stream>) {
      if (engine_->try_run(op, stream, busy_)) [[likely]]
        return;
    }
    const CallGuard guard{*this, what, op.site};
    engine_->run(op, stream);
  }

  /// Differs for each communicator that is made from this one, and is the same on all ranks.
  std::uint64_t next_salt() { return ++salt_; }

  void add_child(const std::shared_ptr<CommState>& child) {
    const std::lock_guard lock{mutex_};
    std::erase_if(children_, [](const std::weak_ptr<CommState>& known) { return known.expired(); });
    children_.push_back(child);
  }

  /// Fails this communicator and all that were split from it, so that no peer waits on in one of those.
  void fail_with_children(const Failure& failure, bool declines_shrink) {
    if constexpr (ShrinkingEngine<Engine>) {
      if (declines_shrink) engine_->decline_shrink();
    }
    engine_->fail(failure);
    const std::lock_guard lock{mutex_};
    for (const std::weak_ptr<CommState>& known : children_) {
      if (const auto child = known.lock()) child->fail_with_children(failure, declines_shrink);
    }
  }

  /// This rank drops out of a collective, so its peers get a PeerError and do not wait for it.
  void fail_for_own_error(std::string_view reason) const {
    engine_->fail(failures::cannot_go_on(info(), reason));
  }

  /// Fails the communicator with a MismatchError, and throws that.
  void fail_for_mismatch(std::string_view what, const Site& site, TextParts message) const {
    engine_->fail({ErrorKind::mismatch, text(message)});
    engine_->check(what, site);
  }

  /// The same where rank 0 has `first` for `subject`, and `rank` has `other`.
  void fail_for_disagreement(std::string_view what, const Site& site, TextPart subject, TextPart first,
                             TextPart rank, TextPart other) const {
    const std::string details = text({"\n  rank 0: ", first, "\n  rank ", rank, ": ", other});
    fail_for_mismatch(what, site, {failures::disagreement(info(), subject, details).message});
  }

  /// Finished launches are kept for their storage, so that the next ones allocate nothing.
  std::unique_ptr<AsyncLaunch> take_free_launch() {
    const std::lock_guard lock{mutex_};
    if (free_launches_.empty()) return nullptr;
    std::unique_ptr<AsyncLaunch> launch = std::move(free_launches_.back());
    free_launches_.pop_back();
    return launch;
  }

  void add_free_launch(std::unique_ptr<AsyncLaunch> launch) {
    const std::lock_guard lock{mutex_};
    free_launches_.push_back(std::move(launch));
  }

 private:
  bool try_enter() {
    if (busy_.exchange(true)) return false;
    if constexpr (LockingEngine<Engine, typename B::Stream>) {
      if (engine_->is_running()) {
        busy_ = false;
        return false;
      }
    }
    return true;
  }

  std::unique_ptr<Engine> engine_;
  std::atomic<bool> busy_{false};
  std::uint64_t salt_ = 0;
  std::mutex mutex_;
  std::vector<std::weak_ptr<CommState>> children_;
  std::vector<std::unique_ptr<AsyncLaunch>> free_launches_;
  ExitHook leave_at_exit_{[](void* own) { static_cast<Engine*>(own)->leave(); }, engine_.get()};
};

}  // namespace tutti::detail
