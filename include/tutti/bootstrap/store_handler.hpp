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

/// The server's side of the protocol: it turns each client's input into output, and knows nothing of sockets.
class StoreHandler {
 public:
  struct Client {
    std::string input{};
    std::string output{};
    std::string disconnect_key{};  ///< from `set_on_disconnect`
    std::string disconnect_value{};
    bool authenticated = false;
    bool closing = false;  ///< it has hung up or broken the protocol, and is to be dropped
  };

  [[gnu::cold]] explicit StoreHandler(std::string token, StoreService* service = nullptr)
      : token_{std::move(token)}, service_{service} {}

  /// Answers the complete requests in the client's input. A wait for an absent key stays there.
  void serve(Client& client) {
    std::string_view rest = client.input;
    while (!client.closing && client.output.size() < max_value_bytes) {
      ByteReader request{rest};
      const bool answered = answer(request, client);
      if (request.oversized()) client.closing = true;
      if (!answered) break;
      rest = request.rest();
    }
    client.input.erase(0, client.input.size() - rest.size());
    if (client.input.size() > 3 * max_value_bytes) client.closing = true;
  }

  /// Carries out the client's `set_on_disconnect`. True if a key was set.
  bool disconnect(const Client& client) {
    return !client.disconnect_key.empty() && !table.has(client.disconnect_key) &&
           table.set(client.disconnect_key, client.disconnect_value);
  }

  StoreTable table;

 private:
  /// False if the request is incomplete, must wait, or is rejected.
  [[gnu::cold]] bool answer(ByteReader& request, Client& client) {
    const auto opcode = request.take<Opcode>();
    if (!request.ok()) return false;
    if (opcode == Opcode::validate) {
      const bool valid = request.take<std::uint32_t>() == validation_magic;
      return request.ok() && (valid || reject(client));
    }
    if (opcode == Opcode::auth) return authenticate(request, client);
    if (!client.authenticated) return reject(client);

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
      case Opcode::get: put_string(client.output, table.get(key)); break;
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

  [[gnu::cold]] bool authenticate(ByteReader& request, Client& client) const {
    const std::string_view sent = request.take_string(max_key_bytes);
    if (!request.ok()) return false;
    // Every byte is compared, so that the time taken does not tell how much was right.
    int difference = sent.size() == token_.size() ? 0 : 1;
    for (std::size_t i = 0; i < sent.size() && i < token_.size(); ++i) difference |= sent[i] ^ token_[i];
    client.authenticated = difference == 0;
    put(client.output, client.authenticated ? AuthResult::accepted : AuthResult::wrong_token);
    return client.authenticated || reject(client);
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

  std::string token_;
  StoreService* service_;
};

}  // namespace tutti::detail
