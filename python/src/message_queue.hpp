#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <ATen/core/LegacyTypeDispatch.h>

#include "communicator.hpp"
#include "tensors.hpp"
#include "threads.hpp"
#include "work.hpp"

namespace tutti_torch {

/// Sends and receives with tags, and from any source. A **message** is a Header and then its bytes, in as
/// many of tutti's sends as it takes for none to wait. A rank reads from a peer only while it has a receive
/// that the peer could match, and holds the **unexpected** messages that come first. A thread that waits for
/// a transfer advances all of them, and the queue's own thread does so otherwise.
class MessageQueue : public std::enable_shared_from_this<MessageQueue> {
  struct Header {
    std::int64_t tag = 0;
    std::size_t bytes = 0;
    std::int64_t dtype = 0;

    [[nodiscard]] std::string describe() const {
      const auto type = static_cast<at::ScalarType>(dtype);
      return c10::str(bytes / c10::elementSize(type), " ", c10::getDtypeNames(type).first, " with tag ", tag);
    }
    friend bool operator==(const Header&, const Header&) = default;
  };

 public:
  static constexpr int any_source = -1;

  /// A send or a receive. Its timeout runs from the first `wait` or `getFuture`, so that a rank can keep a
  /// receive posted.
  class Transfer final : public Work {
   public:
    Transfer(std::shared_ptr<MessageQueue> queue, const CallInfo& call, int peer, int tag,
             Milliseconds timeout)
        : Work{queue->rank_, call},
          queue_{std::move(queue)},
          staged_{stage(call.inputs[0], is_send())},
          header_{tag, call.inputs[0].nbytes(), static_cast<std::int64_t>(call.inputs[0].scalar_type())},
          peer_{peer},
          timeout_{timeout} {}

    int sourceRank() const override {
      const std::lock_guard lock{queue_->mutex_};
      return is_send() ? rank_ : peer_;
    }

    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
      start_timeout();
      return Work::getFuture();
    }

   private:
    friend MessageQueue;

    static Staged stage(const at::Tensor& tensor, bool is_send) {
      const at::AutoDispatchBelowADInplaceOrView no_autograd;
      return is_send ? Staged::input(tensor) : Staged::output(tensor);
    }

    [[nodiscard]] bool is_send() const { return opType_ == c10d::OpType::SEND; }
    [[nodiscard]] std::byte* data() const { return staged_.buffer().data; }

    void start_timeout() {
      const std::lock_guard lock{queue_->mutex_};
      if (!awaited_since_) awaited_since_ = Clock::now();
    }

    void wait_until_completed(Milliseconds timeout) override {
      const ExitGuard exit_guard;
      if (timeout == kNoTimeout) start_timeout();
      SignalPoll signals;
      const Clock::time_point start = Clock::now();
      for (Clock::time_point moved_at = start, polled_at = start; !wait_for({});) {
        const bool has_moved = queue_->advance();
        const Clock::time_point now = Clock::now();
        if (has_moved) moved_at = now;
        if (now - polled_at >= poll_period) {
          polled_at = now;
          if (signals.poll()) queue_->abort(SignalPoll::abort_reason);
          signals.rethrow();
        }
        if (has_moved) continue;
        if (timeout != kNoTimeout && now - start >= timeout) throw_still_running(timeout);
        const Clock::duration pause = pause_after(now - moved_at);
        pause.count() == 0 ? std::this_thread::yield() : static_cast<void>(wait_for(pause));
      }
    }

    void end(std::exception_ptr error) {
      try {
        const at::AutoDispatchBelowADInplaceOrView no_autograd;
        if (!error && !is_send()) staged_.write_back();
      } catch (const std::exception&) {
        error = current_error();
      }
      complete(error);
    }

    [[nodiscard]] std::string describe() const {
      const std::string peer = peer_ == any_source ? "any rank" : queue_->who(peer_);
      return c10::str(is_send() ? "send of " : "recv of ", header_.describe(), is_send() ? " to " : " from ",
                      peer);
    }

