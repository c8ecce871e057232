#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include <tutti/backend/cpu/host_device.hpp>
#include <tutti/backend/mpi/either_rounds.hpp>
#include <tutti/backend/mpi/mixed_transfers.hpp>
#include <tutti/backend/mpi/shared_memory.hpp>

namespace tutti::detail::mpi {

/// Mpi's cpu::Transport. Calls go through Host's transport if all ranks can share memory, and else through
/// the MessageTransport. That one always makes and frees MPI's communicators.
class MpiTransport {
 public:
  using Transfer = MixedTransfer;
  using TransferSet = MixedTransferSet;

  /// Collective. `op` is the call that makes the communicator.
  MpiTransport(std::unique_ptr<MessageTransport> messages, CommInfo info, const Op& op)
      : messages_{std::move(messages)} {
    const Milliseconds timeout = info.timeout;
    shared_ = try_to_share_memory(*messages_,
                                  {std::move(info), {}, nullptr, [this] { return make_progress(); }}, op);
    messages_->set_timeout(timeout);
    if (shared_) messages_->call_on_leave([this] { return leave_shared_memory(); });
  }
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;
  ~MpiTransport() { leave(); }

  static std::unique_ptr<MpiTransport> connect(const Options& options, const Site& site) {
    return over(MPI_COMM_WORLD, options, "world", {.origin = origin_named<"init">(), .site = site});
  }

  /// Collective.
  static std::unique_ptr<MpiTransport> borrow(MPI_Comm comm, const Options& options, const Site& site) {
    return over(comm, options, "borrowed", {.origin = origin_named<"borrow">(), .site = site});
  }

  /// An error from either transport, or from the child, fails both, since peers may wait in the other.
  std::unique_ptr<MpiTransport> split(const CommInfo* child, int color, const Options& options,
                                      const Site& site) {
    const Op op{.origin = origin_named<"split or new_group">(), .site = site};
    try {
      if (shared_) {  // the ranks compare their calls there
        expect_allowed_thread(op);
        run(op);
        complete_round();
      }
      std::unique_ptr<MessageTransport> messages = messages_->split(child, color, options, site);
      return messages ? std::make_unique<MpiTransport>(std::move(messages), *child, op) : nullptr;
    } catch (const TimeoutError& error) {
      fail({ErrorKind::timeout, summary_of(error)});
      throw;
    } catch (const MismatchError& error) {
      fail({ErrorKind::mismatch, summary_of(error)});
      throw;
    } catch (const PeerError& error) {
      fail({ErrorKind::peer, summary_of(error)});
      throw;
    }
  }

  /// Without shared memory, it is ordinary memory.
  Allocation allocate_symmetric(std::size_t bytes, const Site& site) {
    const char* const call = "allocate_symmetric";
    check(call, site);
    if (shared_) return shared_->allocate_symmetric(bytes, site);
    try {
      return cpu::HostDevice::allocate(bytes, cpu::HostDevice::device());
    } catch (const BackendError& error) {
      fail(failures::cannot_go_on(info(), reason_of(error)));
      info().raise(ErrorKind::backend, call, site, {reason_of(error)});
    }
  }

  [[nodiscard]] const CommInfo& info() const { return messages_->info(); }
  [[nodiscard]] bool checks_order() const { return messages_->checks_order(); }
  [[nodiscard]] MPI_Comm native_handle() const { return messages_->native_handle(); }
  /// Each launch starts with this. It also throws if MPI has been finalised, which shared memory does not
  /// show.
  void expect_allowed_thread(const Op& op) const {
    if (messages_failure_word_.load(std::memory_order_relaxed) != 0 && messages_->has_left()) [[unlikely]]
      messages_->check(name_of(op), op.site);
    messages_->expect_allowed_thread(op);
  }
  [[nodiscard]] bool allows_worker() const { return messages_->allows_worker(); }

