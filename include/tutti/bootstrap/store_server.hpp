#pragma once

#include <cstddef>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <pthread.h>
#include <sys/eventfd.h>

#include <tutti/bootstrap/chain.hpp>
#include <tutti/bootstrap/store_table.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/socket.hpp>

namespace tutti::detail {

/// Serves a StoreTable from a thread of its own. No client can block it: all its sockets are non-blocking.
class StoreServer {
 public:
  /// Connections that have not shown the token. Beyond this many, the oldest is dropped.
  static constexpr std::size_t max_strangers = 256;
  static constexpr std::size_t max_connections = 131'072;

  /// Serves nobody until it is started.
  explicit StoreServer(std::string token, StoreService* service = nullptr)
      : table_{std::move(token), service} {}
  StoreServer(Descriptor listener, std::string token) : StoreServer{std::move(token)} {
    start(std::move(listener));
  }

  [[gnu::cold]] ~StoreServer() {
    if (!started_) return;
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
    }
    ring();
    ::pthread_join(thread_, nullptr);
  }

  [[gnu::cold]] void start(Descriptor listener) {
    listener_ = std::move(listener);
    bell_ = Descriptor{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    if (!bell_) raise_errno({"create an eventfd"});
    const int error = ::pthread_create(&thread_, nullptr, run, this);
    errno = error;
    if (error != 0) raise_errno({"start the store's thread"});
    started_ = true;
  }

  /// Frees the address for the next job. Clients that are connected are still served.
  [[gnu::cold]] void stop_listening() {
    for (Backoff backoff;; backoff.pause()) {
      const std::lock_guard lock{mutex_};
      if (!listener_) return;
      listening_ = false;
      ring();
    }
  }

  /// Waits until every client that has left a will has hung up.
  [[gnu::cold]] void see_off(const Deadline& deadline) {
    for (Backoff backoff; !deadline.passed(); backoff.pause()) {
      const std::lock_guard lock{mutex_};
      const Connection* client = connections_.first();
      while (client != nullptr && client->will_key.empty()) client = client->next;
      if (client == nullptr) return;
    }
  }

  void set(const std::string& key, std::string_view value) {
    const std::lock_guard lock{mutex_};
    table_.set(key, value);
  }

  std::string get(const std::string& key) {
    const std::lock_guard lock{mutex_};
    return std::string{table_.get(key)};
  }

  void erase(const std::string& key) {
    const std::lock_guard lock{mutex_};
    table_.erase(key);
  }

 private:
  struct Connection : StoreTable::Session {
    Descriptor socket;
    Connection* next;
  };

  void ring() const { ::eventfd_write(bell_.get(), 1); }

  [[gnu::cold]] static void* run(void* self) {
    auto& server = *static_cast<StoreServer*>(self);
    try {
      while (server.take_turn()) {
      }
    } catch (const std::bad_alloc&) {
      // Hanging up on everyone gives them an error, where an exception would end the process.
      const std::lock_guard lock{server.mutex_};
      server.listener_ = {};
      server.connections_.erase_if([](Connection&) { return true; });
    }
    return nullptr;
  }

  /// Only this thread changes the listener and the connections, so it reads them without the lock.
  [[gnu::cold]] bool take_turn() {
    std::vector<pollfd> watched(count_ + 2);
    pollfd* event = watched.data();
    *event++ = {bell_.get(), POLLIN, 0};
    *event++ = {listener_.get(), POLLIN, 0};
    for (const Connection* client = connections_.first(); client != nullptr; client = client->next)
      *event++ = {client->socket.get(), static_cast<short>(client->output.empty() ? POLLIN : POLLOUT), 0};
    ::poll(watched.data(), watched.size(), -1);
    if (eventfd_t rings = 0; watched[0].revents != 0) ::eventfd_read(bell_.get(), &rings);

    const std::lock_guard lock{mutex_};
    event = watched.data() + 2;
    for (Connection* client = connections_.first(); client != nullptr; client = client->next) {
      if ((event++)->revents != 0 && client->output.empty()) receive(*client);
    }
    if (!listening_) listener_ = {};
    if (listening_ && watched[1].revents != 0) accept_some();
    // Only now are all new keys set, so only now can every wait be answered.
    std::size_t strangers = 0;
    connections_.erase_if([&](Connection& client) {
      reply(client);
      if (!client.broken && (client.admitted || ++strangers <= stranger_room_)) return false;
      if (table_.carry_out_will(client)) ring();
      --count_;
      return true;
    });
    strangers_ = strangers < stranger_room_ ? strangers : stranger_room_;
    stranger_room_ = max_strangers;
    return !stopping_;
  }

  [[gnu::cold]] void receive(Connection& client) {
    char bytes[16'384];
    const ssize_t count = ::recv(client.socket.get(), bytes, sizeof bytes, 0);
    if (count > 0) client.input.append(bytes, static_cast<std::size_t>(count));
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) client.broken = true;
    table_.serve(client);
  }

  [[gnu::cold]] void reply(Connection& client) {
    table_.serve(client);
    if (client.output.empty()) return;
    const ssize_t sent =
        ::send(client.socket.get(), client.output.data(), client.output.size(), MSG_NOSIGNAL);
    if (sent > 0) client.output.erase(0, static_cast<std::size_t>(sent));
    if (sent < 0 && errno != EAGAIN && errno != EINTR) client.broken = true;
    table_.serve(client);  // requests that were waiting for room in the output
  }

  /// Takes fewer than `max_strangers` at a time, so that each is heard before it can be the oldest.
  [[gnu::cold]] void accept_some() {
    for (std::size_t taken = 0; taken < max_strangers / 4; ++taken) {
      Descriptor socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)};
      if (!socket) {
        if (errno != EMFILE && errno != ENFILE) return;
        // Out of descriptors: the older half of the strangers makes room.
        stranger_room_ = taken + strangers_ / 2;
        if (strangers_ == 0) ::poll(nullptr, 0, 5);
        return;
      }
      if (belongs_to_stranger(socket) || count_ == max_connections) continue;
      set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
      connections_.add().socket = std::move(socket);
      ++count_;
    }
  }

  std::mutex mutex_;
  Descriptor listener_;
  Descriptor bell_;
  StoreTable table_;
  Chain<Connection> connections_;
  std::size_t count_ = 0;
  std::size_t strangers_ = 0;
  std::size_t stranger_room_ = max_strangers;  // in this turn
  bool started_ = false;
  bool listening_ = true;
  bool stopping_ = false;
  pthread_t thread_{};
};

}  // namespace tutti::detail
