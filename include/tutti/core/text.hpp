#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include <tutti/core/config.hpp>

namespace tutti::detail {

/// A string or an integer in a message. One type for both keeps a message to one cheap call. The library has
/// thousands of parts, so making one is only two stores, which are quick to compile.
class TextPart {
 public:
  constexpr TextPart(const char* words) : words_{words}, form_{null_terminated} {}
  constexpr TextPart(std::string_view words) : words_{words.data()}, form_{words.size()} {}
  TextPart(const std::string& words) : words_{words.data()}, form_{words.size()} {}
  template <std::integral Number>
  constexpr TextPart(Number number)
      : number_{static_cast<unsigned long long>(number)},
        form_{std::signed_integral<Number> ? signed_number : unsigned_number} {}

  TUTTI_INLINE void append_to(std::string& out) const;

 private:
  static constexpr std::size_t null_terminated = SIZE_MAX;
  static constexpr std::size_t signed_number = SIZE_MAX - 1;
  static constexpr std::size_t unsigned_number = SIZE_MAX - 2;

  union {
    const char* words_;
    unsigned long long number_;
  };
  std::size_t form_;  // one of the three above, or the length of the words
};

using TextParts = std::initializer_list<TextPart>;

[[gnu::cold]] TUTTI_INLINE void append(std::string& out, TextParts pieces);

[[gnu::cold]] TUTTI_INLINE std::string text(TextParts pieces);

/// `words` in double quotes, escaped as JSON, so that a user's name cannot break a message or a trace.
TUTTI_INLINE std::string in_quotes(std::string_view words);

/// Removes what comes before the first `separator`, and returns it. The separator goes too.
inline std::string_view take_until(std::string_view& rest, char separator) {
  const std::string_view first = rest.substr(0, rest.find(separator));
  rest.remove_prefix(first.size() < rest.size() ? first.size() + 1 : first.size());
  return first;
}

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/core/text_impl.hpp>
#endif
