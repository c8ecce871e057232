#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/mpi/mail.hpp>
#include <tutti/core/recorder.hpp>
#include <tutti/core/serialization.hpp>
#include <tutti/os/descriptor.hpp>

namespace tutti::detail::mpi {

/// The MPI communicators beneath one of tutti's.
struct Handles {
  MPI_Comm native = MPI_COMM_NULL;  ///< for the user's own calls
  MPI_Comm wire = MPI_COMM_NULL;    ///< a duplicate, for tutti's
  bool owns_native = false;
};

/// A rank's tie to its peers: their mail, whether they are still there, and the failure that all share.
/// Unless a function says otherwise, its caller holds `mutex`.
class Link {
 public:
  /// What this rank knows of another.
  struct Peer {
    Header last{};  ///< of the latest message that was used
    bool has_failed = false;
    bool has_left = false;
    std::string history{};  ///< its last calls, once it has left

    // Sends and receives.
    std::size_t unanswered = 0;  ///< bytes sent to it, of which it has not yet said that they are used
    std::size_t unreported = 0;  ///< and the reverse
    std::uint64_t begun[2]{};
    std::uint64_t finished[2]{};
  };

  /// The first byte of a notice.
  enum Notice : char { used = 'u', failure = 'f', farewell = 'l' };

  Link(Threading& rules, CommInfo members, const Handles& handles)
      : threading{rules},
        mutex{rules.mutex_or(own_mutex_)},
        info{std::move(members)},
        mail{handles.wire, info.size},
        handles_{handles},
        peers_(to_size(info.size)) {}

  Peer& peer(int rank) { return peers_[to_size(rank)]; }
  [[nodiscard]] MPI_Comm native() const { return out_of_reach_ ? MPI_COMM_NULL : handles_.native; }

  /// Neither of these needs the mutex.
  [[nodiscard]] bool has_failed() const { return failed_.load(std::memory_order_acquire); }
  void check(std::string_view what, const Site& site) const {
    if (has_failed()) [[unlikely]]
      info.raise(failure_.kind, what, site, {failure_.message});
  }
  void check(const Op& op) const { check(name_of(op), op.site); }

  [[nodiscard]] bool has_timed_out() const { return has_failed() && failure_.kind == ErrorKind::timeout; }
  [[nodiscard]] bool may_call_mpi() const { return !out_of_reach_ && threading.admits_this_thread(); }

  /// Reads the mail, and sends what another thread could not.
  void poll() {
    if (!may_call_mpi()) return;
    mail.poll();
    if (mail.unread != 0) read_notices();
    if (!mail.error.empty() || has_failed()) [[unlikely]]
      tell();
  }

  /// Reads all that has come. One call of MPI's may only fetch what the next one finds.
  void catch_up() {
    constexpr int most_polls = 64;
    for (int polls = 0, in_vain = 0; polls < most_polls && in_vain < 3; ++polls) {
      const std::uint64_t before = mail.activity();
      poll();
      in_vain = mail.activity() == before ? in_vain + 1 : 0;
    }
  }

  /// Fails the communicator on all ranks, unless it has failed already.
  [[gnu::cold]] void fail(const Failure& cause) {
    set_failure(cause, cause);
    if (may_call_mpi()) tell();
  }

  /// Throws the failure that stands, which is this one unless another came first.
  [[noreturn, gnu::cold]] void fail_in(const Op& op, ErrorKind fault, TextParts message) {
    catch_up();
    fail({fault, text(message)});
    info.raise(failure_.kind, name_of(op), op.site, {failure_.message});
  }

  /// What the others hear of a trouble that is this rank's alone. It needs no mutex.
  [[gnu::cold]] [[nodiscard]] Failure excuse(std::string_view reason) const {
    return {ErrorKind::peer, text({info.who(info.rank), " of ", info.label(), " cannot go on: ", reason})};
  }

  /// `call` is 0 in a send or a receive.
  [[gnu::cold]] [[nodiscard]] std::string awaited_call(const Header& own, std::uint64_t call) const {
    return call == 0 ? text({"rank ", info.rank, "'s ", describe(own.signature)})
                     : text({"call ", call, ", ", describe(own.signature)});
  }

  [[noreturn, gnu::cold]] void fail_for_leaver(const Op& op, int rank, const Header& own,
                                               std::uint64_t call) {
    fail_in(op, ErrorKind::peer,
            {info.who(rank), " of ", info.label(), " left before ", awaited_call(own, call), story_of(rank)});
  }

