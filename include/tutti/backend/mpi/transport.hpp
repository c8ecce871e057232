#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include <tutti/backend/cpu/order_check.hpp>
#include <tutti/backend/mpi/algorithms.hpp>
#include <tutti/backend/mpi/background_split.hpp>
#include <tutti/backend/mpi/handles.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail::mpi {

/// Mpi's cpu::Transport. It talks over a duplicate of an MPI communicator, with point-to-point messages only.
class MpiTransport {
 public:
  using Transfer = mpi::Transfer;
  using TransferSet = mpi::TransferSet;

  MpiTransport(MpiRuntime& runtime, CommInfo info, const CommHandles& handles)
      : runtime_{runtime}, context_{runtime.add_context(std::move(info), handles)} {}
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() { leave(); }

  static std::unique_ptr<MpiTransport> connect(const Options& options, const Site& site) {
    return over(MPI_COMM_WORLD, options, "world", "init", site);
  }

  /// Collective. `name` is the communicator's unless the options give one.
  static std::unique_ptr<MpiTransport> over(MPI_Comm comm, const Options& options, const char* name,
                                            const char* call, const Site& site) {
    const bool asks_for_check = cpu::asks_for_check(options);
    MpiRuntime& runtime = MpiRuntime::instance(call, site);
    CommInfo info = comm_info_of(runtime.threads, comm, options, name, call, site);
    const MPI_Comm internal = duplicate_comm(runtime, comm, info, call, site);
    if (comm == MPI_COMM_WORLD && runtime.needs_shutdown_context())
      runtime.add_context(info, {comm, duplicate_comm(runtime, internal, info, call, site)});
    auto transport = std::make_unique<MpiTransport>(runtime, std::move(info), CommHandles{comm, internal});
    transport->handshake(asks_for_check, site);
    return transport;
  }

  std::unique_ptr<MpiTransport> split(const CommInfo* child, int color, const Options& options,
                                      const Site& site) {
    const bool checks = commit_to_split(color, options.check.value_or(checks_order()), site);
    const MPI_Comm native = split_within_timeout(child != nullptr ? color : MPI_UNDEFINED,
                                                 child != nullptr ? child->rank : 0, site);
    if (child == nullptr) return nullptr;
    copy_error_handler(runtime_.threads, context_->native(), native);
    CommInfo members = *child;
    members.timeout = info().timeout;  // this is still a call on the parent
    try {
      const MPI_Comm internal = duplicate_comm(runtime_, native, members, "split", site);
      auto transport = std::make_unique<MpiTransport>(runtime_, *child, CommHandles{native, internal, true});
      transport->context_->checks_order = checks;
      return transport;
    } catch (const TimeoutError&) {  // the child has no context yet on which to report it
      fail(creation_timeout(members));
      throw;
    }
  }

  [[nodiscard]] const CommInfo& info() const { return context_->info; }
  [[nodiscard]] bool checks_order() const { return context_->checks_order; }
  [[nodiscard]] bool is_own_process() const { return runtime_.threads.is_own_process(); }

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
  void advance_while_waiting(TransferSet* transfers) { algorithms_.rounds.advance_while_waiting(transfers); }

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
    if (!is_own_process()) return;
    with_control_flush([&] { context_->leave(failures::left_at_exit); });
    runtime_.close_unused_contexts();
  }

 private:
  /// A round that counts as no call, in which all learn rank 0's id and whether any asks for the order check,
  /// and MPI connects every pair of ranks.
  void handshake(bool asks_for_check, const Site& site) {
    RoundProtocol& rounds = algorithms_.rounds;
    const Op op{.site = site};
    std::uint64_t& id = context_->info.id;
    id = random_u64();
    rounds.begin(op, {}, 0);
    std::byte* buffer = rounds.shared_send_buffer(sizeof id + 1);
    std::memcpy(buffer, &id, sizeof id);
    buffer[sizeof id] = static_cast<std::byte>(asks_for_check);
    rounds.post();
    rounds.collect();
    if (info().rank != 0) std::memcpy(&id, rounds.recv_buffer(0), sizeof id);
    bool checks = asks_for_check;
    for (const int peer : rounds.peers())
      checks = checks || rounds.recv_buffer(peer)[sizeof id] != std::byte{0};
    context_->checks_order = checks;
    rounds.flush(op);
  }

  /// The barrier before MPI_Comm_split. Returns whether any rank of this `color` asks for the order check.
  bool commit_to_split(int color, bool asks_for_check, const Site& site) {
    const Op barrier{.origin = origin_named<"split or new_group">(), .site = site};
    const int request[] = {color, asks_for_check ? 1 : 0};
    const int request_with_check[] = {color, 1};
    algorithms_.commit_barrier(barrier, std::as_bytes(std::span{request}));
    const RoundProtocol& rounds = algorithms_.rounds;
    bool checks = asks_for_check;
    for (const int peer : rounds.peers())
      checks = checks || std::memcmp(rounds.recv_buffer(peer), request_with_check, sizeof request) == 0;
    return checks;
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

  /// Runs `step` under the context's mutex. If it sends control messages, MPI gets a moment to deliver them,
  /// since this rank may not call it again soon.
  template <std::invocable Step>
  void with_control_flush(Step step) const {
    std::unique_lock lock{context_->mutex};
    const std::uint64_t before = context_->messages.progress();
    step();
    if (context_->messages.progress() == before) return;
    for (PollBackoff backoff; context_->may_call_mpi() && backoff.waited() < Milliseconds{50}; lock.lock()) {
      context_->poll();
      if (context_->has_sent_all()) return;
      lock.unlock();
      backoff.pause();
    }
  }

  MpiRuntime& runtime_;
  std::shared_ptr<MpiContext> context_;
  Algorithms algorithms_{*context_};
};

}  // namespace tutti::detail::mpi
