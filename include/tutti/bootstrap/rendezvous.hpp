#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <sys/resource.h>

#include <tutti/bootstrap/job_config.hpp>
#include <tutti/bootstrap/peer_info.hpp>
#include <tutti/bootstrap/store_client.hpp>
#include <tutti/bootstrap/store_server.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail {

/// Brings the ranks of a job together at a store that rank 0 hosts for as long as that takes.
///
/// Each hands in its card. The outcome is settled by whichever comes first: the last rank's arrival, a
/// rank's timeout, or a rank's death. Rank 0 waits for it, and the others for rank 0's announcement.
///
/// Under torchrun the agent hosts the store, which outlives meetings and restarts, and whose agents need not
/// agree on how many restarts there were. So rank 0 numbers each meeting as a round with keys of its own, and
/// voids the round before. The others start in the latest round, and move on if it turns out to be an old
/// one.
class Rendezvous {
 public:
  Rendezvous(const JobConfig& job, const Site& site)
      : job_{job}, site_{site}, deadline_{job.timeout}, server_{job.token} {}

  /// Hands in `card`, and on rank 0 `root payload`, and waits for everyone else's.
  [[gnu::cold]] RendezvousResult meet(PeerInfo card, std::string_view root_payload) {
    char host_name[256]{};
    ::gethostname(host_name, sizeof host_name - 1);
    card.machine = std::hash<std::string_view>{}(host_name);
    card.process = ::getpid();
    std::string peer_table;
    put(peer_table, random_u64());
    put_string(peer_table, root_payload);
    if (job_.size == 1) {
      put(peer_table, card);
    } else {
      enter(card);
      peer_table = take_part(card, peer_table);
      if (peer_table.starts_with(timed_out) || peer_table.starts_with(died))
        fail(peer_table.starts_with(died) ? ErrorKind::peer : ErrorKind::timeout, {peer_table.c_str() + 1});
      peer_table.erase(0, 1);
    }

    RendezvousResult rendezvous{
        {.name = job_.name, .rank = job_.rank, .size = job_.size, .timeout = job_.timeout}, {}, {}};
    if (!rendezvous.read(peer_table))
      fail(ErrorKind::backend, {"the store at ", job_.master.label(), " sent a broken list of ranks"});
    for (PeerInfo& other : rendezvous.peers) {
      if (other.host[0] == '\0') home_.copy(other.host, sizeof other.host - 1);
    }
    return rendezvous;
  }

 private:
  using Status = StoreClient::Status;
  // How an outcome starts. The peer table follows, or the message.
  static constexpr std::string_view all_met = "+";
  static constexpr std::string_view timed_out = "-";
  static constexpr std::string_view died = "!";
  static constexpr std::string_view voided = "x";
  /// How long a store that is there may take to answer.
  static constexpr Milliseconds answer_patience{5000};

  [[gnu::cold]] void enter(PeerInfo& card) {
    if (const char* error = Addresses{job_.master}.error(); error != nullptr && job_.one_machine == true) {
      fail(ErrorKind::argument,
           {job_.address_source, " ", in_quotes(job_.master.host), " does not resolve: ", error});
    }
    if (job_.rank == 0 && !job_.agent_hosts) host_store();
    store_ = connect();
    store_.until(lenient());
    if (job_.one_machine == true) return;
    const Endpoint own = SocketAddress::local_of(store_.socket()).numeric();
    if (!own.is_loopback()) own.host.copy(card.host, sizeof card.host - 1);
    home_ = SocketAddress::peer_of(store_.socket()).numeric().host;
  }

  /// Returns the announcement.
  [[gnu::cold]] std::string take_part(const PeerInfo& card, std::string_view preamble) {
    if (job_.agent_hosts) find_round();
    for (;; ++round_) {
      if (!claim_rank()) continue;
      hand_in(card);
      std::string announcement = job_.rank == 0 ? lead(preamble) : await("announcement");
      if (announcement != voided) return announcement;
    }
  }

  [[gnu::cold]] void find_round() {
    const std::string rounds = key("rounds");
    if (job_.rank != 0) {
      round_ = std::max<std::int64_t>(store_.increment(rounds, 0), 1);
      return;
    }
    round_ = store_.increment(rounds) - 1;
    for (const char* name : {"size", "announcement"}) settle(store_, name, voided);
    ++round_;
  }

  [[gnu::cold]] void hand_in(const PeerInfo& card) {
    // torchrun ends the job itself when a rank dies.
    if (!job_.agent_hosts) {
      store_.leave_will(key("outcome"),
                        text({died, "rank ", job_.rank, " of ", job_.size, " (process ", card.process,
                              ") died while it waited for the others at ", job_.master.label()}));
    }
    store_.set(key("card", job_.rank), bytes_of(card));
    if (store_.increment(key("arrivals")) == job_.size) settle(store_, "outcome", all_met);
  }