  /// What a rank did last, as far as this one knows.
  [[gnu::cold]] std::string story_of(int rank) {
    const Peer& other = peer(rank);
    if (!other.history.empty()) return text({"\n  rank ", rank, " last called:", other.history});
    if (other.last.line == 0) return text({"\n  rank ", rank, " has made no call on it with this rank"});
    return text({"\n  rank ", rank, " last called, with this rank:\n    ", other.last.call()});
  }

  /// This rank will call nothing more. Its peers hear of that after all else that it has sent.
  [[gnu::cold]] void leave(std::string_view reason) {
    if (!std::exchange(leaving_, true)) last_calls_ = recorder.history();
    set_failure({ErrorKind::backend, std::string{reason}}, {});
    if (may_call_mpi()) tell();
  }

  /// Whether MPI has taken all that this rank has sent to those who still listen.
  [[nodiscard]] bool has_sent_all() const {
    for (int rank = 0; !mail.is_idle() && rank < info.size; ++rank) {
      if (is_sending_to(rank)) return false;
    }
    return true;
  }
  [[nodiscard]] bool is_sending_to(int rank) const {
    return mail.with(rank).sending != 0 && !peers_[to_size(rank)].has_left;
  }

  /// Frees the handles if all ranks have left. Any sooner, and a message that is still on its way could be
  /// taken for one of the next communicator to get the same context.
  [[gnu::cold]] bool try_to_close() {
    if (!leaving_) return false;
    poll();
    if (farewells_ != info.size || !mail.is_idle() || !may_call_mpi()) return false;
    MPI_Comm_free(&handles_.wire);
    if (handles_.owns_native) MPI_Comm_free(&handles_.native);
    out_of_reach_ = true;
    return true;
  }

  /// MPI is about to end.
  void cut() { out_of_reach_ = true; }

  Threading& threading;
  std::mutex& mutex;
  CommInfo info;
  Mail mail;
  Recorder recorder;
  /// Whether calls must keep to NCCL's order; see cpu/order_check.hpp. It is set before the first call.
  bool checks = false;
  /// Who has asked what since this rank last looked for a deadlock.
  std::vector<std::pair<int, std::string>> queries;

 private:
  [[gnu::cold]] void set_failure(Failure own, const Failure& for_peers) {
    if (has_failed()) return;
    failure_ = std::move(own);
    if (!for_peers.message.empty()) {
      put(untold_, Notice::failure);
      put(untold_, for_peers.kind);
      untold_ += for_peers.message;
    }
    failed_.store(true, std::memory_order_release);
  }

  /// Every rank passes a failure on, so nobody sees a rank go without having heard why.
  [[gnu::cold]] void tell() {
    if (!mail.error.empty()) set_failure({ErrorKind::backend, mail.error}, excuse(mail.error));
    if (!untold_.empty()) tell_all(std::exchange(untold_, {}));
    if (leaving_ && !std::exchange(has_left_, true)) tell_all(char{Notice::farewell} + last_calls_);
  }

  [[gnu::cold]] void tell_all(std::string_view notice) {
    Parcel* parcel = mail.wrap(notice);
    for (int rank = 0; rank < info.size; ++rank) mail.send(rank, Tag::notice, parcel);
    mail.parcels.drop(parcel);
  }

  [[gnu::noinline]] void read_notices() {
    for (int rank = 0; rank < info.size && mail.unread != 0; ++rank) {
      for (const Tag tag : {Tag::notice, Tag::query}) {
        for (Tray& tray = mail.tray(rank, tag); tray.front() != nullptr; --mail.unread) {
          Parcel* parcel = tray.pop();
          if (tag == Tag::notice) read_notice(peer(rank), ByteReader{parcel->words()});
          if (tag == Tag::query && queries.size() < 2 * peers_.size())
            queries.emplace_back(rank, parcel->words());
          mail.parcels.drop(parcel);
        }
      }
    }
  }

  void read_notice(Peer& sender, ByteReader notice) {
    switch (notice.take<Notice>()) {
      case Notice::used: sender.unanswered -= notice.take<std::size_t>(); break;
      case Notice::failure: {
        const auto fault = notice.take<ErrorKind>();
        const Failure cause{fault, std::string{notice.rest()}};
        sender.has_failed = true;
        set_failure(cause, cause);
        break;
      }
      case Notice::farewell:
        sender.has_left = true;
        sender.history = notice.rest();
        ++farewells_;
    }
  }

  std::mutex own_mutex_;
  Handles handles_;
  std::vector<Peer> peers_;
  std::atomic<bool> failed_{false};
  Failure failure_;
  std::string untold_;
  std::string last_calls_;
  bool leaving_ = false;
  bool has_left_ = false;
  bool out_of_reach_ = false;
  int farewells_ = 0;
};

}  // namespace tutti::detail::mpi
