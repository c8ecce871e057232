#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/comm/backend.hpp>
#include <tutti/comm/holds.hpp>
#include <tutti/comm/local_rank.hpp>
#include <tutti/comm/unwaited.hpp>
#include <tutti/comm/work.hpp>
#include <tutti/core/failure_texts.hpp>
#include <tutti/os/exit_hooks.hpp>
#include <tutti/os/fork.hpp>

namespace tutti::detail {

/// An engine whose calls may return before they are compared with the peers'. `find_mismatch` compares them,
/// waiting briefly, and returns the message of a MismatchError that has failed the communicator, or nothing.
/// Without this, `leave` reports one itself.
template <class E>
concept DeferringEngine = requires(E& engine) {
  { engine.find_mismatch() } -> std::same_as<std::string>;
};

/// What a Communicator owns. Targets point here, so they survive its being moved.
template <Backend B>
class CommState : public std::enable_shared_from_this<CommState<B>> {
 public:
  using Engine = typename B::Engine;
  using Stream = typename B::Stream;

  explicit CommState(std::unique_ptr<Engine> engine) : engine_{engine.release()} {}
  CommState(const CommState&) = delete;
  CommState& operator=(const CommState&) = delete;
  ~CommState() { report_unnoticed_mismatch(); }

  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] const CommInfo& info() const { return engine_->info(); }
  [[nodiscard]] const std::shared_ptr<const LocalRank<B>>& local_rank() const { return local_rank_; }
  [[nodiscard]] bool is_own_process() const { return engine_.get_deleter().process.is_current(); }

  /// Throws ArgumentError in a forked child.
  [[gnu::always_inline]] void expect_own_process(std::string_view what, const Site& site) const {
    if (!is_own_process()) [[unlikely]]
      info().refuse(what, site, {in_forked_child});
  }

  /// The same, and throws a failure that is already known.
  void check(std::string_view what, const Site& site) const {
    collective_step(what, site, [&] { engine_->check(what, site); });
  }

  /// Runs a part of a collective call. A standard exception, such as std::bad_alloc, is this rank's alone, so
  /// it fails the communicator, and becomes a BackendError that names the call.
  template <std::invocable Step>
  decltype(auto) collective_step(std::string_view what, const Site& site, Step&& step) const {
    expect_own_process(what, site);
    try {
      return step();
    } catch (const std::exception&) {
      rethrow(what, site);
    }
  }

  /// What `collective_step` does in its handler.
  [[noreturn, gnu::cold, gnu::noinline]] void rethrow(std::string_view what, const Site& site) const {
    const std::string reason = note_exception();
    if (reason.empty()) throw;
    info().raise(ErrorKind::backend, what, site, {reason});
  }

  /// The same without throwing. Returns `describe_foreign_exception()`.
  [[gnu::cold]] std::string note_exception() const {
    std::string reason = describe_foreign_exception();
    if (!reason.empty()) fail_for_own_error(reason);
    try {
      throw;
    } catch (const ArgumentError&) {  // NOLINT(bugprone-empty-catch): it tells of no failure
    } catch (const std::exception&) {
      if (!has_failed()) return reason;
      is_failure_reported_ = true;
      if constexpr (AbortingEngine<Engine>) engine_->await_abort();
    }
    return reason;
  }

  [[nodiscard, gnu::cold]] bool has_failed() const {
    try {
      engine_->check("", Site{});
      return false;
    } catch (const Error&) {
      return true;
    }
  }

  /// Whether the program has been thrown this communicator's failure, or has caused it.
  [[nodiscard]] bool is_failure_reported() const { return is_failure_reported_; }

  /// Orders `stream` after the unwaited launches that `call` conflicts with; see unwaited.hpp.
  void order_after_unwaited(const Footprint& call, Stream stream, std::string_view what, const Site& site,
                            bool is_async = false) const {
    if (UnwaitedLaunch::any()) [[unlikely]]
      wait_for_conflicts(call, &stream, what, site, is_async);
  }

  /// Blocks the host until they have finished.
  void await_unwaited(const Footprint& call, std::string_view what, const Site& site) const {
    if (UnwaitedLaunch::any()) [[unlikely]]
      wait_for_conflicts(call, nullptr, what, site, false);
  }

  /// Copies in the order of `stream`, after them.
  void copy(const Copy& copy, Stream stream, std::string_view what, const Site& site) const {
    collective_step(what, site, [&] {
      order_after_unwaited(footprint_of(copy), stream, what, site);
      engine_->copy(copy, stream, what, site);
    });
  }

  /// Throws ArgumentError for a valid Op that only this back end cannot run, or whose pooled memory is
  /// another rank's too.
  [[gnu::always_inline]] void inspect(const Op& op) const {
    if (Block::any_is_shared()) [[unlikely]]
      claim_blocks(op.in, op.out, name_of(op), op.site);
    if constexpr (InspectingEngine<Engine>) engine_->inspect(op);
  }

  /// Lets the engine's `check` know of failures that nothing has reported yet.
  void look_for_failure() const {
    if constexpr (PollingEngine<Engine>) {
      if (is_own_process()) engine_->look_for_failure();
    }
  }

