#pragma once

#include <concepts>
#include <cstdio>
#include <initializer_list>
#include <string>
#include <string_view>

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

  void append_to(std::string& out) const {
    char digits[24];
    const int length =
        form_ == Form::words
            ? 0
            : std::snprintf(digits, sizeof digits, form_ == Form::signed_number ? "%lld" : "%llu", number_);
    out += form_ == Form::words ? words_ : std::string_view{digits, static_cast<std::size_t>(length)};
  }

 private:
  enum class Form { words, signed_number, unsigned_number };
  std::string_view words_{};
  unsigned long long number_ = 0;
  Form form_ = Form::words;
};

using TextParts = std::initializer_list<TextPart>;

[[gnu::cold, gnu::noinline]] inline void append(std::string& out, TextParts pieces) {
  for (const TextPart& piece : pieces) piece.append_to(out);
}

[[gnu::cold, gnu::noinline]] inline std::string text(TextParts pieces) {
  std::string out;
  append(out, pieces);
  return out;
}

/// `words` in double quotes, escaped as JSON, so that a user's name cannot break a message or a trace.
[[gnu::cold, gnu::noinline]] inline std::string in_quotes(std::string_view words) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string out;
  for (const char letter : words) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20) {
      append(out, {"\\u00", hex.substr(code / 16U, 1), hex.substr(code % 16U, 1)});
    } else {
      append(out, {letter == '"' || letter == '\\' ? "\\" : "", std::string_view{&letter, 1}});
    }
  }
  return text({"\"", out, "\""});
}

}  // namespace tutti::detail
