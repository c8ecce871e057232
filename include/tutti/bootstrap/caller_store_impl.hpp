#pragma once

#include <cstdint>
#include <cstring>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <sys/eventfd.h>

#include <tutti/bootstrap/caller_store.hpp>
#include <tutti/bootstrap/job_identity.hpp>
#include <tutti/bootstrap/peer_address.hpp>
#include <tutti/os/thread.hpp>

// The rendezvous through the caller's store, which has only `set` and a `get` that waits. Its messages are
// those of job_identity.hpp.
//
// A round is one rendezvous, and has a random number. Rank 0 sets the key "root" to that number and the job's
// identity. Each other rank then sets its answer, and waits for the round's result, which rank 0 sets. No key
// is set twice unless the store is used again. A rank may then join an old round: rank 0 sees that in its
// answer and cancels that round, and the rank, which misses its nonce in the result, reads "root" again.
namespace tutti::detail {

/// The caller's store with a deadline. Values are stored in hexadecimal, as some stores take only text.
class TimedStore {
 public:
  TimedStore(const CallerStore& store, const JobConfig& job)
      : store_{store},
        prefix_{text({"tutti.", to_hex(Sha256{}.add(job.name).finish().substr(0, 8)), "."})},
        deadline_{job.timeout} {
    if (!stop_) raise_errno({"create an eventfd"});
    timer_.start(run_timer, this);
  }
  TimedStore(const TimedStore&) = delete;
  TimedStore& operator=(const TimedStore&) = delete;

  ~TimedStore() {
    ::eventfd_write(stop_.get(), 1);
    timer_.join();
  }

  void set(TextParts key, std::string_view value) const { store_.set(prefix_ + text(key), to_hex(value)); }

  /// Empty if some rank's deadline has passed.
  std::string get(TextParts key) {
    const std::string name = prefix_ + text(key);
    if (!set_awaited(name)) return {};
    const std::string hex = store_.get(name);
    set_awaited({});
    std::string bytes(hex.size() / 2, '\0');
    const auto digit = [&](std::size_t i) { return hex[i] - (hex[i] > '9' ? 'a' - 10 : '0'); };
    for (std::size_t i = 0; i < bytes.size(); ++i)
      bytes[i] = static_cast<char>(digit(2 * i) * 16 + digit(2 * i + 1));
    return bytes;
  }

  [[nodiscard]] bool has_timed_out() const { return deadline_.passed(); }

 private:
  /// False if the timer has gone off.
  bool set_awaited(std::string name) {
    const std::lock_guard lock{mutex_};
    awaited_ = expired_ ? std::string{} : std::move(name);
    return !expired_;
  }

  /// The only way to end a `get` is to set its key.
  void wait_and_end_get() noexcept try {
    if (stop_.wait_for(POLLIN, deadline_)) return;
    std::unique_lock lock{mutex_};
    expired_ = true;
    lock.unlock();
    // A `get` of a key that is set returns by itself, and its value must stay.
    if (stop_.wait_for(POLLIN, Deadline{Milliseconds{100}})) return;
    lock.lock();
    if (!awaited_.empty()) store_.set(awaited_, "-");
  } catch (...) {  // NOLINT(bugprone-empty-catch): the key has been set meanwhile, or the `get` fails too
  }

  static void* run_timer(void* self) {
    static_cast<TimedStore*>(self)->wait_and_end_get();
    return nullptr;
  }

  const CallerStore& store_;
  const std::string prefix_;
  const Deadline deadline_;
  std::mutex mutex_;
  Descriptor stop_{::eventfd(0, EFD_CLOEXEC)};
  std::string awaited_;
  bool expired_ = false;
  Thread timer_;
};

/// One rank's side of the rendezvous.
class CallerStoreRendezvous {
 public:
  CallerStoreRendezvous(const CallerStore& store, const JobConfig& job, const Site& site)
      : job_{job}, site_{site}, key_{JobKey::find(job, site)}, store_{store, job} {}

  /// Rank 0's part. Returns the peer table.
  std::string lead(const PeerInfo& own, std::string_view table_header) {
    const JobIdentity identity = JobIdentity::of(job_);
    const std::uint64_t round = random_u64();
    store_.set({"root"}, text({bytes_of(round), identity.seal(key_.key)}));
    std::string table = text({table_header, bytes_of(own)});
    std::string nonces{bytes_of(own.nonce)};
    std::optional<Failure> failure;
    for (int rank = 1; rank < job_.size; ++rank) {
      const std::string bytes = answer_of(rank, round);
      ByteReader in{bytes};
      const auto answer = in.take<AnswerHeader>();
      if (!in.ok()) {
        if (!failure)
          failure = {ErrorKind::timeout, text({"rank ", rank, " of ", job_.size, " did not join", within()})};
        break;
      }
      put(nonces, answer.nonce);
      const auto peer = key_.key.unseal(identity.peer_context(rank), in.rest());
      if (peer) table += *peer;
      if (!peer && !failure)
        failure = {ErrorKind::argument, answer.is_refusal != 0 ? std::string{in.rest()} : forged()};
      if (answer.size != job_.size) break;  // the remaining ranks may not exist
    }
    std::string result;
    put_string(result, nonces);
    result += failure ? text({failed, bytes_of(failure->kind), failure->message})
                      : text({succeeded, key_.key.seal(identity.table_context(), table)});
    store_.set({round, ".result"}, result);
    if (failure) fail(failure->kind, {failure->message});
    return table;
  }