    std::shared_ptr<MessageQueue> queue_;
    Staged staged_;
    Header header_;
    int peer_;  // this and the rest are under the queue's mutex
    Milliseconds timeout_;
    std::optional<Clock::time_point> awaited_since_;
    std::optional<std::size_t> sent_;  // bytes, once the header has gone
  };
  using TransferPtr = c10::intrusive_ptr<Transfer>;

  explicit MessageQueue(std::shared_ptr<Communicator> comm)
      : info_{comm->info()},
        rank_{info_.rank},
        comm_{std::move(comm)},
        peers_(static_cast<std::size_t>(info_.size)) {}

  void post(const TransferPtr& transfer) {
    {
      const std::lock_guard lock{mutex_};
      TORCH_CHECK(comm_, closed_group);
      if (threads_.empty()) threads_.emplace_back([self = shared_from_this()] { self->work(); });
      if (std::exchange(ticks_left_, ticks_after_call) == 0) work_.notify_one();
      ++unfinished_;
      transfer->is_send() ? peer(transfer->peer_).sends.push_back(transfer)
                          : new_receives_.push_back(transfer);
    }
    advance();
  }

  /// Gives the sends `exit_grace` to go out, and fails what is left.
  void close() {
    const Clock::time_point start = Clock::now();
    while (has_sends() && Clock::now() - start < exit_grace) {
      if (!advance()) std::this_thread::sleep_for(tick / 10.0);
    }
    std::unique_lock lock{mutex_};
    const std::shared_ptr<Communicator> comm = std::move(comm_);
    std::vector<std::thread> threads = std::move(threads_);
    fail_all(closed_group);
    complete_ended(lock);
    work_.notify_all();
    join_or_detach(std::move(threads));
  }

 private:
  /// A message whose header has come. Its bytes go to `receive`, or to `held` while it is unexpected.
  struct Message {
    int source;
    Header header;
    std::size_t received = 0;
    TransferPtr receive{};
    std::vector<std::byte> held{};
  };

  struct Peer {
    std::deque<TransferPtr> sends;
    std::shared_ptr<Message> arriving;
    bool is_exhausted = false;  // it has left, and all that it sent has been read
  };

  /// The time between two polls when nothing has moved for `idle`. 0 stands for a yield.
  static Clock::duration pause_after(Clock::duration idle) {
    constexpr std::chrono::microseconds busy_period{300};
    return idle < busy_period ? Clock::duration{} : std::min<Clock::duration>(idle / 8, tick);
  }

  Peer& peer(int rank) { return peers_[static_cast<std::size_t>(rank)]; }

  [[nodiscard]] std::string who(int rank) const {
    if (info_.global_ranks.empty()) return c10::str("rank ", rank);
    return c10::str("rank ", rank, " (global rank ", info_.global_ranks[static_cast<std::size_t>(rank)], ")");
  }

  bool has_sends() {
    const std::lock_guard lock{mutex_};
    return std::ranges::any_of(peers_, [](const Peer& peer) { return !peer.sends.empty(); });
  }

  void abort(const std::string& reason) {
    const std::lock_guard lock{mutex_};
    if (comm_) comm_->abort(reason);
  }

  void work() {
    is_group_thread = true;
    Clock::time_point moved_at{};
    for (std::unique_lock lock{mutex_}; comm_;) {
      Clock::duration pause = tick;
      if (unfinished_ > 0) {
        ticks_left_ = ticks_after_call;
        const bool is_advanced_by_waiter = advanced_at_ > Clock::now() - tick / 4.0;
        lock.unlock();
        if (!is_advanced_by_waiter && advance()) moved_at = Clock::now();
        if (!is_advanced_by_waiter) pause = pause_after(Clock::now() - moved_at);
        if (pause.count() == 0) std::this_thread::yield();
        lock.lock();
      } else if (--ticks_left_ <= 0) {
        ticks_left_ = 0;
        work_.wait(lock);
      }
      if (comm_ && pause.count() > 0) work_.wait_for(lock, pause);
    }
  }

