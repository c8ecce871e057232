#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <sys/eventfd.h>

#include <tutti/bootstrap/store_handler.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/close_on_fork.hpp>
#include <tutti/os/socket.hpp>
#include <tutti/os/thread.hpp>

namespace tutti::detail {

/// Runs a store on a thread of its own. No client can block it: all its sockets are non-blocking.
class StoreServer {
 public:
  /// Connections that have sent no valid hello. Beyond this many, the oldest is dropped.
  static constexpr std::size_t max_unauthenticated = 256;
  static constexpr std::size_t max_connections = 131'072;

  /// Serves nobody until it is started.
  explicit StoreServer(const Key& key, StoreService* service = nullptr,
                       Admission admission = Admission::at_confirm)
      : handler_{key, service, admission} {}
  StoreServer(Descriptor listener, const Key& key) : StoreServer{key} { start(std::move(listener)); }

  [[gnu::cold]] ~StoreServer() {
    if (!wakeup_) return;
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
    }
    wake();
    thread_.join();
  }

  [[gnu::cold]] void start(Descriptor listener) {
    listener_ = std::move(listener);
    wakeup_ = Descriptor{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    if (!wakeup_) raise_errno({"create an eventfd"});
    thread_.start(run, this);
  }

  /// Frees the address for the next job. Clients that are connected are still served.
  [[gnu::cold]] void stop_listening() {
    for (Backoff backoff;; backoff.pause()) {
      const std::lock_guard lock{mutex_};
      if (!listener_) return;
      listening_ = false;
      wake();
    }
  }

  /// Waits until every client that has sent a `set_on_disconnect` has disconnected.
  [[gnu::cold]] void wait_for_disconnects(const Deadline& deadline) {
    for (Backoff backoff; !deadline.passed(); backoff.pause()) {
      const std::lock_guard lock{mutex_};
      if (std::all_of(connections_.begin(), connections_.end(),
                      [](const Connection& client) { return client.disconnect_key.empty(); }))
        return;
    }
  }

  void set(const std::string& key, std::string_view value) {
    const std::lock_guard lock{mutex_};
    handler_.table.set(key, value);
  }

  std::string get(const std::string& key) {
    const std::lock_guard lock{mutex_};
    return std::string{handler_.table.get(key)};
  }

  void erase(const std::string& key) {
    const std::lock_guard lock{mutex_};
    handler_.table.erase(key);
  }

  /// Whether a client has been turned away for its key.
  [[nodiscard]] bool has_seen_wrong_key() {
    const std::lock_guard lock{mutex_};
    return handler_.has_seen_wrong_key;
  }

 private:
  struct Connection : StoreHandler::Client {
    explicit Connection(Descriptor accepted) : socket{std::move(accepted)} {}

    Descriptor socket;
    CloseOnFork close_on_fork{socket.get()};
  };

  void wake() const { ::eventfd_write(wakeup_.get(), 1); }

  [[gnu::cold]] static void* run(void* self) {
    auto& server = *static_cast<StoreServer*>(self);
    try {
      while (server.poll_once()) {
      }
    } catch (const std::bad_alloc&) {
      // Hanging up on everyone gives them an error, where an exception would end the process.
      const std::lock_guard lock{server.mutex_};
      server.listener_ = {};
      server.connections_.clear();
    }
    return nullptr;
  }

  /// False once the server is to stop. Only this thread changes the listener and the connections, so it reads
  /// them without the lock.
  [[gnu::cold]] bool poll_once() {
    std::vector<pollfd> watched(connections_.size() + 2);
    pollfd* event = watched.data();
    *event++ = {wakeup_.get(), POLLIN, 0};
    *event++ = {listener_.get(), POLLIN, 0};
    for (const Connection& client : connections_)
      *event++ = {client.socket.get(), static_cast<short>(client.unsent().empty() ? POLLIN : POLLOUT), 0};
    ::poll(watched.data(), watched.size(), -1);
    if (eventfd_t wakeups = 0; watched[0].revents != 0) ::eventfd_read(wakeup_.get(), &wakeups);

    const std::lock_guard lock{mutex_};
    event = watched.data() + 2;
    for (Connection& client : connections_) {
      if ((event++)->revents != 0 && client.unsent().empty() && !client.closing) receive(client);
    }
    if (!listening_) listener_ = {};
    reply_and_drop(listening_ && watched[1].revents != 0 ? accept_some() : max_unauthenticated);
    return !stopping_;
  }

  [[gnu::cold]] void receive(Connection& client) {
    char bytes[16'384];
    held_bytes_ -= client.held_bytes();
    const ssize_t count = ::recv(client.socket.get(), bytes, sizeof bytes, 0);
    if (count > 0) client.input.append(bytes, static_cast<std::size_t>(count));
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) client.closing = true;
    handler_.serve(client);
    held_bytes_ += client.held_bytes();
    if (held_bytes_ + handler_.table.stored_bytes() > StoreTable::max_stored_bytes) drop_largest();
  }

  /// Makes room at once, at the cost of the client that holds most.
  [[gnu::cold]] void drop_largest() {
    Connection* largest = &connections_.front();
    for (Connection& client : connections_) {
      if (client.held_bytes() > largest->held_bytes()) largest = &client;
    }
    held_bytes_ -= largest->held_bytes();
    std::string{}.swap(largest->input);
    largest->closing = true;
    held_bytes_ += largest->held_bytes();
  }

  /// Accepts fewer than `max_unauthenticated` at a time, so that each is read before it can be the oldest.
  /// Returns how many unauthenticated connections may stay.
  [[gnu::cold]] std::size_t accept_some() {
    for (std::size_t taken = 0; taken < max_unauthenticated / 4; ++taken) {
      Descriptor socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)};
      if (!socket) {
        if (errno != EMFILE && errno != ENFILE) break;
        // Out of descriptors: the older half of the unauthenticated makes room. If there are none, do not
        // spin.
        if (unauthenticated_ == 0) ::poll(nullptr, 0, 5);
        return taken + unauthenticated_ / 2;
      }
      if (peer_is_other_user(socket) || connections_.size() == max_connections) continue;
      set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
      connections_.emplace_front(std::move(socket));
    }
    return max_unauthenticated;
  }

  /// Comes after all input is read, since any client's request may end another's wait.
  [[gnu::cold]] void reply_and_drop(std::size_t unauthenticated_limit) {
    unauthenticated_ = 0;
    held_bytes_ = 0;
    for (auto client = connections_.begin(); client != connections_.end();) {
      reply(*client);
      if (client->closing || (!client->has_said_hello() && unauthenticated_ == unauthenticated_limit)) {
        if (handler_.disconnect(*client)) wake();
        client = connections_.erase(client);
      } else {
        if (!client->has_said_hello()) ++unauthenticated_;
        held_bytes_ += client->held_bytes();
        ++client;
      }
    }
  }

  [[gnu::cold]] void reply(Connection& client) {
    // Requests may have been waiting for room in the output.
    for (handler_.serve(client); !client.unsent().empty(); handler_.serve(client)) {
      const std::string_view bytes = client.unsent();
      const ssize_t sent = ::send(client.socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (sent < 0 && errno != EAGAIN && errno != EINTR) client.closing = true;
      if (sent <= 0) return;
      client.mark_sent(static_cast<std::size_t>(sent));
    }
  }

  std::mutex mutex_;
  Descriptor listener_;
  Descriptor wakeup_;
  StoreHandler handler_;
  std::list<Connection> connections_;  // newest first
  std::size_t unauthenticated_ = 0;
  std::size_t held_bytes_ = 0;  // by all connections
  bool listening_ = true;
  bool stopping_ = false;
  Thread thread_;
};

}  // namespace tutti::detail
