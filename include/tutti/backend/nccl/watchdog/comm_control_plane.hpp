#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/watchdog/control_plane.hpp>

namespace tutti::detail::nccl {

/// One communicator's requests, between its ranks. With no control plane, it must not be asked to send any.
class CommControlPlane {
 public:
  /// Runs on the server's thread. It must not block, or make a request.
  using Handler = std::function<std::string(int sender, ByteReader body)>;

  CommControlPlane(std::shared_ptr<ControlPlane> plane, const CommInfo& info)
      : plane_{std::move(plane)}, info_{info} {}
  CommControlPlane(const CommControlPlane&) = delete;
  CommControlPlane& operator=(const CommControlPlane&) = delete;

  explicit operator bool() const { return plane_ != nullptr; }
  [[nodiscard]] const std::shared_ptr<ControlPlane>& plane() const { return plane_; }
  [[nodiscard]] const PeerInfo& peer(int rank) const { return plane_->peers[to_size(world_rank(rank))]; }

  /// Comes before `open`.
  void serve(Topic topic, Handler handler) { handlers_[topic] = std::move(handler); }

  void open() {
    if (!plane_) return;
    plane_->attach(info_.id, [this](const RequestHeader& header, std::string_view body) {
      const auto handler = handlers_.find(header.topic);
      return handler != handlers_.end() && info_.has(header.sender)
                 ? handler->second(header.sender, ByteReader{body})
                 : std::string{};
    });
  }

  /// Must come before the handlers' objects end.
  void close() {
    if (plane_) plane_->detach(info_.id);
  }

  /// For a rank that is asked often.
  [[nodiscard]] Reply call(int rank, Topic topic, std::string_view body = {}) const {
    return plane_->call(world_rank(rank), header(topic), body);
  }

  /// The same without keeping a connection.
  Reply call_once(int rank, Topic topic, std::string_view body = {}) const {
    return plane_->call_once(world_rank(rank), header(topic), body);
  }

  [[nodiscard]] bool post(int rank, Topic topic, std::string_view body) const {
    return plane_->post(world_rank(rank), header(topic), body);
  }

  /// Returns once this rank's server has handled the requests that reached it earlier. The first reply can
  /// precede those of its round of polling; the second cannot.
  void handle_earlier_requests() const {
    for (int round = 0; round < 2; ++round) call_once(info_.rank, Topic::has_finished);
  }

  void call_others(Topic topic, std::string_view body) const {
    std::vector<int> others = info_.world_ranks;
    others.erase(others.begin() + info_.rank);
    plane_->call_all(others, header(topic), body);
  }

 private:
  [[nodiscard]] int world_rank(int rank) const { return info_.world_ranks[to_size(rank)]; }
  [[nodiscard]] RequestHeader header(Topic topic) const { return {info_.id, topic, info_.rank}; }

  std::shared_ptr<ControlPlane> plane_;
  const CommInfo& info_;
  std::map<Topic, Handler> handlers_;
};

}  // namespace tutti::detail::nccl
