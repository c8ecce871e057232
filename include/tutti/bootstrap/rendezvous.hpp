#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/bootstrap/job_identity.hpp>
#include <tutti/bootstrap/peer_info.hpp>
#include <tutti/bootstrap/rendezvous_store.hpp>
#include <tutti/bootstrap/store_server.hpp>
#include <tutti/os/random.hpp>

// The rendezvous gives every rank of a job the peer table: a random id for the communicator, the root payload
// (bytes from rank 0, such as NCCL's unique id) and each rank's PeerInfo. It runs through a store, which rank
// 0 hosts until it is over.
//
// Each rank checks the job's identity (job_identity.hpp), claims its rank, stores its PeerInfo and counts
// itself as arrived. The key "decision" is set once, by whichever comes first: the last arrival, a rank's
// timeout, or a rank's death. Rank 0 waits for it, and sets "result" to the decision with the peer table or
// an error's message. The others wait for the result.
//
// Under torchrun its agent hosts the store, which outlives restarts, and agents need not agree on how many
// there were. So rank 0 numbers each rendezvous as a round with keys of its own, and cancels the round
// before. The others start in the latest round, and move on if it turns out to be an old one.
namespace tutti::detail {

/// One rank's side of a rendezvous of several.
class Rendezvous {
 public:
  [[gnu::cold]] Rendezvous(const JobConfig& job, const Site& site)
      : job_{job}, site_{site}, key_{JobKey::find(job, site)}, deadline_{job.timeout}, server_{key_.key} {}

  /// Returns the peer table, which starts with rank 0's `table_header`; nothing if it is not authentic.
  [[gnu::cold]] std::string exchange(PeerInfo own, std::string_view table_header) {
    connect(own);
    if (job_.uses_agent_store) find_round();
    for (;; ++round_) {
      if (!claim_rank()) continue;
      arrive(own);
      const std::string result = job_.rank == 0 ? publish_result(table_header) : wait_for("result");
      if (result == cancelled) continue;
      if (result.starts_with(timed_out) || result.starts_with(died))
        fail(result.starts_with(died) ? ErrorKind::peer : ErrorKind::timeout, {result.c_str() + 1});
      if (!result.starts_with(all_arrived)) return {};
      return key_.key.unseal(identity_.table_context(), std::string_view{result}.substr(1)).value_or("");
    }
  }

  /// The address at which this rank reaches rank 0's machine, if the job may span machines.
  [[nodiscard]] const std::string& root_host() const { return root_host_; }

 private:
  // The first byte of a decision or a result.
  static constexpr std::string_view all_arrived = "+";
  static constexpr std::string_view timed_out = "-";
  static constexpr std::string_view died = "!";
  static constexpr std::string_view cancelled = "x";

  /// Also learns this rank's address, from the connection to the store.
  [[gnu::cold]] void connect(PeerInfo& own) {
    if (const char* error = ResolvedAddresses{job_.master}.error();
        error != nullptr && job_.one_machine == true) {
      fail(ErrorKind::argument,
           {job_.address_source, " ", in_quotes(job_.master.host), " does not resolve: ", error});
    }
    if (job_.rank == 0 && !job_.uses_agent_store) server_.start(listen_for_ranks(job_, site_));
    store_ = connect_to_store(job_, key_, deadline_, site_);
    store_.until(request_deadline());
    if (job_.one_machine == true) return;
    const Endpoint local = SocketAddress::local_of(store_.socket()).numeric();
    if (!local.is_loopback()) local.host.copy(own.host, sizeof own.host - 1);
    root_host_ = SocketAddress::peer_of(store_.socket()).numeric().host;
  }

  [[gnu::cold]] void find_round() {
    const std::string rounds = key("rounds");
    if (job_.rank != 0) {
      round_ = std::max<std::int64_t>(store_.increment(rounds, 0), 1);
      return;
    }
    round_ = store_.increment(rounds) - 1;
    for (const char* name : {"identity", "result"}) set_once(store_, name, cancelled);
    ++round_;
  }

  /// False if this round is an old one.
  [[gnu::cold]] bool claim_rank() {
    if (job_.rank == 0) store_.set(key("identity"), JobIdentity::of(job_).seal(key_.key));
    const std::string sealed = wait_for("identity");
    if (job_.uses_agent_store && (sealed == cancelled || store_.has(key("result")))) return false;
    std::optional<JobIdentity> identity = JobIdentity::unseal(key_.key, sealed);
    if (!identity) {
      const std::string reason = key_.difference_from_root(job_);
      reject({reason});
      fail(ErrorKind::argument, {reason});
    }
    identity_ = std::move(*identity);
    if (const std::string difference = identity_.difference_from(job_); !difference.empty())
      return reject({difference});
    if (store_.increment(key("claims", job_.rank)) > 1)
      return reject({"two processes have ", job_.rank_source, " ", job_.rank, two_sets_hint(job_)});
    return !job_.uses_agent_store || !store_.has(key("result"));
  }