  /// A one-machine job meets on loopback, whatever name it has for the machine.
  [[gnu::cold]] [[nodiscard]] Endpoint meeting_point() const {
    const Endpoint& master = job_.master;
    if (master.named || job_.agent_hosts || (master.is_loopback() && master.host != "localhost"))
      return master;
    return job_.one_machine == true ? Endpoint{"127.0.0.1", master.port} : master;
  }

  [[gnu::cold]] void host_store() {
    // One descriptor for each rank can be more than the usual soft limit.
    rlimit files{};
    if (::getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < to_size(job_.size) + 512) {
      files.rlim_cur = std::min<rlim_t>(files.rlim_max, to_size(job_.size) + 1024);
      ::setrlimit(RLIMIT_NOFILE, &files);
      if (constexpr std::size_t spare = 16; files.rlim_max < to_size(job_.size) + spare) {
        fail(ErrorKind::backend,
             {"rank 0 needs ", to_size(job_.size) + spare, " open files to meet ", job_.size,
              " ranks, but its hard limit is ", files.rlim_max, "; raise it (ulimit -Hn)"});
      }
    }
    // Across machines it listens everywhere, as rank 0's own name often resolves to loopback.
    const Endpoint at = job_.one_machine == true ? meeting_point() : Endpoint{"::", job_.master.port};
    Descriptor listener = listen_at(at);
    if (!listener && errno == EADDRINUSE) {
      fail(ErrorKind::argument,
           {at.named ? at.label() : text({job_.port_source, " ", at.port}),
            " is taken, by another program or by a second process whose ", job_.rank_source, " is 0"});
    }
    if (!listener) raise_errno({"listen on ", at.label()});
    server_.start(std::move(listener));
  }

  [[gnu::cold]] StoreClient try_connect(const Deadline& deadline) const {
    StoreClient store{meeting_point(), deadline};
    if (!job_.agent_hosts) {
      store.begin_auth(job_.token);
      store.until(deadline.or_after(answer_patience)).finish_auth();
    }
    store.until(Deadline{answer_patience});
    return store;
  }

  /// Tries until the store is there, as ranks start in any order.
  [[gnu::cold]] StoreClient connect() const {
    int hang_ups = 0;
    for (Backoff backoff{Milliseconds{100}};; backoff.pause()) {
      StoreClient store = try_connect(deadline_);
      if (store.is_open()) return store;
      if (store.status() == Status::wrong_token) {
        fail(ErrorKind::argument,
             {"the job at ", job_.master.label(), " has another ", job_.token_source, " than this rank"});
      }
      // A store that is closing hangs up too, but only once.
      hang_ups = store.status() == Status::closed ? hang_ups + 1 : 0;
      if (store.status() == Status::foreign || hang_ups > 30 ||
          (store.socket() && store.status() == Status::timed_out && !deadline_.passed())) {
        fail(ErrorKind::argument, {"what listens at ", job_.master.label(),
                                   " is not a tutti job; choose another ", job_.port_source});
      }
      if (deadline_.passed()) {
        const char* error = Addresses{meeting_point()}.error();
        fail(ErrorKind::timeout,
             {"rank 0 did not answer at ", job_.master.label(), " within ", to_text(job_.timeout),
              error == nullptr ? "" : text({"; ", job_.address_source, " does not resolve: ", error}),
              loopback_warning()});
      }
    }
  }

  /// False if this round is an old one.
  [[gnu::cold]] bool claim_rank() {
    const std::string size = text({job_.size});
    if (job_.rank == 0) store_.set(key("size"), size);
    const std::string agreed_size = await("size");
    if (agreed_size != size)
      return turn_away(
          {job_.size_source, " is ", size, " on rank ", job_.rank, ", but ", agreed_size, " on rank 0"});
    if (store_.increment(key("claims", job_.rank)) > 1)
      return turn_away({"two processes have ", job_.rank_source, " ", job_.rank});
    return !job_.agent_hosts || !store_.has(key("announcement"));
  }

  /// The round goes on without this process, which may be another job's. If it then times out, it says why.
  [[gnu::cold]] bool turn_away(TextParts reason) {
    store_.set(key("turned away"), text(reason));
    store_.has(key("turned away"));
    if (!job_.agent_hosts) fail(ErrorKind::argument, reason);
    return false;
  }

  /// Sets a key, unless it has a value.
  [[gnu::cold]] void settle(StoreClient& store, const char* name, std::string_view value) const {
    // Some of torchrun's stores wake those who wait only on a plain set.
    store.set(key(name), store.propose(key(name), value));
  }

