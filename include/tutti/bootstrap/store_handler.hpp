#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/bootstrap/store_protocol.hpp>
#include <tutti/bootstrap/store_table.hpp>
#include <tutti/core/text.hpp>

namespace tutti::detail {

/// Handles a store's `call` and `post` requests, on the store's thread. It must not block.
class StoreService {
 public:
  virtual std::string handle(std::string_view key, std::string_view value) = 0;

 protected:
  ~StoreService() = default;
};

/// When a store begins to serve a client.
enum class Admission {
  at_confirm,
  /// A request then needs no round trip first, and reaches a rank that is stopped. It suits only a key that
  /// is made for this store once it has its port, since no other program is then ever sent a hello to repeat.
  at_hello,
};

/// The server's side of the protocol: it turns each client's input into output, and knows nothing of sockets.
class StoreHandler {
 public:
  struct Client {
    std::string input{};
    std::string output{};
    StoreTable::Value large_value{};  ///< follows the output, without a copy for each client
    std::size_t large_value_sent = 0;
    std::string disconnect_key{};  ///< from `set_on_disconnect`
    std::string disconnect_value{};
    std::string awaited_confirm{};  ///< empty before its hello
    bool authenticated = false;
    bool closing = false;  ///< it has hung up or broken the protocol, and is to be dropped

    [[nodiscard]] bool has_said_hello() const { return authenticated || !awaited_confirm.empty(); }

    /// What to send next.
    [[nodiscard]] std::string_view unsent() const {
      return output.empty() && large_value ? std::string_view{*large_value}.substr(large_value_sent) : output;
    }

    void mark_sent(std::size_t count) {
      if (!output.empty()) return consume(output, count);
      large_value_sent += count;
      if (unsent().empty()) large_value.reset();
    }

    [[nodiscard]] std::size_t held_bytes() const {
      return input.capacity() + output.capacity() + disconnect_key.capacity() + disconnect_value.capacity();
    }
  };

  [[gnu::cold]] explicit StoreHandler(const Key& key, StoreService* service = nullptr,
                                      Admission admission = Admission::at_confirm)
      : key_{key}, service_{service}, admission_{admission} {}

  /// Answers the complete requests in the client's input. A wait for an absent key stays there.
  void serve(Client& client) {
    std::string_view rest = client.input;
    while (!client.closing && !client.large_value && client.output.size() < 16 * small_bytes) {
      ByteReader request{rest};
      const bool answered = answer(request, client);
      if (request.oversized()) client.closing = true;
      if (!answered) break;
      rest = request.rest();
    }
    consume(client.input, client.input.size() - rest.size());
  }

  /// Carries out the client's `set_on_disconnect`. True if a key was set.
  bool disconnect(const Client& client) {
    return !client.disconnect_key.empty() && !table.has(client.disconnect_key) &&
           table.set(client.disconnect_key, client.disconnect_value);
  }

  StoreTable table;
  bool has_seen_wrong_key = false;

 private:
  static constexpr std::size_t small_bytes = 4096;

  /// Drops the start of a buffer, and gives back the memory of a large one that is then nearly empty.
  [[gnu::cold]] static void consume(std::string& buffer, std::size_t count) {
    buffer.erase(0, count);
    if (buffer.capacity() > small_bytes && buffer.size() < buffer.capacity() / 4) buffer.shrink_to_fit();
  }

