#pragma once

#include <cstddef>
#include <cstdint>

#include <tutti/core/serialization.hpp>

// The store speaks the protocol of PyTorch's TCPStore, so one client serves tutti's store and torchrun's.
// A request is an opcode and its arguments; a string is a 64-bit length and the bytes.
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
  hello = 116,  ///< tutti's own: shows the job's token, and is answered by a Greeting
  will = 117,   ///< tutti's own: a key and the value that it gets, if it has none, when this client hangs up
  call = 118,   ///< tutti's own: a key and a value for the store's StoreService, whose reply is the answer
  post = 119,   ///< tutti's own: the same with no answer
};

inline constexpr std::uint32_t validation_word = 0x3C85'F7CE;

enum class Greeting : std::uint32_t { welcome = 0x2B74'7574, wrong_token = 0x2D74'7574 };

inline constexpr std::size_t max_key_bytes = 1024;  ///< and the longest token
inline constexpr std::size_t max_value_bytes = std::size_t{16} << 20;

}  // namespace tutti::detail
