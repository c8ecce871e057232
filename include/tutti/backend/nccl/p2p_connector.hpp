#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/comm_handle.hpp>
#include <tutti/backend/nccl/enqueue.hpp>
#include <tutti/backend/nccl/watchdog/comm_control_plane.hpp>

// NCCL connects two ranks at their first transfer, in a handshake that blocks both hosts and covers every new
// peer and direction of the launch. Launches that do not mirror each other hang, or read each other's
// handshake wrongly. So tutti connects pair by pair, before the launch.
//
// A rank sends a request to each peer that it needs, and waits. A peer answers from any of tutti's waits,
// with a proposal. The rank accepts one at a time, and the two are then partners until they have connected:
//   - directly, by their own launches, if those can be interrupted, each needs only the other and their
//     directions mirror;
//   - else by a grouped send and receive in a stream capture whose graph is discarded. NCCL connects and no
//     kernel runs, so this takes no place in either rank's order of calls.
namespace tutti::detail::nccl {

class P2pConnector {
 public:
  /// A set of these two bits.
  using Directions = std::uint8_t;
  static constexpr Directions sending = 1;
  static constexpr Directions receiving = 2;

  /// `scratch` is two bytes on the device, which are never touched.
  P2pConnector(const CommInfo& info, CommControlPlane& control, CommHandle& handle, std::byte* scratch)
      : info_{info}, control_{control}, handle_{handle}, scratch_{scratch}, connected_(to_size(info.size)) {
    // With no control plane there is no one to agree with, and NCCL's own rule holds.
    if (!control) assume_all_connected();
    connected_[to_size(info.rank)] = both;
    control.serve(Topic::connect_request, [this](int peer, ByteReader body) {
      const std::lock_guard lock{mutex_};
      requests_[peer] = body.take<ConnectRequest>();
      set_has_work(true);
      return std::string{};
    });
    control.serve(Topic::connect_proposal, [this](int peer, ByteReader body) {
      const std::lock_guard lock{mutex_};
      if (!partner_ && wanted_.contains(peer)) partner_ = Partner{peer, body.take<bool>(), true};
      return std::string{partner_ && partner_->rank == peer && partner_->has_agreed ? accepted : ""};
    });
  }
  P2pConnector(const P2pConnector&) = delete;
  P2pConnector& operator=(const P2pConnector&) = delete;
  ~P2pConnector() { set_has_work(false); }

  /// Whether any in this process needs `advance`.
  static bool any_has_work() { return with_work() != 0; }

  /// Whether a call needs a connection first. If it can be interrupted, NCCL connects for a collective.
  [[nodiscard]] TUTTI_FORCE_INLINE bool lacks(const Op& op) const {
    if (is_transfer(op.kind)) return lacks(op.root, direction_of(op));
    for (int peer = 0; !can_interrupt && is_made_of_transfers(op) && peer < info_.size; ++peer) {
      if (lacks(peer, directions_with(peer, op))) return true;
    }
    return false;
  }

  /// After a call in which NCCL connects all pairs itself.
  void assume_all_connected() {
    if (std::exchange(are_all_connected_, true)) return;
    for (auto& directions : connected_) directions = both;
  }

  /// Notes a call of the next launch. `advance` must then be called until `is_ready`.
  void want(const Op& op) {
    const std::lock_guard lock{mutex_};
    if (!lacks(op)) return;
    if (is_transfer(op.kind)) return want(op.root, direction_of(op));
    for (int peer = 0; peer < info_.size; ++peer) want(peer, directions_with(peer, op));
  }

  /// `alone` says that NCCL will connect nothing else in that launch.
  void begin(bool alone) {
    const std::lock_guard lock{mutex_};
    for (auto& [peer, request] : wanted_) {
      request.alone = can_interrupt && alone && wanted_.size() == 1;
      unsent_.push_back(peer);
    }
    set_has_work(true);
  }

  [[nodiscard]] bool is_ready() const {
    const std::lock_guard lock{mutex_};
    return wanted_.empty();
  }

  [[nodiscard]] std::vector<int> awaited_peers() const {
    const std::lock_guard lock{mutex_};
    std::vector<int> peers;
    for (const auto& [peer, request] : wanted_) peers.push_back(peer);
    return peers;
  }

  /// Takes the next step. Any thread that waits in tutti calls it, and goes on calling while the result is
  /// ncclInProgress, so that no capture outlasts a call of the user's.
  ncclResult_t advance() {
    if (!has_work_) return ncclSuccess;
    const std::unique_lock advancing{advancing_, std::try_to_lock};
    if (!advancing) return ncclSuccess;
    std::unique_lock lock{mutex_};
    send_requests(lock);
    if (!partner_) choose_partner();
    if (partner_ && !partner_->has_agreed) propose(lock);
    const ncclResult_t result = partner_ ? connect() : ncclSuccess;
    set_has_work(partner_ || !wanted_.empty() || !requests_.empty());
    return result;
  }

  /// The communicator has failed.
  void cancel() {
    const std::lock_guard advancing{advancing_};
    handle_lock_.reset();
  }

 private:
  static constexpr Directions both = sending | receiving;
  static constexpr const char* accepted = "yes";

  struct ConnectRequest {
    Directions directions = 0;
    bool alone = false;
  };

  struct Partner {
    int rank;
    bool direct;
    bool has_agreed;
  };

  TUTTI_FORCE_INLINE static Directions direction_of(const Op& op) {
    return op.kind == Kind::send ? sending : receiving;
  }
  static Directions mirrored(Directions directions) { return directions == both ? both : directions ^ both; }