  /// Announces the outcome. If all have met, that is `preamble` and their cards.
  [[gnu::cold]] std::string lead(std::string_view preamble) {
    std::string announcement = await("outcome");
    if (announcement == all_met) {
      announcement += preamble;
      for (int rank = 0; rank < job_.size; ++rank) {
        ask_ahead(store_, &StoreClient::begin_get, rank);
        announcement += store_.finish_get();
      }
    }
    // A rank that has heard may start another meeting at once, and must not find this store.
    server_.stop_listening();
    const Deadline parting{2 * answer_patience};
    store_.until(parting).set(key("announcement"), announcement);
    store_.has(key("announcement"));
    store_ = {};
    server_.see_off(parting);
    return announcement;
  }

  /// Asks after many cards at a time, because each turn of the store costs it a look at all of its clients.
  [[gnu::cold]] void ask_ahead(StoreClient& store, void (StoreClient::*ask)(std::string_view),
                               int next) const {
    constexpr int at_once = 256;
    if (next % at_once != 0) return;
    store.until(Deadline{answer_patience});
    for (int rank = next; rank < std::min(next + at_once, job_.size); ++rank) (store.*ask)(key("card", rank));
  }

  /// Waits for a key. At the deadline it tells the others who is missing, and listens a little longer.
  [[gnu::cold]] std::string await(const char* name) {
    std::string complaint;
    store_.begin_wait(key(name));
    if (!store_.socket().wait_for(POLLIN, deadline_)) complaint = give_up();
    // A long peer table can take a while to reach thousands of ranks.
    store_.until(complaint.empty() ? lenient() : Deadline{Milliseconds{1000}});
    std::string value = store_.finish_wait(key(name));
    store_.until(lenient());
    if (store_.is_open()) return value;
    if (store_.status() == Status::timed_out || !complaint.empty())
      fail(ErrorKind::timeout, {complaint.empty() ? give_up() : complaint});
    fail(ErrorKind::peer, {job_.agent_hosts ? "torchrun's agent" : "rank 0",
                           " left before all ranks had met at ", job_.master.label()});
  }

  /// Settles the outcome as a timeout, unless it is too late. Returns who is missing.
  [[gnu::cold]] [[nodiscard]] std::string give_up() const {
    StoreClient store = try_connect(Deadline{Milliseconds{1000}});
    std::vector<int> absent;
    // Nobody hands in a card before rank 0 has come.
    const bool is_led = store.has(key("size"));
    for (int rank = 0; is_led && rank < job_.size; ++rank) {
      ask_ahead(store, &StoreClient::begin_has, rank);
      if (!store.finish_has() && store.is_open() && rank != 0) absent.push_back(rank);
    }
    std::string message =
        text({absent.size() > 1 ? "ranks " : "rank ", absent.empty() ? "0" : list_ranks(absent), " of ",
              job_.size, absent.empty() ? " did not answer at " : " did not join at ", job_.master.label(),
              " within ", to_text(job_.timeout), loopback_warning()});
    if (store.has(key("turned away")))
      append(message, {"\n  a process was turned away: ", store.get(key("turned away"))});
    // A round that has not begun may become the first of the job's next attempt.
    if (is_led) settle(store, "outcome", text({timed_out, message}));
    return message;
  }

  [[gnu::cold]] [[nodiscard]] std::string loopback_warning() const {
    if (!job_.kept_to_loopback) return {};
    return text({"\n  ", job_.address_source, " is a loopback address, which no other machine can reach; ",
                 "give all machines the name or address of rank 0's"});
  }

  /// For requests to a store that is known to be there, however busy.
  [[nodiscard]] Deadline lenient() const { return Deadline{std::max(job_.timeout, answer_patience)}; }

  [[noreturn, gnu::cold]] void fail(ErrorKind fault, TextParts reason) const {
    raise(fault,
          {text(reason), "\n  in init at ", file_of(site_), ":", site_.line(), ", on rank ", job_.rank});
  }

  [[gnu::cold]] [[nodiscard]] std::string key(const char* name, int rank = 0) const {
    if (!job_.agent_hosts) return text({name, "/", rank});
    return text(
        {"tutti/", env_string("TORCHELASTIC_RUN_ID").value_or(""), "/", round_, "/", name, "/", rank});
  }

  const JobConfig& job_;
  Site site_;
  Deadline deadline_;
  std::int64_t round_ = 0;
  std::string home_ = "127.0.0.1";  // the address at which this rank reaches rank 0's machine
  StoreServer server_;
  StoreClient store_;
};

/// Exchanges `own` and rank 0's `root_payload` among all ranks of the job.
inline RendezvousResult run_rendezvous(const JobConfig& job, const PeerInfo& own,
                                       std::string_view root_payload, const Site& site) {
  return Rendezvous{job, site}.meet(own, root_payload);
}

}  // namespace tutti::detail