  /// The part of the other ranks.
  std::string follow(const PeerInfo& own) {
    std::optional<std::uint64_t> joined;
    std::optional<JobIdentity> identity;
    std::string refusal;
    for (Backoff backoff{Milliseconds{100}}; !store_.has_timed_out(); backoff.pause()) {
      const std::string root = store_.get({"root"});
      ByteReader in{root};
      const auto round = in.take<std::uint64_t>();
      if (!in.ok()) continue;
      if (std::exchange(joined, round) != round) {
        identity = JobIdentity::unseal(key_.key, in.rest());
        refusal = identity ? identity->difference_from(job_) : key_.difference_from_root(job_);
        const AnswerHeader answer{round, own.nonce, job_.size, refusal.empty() ? 0 : 1};
        store_.set({"answer.", job_.rank},
                   text({bytes_of(answer),
                         refusal.empty() ? key_.key.seal(identity->peer_context(job_.rank), bytes_of(own))
                                         : refusal}));
      }
      const std::string result = store_.get({round, ".result"});
      ByteReader outcome{result};
      const std::string_view nonces = outcome.take_string(result.size());
      const std::size_t offset = to_size(job_.rank) * sizeof own.nonce;
      if (offset >= nonces.size() || !nonces.substr(offset).starts_with(bytes_of(own.nonce))) continue;
      if (!refusal.empty()) fail(ErrorKind::argument, {refusal});
      return table_in(outcome, *identity);
    }
    fail(ErrorKind::timeout, {joined ? "not all ranks joined" : "rank 0 did not join", within(),
                              refusal.empty() ? "" : "\n  ", refusal});
  }

 private:
  // The first byte of a result, after the nonces.
  static constexpr std::string_view succeeded = "+";
  static constexpr std::string_view failed = "-";

  /// The sealed PeerInfo follows, or why the rank does not belong to the job.
  struct AnswerHeader {
    std::uint64_t round;
    std::uint64_t nonce;
    std::int32_t size;
    std::int32_t is_refusal;
  };

  /// Empty at the deadline.
  std::string answer_of(int rank, std::uint64_t round) {
    std::uint64_t cancelled = round;
    for (Backoff backoff{Milliseconds{100}};; backoff.pause()) {
      std::string bytes = store_.get({"answer.", rank});
      ByteReader in{bytes};
      const std::uint64_t joined = in.take<AnswerHeader>().round;
      if (in.ok() && joined == round) return bytes;
      if (store_.has_timed_out()) return {};
      if (in.ok() && std::exchange(cancelled, joined) != joined) store_.set({joined, ".result"}, failed);
    }
  }

  [[nodiscard]] std::string table_in(ByteReader outcome, const JobIdentity& identity) const {
    if (outcome.take<char>() == failed[0]) {
      const bool is_timeout = outcome.take<ErrorKind>() == ErrorKind::timeout;
      fail(is_timeout ? ErrorKind::timeout : ErrorKind::argument, {outcome.rest()});
    }
    std::optional<std::string> table = key_.key.unseal(identity.table_context(), outcome.rest());
    if (!table) fail(ErrorKind::argument, {forged()});
    return std::move(*table);
  }

  [[nodiscard]] std::string within() const {
    return text({" through the store within ", to_text(job_.timeout),
                 "; all ranks need the same store, the same ", "Options::name (here ", in_quotes(job_.name),
                 ") and each its own rank"});
  }

  static std::string forged() { return "a process without the job's key has written to the store"; }

  [[noreturn]] void fail(ErrorKind kind, TextParts reason) const {
    fail_rendezvous(job_, site_, kind, reason);
  }

  const JobConfig& job_;
  Site site_;
  JobKey key_;
  TimedStore store_;
};

/// Empties the hosts of the ranks that `own` reaches over loopback. False if another lacks an address.
inline bool prefer_loopback(std::string& peer_table, int ranks, const PeerInfo& own) {
  for (std::size_t at = peer_table.size() - to_size(ranks) * sizeof own; at < peer_table.size();
       at += sizeof own) {
    auto peer = ByteReader{std::string_view{peer_table}.substr(at)}.take<PeerInfo>();
    if (peer.machine != own.machine && (peer.host[0] == '\0' || own.host[0] == '\0')) return false;
    if (peer.machine == own.machine && std::strcmp(peer.host, own.host) == 0) peer.host[0] = '\0';
    peer_table.replace(at, sizeof peer, bytes_of(peer));
  }
  return true;
}

TUTTI_INLINE std::string CallerStore::run_exchange(const JobConfig& job, const PeerInfo& given,
                                                   std::string_view table_header, const Site& site) const {
  PeerInfo own = given;
  const bool needs_address = own.store_port != 0 && job.one_machine != true;
  if (needs_address) address_for_peers().copy(own.host, sizeof own.host - 1);
  CallerStoreRendezvous rendezvous{*this, job, site};
  std::string table = job.rank == 0 ? rendezvous.lead(own, table_header) : rendezvous.follow(own);
  if (needs_address && !prefer_loopback(table, job.size, own))
    fail_rendezvous(job, site, ErrorKind::backend, {no_address_for_peers});
  return table;
}

}  // namespace tutti::detail