  /// Makes one pass over the peers. True if anything moved.
  bool advance() {
    std::unique_lock lock{mutex_};
    if (!comm_ || unfinished_ == 0) return false;
    bool has_moved = false;
    try {
      for (; !new_receives_.empty(); new_receives_.pop_front()) match_unexpected(new_receives_.front());
      for (int rank = 0; rank < info_.size; ++rank) {
        if (rank == rank_) continue;
        if (send_to(rank)) has_moved = true;
        if (receive_from(rank)) has_moved = true;
      }
      const Clock::time_point now = Clock::now();
      if (!is_group_thread) advanced_at_ = now;
      if (!has_moved && now - checked_at_ >= poll_period) check_health(now);
    } catch (const std::exception& error) {
      comm_->abort(error.what());
      fail_all(error.what());
    }
    has_moved = has_moved || !ended_.empty();
    complete_ended(lock);
    return has_moved;
  }

  bool send_to(int rank) {
    std::deque<TransferPtr>& sends = peer(rank).sends;
    if (sends.empty()) return false;
    Transfer& send = *sends.front();
    PeerStatus status = comm_->probe(rank);
    if (status.has_left) {
      for (; !sends.empty(); sends.pop_front()) end_for_leaver(sends.front());
      return true;
    }
    if (status.free_bytes == 0) return false;
    if (!send.sent_) {
      comm_->send(std::as_bytes(std::span{&send.header_, 1}), rank);
      send.sent_ = 0;
      status = comm_->probe(rank);
    }
    const std::size_t bytes = std::min(status.free_bytes, send.header_.bytes - *send.sent_);
    if (bytes > 0) comm_->send({send.data() + *send.sent_, bytes}, rank);
    *send.sent_ += bytes;
    if (*send.sent_ == send.header_.bytes) {
      end(sends.front());
      sends.pop_front();
    }
    return true;
  }

  bool receive_from(int rank) {
    std::shared_ptr<Message>& message = peer(rank).arriving;
    const auto could_match = [&](const TransferPtr& receive) { return matches(*receive, rank); };
    if (!(message && message->receive) && std::ranges::none_of(receives_, could_match)) return false;
    const PeerStatus status = comm_->probe(rank);
    if (status.incoming_bytes == 0) {
      if (status.has_left) give_up_on(rank);
      return false;
    }
    if (message) {
      if (!message->receive) message->held.resize(message->header.bytes);
      std::byte* data = message->receive ? message->receive->data() : message->held.data();
      comm_->recv({data + message->received, status.incoming_bytes}, rank);
      message->received += status.incoming_bytes;
    } else {
      message = receive_header(rank);
    }
    if (message->received < message->header.bytes) return true;
    if (message->receive) end(message->receive);
    message.reset();
    return true;
  }

  static bool matches(const Transfer& receive, int source) {
    return receive.peer_ == source || receive.peer_ == any_source;
  }
  static bool matches(const Transfer& receive, const Message& message) {
    return matches(receive, message.source) && receive.header_.tag == message.header.tag;
  }

  std::shared_ptr<Message> receive_header(int source) {
    auto message = std::make_shared<Message>(Message{source, {}});
    comm_->recv(std::as_writable_bytes(std::span{&message->header, 1}), source);
    const auto receive =
        std::ranges::find_if(receives_, [&](const auto& one) { return matches(*one, *message); });
    if (receive == receives_.end()) return unexpected_.emplace_back(message);
    accept(**receive, *message);
    message->receive = *receive;
    receives_.erase(receive);
    return message;
  }

  void match_unexpected(const TransferPtr& receive) {
    const auto found =
        std::ranges::find_if(unexpected_, [&](const auto& one) { return matches(*receive, *one); });
    if (found == unexpected_.end()) return receives_.push_back(receive);
    Message& message = **found;
    accept(*receive, message);
    std::copy_n(message.held.data(), message.received, receive->data());
    if (message.received == message.header.bytes) {
      end(receive);
    } else {
      message.receive = receive;
    }
    unexpected_.erase(found);
  }

  void accept(Transfer& receive, const Message& message) const {
    if (receive.header_ != message.header) {
      comm_->fail(c10::str("ranks disagree about a send and its recv\n  ", who(message.source), ": send of ",
                           message.header.describe(), "\n  ", who(rank_), ": ", receive.describe()));
    }
    receive.peer_ = message.source;
  }

