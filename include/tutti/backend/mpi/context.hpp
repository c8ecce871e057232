#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/mpi/message_queue.hpp>
#include <tutti/backend/mpi/thread_support.hpp>
#include <tutti/backend/mpi/tree.hpp>
#include <tutti/core/failure_texts.hpp>
#include <tutti/core/recorder.hpp>
#include <tutti/core/serialization.hpp>

namespace tutti::detail::mpi {

class MpiRuntime;
class Transfer;

/// The MPI communicators beneath one of tutti's.
struct CommHandles {
  MPI_Comm native = MPI_COMM_NULL;    ///< for the user's own calls
  MPI_Comm internal = MPI_COMM_NULL;  ///< a duplicate, for tutti's
  bool owns_native = false;
};

/// When a wait for a round throws a failure of the communicator.
enum class OnFailure {
  throw_at_once,
  /// Only if it kept a rank from posting. So either all ranks throw or none does, unless this wait times out.
  throw_if_incomplete,
};

/// What a rank's collectives and transfers on one communicator share: the messages, the peers and whether
/// they have left, and the failure that all ranks see. Unless a function says otherwise, its caller holds
/// `mutex`.
class MpiContext {
 public:
  /// A rank's call of a collective. Those that count as no call have number 0.
  struct Collective {
    std::uint64_t number = 0;
    MessageHeader header{};
  };

  /// What this rank knows of another.
  struct PeerState {
    MessageHeader last_header{};         ///< of the latest message that was consumed
    std::uint64_t last_heard_in = 0;     ///< the number of this rank's latest collective then
    std::optional<Collective> answer{};  ///< to the latest RollCall
    bool has_failed = false;
    bool has_left = false;
    std::string last_calls{};  ///< from its leave message

    // Sends and receives.
    std::size_t unacknowledged = 0;      ///< bytes sent to it
    std::size_t to_acknowledge = 0;      ///< bytes received from it
    std::uint64_t transfers_begun[2]{};  ///< sends, then receives
    std::uint64_t transfers_finished[2]{};
    Transfer* last_linked[2]{};  ///< see cpu::ChainedTransfer
  };

  /// The first byte of a control message, and what follows it.
  enum class Control : char {
    acknowledgement = 'a',  ///< a number of bytes that the sender has consumed
    failure = 'f',          ///< an ErrorKind and a message
    leave = 'l',            ///< the sender's last calls
    question = 'q',         ///< of a RollCall: a collective's number
    answer = 'r',           ///< the sender's latest Collective
  };

  MpiContext(MpiRuntime& owner, ThreadSupport& support, CommInfo members, const CommHandles& handles)
      : runtime{owner},
        threads{support},
        mutex{support.mutex_or(own_mutex_)},
        info{std::move(members)},
        messages{handles.internal, info.size},
        handles_{handles},
        peers_(to_size(info.size)) {
    if (!Tree::is_used_by(info.size)) {
      for (int rank = 0; rank < info.size; ++rank) messages.add_contact(rank);
    }
    add_tree_contacts();
  }

  /// Between two collectives, on all ranks. Until then they count as being on one machine.
  void set_placement(Placement known) {
    placement = std::move(known);
    tree = Tree{info.rank, placement};
    add_tree_contacts();
  }

  PeerState& peer(int rank) { return peers_[to_size(rank)]; }
  [[nodiscard]] MPI_Comm native() const { return is_closed_ ? MPI_COMM_NULL : handles_.native; }

  /// These five need no mutex.
  [[nodiscard]] const std::atomic<std::uint32_t>& failure_word() const { return failed_; }
  [[nodiscard]] bool has_failed() const { return failed_.load(std::memory_order_acquire) != 0; }
  void check(std::string_view what, const Site& site) const {
    if (has_failed()) [[unlikely]]
      raise_failure(what, site);
  }
  [[noreturn]] void raise_failure(std::string_view what, const Site& site) const {
    info.raise(failure_.kind, what, site, {failure_.message});
  }
  void check(const Op& op) const { check(name_of(op), op.site); }

  [[nodiscard]] bool has_timed_out() const {
    return has_timed_out_elsewhere_ || (has_failed() && failure_.kind == ErrorKind::timeout);
  }
  [[nodiscard]] bool is_leaving() const { return is_leaving_; }
  [[nodiscard]] bool may_call_mpi() const { return !is_closed_ && threads.allows_this_thread(); }

  /// Receives messages, and sends the control messages that a thread without access to MPI has left.
  void poll() {
    if (!may_call_mpi()) return;
    messages.poll();
    if (messages.unread_control != 0) read_control_messages();
    if (!messages.error.empty() || has_failed() || !questions_.empty()) [[unlikely]]
      send_control_messages();
  }