  /// The round goes on without this process, which may be another job's. If it then times out, it says why.
  [[gnu::cold]] bool reject(TextParts reason) {
    store_.set(key("rejected"), text(reason));
    flush();
    if (!job_.uses_agent_store) fail(ErrorKind::argument, reason);
    return false;
  }

  [[gnu::cold]] void arrive(const PeerInfo& own) {
    // torchrun ends the job itself when a rank dies.
    if (!job_.uses_agent_store) {
      store_.set_on_disconnect(key("decision"),
                               text({died, "rank ", job_.rank, " of ", job_.size, " (process ", own.process,
                                     ") died while it waited for the others at ", job_.master.label()}));
    }
    store_.set(key("peer", job_.rank), key_.key.seal(identity_.peer_context(job_.rank), bytes_of(own)));
    if (store_.increment(key("arrivals")) == job_.size) set_once(store_, "decision", all_arrived);
  }

  /// Rank 0's part. Returns the result.
  [[gnu::cold]] std::string publish_result(std::string_view table_header) {
    std::string result = wait_for("decision");
    if (result == all_arrived) result = collect_table(table_header);
    if (result.starts_with(timed_out)) result += timeout_hints_of_root();
    // A rank that has the result may start another rendezvous at once, and must not find this store.
    server_.stop_listening();
    const Deadline delivery{2 * store_reply_timeout};
    store_.until(delivery).set(key("result"), result);
    flush();
    store_ = {};
    server_.wait_for_disconnects(delivery);
    return result;
  }

  /// The result of a round in which all ranks have arrived.
  [[gnu::cold]] std::string collect_table(std::string_view table_header) {
    std::string table{table_header};
    bool is_authentic = true;
    for (int rank = 0; rank < job_.size; ++rank) {
      request_peers_ahead(store_, &StoreClient::begin_get, rank);
      const auto peer = key_.key.unseal(identity_.peer_context(rank), store_.finish_get());
      is_authentic = is_authentic && peer;
      if (peer) table += *peer;
    }
    if (is_authentic) return text({all_arrived, key_.key.seal(identity_.table_context(), table)});
    return text({died, "the store at ", job_.master.label(),
                 " has closed, or a process without the job's key has written to it"});
  }

  /// What only rank 0 knows of why ranks may be missing.
  [[gnu::cold]] std::string timeout_hints_of_root() {
    std::string hints;
    if (server_.has_seen_wrong_key())
      append(hints, {"\n  a process with another key was turned away", key_.advice(job_)});
    if (job_.one_machine == true && !job_.master.is_unix && !job_.uses_agent_store &&
        !job_.kept_to_loopback) {
      append(hints,
             {"\n  rank 0 listened on loopback only (", store_endpoint(job_).host,
              "), which no other machine can reach; for a job on several, ",
              job_.master.is_loopback() ? text({"set its ", job_.address_source, " to its machine's name"})
                                        : "have the launcher start ranks on each"});
    }
    return hints;
  }

  /// Returns the key's value. At the deadline it reports a timeout, and waits a little for that result.
  [[gnu::cold]] std::string wait_for(const char* name) {
    std::string timeout_message;
    store_.begin_wait(key(name));
    if (!store_.socket().wait_for(POLLIN, deadline_)) timeout_message = report_timeout();
    // A long peer table can take a while to reach thousands of ranks.
    store_.until(timeout_message.empty() ? request_deadline() : Deadline{Milliseconds{1000}});
    std::string value = store_.finish_wait(key(name));
    store_.until(request_deadline());
    if (store_.is_open()) return value;
    if (store_.status() == StoreClient::Status::timed_out || !timeout_message.empty())
      fail(ErrorKind::timeout, {timeout_message.empty() ? report_timeout() : timeout_message});
    fail(ErrorKind::peer, {job_.uses_agent_store ? "torchrun's agent" : "rank 0",
                           " left before all ranks had met at ", job_.master.label()});
  }

