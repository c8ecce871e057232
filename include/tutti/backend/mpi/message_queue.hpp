#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/mpi/api.hpp>
#include <tutti/backend/mpi/message.hpp>
#include <tutti/core/copy.hpp>
#include <tutti/core/ranks.hpp>

namespace tutti::detail::mpi {

enum class Tag {
  round,     ///< of a collective
  transfer,  ///< a chunk of a send
  control,   ///< about the communicator; see MpiContext::Control
  probe,     ///< of the deadlock search, which must not count as progress
};

/// Sends and receives the messages of an MPI communicator that nobody else uses. Whatever comes is received
/// at once, so a rank's messages are seen in the order in which it sent them, whatever their tags. No call
/// blocks, and MPI's errors are kept rather than thrown. The caller holds the communicator's mutex.
class MessageQueue {
 public:
  /// The messages between this rank and one other. The counts leave out probes.
  struct PeerTraffic {
    RecvQueue queues[4];  ///< by tag
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    int pending_sends = 0;
    bool is_contact = false;  ///< whether any message has gone either way, if only a probe
  };

  MessageQueue(MPI_Comm comm, int ranks) : comm_{comm}, peers_(to_size(ranks)) {}

  MessagePool pool;
  /// MPI's first error.
  std::string error;
  /// The control messages and probes in the queues.
  int unread_control = 0;

  [[nodiscard]] MPI_Comm comm() const { return comm_; }
  [[nodiscard]] const PeerTraffic& traffic(int peer) const { return peers_[to_size(peer)]; }
  RecvQueue& from(int peer, Tag tag) { return peers_[to_size(peer)].queues[static_cast<int>(tag)]; }

  /// The ranks that are contacts, in the order in which they became so.
  [[nodiscard]] const std::vector<int>& contacts() const { return contacts_; }

  void add_contact(int peer) {
    if (!std::exchange(peers_[to_size(peer)].is_contact, true)) contacts_.push_back(peer);
  }

  /// Enters MPI's non-blocking barrier at the first call. True once all ranks have.
  bool test_barrier() {
    if (!std::exchange(has_entered_barrier_, true)) succeeds(MPI_Ibarrier(comm_, &barrier_), "MPI_Ibarrier");
    int done = 0;
    return error.empty() && succeeds(MPI_Test(&barrier_, &done, MPI_STATUS_IGNORE), "MPI_Test") && done != 0;
  }

  /// Changes whenever a message other than a probe starts or completes.
  [[nodiscard]] std::uint64_t progress() const { return progress_; }
  [[nodiscard]] bool has_pending() const { return !pending_.empty(); }
  [[nodiscard]] bool has_only_probes_pending() const {
    return std::ranges::all_of(pending_, [](const Pending& pending) { return pending.tag == Tag::probe; });
  }

  /// Takes a reference of its own.
  void send(int peer, Tag tag, Message* message) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (!succeeds(MPI_Isend(message->memory.get(), static_cast<int>(message->bytes), MPI_BYTE, peer,
                            static_cast<int>(tag), comm_, &request),
                  "MPI_Isend"))
      return;
    ++message->references;
    track(request, {message, peer, tag, true});
  }

  Message* make_message(std::string_view contents) {
    Message* message = pool.acquire(contents.size());
    copy_bytes(message->memory.get(), contents.data(), contents.size());
    return message;
  }

  void send(int peer, Tag tag, std::string_view contents) {
    Message* message = make_message(contents);
    send(peer, tag, message);
    pool.release(message);
  }

  /// Starts to receive what has come, and notes what has completed.
  void poll() {
    while (start_receive()) {
    }
    if (pending_.empty()) return;
    int count = 0;
    completed_.resize(requests_.size());
    if (!succeeds(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                               completed_.data(), MPI_STATUSES_IGNORE),
                  "MPI_Testsome") ||
        count <= 0)
      return;
    std::size_t kept = 0;
    for (std::size_t index = 0; index < pending_.size(); ++index) {
      if (requests_[index] == MPI_REQUEST_NULL) {
        complete(pending_[index]);
      } else {
        requests_[kept] = requests_[index];
        pending_[kept++] = pending_[index];
      }
    }
    requests_.resize(kept);
    pending_.resize(kept);
  }

 private:
  /// What an MPI_Request is for.
  struct Pending {
    Message* message = nullptr;
    int peer = 0;
    Tag tag = Tag::round;
    bool is_send = false;
  };

  bool succeeds(int code, const char* function) {
    if (code != MPI_SUCCESS && error.empty()) [[unlikely]]
      error = error_text(code, function);
    return code == MPI_SUCCESS;
  }

  bool start_receive() {
    int found = 0;
    int bytes = 0;
    MPI_Message matched = MPI_MESSAGE_NULL;
    MPI_Status status;
    if (!succeeds(MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &found, &matched, &status),
                  "MPI_Improbe") ||
        found == 0)
      return false;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    Message* message = pool.acquire(to_size(bytes));
    MPI_Request request = MPI_REQUEST_NULL;
    if (!succeeds(MPI_Imrecv(message->memory.get(), bytes, MPI_BYTE, &matched, &request), "MPI_Imrecv"))
      return false;
    const auto tag = static_cast<Tag>(status.MPI_TAG);
    message->is_arriving = true;
    from(status.MPI_SOURCE, tag).push(message);
    if (tag >= Tag::control) ++unread_control;
    track(request, {message, status.MPI_SOURCE, tag, false});
    return true;
  }

  void track(MPI_Request request, const Pending& pending) {
    requests_.push_back(request);
    pending_.push_back(pending);
    add_contact(pending.peer);
    if (pending.tag == Tag::probe) return;
    PeerTraffic& peer = peers_[to_size(pending.peer)];
    ++progress_;
    ++(pending.is_send ? peer.sent : peer.received);
    if (pending.is_send) ++peer.pending_sends;
  }

  void complete(const Pending& pending) {
    pending.message->is_arriving = false;
    if (pending.is_send) pool.release(pending.message);
    if (pending.tag == Tag::probe) return;
    ++progress_;
    if (pending.is_send) --peers_[to_size(pending.peer)].pending_sends;
  }

  MPI_Comm comm_;
  std::vector<PeerTraffic> peers_;
  std::vector<Pending> pending_;
  std::vector<MPI_Request> requests_;  // one for each of pending_
  std::vector<int> completed_;
  std::vector<int> contacts_;
  std::uint64_t progress_ = 0;
  MPI_Request barrier_ = MPI_REQUEST_NULL;
  bool has_entered_barrier_ = false;
};

}  // namespace tutti::detail::mpi
