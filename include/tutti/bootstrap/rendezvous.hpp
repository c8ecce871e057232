#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/bootstrap/job_config.hpp>
#include <tutti/bootstrap/peer_info.hpp>
#include <tutti/bootstrap/rendezvous_store.hpp>
#include <tutti/bootstrap/store_server.hpp>
#include <tutti/os/random.hpp>

// The rendezvous gives every rank of a job the peer table: a random id for the communicator, the root payload
// (bytes from rank 0, such as NCCL's unique id) and each rank's PeerInfo. It runs through a store, which rank
// 0 hosts until it is over.
//
// Each rank checks its size against rank 0's, claims its rank, stores its PeerInfo and counts itself as
// arrived. The key "decision" is set once, by whichever comes first: the last arrival, a rank's timeout, or a
// rank's death. Rank 0 waits for it, and sets "result" to the decision with the peer table or an error's
// message. The others wait for the result.
//
// Under torchrun its agent hosts the store, which outlives restarts, and agents need not agree on how many
// there were. So rank 0 numbers each rendezvous as a round with keys of its own, and cancels the round
// before. The others start in the latest round, and move on if it turns out to be an old one.
namespace tutti::detail {

/// One rank's side of a rendezvous of several.
class Rendezvous {
 public:
  Rendezvous(const JobConfig& job, const Site& site)
      : job_{job}, site_{site}, deadline_{job.timeout}, server_{job.token} {}

  /// Returns the peer table, which starts with rank 0's `table_header`.
  [[gnu::cold]] std::string exchange(PeerInfo own, std::string_view table_header) {
    connect(own);
    if (job_.uses_agent_store) find_round();
    for (;; ++round_) {
      if (!claim_rank()) continue;
      arrive(own);
      std::string result = job_.rank == 0 ? publish_result(table_header) : wait_for("result");
      if (result == cancelled) continue;
      if (result.starts_with(timed_out) || result.starts_with(died))
        fail(result.starts_with(died) ? ErrorKind::peer : ErrorKind::timeout, {result.c_str() + 1});
      result.erase(0, 1);
      return result;
    }
  }

  /// The address at which this rank reaches rank 0's machine.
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
    store_ = connect_to_store(job_, deadline_, site_);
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
    for (const char* name : {"size", "result"}) set_once(store_, name, cancelled);
    ++round_;
  }

  /// False if this round is an old one.
  [[gnu::cold]] bool claim_rank() {
    const std::string size = text({job_.size});
    if (job_.rank == 0) store_.set(key("size"), size);
    const std::string root_size = wait_for("size");
    if (root_size != size)
      return reject(
          {job_.size_source, " is ", size, " on rank ", job_.rank, ", but ", root_size, " on rank 0"});
    if (store_.increment(key("claims", job_.rank)) > 1)
      return reject({"two processes have ", job_.rank_source, " ", job_.rank});
    return !job_.uses_agent_store || !store_.has(key("result"));
  }

  /// The round goes on without this process, which may be another job's. If it then times out, it says why.
  bool reject(TextParts reason) {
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
    store_.set(key("peer", job_.rank), bytes_of(own));
    if (store_.increment(key("arrivals")) == job_.size) set_once(store_, "decision", all_arrived);
  }

  /// Rank 0's part. Returns the result.
  [[gnu::cold]] std::string publish_result(std::string_view table_header) {
    std::string result = wait_for("decision");
    if (result == all_arrived) {
      result += table_header;
      for (int rank = 0; rank < job_.size; ++rank) {
        request_peers_ahead(store_, &StoreClient::begin_get, rank);
        result += store_.finish_get();
      }
    }
    // A rank that has the result may start another rendezvous at once, and must not find this store.
    server_.stop_listening();
    const Deadline delivery{2 * store_reply_timeout};
    store_.until(delivery).set(key("result"), result);
    flush();
    store_ = {};
    server_.wait_for_disconnects(delivery);
    return result;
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
    StoreClient store = try_connect_to_store(job_, Deadline{Milliseconds{1000}});
    std::vector<int> missing;
    // Nobody arrives before rank 0 has begun the round.
    const bool has_begun = store.has(key("size"));
    for (int rank = 0; has_begun && rank < job_.size; ++rank) {
      request_peers_ahead(store, &StoreClient::begin_has, rank);
      if (!store.finish_has() && store.is_open() && rank != 0) missing.push_back(rank);
    }
    std::string message =
        text({missing.size() > 1 ? "ranks " : "rank ", missing.empty() ? "0" : list_ranks(missing), " of ",
              job_.size, missing.empty() ? " did not answer at " : " did not join at ", job_.master.label(),
              " within ", to_text(job_.timeout), loopback_warning(job_)});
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
  void set_once(StoreClient& store, const char* name, std::string_view value) const {
    // Some of torchrun's stores wake those who wait only on a plain set.
    store.set(key(name), store.set_if_absent(key(name), value));
  }

  /// A `set` has no reply, so a later request's shows that the store has it.
  void flush() { store_.has(key("size")); }

  /// For requests to a store that is known to be running, however busy.
  [[nodiscard]] Deadline request_deadline() const {
    return Deadline{std::max(job_.timeout, store_reply_timeout)};
  }

  [[nodiscard]] std::string key(const char* name, int rank = 0) const {
    if (!job_.uses_agent_store) return text({name, "/", rank});
    return text(
        {"tutti/", env_string("TORCHELASTIC_RUN_ID").value_or(""), "/", round_, "/", name, "/", rank});
  }

  [[noreturn]] void fail(ErrorKind kind, TextParts reason) const {
    fail_rendezvous(job_, site_, kind, reason);
  }

  const JobConfig& job_;
  Site site_;
  Deadline deadline_;
  std::int64_t round_ = 0;
  std::string root_host_ = "127.0.0.1";
  StoreServer server_;
  StoreClient store_;
};

/// Exchanges `own` and rank 0's `root_payload` among all ranks of the job. It fills in the machine, the
/// process and the host of `own`.
[[gnu::cold]] inline RendezvousResult run_rendezvous(const JobConfig& job, PeerInfo own,
                                                     std::string_view root_payload, const Site& site) {
  char host_name[256]{};
  ::gethostname(host_name, sizeof host_name - 1);
  own.machine = std::hash<std::string_view>{}(host_name);
  own.process = ::getpid();
  std::string peer_table;
  put(peer_table, random_u64());
  put_string(peer_table, root_payload);
  Rendezvous rendezvous{job, site};
  if (job.size == 1) {
    put(peer_table, own);
  } else {
    peer_table = rendezvous.exchange(own, peer_table);
  }

  RendezvousResult result{
      {.name = job.name, .rank = job.rank, .size = job.size, .timeout = job.timeout}, {}, {}};
  if (!result.read(peer_table))
    fail_rendezvous(job, site, ErrorKind::backend,
                    {"the store at ", job.master.label(), " sent a broken list of ranks"});
  for (PeerInfo& peer : result.peers) {
    if (peer.host[0] == '\0') rendezvous.root_host().copy(peer.host, sizeof peer.host - 1);
  }
  return result;
}

}  // namespace tutti::detail
