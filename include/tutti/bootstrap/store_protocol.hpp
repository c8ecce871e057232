#pragma once

#include <cstddef>
#include <cstdint>

#include <tutti/core/serialization.hpp>

// A store is a table of keys and values that clients reach over a socket. It speaks the protocol of PyTorch's
// TCPStore, so that one client serves both tutti's stores and torchrun's. A request is an opcode and its
// arguments, and replies come in the order of the requests. tutti's stores also ask for a token, which is a
// secret that the ranks of a job share, and serve no client that has not sent it.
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
  auth = 116,               ///< the token; the reply is an AuthResult
  set_on_disconnect = 117,  ///< a key, and the value that it gets if it has none when this client disconnects
  call = 118,               ///< a key and a value for the StoreService, which gives the reply
  post = 119,               ///< the same with no reply
};

/// The argument of `validate`.
inline constexpr std::uint32_t validation_magic = 0x3C85'F7CE;

enum class AuthResult : std::uint32_t { accepted = 0x2B74'7574, wrong_token = 0x2D74'7574 };

inline constexpr std::size_t max_key_bytes = 1024;  ///< and the longest token
inline constexpr std::size_t max_value_bytes = std::size_t{16} << 20;

}  // namespace tutti::detail