  /// False if the request is incomplete, must wait, or is rejected.
  [[gnu::cold]] bool answer(ByteReader& request, Client& client) {
    const auto opcode = request.take<Opcode>();
    if (!request.ok()) return false;
    if (opcode == Opcode::validate) {
      const bool valid = request.take<std::uint32_t>() == validation_magic;
      return request.ok() && (valid || reject(client));
    }
    if (!client.has_said_hello()) return opcode == Opcode::hello ? greet(request, client) : reject(client);
    if (!client.authenticated) return opcode == Opcode::confirm ? admit(request, client) : reject(client);

    // These two carry a number of keys, and tutti asks for one at a time.
    const bool counted = opcode == Opcode::check || opcode == Opcode::wait;
    if (counted && request.take<std::uint64_t>() != 1 && request.ok()) return reject(client);
    const std::string_view key = request.take_string(max_key_bytes);
    const auto expected = opcode == Opcode::compare_set ? request.take_string(max_value_bytes) : "";
    const bool has_value =
        opcode == Opcode::set || opcode == Opcode::compare_set || opcode >= Opcode::set_on_disconnect;
    const auto value = has_value ? request.take_string(max_value_bytes) : "";
    const auto addend = opcode == Opcode::add ? request.take<std::uint64_t>() : 0;
    if (!request.ok()) return false;

    switch (opcode) {
      case Opcode::set: return table.set(key, value) || reject(client);
      case Opcode::compare_set:
        if (table.get(key) == expected && !table.set(key, value)) return reject(client);
        [[fallthrough]];
      case Opcode::get: reply_with_value(key, client); break;
      case Opcode::add: put(client.output, add(key, addend)); break;
      case Opcode::wait:
        if (!table.has(key)) return false;
        [[fallthrough]];
      case Opcode::check: client.output += table.has(key) ? '\0' : '\1'; break;
      case Opcode::erase: put<std::int64_t>(client.output, table.erase(key) ? 1 : 0); break;
      case Opcode::set_on_disconnect:
        client.disconnect_key = key;
        client.disconnect_value = value;
        break;
      case Opcode::call:
      case Opcode::post:
        if (service_ == nullptr) return reject(client);
        if (const std::string reply = service_->handle(key, value); opcode == Opcode::call)
          put_string(client.output, reply);
        break;
      default: return reject(client);
    }
    return true;
  }

  [[gnu::cold]] bool greet(ByteReader& request, Client& client) {
    Handshake handshake{std::string{request.take_string(nonce_bytes)}};
    const std::string_view proof = request.take_string(Key::mac_bytes);
    if (!request.ok()) return false;
    if (!equal_in_constant_time(proof, handshake.hello(key_))) {
      has_seen_wrong_key = true;
      put(client.output, AuthResult::wrong_key);
      return reject(client);
    }
    handshake.server_nonce = text({bytes_of(nonce_seed_), bytes_of(++handshakes_)});
    client.authenticated = admission_ == Admission::at_hello;
    if (!client.authenticated) client.awaited_confirm = handshake.confirm(key_);
    const AuthResult result = client.authenticated ? AuthResult::accepted : AuthResult::challenge;
    put(client.output, result);
    put_string(client.output, handshake.server_nonce);
    put_string(client.output, handshake.reply(key_, result));
    return true;
  }

  static bool admit(ByteReader& request, Client& client) {
    const std::string_view proof = request.take_string(Key::mac_bytes);
    if (!request.ok()) return false;
    client.authenticated = equal_in_constant_time(proof, client.awaited_confirm);
    return client.authenticated || reject(client);
  }

  [[gnu::cold]] void reply_with_value(std::string_view key, Client& client) const {
    const std::string_view value = table.get(key);
    if (value.size() <= small_bytes) return put_string(client.output, value);
    put<std::uint64_t>(client.output, value.size());
    client.large_value = table.share(key);
    client.large_value_sent = 0;
  }

  /// A counter is stored in decimal, as in TCPStore.
  std::uint64_t add(std::string_view key, std::uint64_t addend) {
    const std::uint64_t total = std::strtoull(text({table.get(key)}).c_str(), nullptr, 10) + addend;
    table.set(key, text({total}));
    return total;
  }

  static bool reject(Client& client) {
    client.closing = true;
    return false;
  }

  Key key_;
  StoreService* service_;
  Admission admission_;
  std::uint64_t nonce_seed_ = random_u64();
  std::uint64_t handshakes_ = 0;
};

}  // namespace tutti::detail
