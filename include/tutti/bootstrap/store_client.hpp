#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/bootstrap/store_protocol.hpp>
#include <tutti/os/socket.hpp>

namespace tutti::detail {

/// One connection to a store. Nothing that the other side does makes it throw: after the first failure,
/// `status()` says what it was, and every request returns an empty or zero reply.
class StoreClient {
 public:
  enum class Status {
    open,
    refused,    ///< nobody listens there
    closed,     ///< the other side hung up
    timed_out,  ///< the deadline passed
    foreign,    ///< what answered is no store, is another user's, or only pretends to have the key
    wrong_key,  ///< the store has another key
  };

  StoreClient() = default;

  /// Connects without waiting for an answer. That is all that torchrun's store needs.
  [[gnu::cold]] StoreClient(const Endpoint& endpoint, const Deadline& deadline)
      : socket_{connect_to(endpoint, deadline)}, deadline_{deadline} {
    status_ = socket_ ? Status::open : errno == ECONNREFUSED ? Status::refused : Status::timed_out;
    if (socket_ && peer_is_other_user(socket_)) status_ = Status::foreign;
    request(Opcode::validate, {}, bytes_of(validation_magic));
  }

  /// Begins the handshake with one of tutti's stores. Reading any later reply implies `finish_auth`. Requests
  /// may come before that only if the store admits at the hello, and anyone who holds its port can read
  /// those.
  [[gnu::cold]] void begin_auth(const Key& key) {
    key_ = key;
    handshake_.client_nonce = random_bytes(nonce_bytes);
    request(Opcode::hello, {handshake_.client_nonce, handshake_.hello(key)});
  }

  /// Waits until the store has accepted the key, and proved that it has it too.
  [[gnu::cold]] void finish_auth() {
    if (!key_) return;
    const Key key = *std::exchange(key_, std::nullopt);
    const auto result = receive<AuthResult>();
    if (is_open() && result != AuthResult::accepted && result != AuthResult::challenge)
      status_ = result == AuthResult::wrong_key ? Status::wrong_key : Status::foreign;
    handshake_.server_nonce = receive_string(nonce_bytes);
    const std::string proof = receive_string(Key::mac_bytes);
    if (is_open() && !equal_in_constant_time(proof, handshake_.reply(key, result))) status_ = Status::foreign;
    if (result == AuthResult::challenge) request(Opcode::confirm, {handshake_.confirm(key)});
  }

  [[nodiscard]] Status status() const { return status_; }
  [[nodiscard]] bool is_open() const { return status_ == Status::open; }
  [[nodiscard]] const Descriptor& socket() const { return socket_; }

  /// Sets the deadline of the requests that follow.
  StoreClient& until(const Deadline& deadline) {
    deadline_ = deadline;
    return *this;
  }

  void set(std::string_view key, std::string_view value) { request(Opcode::set, {key, value}); }

  /// The key's value. tutti's store answers for an absent key with nothing; torchrun's must have it.
  std::string get(std::string_view key) {
    begin_get(key);
    return finish_get();
  }

  // Requests may be sent ahead of their answers, which come in order.
  void begin_get(std::string_view key) { request(Opcode::get, {key}); }
  std::string finish_get() { return receive_string(); }

  /// False if the deadline passes before the next reply begins. That is no failure: it may still be read.
  bool wait_for_reply() {
    const auto would_wait = [this] { return is_open() && !socket_.wait_for(POLLIN, deadline_); };
    if (key_ && would_wait()) return false;
    finish_auth();
    return !would_wait();
  }

  /// Asks to be told once the key is set, which makes the socket readable. `finish_wait` comes next.
  void begin_wait(std::string_view key) { request(Opcode::wait, {key}); }

  /// Waits until the key is set, and returns its value.
  std::string finish_wait(std::string_view key) {
    receive<std::uint8_t>();
    return get(key);
  }

  /// Has one of tutti's stores do a `set_if_absent` when this connection ends.
  void set_on_disconnect(std::string_view key, std::string_view value) {
    request(Opcode::set_on_disconnect, {key, value});
  }

  bool has(std::string_view key) {
    begin_has(key);
    return finish_has();
  }

  void begin_has(std::string_view key) { request(Opcode::check, {key}); }
  bool finish_has() { return receive<std::uint8_t>() == 0 && is_open(); }

  /// Sets the key unless it has a value, and returns the value that it then has.
  [[gnu::cold]] std::string set_if_absent(std::string_view key, std::string_view value) {
    request(Opcode::compare_set, {key, "", value});
    return receive_string();
  }

  /// Requests for the StoreService of one of tutti's stores. `finish_get` takes the answer to a call.
  void begin_call(std::string_view key, std::string_view value) { request(Opcode::call, {key, value}); }
  void post(std::string_view key, std::string_view value) { request(Opcode::post, {key, value}); }

  /// Adds to a counter, and returns it.
  [[gnu::cold]] std::int64_t increment(std::string_view key, std::int64_t step = 1) {
    request(Opcode::add, {key}, bytes_of(step));
    return receive<std::int64_t>();
  }

  void erase(std::string_view key) {
    request(Opcode::erase, {key});
    receive<std::int64_t>();
  }

 private:
  [[gnu::cold]] void request(Opcode opcode, std::initializer_list<std::string_view> strings,
                             std::string_view number = {}) {
    std::string message{bytes_of(opcode)};
    if (opcode == Opcode::check || opcode == Opcode::wait) put<std::uint64_t>(message, strings.size());
    for (const std::string_view string : strings) put_string(message, string);
    message += number;
    for (std::string_view rest = message; is_open() && !rest.empty();) {
      rest.remove_prefix(
          bytes_transferred(::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL), POLLOUT));
    }
  }

  template <ByteCopyable T>
  T receive() {
    T value{};
    receive_bytes(reinterpret_cast<char*>(&value), sizeof value);
    return is_open() ? value : T{};
  }

  [[gnu::cold]] std::string receive_string(std::size_t limit = max_value_bytes) {
    const auto length = receive<std::uint64_t>();
    if (length > limit) status_ = Status::foreign;
    std::string value(is_open() ? length : 0, '\0');
    receive_bytes(value.data(), value.size());
    if (!is_open()) value.clear();
    return value;
  }

  void receive_bytes(char* into, std::size_t count) {
    finish_auth();
    for (std::size_t done = 0; is_open() && done < count;) {
      done += bytes_transferred(::recv(socket_.get(), into + done, count - done, 0), POLLIN);
    }
  }

  /// The bytes that a send or a recv moved. If none, it waits until the socket is ready.
  [[gnu::cold]] std::size_t bytes_transferred(ssize_t result, short event) {
    if (result > 0) return static_cast<std::size_t>(result);
    if (result == 0 || (errno != EAGAIN && errno != EINTR)) {
      status_ = Status::closed;
    } else if (!socket_.wait_for(event, deadline_)) {
      status_ = Status::timed_out;
    }
    return 0;
  }

  Descriptor socket_;
  Deadline deadline_{Milliseconds{0}};
  Status status_ = Status::refused;
  std::optional<Key> key_;  // during the handshake
  Handshake handshake_;
};

}  // namespace tutti::detail
