#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

// Messages between ranks: values in this machine's byte order, and strings after a 64-bit length.
namespace tutti::detail {

template <class T>
concept ByteCopyable = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>;

template <ByteCopyable T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <ByteCopyable T>
void put(std::string& out, const T& value) {
  out += bytes_of(value);
}

inline void put_string(std::string& out, std::string_view value) {
  put<std::uint64_t>(out, value.size());
  out += value;
}

/// Takes back what `put` and `put_string` wrote. After the first value that is incomplete or over its limit,
/// it yields only empty ones.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_{bytes} {}

  template <ByteCopyable T>
  T take() {
    T value{};
    const std::string_view bytes = take_bytes(sizeof value);
    if (!bytes.empty()) std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::string_view take_string(std::size_t limit) {
    const auto length = take<std::uint64_t>();
    if (length > limit) oversized_ = true;
    return take_bytes(length);
  }

  [[nodiscard]] bool ok() const { return !incomplete_ && !oversized_; }
  /// Whether a string was over its limit, which more bytes would not mend.
  [[nodiscard]] bool oversized() const { return oversized_; }
  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  std::string_view take_bytes(std::size_t count) {
    if (count > rest_.size()) incomplete_ = true;
    if (!ok()) return {};
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  std::string_view rest_;
  bool incomplete_ = false;
  bool oversized_ = false;
};

}  // namespace tutti::detail
