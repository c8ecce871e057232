#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include <tutti/core/text.hpp>

namespace tutti::detail {

TUTTI_INLINE void TextPart::append_to(std::string& out) const {
  if (form_ == signed_number || form_ == unsigned_number) {
    const bool is_negative = form_ == signed_number && static_cast<long long>(number_) < 0;
    if (is_negative) out += '-';
    out += std::to_string(is_negative ? 0 - number_ : number_);
  } else {
    out.append(words_, form_ == null_terminated ? std::strlen(words_) : form_);
  }
}

TUTTI_INLINE void append(std::string& out, TextParts pieces) {
  for (const TextPart& piece : pieces) piece.append_to(out);
}

TUTTI_INLINE std::string text(TextParts pieces) {
  std::string out;
  append(out, pieces);
  return out;
}

TUTTI_INLINE std::string in_quotes(std::string_view words) {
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