  /// Only the transfers that need this rank fail, since it may have finished its part.
  void give_up_on(int rank) {
    peer(rank).is_exhausted = true;
    if (const auto message = std::exchange(peer(rank).arriving, nullptr)) {
      if (message->receive) end_for_leaver(message->receive);
      unexpected_.remove(message);
    }
    const bool is_last = std::ranges::count(peers_, true, &Peer::is_exhausted) == info_.size - 1;
    receives_.remove_if([&](const TransferPtr& receive) {
      const bool is_lost = receive->peer_ == rank || (receive->peer_ == any_source && is_last);
      if (is_lost) end_for_leaver(receive);
      return is_lost;
    });
  }

  void check_health(Clock::time_point now) {
    checked_at_ = now;
    for (const TransferPtr& transfer : under_way()) {
      if (!transfer->awaited_since_) continue;
      if (std::chrono::duration_cast<Milliseconds>(now - *transfer->awaited_since_) < transfer->timeout_)
        continue;
      comm_->fail(c10::str("the timeout of ", transfer->timeout_.count(), " ms has passed in ", who(rank_),
                           "'s ", transfer->describe(), list_unexpected()));
    }
    comm_->check();
  }

  [[nodiscard]] std::string list_unexpected() const {
    constexpr int most_listed = 8;
    std::string lines;
    for (int listed = 0; const auto& message : unexpected_) {
      if (listed++ == most_listed) break;
      lines += c10::str("\n  ", who(message->source), " has sent ", message->header.describe(),
                        ", which no recv matches");
    }
    return lines;
  }

  [[nodiscard]] std::vector<TransferPtr> under_way() const {
    std::vector<TransferPtr> transfers{receives_.begin(), receives_.end()};
    transfers.insert(transfers.end(), new_receives_.begin(), new_receives_.end());
    for (const Peer& peer : peers_) {
      transfers.insert(transfers.end(), peer.sends.begin(), peer.sends.end());
      if (peer.arriving && peer.arriving->receive) transfers.push_back(peer.arriving->receive);
    }
    return transfers;
  }

  void fail_all(const std::string& reason) {
    for (const TransferPtr& transfer : under_way())
      end(transfer, backend_error(c10::str(reason, "\n  in ", transfer->describe(), ", on ", who(rank_))));
    receives_.clear();
    new_receives_.clear();
    unexpected_.clear();
    std::ranges::fill(peers_, Peer{});
  }

  void end_for_leaver(const TransferPtr& transfer) {
    end(transfer,
        backend_error(c10::str(transfer->peer_ == any_source ? "every other rank" : who(transfer->peer_),
                               " left the process group before ", who(rank_), "'s ", transfer->describe(),
                               list_unexpected())));
  }

  void end(const TransferPtr& transfer, std::exception_ptr error = nullptr) {
    ended_.emplace_back(transfer, std::move(error));
    --unfinished_;
  }

  /// Releases the lock first, since callbacks and the freeing of tensors may need the GIL.
  void complete_ended(std::unique_lock<std::mutex>& lock) {
    const auto ended = std::exchange(ended_, {});
    lock.unlock();
    for (const auto& [transfer, error] : ended) transfer->end(error);
  }

  GroupInfo info_;
  int rank_;
  std::mutex mutex_;
  std::shared_ptr<Communicator> comm_;  // null once closed
  std::vector<Peer> peers_;
  std::deque<TransferPtr> new_receives_;  // not yet compared with the unexpected messages
  std::list<TransferPtr> receives_;       // unmatched, oldest first
  std::list<std::shared_ptr<Message>> unexpected_;
  std::vector<std::pair<TransferPtr, std::exception_ptr>> ended_;
  int unfinished_ = 0;
  Clock::time_point advanced_at_{};  // by a thread of the program
  Clock::time_point checked_at_{};
  std::condition_variable work_;
  std::vector<std::thread> threads_;  // one, from the first transfer
  int ticks_left_ = 0;
};

}  // namespace tutti_torch
