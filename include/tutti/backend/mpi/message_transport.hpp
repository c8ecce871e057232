#pragma once

#include <algorithm>
#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/order_check.hpp>
#include <tutti/backend/mpi/algorithms.hpp>
#include <tutti/backend/mpi/background_split.hpp>
#include <tutti/backend/mpi/handles.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail::mpi {

/// MpiTransport's part that talks over a duplicate of an MPI communicator. Its functions are those of a
/// cpu::Transport.
class MessageTransport {
 public:
  MessageTransport(MpiRuntime& runtime, CommInfo info, const CommHandles& handles)
      : runtime_{runtime}, context_{runtime.add_context(std::move(info), handles)} {}
  MessageTransport(const MessageTransport&) = delete;
  MessageTransport& operator=(const MessageTransport&) = delete;
  ~MessageTransport() { leave(); }

  /// Collective. `name` is the communicator's unless the options give one.
  static std::unique_ptr<MessageTransport> over(MPI_Comm comm, const Options& options, const char* name,
                                                const char* call, const Site& site) {
    const bool asks_for_check = cpu::asks_for_check(options);
    MpiRuntime& runtime = MpiRuntime::instance(call, site);
    CommInfo info = comm_info_of(runtime.threads, comm, options, name, call, site);
    const MPI_Comm internal = duplicate_comm(runtime, comm, info, call, site);
    if (comm == MPI_COMM_WORLD && runtime.needs_shutdown_context())
      runtime.add_context(info, {comm, duplicate_comm(runtime, internal, info, call, site)});
    auto transport =
        std::make_unique<MessageTransport>(runtime, std::move(info), CommHandles{comm, internal});
    transport->context_->info.id = transport->handshake(asks_for_check, {.site = site});
    return transport;
  }

  /// The child has this communicator's timeout until `set_timeout`, as its creation is a call on this one.
  std::unique_ptr<MessageTransport> split(const CommInfo* child, int color, const Options& options,
                                          const Site& site) {
    const Op op{.origin = origin_named<"split or new_group">(), .site = site};
    algorithms_.commit_barrier(op);
    const MPI_Comm native = split_within_timeout(child != nullptr ? color : MPI_UNDEFINED,
                                                 child != nullptr ? child->rank : 0, site);
    if (child == nullptr) return nullptr;
    copy_error_handler(runtime_.threads, context_->native(), native);
    CommInfo members = *child;
    members.timeout = info().timeout;
    const MPI_Comm internal = duplicate_comm(runtime_, native, members, "split", site);
    auto transport =
        std::make_unique<MessageTransport>(runtime_, members, CommHandles{native, internal, true});
    transport->handshake(options.check.value_or(checks_order()), op);
    return transport;
  }

  void set_timeout(Milliseconds timeout) {
    const std::lock_guard lock{context_->mutex};
    context_->info.timeout = timeout;
  }

  /// Collective, before the first call. Every rank's `own`; all ranks throw or none does.
  template <ByteCopyable T>
  std::vector<T> exchange(const Op& op, const T& own) {
    std::vector<T> all = algorithms_.exchange(op, own);
    algorithms_.rounds.flush(op, OnFailure::throw_if_incomplete);
    return all;
  }

  /// See MpiContext::on_leave.
  void call_on_leave(std::function<bool()> action) {
    const std::lock_guard lock{context_->mutex};
    context_->on_leave = std::move(action);
  }

  [[nodiscard]] bool has_left() const {
    const std::lock_guard lock{context_->mutex};
    return context_->is_leaving();
  }

  [[nodiscard]] MpiRuntime& runtime() const { return runtime_; }
  [[nodiscard]] const CommInfo& info() const { return context_->info; }
  [[nodiscard]] bool checks_order() const { return context_->checks_order; }

  [[nodiscard]] MPI_Comm native_handle() const {
    const std::lock_guard lock{context_->mutex};
    return context_->native();
  }

  void expect_allowed_thread(const Op& op) const {
    if (!runtime_.threads.allows_this_thread()) [[unlikely]]
      info().refuse(name_of(op), op.site, {ThreadSupport::wrong_thread});
  }
  /// A thread of tutti's may call MPI only if any thread may at any time.
  [[nodiscard]] bool allows_worker() const { return runtime_.threads.is_multiple(); }

