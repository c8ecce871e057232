#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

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
  call = 118,   ///< tutti's own: a key and a value for the store's Service, whose reply is the answer
  post = 119,   ///< tutti's own: the same with no answer
};

inline constexpr std::uint32_t validation_word = 0x3C85'F7CE;

enum class Greeting : std::uint32_t { welcome = 0x2B74'7574, wrong_token = 0x2D74'7574 };

inline constexpr std::size_t max_key_bytes = 1024;  ///< and the longest token
inline constexpr std::size_t max_value_bytes = std::size_t{16} << 20;

template <class T>
concept Plain = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>;

template <Plain T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <Plain T>
void put(std::string& out, const T& value) {
  out += bytes_of(value);
}

inline void put_string(std::string& out, std::string_view value) {
  put<std::uint64_t>(out, value.size());
  out += value;
}

/// Takes values off the front of received bytes. After the first that is not all there, or is over its
/// limit, it yields only empty ones.
class Reader {
 public:
  enum class State { fine, incomplete, oversized };

  explicit Reader(std::string_view bytes) : rest_{bytes} {}

  template <Plain T>
  T take() {
    T value{};
    const std::string_view bytes = take_bytes(sizeof value);
    if (!bytes.empty()) std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::string_view take_string(std::size_t limit) {
    const auto length = take<std::uint64_t>();
    if (length > limit) state_ = State::oversized;
    return take_bytes(length);
  }

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool fine() const { return state_ == State::fine; }
  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  std::string_view take_bytes(std::size_t count) {
    if (fine() && count > rest_.size()) state_ = State::incomplete;
    if (!fine()) return {};
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  std::string_view rest_;
  State state_ = State::fine;
};

}  // namespace tutti::detail