  /// The next message of a round from `rank`, or null if not all of it has come.
  Message* take_round_message(int rank) {
    RecvQueue& queue = messages.from(rank, Tag::round);
    if (!queue.is_ready()) return nullptr;
    Message* message = queue.pop();
    note_call_of(rank, message->header());
    return message;
  }

  void note_call_of(int rank, const MessageHeader& header) {
    peer(rank).last_header = header;
    peer(rank).last_heard_in = recorder.collectives();
  }

  /// Throws if one of the `awaited` ranks has failed or left in place of posting a round of `call`.
  void check_senders(const Op& op, const Collective& call, std::span<const int> awaited) {
    for (const int rank : awaited) {
      if (!messages.from(rank, Tag::round).empty()) continue;
      if (peer(rank).has_failed) check(op);
      if (peer(rank).has_left) fail_for_leaver(op, rank, call.header, call.number);
    }
  }

  /// This rank begins a collective in the tree, and later learns that all ranks have made the same call.
  void begin_collective(const Collective& call) { latest_ = call; }
  void note_agreement() { agreed_ = latest_; }

  void ask_all_about(std::uint64_t number) {
    send_to_all(static_cast<char>(Control::question) + std::string{bytes_of(number)});
  }

  /// While it is set, this rank tells no other that it has failed or left.
  void hold_back_failure(bool holds) {
    holds_back_failure_ = holds;
    if (may_call_mpi()) send_control_messages();
  }

  /// Receives all that has come. One call of MPI's may only fetch what the next one finds.
  void poll_until_idle() {
    constexpr int max_polls = 64;
    for (int polls = 0, idle_polls = 0; polls < max_polls && idle_polls < 3; ++polls) {
      const std::uint64_t before = messages.progress();
      poll();
      idle_polls = messages.progress() == before ? idle_polls + 1 : 0;
    }
  }

  /// Fails the communicator on all ranks, unless it has failed already.
  void fail(const Failure& failure) {
    set_failure(failure, failure);
    if (may_call_mpi()) send_control_messages();
  }

  /// Throws the failure that stands, which is this one unless another came first.
  [[noreturn]] void fail_in(const Op& op, const Failure& failure) {
    poll_until_idle();
    fail(failure);
    raise_failure(name_of(op), op.site);
  }

  /// `number` is the collective's; 0 in a send or a receive.
  [[noreturn]] void fail_for_leaver(const Op& op, int rank, const MessageHeader& own, std::uint64_t number) {
    fail_in(op, failures::left(info, rank, failures::awaited_call(info, number, describe(own.signature)),
                               last_calls_of(rank)));
  }

  /// A rank's last calls, as far as this one knows them, as lines of a message.
  std::string last_calls_of(int rank) {
    const PeerState& other = peer(rank);
    if (!other.last_calls.empty()) return text({"\n  rank ", rank, " last called:", other.last_calls});
    if (other.last_heard_in < agreed_.number)
      return text({"\n  rank ", rank, " last called, with this rank:\n    ", agreed_.header.call(),
                   " (the line is rank ", info.rank, "'s)"});
    if (other.last_header.line == 0)
      return text({"\n  rank ", rank, " has made no call on it with this rank"});
    return text({"\n  rank ", rank, " last called, with this rank:\n    ", other.last_header.call()});
  }

  /// This rank will call nothing more; a later call throws `reason`. Its leave message follows all its
  /// others. It goes only to contacts, and to each later one when this rank next polls.
  void leave(std::string_view reason) {
    if (!std::exchange(is_leaving_, true)) own_last_calls_ = recorder.history();
    if (on_leave) has_timed_out_elsewhere_ = std::exchange(on_leave, nullptr)();
    set_failure({ErrorKind::backend, std::string{reason}}, {});
    if (may_call_mpi()) send_control_messages();
  }

  /// Whether all sends to ranks that have not left have completed.
  [[nodiscard]] bool has_sent_all() const {
    return !messages.has_pending() ||
           std::ranges::none_of(messages.contacts(), [&](int rank) { return is_sending_to(rank); });
  }
  [[nodiscard]] bool is_sending_to(int rank) const {
    return messages.traffic(rank).pending_sends != 0 && !peers_[to_size(rank)].has_left;
  }

  /// Frees the handles if all ranks have left. Any sooner, and a message that is still on its way could be
  /// taken for one of the next communicator to get the same context id from MPI. A rank enters
  /// the barrier once its contacts have left and told it so. After it, no rank can get a new contact.
  bool try_to_close() {
    if (!is_leaving_) return false;
    poll();
    if (keeps_handles_ || leave_messages_ != messages.contacts().size() || messages.has_pending() ||
        !may_call_mpi() || (Tree::is_used_by(info.size) && !messages.test_barrier()))
      return false;
    MPI_Comm_free(&handles_.internal);
    if (handles_.owns_native) MPI_Comm_free(&handles_.native);
    is_closed_ = true;
    return true;
  }

