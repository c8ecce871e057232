#pragma once

#include <charconv>
#include <climits>
#include <clocale>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include <tutti/core/error.hpp>

// Numbers in variables and on command lines. The whole text must be the number, and the locale plays no part.
namespace tutti::detail {

/// Digits without a sign.
inline std::optional<int> parse_int(std::string_view digits) {
  int number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc{} || end != digits.data() + digits.size() || digits[0] == '-') return std::nullopt;
  return number;
}

/// The value of the variable or option `name`, or an ArgumentError.
[[gnu::cold]] inline int parse_int_setting(std::string_view name, std::string_view digits, int least,
                                           int most = INT_MAX) {
  const std::optional<int> number = parse_int(digits);
  if (!number || *number < least || *number > most) {
    raise(ErrorKind::argument, {name, " is ", in_quotes(digits), ", but must be a whole number from ", least,
                                most == INT_MAX ? " up" : text({" to ", most})});
  }
  return *number;
}

/// Decimal only. Not `std::from_chars`, which reads only integers in libc++ before 20.
[[gnu::cold]] inline std::optional<double> parse_double(const std::string& digits) {
  static const locale_t c_locale = ::newlocale(LC_ALL_MASK, "C", nullptr);
  char* end = nullptr;
  const double number = ::strtod_l(digits.c_str(), &end, c_locale);
  if (digits.empty() || *end != '\0' || digits.find_first_of("xX") != std::string::npos) return std::nullopt;
  return number;
}

}  // namespace tutti::detail
