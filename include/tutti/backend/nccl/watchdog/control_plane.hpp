#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/watchdog/peer_connections.hpp>
#include <tutti/bootstrap/rendezvous.hpp>
#include <tutti/os/close_on_fork.hpp>
#include <tutti/os/random.hpp>

// NCCL tells a rank nothing about the others, so ranks also exchange requests over TCP. Each hosts a server
// for them. No rank is special, so any may die.
//
// Each server has a random key, which the job's ranks have from the peer table. A request is sent before the
// server has proved itself, so that a stopped rank gets it later. Since another program may have taken a dead
// rank's port, a request that holds a secret is sealed.
namespace tutti::detail::nccl {

/// What a request is about. Each has one handler on a communicator.
enum class Topic : std::uint32_t {
  failure,
  leave,
  last_calls,
  last_calls_of_successor,
  log_locator,
  collective_count,
  describe_collective,
  describe_transfer,
  pair_log,
  round_request,
  round_progress,
  round_report,
  connect_request,
  connect_proposal,
  blocked_launch,
  shrink_state,
  survivors,
  has_finished,
  has_stopped_kernels,
  destroy_ready,
  destroy_commit,
};

/// The survivors' message has NCCL's id.
constexpr bool holds_secret(Topic topic) { return topic == Topic::survivors; }

struct RequestHeader {
  std::uint64_t communicator;
  Topic topic;
  std::int32_t sender;  ///< its rank in that communicator
};

struct Reply {
  enum class Status {
    answered,
    unknown,  ///< the rank has not made the communicator yet, or has left it
    gone,     ///< its process has ended, or has left the job
    silent,   ///< it is stopped, slow or out of reach
  };

  Status status;
  std::string bytes{};

  [[nodiscard]] bool answered() const { return status == Status::answered; }
  [[nodiscard]] bool is_absent() const { return status == Status::unknown || status == Status::gone; }
};

/// This rank's server, and its connections to the others'. All communicators of a job share it, and any
/// thread may call it.
class ControlPlane final : StoreService {
 public:
  using Handler = std::function<std::string(const RequestHeader&, std::string_view body)>;

  /// How long one request may take. A rank that is slower is asked again.
  static constexpr Milliseconds request_timeout{300};

  /// Listens, and writes how to reach it into `own`.
  ControlPlane(bool one_machine, PeerInfo& own)
      : key_{bytes_of(own.store_secret = {random_u64(), random_u64()})},
        server_{key_, this, Admission::at_hello} {
    Descriptor listener = listen_at({one_machine ? "127.0.0.1" : "::", 0});
    if (!listener) raise_errno({"listen for the other ranks"});
    own.store_port = SocketAddress::local_of(listener).numeric().port;
    const int descriptor = listener.get();
    server_.start(std::move(listener));
    listener_.emplace(descriptor);
  }

  /// By world rank. It is set once, before the first request.
  std::vector<PeerInfo> peers;

  /// This rank's keys, which the others read through `connect_to`.
  StoreServer& store() { return server_; }

  void attach(std::uint64_t communicator, Handler handler) {
    const std::lock_guard lock{handlers_mutex_};
    for (const auto& [header, body] : unhandled_failures_) {
      if (header.communicator == communicator) handler(header, body);
    }
    handlers_[communicator] = std::move(handler);
    ++communicators_;
  }

  /// The handler is not running when this returns.
  void detach(std::uint64_t communicator) {
    const std::lock_guard lock{handlers_mutex_};
    if (handlers_.erase(communicator) != 0) --communicators_;
  }

  /// Whether a peer has lately reported a failure of a communicator that is not attached.
  [[nodiscard]] bool has_heard_of_failure(std::uint64_t communicator) {
    const std::lock_guard lock{handlers_mutex_};
    return std::ranges::any_of(
        unhandled_failures_, [&](const auto& failure) { return failure.first.communicator == communicator; });
  }

  /// A port that has refused once is not tried again: NCCL may listen on it next, and a stray connection
  /// hangs its proxy thread.
  [[nodiscard]] StoreClient connect_to(int world_rank) const {
    if (const std::lock_guard lock{refused_mutex_}; refused_.contains(world_rank)) return {};
    const PeerInfo& peer = peers[to_size(world_rank)];
    StoreClient client{{peer.host, peer.store_port}, Deadline{request_timeout}};
    if (client.status() == StoreClient::Status::refused) {
      const std::lock_guard lock{refused_mutex_};
      refused_.insert(world_rank);
    }
    client.begin_auth(key_of(world_rank));
    return client;
  }

  /// For a rank that is asked often, to which it keeps a connection. The request is not sent while that
  /// rank owes a reply.
  Reply call(int world_rank, const RequestHeader& header, std::string_view body) {
    const auto connection = keep_connection(world_rank);
    const auto lock = lock_if_ready(*connection, request_timeout);
    return lock ? call_over(*connection, world_rank, header, body) : Reply{Reply::Status::silent};
  }