  void run(const Op& op) { algorithms_.run(op); }
  void run(std::span<const Op* const> ops) {
    for (const Op* op : ops) algorithms_.run(*op);
  }
  void run_checked(const Op& op, bool followed) { algorithms_.run(op, followed); }
  RoundProtocol& begin_rounds(const Op& op) { return algorithms_.begin_rounds(op); }
  void complete_round() { algorithms_.rounds.complete_round(); }
  bool try_complete_round(const Op& op) {
    expect_allowed_thread(op);
    look_for_failure();
    context_->check(op);
    return algorithms_.rounds.try_to_complete_round_in(op);
  }
  /// A sender hears nothing of small receives, so the receiver finds it, among the messages that have come.
  [[nodiscard, gnu::cold]] std::optional<Failure> find_unreceived_send() const {
    const std::lock_guard lock{context_->mutex};
    context_->poll_until_idle();
    for (int rank = 0; rank < info().size; ++rank) {
      RecvQueue& queue = context_->messages.from(rank, Tag::transfer);
      if (!queue.is_ready()) continue;
      Message* message = queue.pop();
      const MessageHeader sent = message->header();
      context_->messages.pool.release(message);
      return cpu::unreceived_send_failure(info(), rank, info().rank, sent.call());
    }
    return std::nullopt;
  }
  void flush(const Op& op) { algorithms_.rounds.flush(op); }

  void synchronize(const Op& op) {
    look_for_failure();
    context_->check(op);
    expect_allowed_thread(op);
    algorithms_.rounds.complete_round_in(op);
  }

  Transfer begin_transfer(const Op& op, bool synchronous) {
    algorithms_.rounds.try_to_complete_round_in(op);
    return {*context_, op, synchronous};
  }
  void advance_while_waiting(TransferSet* transfers) { algorithms_.advance_while_waiting(transfers); }

  [[nodiscard]] const std::atomic<std::uint32_t>& failure_word() const { return context_->failure_word(); }

  void check(std::string_view what, const Site& site) const {
    if (!context_->has_failed()) return;
    // It may have failed on a thread that could not call MPI to tell the peers.
    with_control_flush([&] { context_->poll(); });
    context_->check(what, site);
  }

  void look_for_failure() const {
    const std::lock_guard lock{context_->mutex};
    context_->poll_until_idle();
  }

  void fail(const Failure& failure) const {
    with_control_flush([&] { context_->fail(failure); });
  }

  void leave() const {
    if (!runtime_.threads.is_own_process()) return;
    with_control_flush([&] { context_->leave(failures::left_at_exit); });
    runtime_.close_unused_contexts();
  }

 private:
  /// The ranks learn each other's machines and whether any asks for the order check, and MPI connects the
  /// contacts. Returns a random number that is the same on all.
  std::uint64_t handshake(bool asks_for_check, const Op& op) {
    struct Greeting {
      std::uint64_t id;
      std::uint64_t machine;
      std::uint64_t asks_for_check;
    };
    const std::vector<Greeting> all =
        exchange(op, Greeting{random_u64(), runtime_.machine, asks_for_check ? 1U : 0U});
    std::vector<std::uint64_t> machines(all.size());
    std::ranges::transform(all, machines.begin(), &Greeting::machine);
    const std::lock_guard lock{context_->mutex};
    if (Tree::is_used_by(info().size)) context_->set_placement(Placement{machines});
    context_->checks_order =
        std::ranges::any_of(all, [](const Greeting& one) { return one.asks_for_check != 0; });
    return all[0].id;
  }

  /// Gives MPI a moment to deliver what this rank has sent, since it may not call it again soon.
  void deliver_sends() const {
    for (PollBackoff backoff; backoff.waited() < Milliseconds{50}; backoff.pause()) {
      const std::lock_guard lock{context_->mutex};
      context_->poll();
      if (!context_->may_call_mpi() || context_->has_sent_all()) return;
    }
  }

  /// Below MPI_THREAD_MULTIPLE no other thread may stay inside MPI, so there the wait has no limit.
  MPI_Comm split_within_timeout(int color, int key, const Site& site) {
    const MPI_Comm whole = context_->messages.comm();
    if (!runtime_.threads.is_multiple()) {
      const auto serialized = runtime_.threads.serialize();
      return split_comm(whole, color, key);
    }
    BackgroundSplit call{whole, color, key};
    for (Deadline deadline{info().timeout}; !deadline.passed();) {
      if (call.finishes_within(Milliseconds{20})) return call.take();
      look_for_failure();
      // A rank may have failed after it has done its part.
      if (context_->has_failed()) deadline = deadline.or_after(MpiRuntime::grace);
    }
    runtime_.never_finalise();
    with_control_flush([&] {
      context_->keep_handles();
      context_->fail(creation_timeout(info()));
    });
    context_->raise_failure("split", site);
  }

  /// Runs `step` under the context's mutex, and delivers the control messages that it sends.
  template <std::invocable Step>
  void with_control_flush(Step step) const {
    std::unique_lock lock{context_->mutex};
    const std::uint64_t before = context_->messages.progress();
    step();
    if (context_->messages.progress() == before) return;
    lock.unlock();
    deliver_sends();
  }

  MpiRuntime& runtime_;
  std::shared_ptr<MpiContext> context_;
  Algorithms algorithms_{*context_};
};

}  // namespace tutti::detail::mpi