  /// Keeps other threads out of the engine. It throws ArgumentError if one is in a call.
  class CallGuard {
   public:
    CallGuard(CommState& state, std::string_view what, const Site& site) : busy_{&state.busy_} {
      state.expect_own_process(what, site);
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
  [[gnu::always_inline]] void run(const Op& op, Stream stream, std::string_view what) {
    if constexpr (LockingEngine<Engine, Stream>) {
      if (!engine_->try_run(op, stream, busy_)) [[unlikely]]
        run_guarded(op, stream, what);
    } else {
      const CallGuard guard{*this, what, op.site};
      engine_->run(op, stream);
    }
  }

  /// Differs for each communicator or other shared object that is made from this one, and is the same on all
  /// ranks.
  std::uint64_t next_salt() { return ++salt_; }

  /// For a communicator that has just been made from `parent`.
  void inherit_rank(const CommState& parent) { local_rank_ = parent.local_rank_; }

  void add_child(const std::shared_ptr<CommState>& child) {
    child->inherit_rank(*this);
    const std::lock_guard lock{mutex_};
    std::erase_if(children_, [](const std::weak_ptr<CommState>& known) { return known.expired(); });
    children_.push_back(child);
  }

  /// Fails this communicator and all that were split from it, so that no peer waits on in one of those.
  void fail_with_children(const Failure& failure, bool declines_shrink) {
    if (!is_own_process()) return;
    is_failure_reported_ = true;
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
    if (is_own_process()) engine_->fail(failures::cannot_go_on(info(), reason));
  }

  /// Fails the communicator with a MismatchError, and throws that.
  void fail_for_mismatch(std::string_view what, const Site& site, TextParts message) const {
    expect_own_process(what, site);
    engine_->fail({ErrorKind::mismatch, text(message)});
    check(what, site);
  }

  /// The same where rank 0 has `first` for `subject`, and `rank` has `other`.
  void fail_for_disagreement(std::string_view what, const Site& site, TextPart subject, TextPart first,
                             TextPart rank, TextPart other) const {
    const std::string details = text({"\n  rank 0: ", first, "\n  rank ", rank, ": ", other});
    fail_for_mismatch(what, site, {failures::disagreement(info(), subject, details).message});
  }

  /// Finished launches are kept for their storage, so that the next ones allocate nothing.
  /// If there is none, this makes room for the one that the caller makes, and returns null.
  std::unique_ptr<AsyncLaunch> take_free_launch() {
    const std::lock_guard lock{mutex_};
    if (free_launches_.empty()) {
      if (free_launches_.capacity() <= launches_) free_launches_.reserve(2 * launches_ + 1);
      ++launches_;
      return nullptr;
    }
    std::unique_ptr<AsyncLaunch> launch = std::move(free_launches_.back());
    free_launches_.pop_back();
    return launch;
  }

  void add_free_launch(std::unique_ptr<AsyncLaunch> launch) {
    const std::lock_guard lock{mutex_};
    free_launches_.push_back(std::move(launch));
  }

 private:
  [[gnu::noinline]] void run_guarded(Op op, Stream stream, std::string_view what) {
    const CallGuard guard{*this, what, op.site};
    engine_->run(op, stream);
  }

  [[gnu::cold, gnu::noinline]] void wait_for_conflicts(const Footprint& call, const Stream* stream,
                                                       std::string_view what, const Site& site,
                                                       bool is_async) const {
    UnwaitedLaunch::Conflicts conflicts{call, is_async ? engine_.get() : nullptr};
    if (!conflicts.advance()) return;
    const std::uint64_t capture = stream != nullptr ? engine_->stream_id(*stream).capture : 0;
    const Waiter waiter{what, site, stream_type_name<Stream>, stream, engine_->device(), capture};
    try {
      conflicts.order(waiter);
      while (conflicts.advance()) conflicts.order(waiter);
    } catch (const Error& error) {
      fail_for_own_error(reason_of(error));  // the peers may have no such conflict
      throw;
    }
  }

  [[gnu::cold, gnu::noinline]] void claim_blocks(Region in, Region out, std::string_view what,
                                                 Site site) const {
    if (Block::claim(in, local_rank_) && Block::claim(out, local_rank_)) return;
    constexpr const char* reason =
        "the pool gave this buffer to two threads before both were ranks, and another rank uses it too; "
        "get it with MemoryBuffer::get(comm, name, shape), which gives each rank its own";
    fail_for_own_error(reason);  // the other rank may be in its call already
    info().refuse(what, site, {reason});
  }

  /// No call is left to throw it.
  [[gnu::cold]] void report_unnoticed_mismatch() noexcept {
    if constexpr (DeferringEngine<Engine>) {
      if (!is_own_process() || std::uncaught_exceptions() > exceptions_ ||
          is_failure_reported_.exchange(true) || !try_enter())
        return;
      if (const std::string message = engine_->find_mismatch(); !message.empty())
        std::fprintf(stderr, "%s\n", message.c_str());
      busy_ = false;
    }
  }

  static void leave_at_exit(void* state) {
    static_cast<CommState*>(state)->report_unnoticed_mismatch();
    static_cast<CommState*>(state)->engine_->leave();
  }

  bool try_enter() {
    if (busy_.exchange(true)) return false;
    if constexpr (LockingEngine<Engine, Stream>) {
      if (engine_->is_running()) {
        busy_ = false;
        return false;
      }
    }
    return true;
  }

  ProcessOwned<Engine> engine_;
  std::atomic<bool> busy_{false};
  mutable std::atomic<bool> is_failure_reported_{false};
  std::shared_ptr<const LocalRank<B>> local_rank_ = std::make_shared<LocalRank<B>>(engine_->device());
  std::uint64_t salt_ = 0;
  std::mutex mutex_;
  std::vector<std::weak_ptr<CommState>> children_;
  std::vector<std::unique_ptr<AsyncLaunch>> free_launches_;
  std::size_t launches_ = 0;  // free or not
  int exceptions_ = std::uncaught_exceptions();
  ExitHook exit_hook_{&leave_at_exit, this};
};

}  // namespace tutti::detail