  /// For any other rank. One that is stopped gets the request when it resumes.
  Reply call_once(int world_rank, const RequestHeader& header, std::string_view body) {
    if (const auto kept = connections_.find(world_rank)) {
      if (const auto lock = lock_if_ready(*kept, Milliseconds{0}))
        return call_over(*kept, world_rank, header, body);
    }
    PeerConnection temporary;
    return call_over(temporary, world_rank, header, body);
  }

  /// Sends a request and waits for no reply. False if it could not be sent.
  bool post(int world_rank, const RequestHeader& header, std::string_view body) {
    const auto connection = keep_connection(world_rank);
    const auto lock = lock_if_ready(*connection, request_timeout);
    if (!lock) return false;
    StoreClient& client = connection->client.until(Deadline{request_timeout});
    if (!client.is_open()) (client = connect_to(world_rank)).finish_auth();
    client.post(bytes_of(header), body_for(world_rank, header, body));
    return client.is_open();
  }

  /// Calls many ranks at a time, so that stopped ones do not delay the rest. Those get it when they resume.
  void call_all(std::span<const int> world_ranks, const RequestHeader& header, std::string_view body) const {
    constexpr std::size_t at_once = 128;
    std::vector<StoreClient> clients;
    for (const int rank : world_ranks) {
      clients.emplace_back(connect_to(rank)).begin_call(bytes_of(header), body_for(rank, header, body));
      if (rank != world_ranks.back() && clients.size() < at_once && has_free_descriptor()) continue;
      for (const Deadline deadline{request_timeout}; StoreClient & client : clients)
        client.until(deadline).finish_get();
      clients.clear();
    }
  }

 private:
  static constexpr char handled = '+';
  static constexpr std::size_t connections_per_communicator = 12;
  static constexpr std::size_t most_unhandled_failures = 64;

  [[nodiscard]] Key key_of(int world_rank) const {
    return Key{bytes_of(peers[to_size(world_rank)].store_secret)};
  }

  [[nodiscard]] std::string body_for(int world_rank, const RequestHeader& header,
                                     std::string_view body) const {
    return holds_secret(header.topic) ? key_of(world_rank).seal(bytes_of(header), body) : std::string{body};
  }

  std::string handle(std::string_view key, std::string_view body) override {
    const auto header = ByteReader{key}.take<RequestHeader>();
    std::optional<std::string> unsealed;
    if (holds_secret(header.topic)) {
      unsealed = key_.unseal(key, body);
      if (!unsealed) return "-";
      body = *unsealed;
    }
    const std::lock_guard lock{handlers_mutex_};
    if (const auto found = handlers_.find(header.communicator); found != handlers_.end())
      return handled + found->second(header, body);
    if (header.topic == Topic::failure) unhandled_failures_.emplace_back(header, body);
    if (unhandled_failures_.size() > most_unhandled_failures) unhandled_failures_.pop_front();
    return "-";
  }

  std::shared_ptr<PeerConnection> keep_connection(int world_rank) {
    return connections_.keep(world_rank, connections_per_communicator * communicators_);
  }

  /// No lock if, after `timeout`, another thread has the connection or a late reply is still to come.
  static std::unique_lock<std::timed_mutex> lock_if_ready(PeerConnection& connection, Milliseconds timeout) {
    const Deadline deadline{timeout};
    std::unique_lock lock{connection.in_use, std::defer_lock};
    while (!lock.try_lock_for(Milliseconds{deadline.milliseconds_left()}) && !deadline.passed()) {
    }
    if (lock && !connection.prepare(deadline)) lock.unlock();
    return lock;
  }

  Reply call_over(PeerConnection& connection, int world_rank, const RequestHeader& header,
                  std::string_view body) const {
    StoreClient& client = connection.client.until(Deadline{request_timeout});
    // A server under load may drop a connection, so only a second one shows that it has gone.
    for (int attempt = 0; attempt < 2; ++attempt) {
      if (!client.is_open()) client = connect_to(world_rank);
      client.begin_call(bytes_of(header), body_for(world_rank, header, body));
      const std::optional<std::string> bytes = connection.finish_call();
      if (!bytes || client.status() == StoreClient::Status::timed_out) return {Reply::Status::silent};
      if (!client.is_open()) continue;
      return bytes->starts_with(handled) ? Reply{Reply::Status::answered, bytes->substr(1)}
                                         : Reply{Reply::Status::unknown};
    }
    return {Reply::Status::gone};
  }

  std::mutex handlers_mutex_;
  std::map<std::uint64_t, Handler> handlers_;
  std::deque<std::pair<RequestHeader, std::string>>
      unhandled_failures_;  // of communicators not yet made here, or left
  std::atomic<std::size_t> communicators_{0};
  mutable std::mutex refused_mutex_;
  mutable std::set<int> refused_;
  PeerConnections connections_;
  Key key_;
  StoreServer server_;  // after what its thread uses
  std::optional<CloseOnFork> listener_;
};

}  // namespace tutti::detail::nccl