  [[gnu::always_inline]] void run(const Op& op) { shared_ ? shared_->run(op) : messages_->run(op); }
  void run(std::span<const Op* const> ops) { shared_ ? shared_->run(ops) : messages_->run(ops); }
  void run_checked(const Op& op, bool followed) {
    shared_ ? shared_->run_checked(op, followed) : messages_->run_checked(op, followed);
  }
  EitherRounds& begin_rounds(const Op& op) {
    return rounds_ = shared_ ? EitherRounds{.shared = &shared_->begin_rounds(op)}
                             : EitherRounds{.messages = &messages_->begin_rounds(op)};
  }
  void complete_round() { shared_ ? shared_->complete_round() : messages_->complete_round(); }
  bool try_complete_round(const Op& op) {
    return shared_ ? shared_->try_complete_round(op) : messages_->try_complete_round(op);
  }
  [[nodiscard]] std::optional<Failure> find_unreceived_send() const {
    return shared_ ? shared_->find_unreceived_send() : messages_->find_unreceived_send();
  }
  void flush(const Op& op) {
    if (!shared_) messages_->flush(op);
  }

  void synchronize(const Op& op) {
    if (!shared_) return messages_->synchronize(op);
    expect_allowed_thread(op);
    shared_->synchronize(op);
  }

  Transfer begin_transfer(const Op& op, bool synchronous) {
    if (shared_) return {shared_->begin_transfer(op, synchronous), &transfer_lists_};
    return {messages_->begin_transfer(op, synchronous), &transfer_lists_};
  }

  void advance_while_waiting(TransferSet* transfers) {
    transfers_ = transfers;
    shared_ ? shared_->advance_while_waiting(transfers != nullptr ? &transfers->shared : nullptr)
            : messages_->advance_while_waiting(transfers != nullptr ? &transfers->messages : nullptr);
  }

  [[nodiscard]] const std::atomic<std::uint32_t>& failure_word() const {
    return shared_ ? shared_->failure_word() : messages_->failure_word();
  }

  /// Only the MessageTransport knows why a rank that has left cannot go on.
  void check(std::string_view what, const Site& site) const {
    if (shared_ && !messages_->has_left()) shared_->check(what, site);
    messages_->check(what, site);
  }

  void look_for_failure() const {
    if (!shared_) return messages_->look_for_failure();
    if (messages_->has_left()) shared_->fail(failures::cannot_go_on(info(), failures::left_at_exit));
    shared_->look_for_failure();
  }

  void fail(const Failure& failure) const {
    if (shared_) shared_->fail(failure);
    messages_->fail(failure);
  }

  void leave() const { messages_->leave(); }

 private:
  static std::unique_ptr<MpiTransport> over(MPI_Comm comm, const Options& options, const char* name,
                                            const Op& op) {
    std::unique_ptr<MessageTransport> messages =
        MessageTransport::over(comm, options, name, name_of(op), op.site);
    CommInfo info = messages->info();
    return std::make_unique<MpiTransport>(std::move(messages), std::move(info), op);
  }

  /// For a wait in shared memory. The awaited rank may itself wait for a message of this one's, tutti's or
  /// the program's, and MPI moves messages only while it is called.
  bool make_progress() {
    if (transfers_ != nullptr && transfers_->messages.advance_own()) return true;
    messages_->look_for_failure();
    messages_->runtime().close_unused_contexts();
    return false;
  }

  [[nodiscard]] bool leave_shared_memory() const {
    shared_->leave();
    try {
      shared_->check("", {});
    } catch (const TimeoutError&) {
      return true;
    } catch (const Error&) {
      return false;
    }
    return false;
  }

  std::unique_ptr<MessageTransport> messages_;
  const std::atomic<std::uint32_t>& messages_failure_word_ = messages_->failure_word();
  TransferSet* transfers_ = nullptr;
  std::unique_ptr<shm::ShmTransport> shared_;
  TransferLists transfer_lists_;
  EitherRounds rounds_;
};

}  // namespace tutti::detail::mpi