  /// Sets the decision to a timeout, unless there is one already. Returns the message, which names the
  /// missing ranks. It takes a connection of its own, since the first is blocked in a wait.
  [[nodiscard, gnu::cold]] std::string report_timeout() const {
    StoreClient store = try_connect_to_store(job_, key_.key, Deadline{Milliseconds{1000}});
    std::vector<int> missing;
    // Nobody arrives before rank 0 has begun the round.
    const bool has_begun = store.has(key("identity"));
    for (int rank = 0; has_begun && rank < job_.size; ++rank) {
      request_peers_ahead(store, &StoreClient::begin_has, rank);
      if (!store.finish_has() && store.is_open() && rank != 0) missing.push_back(rank);
    }
    std::string message =
        text({missing.size() > 1 ? "ranks " : "rank ", missing.empty() ? "0" : list_ranks(missing), " of ",
              job_.size, missing.empty() ? " did not answer at " : " did not join at ", job_.master.label(),
              " within ", to_text(job_.timeout), address_hint(job_)});
    if (store.has(key("rejected")))
      append(message, {"\n  a process was turned away: ", store.get(key("rejected"))});
    // A round that has not begun may become the first of the job's next attempt.
    if (has_begun) set_once(store, "decision", text({timed_out, message}));
    return message;
  }

  /// Sends the requests for the ranks' PeerInfo in batches, since each round trip costs the store a poll of
  /// all its clients. `next` is the rank whose reply is read next.
  [[gnu::cold]] void request_peers_ahead(StoreClient& store, void (StoreClient::*request)(std::string_view),
                                         int next) const {
    constexpr int batch = 256;
    if (next % batch != 0) return;
    store.until(Deadline{store_reply_timeout});
    for (int rank = next; rank < std::min(next + batch, job_.size); ++rank)
      (store.*request)(key("peer", rank));
  }

  /// Sets a key, unless it has a value.
  [[gnu::cold]] void set_once(StoreClient& store, const char* name, std::string_view value) const {
    // Some of torchrun's stores wake those who wait only on a plain set.
    store.set(key(name), store.set_if_absent(key(name), value));
  }

  /// A `set` has no reply, so a later request's shows that the store has it.
  [[gnu::cold]] void flush() { store_.has(key("identity")); }

  /// For requests to a store that is known to be running, however busy.
  [[nodiscard, gnu::cold]] Deadline request_deadline() const {
    return Deadline{std::max(job_.timeout, store_reply_timeout)};
  }

  [[nodiscard, gnu::cold]] std::string key(const char* name, int rank = 0) const {
    if (!job_.uses_agent_store) return text({name, "/", rank});
    return text(
        {"tutti/", env_string("TORCHELASTIC_RUN_ID").value_or(""), "/", round_, "/", name, "/", rank});
  }

  [[noreturn]] void fail(ErrorKind kind, TextParts reason) const {
    fail_rendezvous(job_, site_, kind, reason);
  }

  const JobConfig& job_;
  Site site_;
  JobKey key_;
  Deadline deadline_;
  JobIdentity identity_;  // of the round that this rank has joined
  std::int64_t round_ = 0;
  std::string root_host_;
  StoreServer server_;
  StoreClient store_;
};

/// Exchanges `own` and rank 0's `root_payload` among all ranks of the job, and with nobody else. It fills in
/// the machine, the nonce, the process and the host of `own`.
[[gnu::cold]] inline RendezvousResult run_rendezvous(const JobConfig& job, PeerInfo own,
                                                     std::string_view root_payload, const Site& site) {
  char host_name[256]{};
  ::gethostname(host_name, sizeof host_name - 1);
  own.machine = std::hash<std::string_view>{}(host_name);
  own.nonce = random_u64();
  own.process = ::getpid();
  std::string peer_table;
  put(peer_table, random_u64());
  put_string(peer_table, root_payload);
  std::string root_host = "127.0.0.1";
  if (job.size == 1) {
    put(peer_table, own);
  } else if (job.exchange != nullptr) {
    peer_table = job.exchange->exchange(job, own, peer_table, site);
  } else {
    Rendezvous rendezvous{job, site};
    peer_table = rendezvous.exchange(own, peer_table);
    if (job.one_machine != true) root_host = rendezvous.root_host();
  }

  RendezvousResult result{
      {.name = job.name, .rank = job.rank, .size = job.size, .timeout = job.timeout}, {}, {}};
  if (!result.read(peer_table) || result.peers[to_size(job.rank)].nonce != own.nonce)
    fail_rendezvous(job, site, ErrorKind::backend,
                    {"the store sent a list of ranks that rank 0 did not make for this rendezvous"});
  for (PeerInfo& peer : result.peers) {
    if (peer.host[0] == '\0') root_host.copy(peer.host, sizeof peer.host - 1);
  }
  return result;
}

}  // namespace tutti::detail
