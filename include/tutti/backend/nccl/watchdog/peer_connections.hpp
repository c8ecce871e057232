#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <tutti/bootstrap/store_client.hpp>

namespace tutti::detail::nccl {

/// A connection to a peer's server. It outlasts a late reply, since a new handshake would add to the load of
/// a peer that is already slow.
class PeerConnection {
 public:
  /// Held for a request and its reply.
  std::timed_mutex in_use;
  StoreClient client;

  /// The reply to the call that was just begun. Nothing if it is late, and empty if the connection has ended.
  std::optional<std::string> finish_call() {
    if (client.wait_for_reply()) return client.finish_get();
    late_reply_.emplace(longest_late_reply);
    return std::nullopt;
  }

  /// Discards the late reply to an earlier call. False if that has still not come, and no request may follow.
  bool prepare(const Deadline& deadline) {
    client.until(deadline);
    const bool has_replied = !late_reply_ || client.wait_for_reply();
    if (!has_replied && !late_reply_->passed()) return false;
    if (std::exchange(late_reply_, std::nullopt) && has_replied) client.finish_get();
    if (!has_replied || !client.is_open()) client = {};
    return true;
  }

 private:
  /// After this the connection is made anew: TCP retransmits ever more rarely while a link is down.
  static constexpr std::chrono::seconds longest_late_reply{2};

  std::optional<Deadline> late_reply_;
};

/// The connections that a rank keeps, at most one to each peer. Any thread may call it.
class PeerConnections {
 public:
  /// Null if there is none.
  [[nodiscard]] std::shared_ptr<PeerConnection> find(int world_rank) {
    const std::lock_guard lock{mutex_};
    const auto found = std::ranges::find(entries_, world_rank, &Entry::first);
    return found == entries_.end() ? nullptr : found->second;
  }

  /// Adds a closed one if there is none. Beyond `limit`, those that were used longest ago are dropped.
  [[nodiscard]] std::shared_ptr<PeerConnection> keep(int world_rank, std::size_t limit) {
    const std::lock_guard lock{mutex_};
    const auto found = std::ranges::find(entries_, world_rank, &Entry::first);
    auto connection = found == entries_.end() ? std::make_shared<PeerConnection>() : found->second;
    if (found != entries_.end()) entries_.erase(found);
    entries_.emplace_back(world_rank, connection);
    while (entries_.size() > limit) entries_.pop_front();
    return connection;
  }

 private:
  using Entry = std::pair<int, std::shared_ptr<PeerConnection>>;

  std::mutex mutex_;
  std::deque<Entry> entries_;
};

}  // namespace tutti::detail::nccl
