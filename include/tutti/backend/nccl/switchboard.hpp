#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/launch/rendezvous.hpp>
#include <tutti/launch/unshared.hpp>

// NCCL tells nothing about other ranks, so they also talk beside it. Each hosts a small store, in which it
// shows its progress and is left messages. No rank is special, so any may die.
namespace tutti::detail::nccl {

/// This rank's store, and the addresses of all others'. All communicators of a job share it.
class Switchboard {
 public:
  explicit Switchboard(const Job& job) {
    Descriptor listener = listen_at({job.one_machine == true ? "127.0.0.1" : "::", 0});
    if (!listener) raise_errno({"listen for the other ranks"});
    own_card.port = Address::of(listener).numeric().port;
    own_card.secret = random_word();
    const int descriptor = listener.get();
    store = std::make_unique<StoreServer>(std::move(listener), text({own_card.secret}));
    listener_.emplace(descriptor);
  }

  [[nodiscard]] StoreClient dial(int world_rank, const Deadline& deadline) const {
    const Card& card = cards[to_size(world_rank)];
    StoreClient client{{card.host, card.port}, deadline};
    client.say_hello(text({card.secret}));
    return client;
  }

  void open(const std::string& prefix) {
    const std::lock_guard lock{mutex_};
    prefixes_.push_back(prefix);
  }

  /// Erases a communicator's keys, and any that came too late for an earlier one.
  void close(const std::string& prefix) {
    const std::lock_guard lock{mutex_};
    std::erase(prefixes_, prefix);
    for (const std::string& key : store->keys("")) {
      if (std::ranges::none_of(prefixes_, [&](const std::string& live) { return key.starts_with(live); }))
        store->erase(key);
    }
  }

  Card own_card;
  std::vector<Card> cards;
  std::unique_ptr<StoreServer> store;

 private:
  std::optional<Unshared> listener_;
  std::mutex mutex_;
  std::vector<std::string> prefixes_;
};

/// One communicator's keys in the stores of its ranks.
class Mailbox {
 public:
  /// How long one request may take. A rank that is slower is asked again.
  static constexpr Milliseconds patience{300};

  Mailbox(std::shared_ptr<Switchboard> switchboard, const Team& team)
      : switchboard_{std::move(switchboard)}, team_{team}, prefix_{text({team.id, "/"})} {
    switchboard_->open(prefix_);
  }
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox() { switchboard_->close(prefix_); }

  [[nodiscard]] const std::shared_ptr<Switchboard>& switchboard() const { return switchboard_; }
  [[nodiscard]] StoreServer& own() const { return *switchboard_->store; }
  [[nodiscard]] std::string key(Pieces name) const { return prefix_ + text(name); }

  [[nodiscard]] StoreClient dial(int rank) const {
    return switchboard_->dial(team_.world_ranks[to_size(rank)], Deadline{patience});
  }

  /// Leaves a message in a rank's store, unless one is there. A stopped rank finds it when it runs again.
  void deliver(int rank, Pieces name, std::string_view message) const {
    dial(rank).propose(key(name), message);
  }

  /// The same for all other ranks, many at a time, so that the stopped ones do not delay the rest.
  void deliver_to_all(Pieces name, std::string_view message) const {
    constexpr int at_once = 128;
    for (int first = 0; first < team_.size; first += at_once) {
      std::vector<StoreClient> lines;
      for (int rank = first; rank < std::min(first + at_once, team_.size); ++rank) {
        if (rank != team_.rank) lines.emplace_back(dial(rank)).begin_proposal(key(name), message);
      }
      for (const Deadline deadline{patience}; StoreClient & line : lines)
        line.until(deadline).finish_proposal();
    }
  }

 private:
  std::shared_ptr<Switchboard> switchboard_;
  const Team& team_;
  std::string prefix_;
};

/// Connections that one thread keeps to the ranks that it often asks.
class Lines {
 public:
  StoreClient& to(const Mailbox& mailbox, int rank) {
    StoreClient& line = lines_[rank];
    if (!line.is_open()) line = mailbox.dial(rank);
    return line.until(Deadline{Mailbox::patience});
  }

 private:
  std::map<int, StoreClient> lines_;
};

/// Whether the store's process has ended, rather than being slow.
inline bool is_gone(const StoreClient& client) {
  return !client.is_open() && client.state() != StoreClient::State::silent;
}

}  // namespace tutti::detail::nccl
