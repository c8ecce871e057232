#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/bootstrap/key.hpp>
#include <tutti/core/serialization.hpp>

// A store is a table of keys and values that clients reach over a socket. It speaks the protocol of PyTorch's
// TCPStore, so that one client serves both tutti's stores and torchrun's. A request is an opcode and its
// arguments, and replies come in the order of the requests.
//
// tutti's stores serve only clients that have their Key, which neither side sends. The client's `hello` has a
// nonce and its MAC. The server replies with a nonce of its own and the MAC of both, and the client's
// `confirm` has another MAC of both. A program that holds the port in a store's place so learns nothing, and
// cannot get into the store by repeating what it was sent.
namespace tutti::detail {

enum class Opcode : std::uint8_t {
  validate = 0,
  set = 1,
  compare_set = 2,
  get = 3,
  add = 4,
  check = 5,
  wait = 6,
  erase = 8,
  // tutti's own:
  hello = 114,  ///< a nonce and a MAC; the reply is an AuthResult and, unless the key is wrong, the same two
  confirm = 115,            ///< a MAC
  set_on_disconnect = 117,  ///< a key, and the value that it gets if it has none when this client disconnects
  call = 118,               ///< a key and a value for the StoreService, which gives the reply
  post = 119,               ///< the same with no reply
};

/// The argument of `validate`.
inline constexpr std::uint32_t validation_magic = 0x3C85'F7CE;

enum class AuthResult : std::uint32_t {
  challenge = 0x3F74'7574,  ///< `confirm` must come next
  accepted = 0x2B74'7574,   ///< none is needed
  wrong_key = 0x2D74'7574,
};

/// The three MACs of a handshake.
struct Handshake {
  std::string client_nonce{};
  std::string server_nonce{};

  [[nodiscard]] std::string hello(const Key& key) const { return key.mac({"hello", client_nonce}); }
  [[nodiscard]] std::string reply(const Key& key, AuthResult result) const {
    return key.mac({"reply", client_nonce, server_nonce, bytes_of(result)});
  }
  [[nodiscard]] std::string confirm(const Key& key) const {
    return key.mac({"confirm", client_nonce, server_nonce});
  }
};

inline constexpr std::size_t max_key_bytes = 1024;  ///< and the longest token
inline constexpr std::size_t max_value_bytes = std::size_t{16} << 20;

}  // namespace tutti::detail