  /// An abandoned call of MPI's uses the handles, so they must never be freed.
  void keep_handles() { keeps_handles_ = true; }

  /// MPI is about to end, so the handles must not be used again. A rank that comes later must not wait in the
  /// barrier for this one.
  void abandon_handles() {
    if (Tree::is_used_by(info.size) && !keeps_handles_ && may_call_mpi()) messages.test_barrier();
    is_closed_ = true;
  }

  MpiRuntime& runtime;
  ThreadSupport& threads;
  std::mutex& mutex;
  CommInfo info;
  Placement placement = Placement::on_one_machine(info.size);
  Tree tree{info.rank, placement};
  MessageQueue messages;
  Recorder recorder;
  /// See cpu/order_check.hpp. It is set before the first call.
  bool checks_order = false;
  /// Leaves the communicator's shared memory, if it has any. True if a wait there has timed out.
  std::function<bool()> on_leave;
  /// The probes that have come since the last deadlock search, with their senders.
  std::vector<std::pair<int, std::string>> probes;

 private:
  struct Question {
    int rank;
    std::uint64_t number;
  };

  void add_tree_contacts() {
    if (!tree.is_top()) messages.add_contact(tree.parent);
    for (const int child : tree.children) messages.add_contact(child);
  }

  void set_failure(Failure own, const Failure& for_peers) {
    if (has_failed()) return;
    failure_ = std::move(own);
    if (!for_peers.message.empty()) {
      put(unsent_failure_, Control::failure);
      put(unsent_failure_, for_peers.kind);
      unsent_failure_ += for_peers.message;
    }
    failed_.store(1, std::memory_order_release);
  }

  /// Every rank forwards a failure, so no rank gets a leave message before the failure that caused it.
  void send_control_messages() {
    if (!messages.error.empty())
      set_failure({ErrorKind::backend, messages.error}, failures::cannot_go_on(info, messages.error));
    if (!is_leaving_) answer_questions();
    if (holds_back_failure_) return;
    if (!unsent_failure_.empty()) send_to_all(std::exchange(unsent_failure_, {}));
    for (; is_leaving_ && told_contacts_ < messages.contacts().size(); ++told_contacts_) {
      messages.send(messages.contacts()[told_contacts_], Tag::control,
                    static_cast<char>(Control::leave) + own_last_calls_);
    }
  }

  void answer_questions() {
    std::erase_if(questions_, [&](const Question& question) {
      if (latest_.number < question.number) return false;
      messages.send(question.rank, Tag::control,
                    static_cast<char>(Control::answer) + std::string{bytes_of(latest_)});
      return true;
    });
  }

  void send_to_all(std::string_view contents) {
    Message* message = messages.make_message(contents);
    for (int rank = 0; rank < info.size; ++rank) messages.send(rank, Tag::control, message);
    messages.pool.release(message);
  }

  void read_control_messages() {
    for (int rank = 0; rank < info.size && messages.unread_control != 0; ++rank) {
      for (const Tag tag : {Tag::control, Tag::probe}) {
        for (RecvQueue& queue = messages.from(rank, tag); queue.is_ready(); --messages.unread_control) {
          Message* message = queue.pop();
          if (tag == Tag::control) read_control(rank, ByteReader{message->contents()});
          if (tag == Tag::probe && probes.size() < 2 * peers_.size())
            probes.emplace_back(rank, message->contents());
          messages.pool.release(message);
        }
      }
    }
  }

  void read_control(int rank, ByteReader reader) {
    PeerState& sender = peer(rank);
    switch (reader.take<Control>()) {
      case Control::acknowledgement: sender.unacknowledged -= reader.take<std::size_t>(); break;
      case Control::failure: {
        const auto kind = reader.take<ErrorKind>();
        const Failure failure{kind, std::string{reader.rest()}};
        sender.has_failed = true;
        set_failure(failure, failure);
        break;
      }
      case Control::question: questions_.push_back({rank, reader.take<std::uint64_t>()}); break;
      case Control::answer: sender.answer = reader.take<Collective>(); break;
      case Control::leave:
        sender.has_left = true;
        sender.last_calls = reader.rest();
        ++leave_messages_;
    }
  }

  std::mutex own_mutex_;
  CommHandles handles_;
  std::vector<PeerState> peers_;
  std::atomic<std::uint32_t> failed_{0};
  Failure failure_;
  std::string unsent_failure_;
  std::string own_last_calls_;
  bool is_leaving_ = false;
  bool holds_back_failure_ = false;
  bool has_timed_out_elsewhere_ = false;
  bool is_closed_ = false;
  bool keeps_handles_ = false;
  std::size_t told_contacts_ = 0;  // that this rank has left
  std::size_t leave_messages_ = 0;
  Collective latest_;
  Collective agreed_;
  std::vector<Question> questions_;  // unanswered
};

}  // namespace tutti::detail::mpi