  TUTTI_FORCE_INLINE static bool is_made_of_transfers(const Op& op) {
    return (op.kind == Kind::gather || op.kind == Kind::scatter || op.kind == Kind::all_to_all) &&
           (op.in.bytes != 0 || op.out.bytes != 0);
  }

  /// For such a collective.
  [[nodiscard]] TUTTI_FORCE_INLINE Directions directions_with(int peer, const Op& op) const {
    if (op.kind == Kind::all_to_all) return both;
    const Directions of_root = op.kind == Kind::gather ? receiving : sending;
    if (info_.rank == op.root) return of_root;
    return peer == op.root ? mirrored(of_root) : Directions{0};
  }

  [[nodiscard]] bool lacks(int peer, Directions directions) const {
    return (directions & ~connected_[to_size(peer)].load(std::memory_order_relaxed)) != 0;
  }

  void want(int peer, Directions directions) {
    if (lacks(peer, directions)) wanted_[peer].directions |= directions;
  }

  [[gnu::visibility("default")]] static std::atomic<int>& with_work() {
    static constinit std::atomic<int> connectors{0};
    return connectors;
  }

  void set_has_work(bool has_work) {
    if (has_work_.exchange(has_work) != has_work) with_work() += has_work ? 1 : -1;
  }

  void send_requests(std::unique_lock<std::mutex>& lock) {
    for (const int peer : std::exchange(unsent_, {})) {
      if (!wanted_.contains(peer)) continue;
      const ConnectRequest request = wanted_.at(peer);
      lock.unlock();
      const bool arrived = control_.call_once(peer, Topic::connect_request, bytes_of(request)).answered();
      lock.lock();
      if (!arrived) unsent_.push_back(peer);
    }
  }

  /// Of two ranks that need each other, the lower proposes. Peers take turns, since one may be busy for long.
  void choose_partner() {
    if (handle_.get() == nullptr) return;  // a peer has come out of init or split before this rank
    std::erase_if(requests_, [this](const auto& entry) {
      return (mirrored(entry.second.directions) & ~connected_[to_size(entry.first)]) == 0;
    });
    for (std::size_t tried = 0; tried < requests_.size(); ++tried) {
      const auto next = requests_.upper_bound(last_chosen_);
      const auto& [peer, request] = next != requests_.end() ? *next : *requests_.begin();
      last_chosen_ = peer;
      const auto own = wanted_.find(peer);
      if (own != wanted_.end() && peer < info_.rank) continue;
      // The lock comes first, since the thread that has it may be waiting for this very peer.
      handle_lock_ = handle_.try_lock();
      if (!handle_lock_) return;
      const bool direct = own != wanted_.end() && own->second.alone && request.alone &&
                          own->second.directions == mirrored(request.directions);
      partner_ = Partner{peer, direct, false};
      return;
    }
  }

  /// A peer that does not answer may have accepted, so it is asked again.
  void propose(std::unique_lock<std::mutex>& lock) {
    const Partner partner = *partner_;
    lock.unlock();
    const Reply reply = control_.call_once(partner.rank, Topic::connect_proposal, bytes_of(partner.direct));
    lock.lock();
    partner_->has_agreed = reply.bytes == accepted;
    if (partner_->has_agreed || reply.status == Reply::Status::silent) return;
    if (reply.is_absent()) requests_.erase(partner.rank);
    partner_.reset();
    handle_lock_.reset();
  }

  ncclResult_t connect() {
    const int peer = partner_->rank;
    if (!partner_->has_agreed) return ncclInProgress;
    if (!partner_->direct) {
      if (!handshake_ && !handle_lock_) handle_lock_ = handle_.try_lock();
      if (!handshake_ && handle_lock_) {
        if (handle_.get() == nullptr) return ncclInvalidUsage;
        handshake_ = handle_.detach(std::move(handle_lock_),
                                    [&handle = handle_, peer, scratch = scratch_](ncclComm_t comm) {
                                      return connect_in_capture(handle, comm, peer, scratch);
                                    });
      }
      if (!handshake_ || !handshake_->done()) return ncclInProgress;
      if (handshake_->result() != ncclSuccess) return static_cast<ncclResult_t>(handshake_->result());
    }
    connected_[to_size(peer)] |= partner_->direct ? wanted_.at(peer).directions : both;
    wanted_.erase(peer);
    partner_.reset();
    handshake_.reset();
    handle_lock_.reset();
    return ncclSuccess;
  }

  static ncclResult_t connect_in_capture(CommHandle& handle, ncclComm_t comm, int peer, std::byte* scratch) {
    cudaStream_t stream = nullptr;
    if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) != cudaSuccess)
      return ncclUnhandledCudaError;
    const OwnedStream owner{stream, CudaDeleter{handle.device()}};
    if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) != cudaSuccess)
      return ncclUnhandledCudaError;
    const ncclResult_t result = handle.complete(comm, send_recv_byte(comm, peer, scratch, stream));
    cudaGraph_t graph = nullptr;
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    return result == ncclInProgress ? ncclInvalidUsage : result;
  }

  const CommInfo& info_;
  const CommControlPlane& control_;
  CommHandle& handle_;
  std::byte* scratch_;
  std::vector<std::atomic<Directions>> connected_;  // by rank
  bool are_all_connected_ = false;
  std::atomic<bool> has_work_{false};

  mutable std::mutex mutex_;
  std::map<int, ConnectRequest> wanted_;
  std::vector<int> unsent_;
  std::map<int, ConnectRequest> requests_;
  std::optional<Partner> partner_;

  std::mutex advancing_;  // guards the rest
  int last_chosen_ = -1;
  CommHandle::Lock handle_lock_;
  std::unique_ptr<DetachedCall> handshake_;
};

}  // namespace tutti::detail::nccl
