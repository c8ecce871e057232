#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>

#include <tutti/core/config.hpp>

namespace tutti::detail {

/// A string or an integer in a message. One type for both keeps a message to one cheap call.
class TextPart {
 public:
  constexpr TextPart(const char* words) : words_{words} {}
  constexpr TextPart(std::string_view words) : words_{words} {}
  TextPart(const std::string& words) : words_{words} {}
  template <std::integral Number>
  constexpr TextPart(Number number)
      : number_{static_cast<unsigned long long>(number)},
        form_{std::signed_integral<Number> ? Form::signed_number : Form::unsigned_number} {}

  TUTTI_INLINE void append_to(std::string& out) const;

 private:
  enum class Form { words, signed_number, unsigned_number };
  std::string_view words_{};
  unsigned long long number_ = 0;
  Form form_ = Form::words;
};

using TextParts = std::initializer_list<TextPart>;

[[gnu::cold]] TUTTI_INLINE void append(std::string& out, TextParts pieces);

[[gnu::cold]] TUTTI_INLINE std::string text(TextParts pieces);

/// `words` in double quotes, escaped as JSON, so that a user's name cannot break a message or a trace.
TUTTI_INLINE std::string in_quotes(std::string_view words);

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/core/text_impl.hpp>
#endif
