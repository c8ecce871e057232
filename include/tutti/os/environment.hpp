#pragma once

#include <charconv>
#include <climits>
#include <clocale>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string_view>

#include <strings.h>

#include <tutti/core/deadline.hpp>
#include <tutti/core/error.hpp>

namespace tutti::detail {

/// The variable without the blanks around it, which files written on Windows leave behind.
[[gnu::cold]] inline std::optional<std::string_view> variable(const char* name) {
  const char* raw = std::getenv(name);
  if (raw == nullptr) return std::nullopt;
  constexpr std::string_view blanks = " \t\r\n";
  std::string_view value = raw;
  value.remove_prefix(std::min(value.find_first_not_of(blanks), value.size()));
  return value.substr(0, value.find_last_not_of(blanks) + 1);
}

/// A variable that may be unset, but not empty.
[[gnu::cold]] inline std::optional<std::string_view> text_variable(const char* name) {
  const auto value = variable(name);
  if (value && value->empty()) raise(ErrorKind::argument, {name, " is set but empty"});
  return value;
}

/// False unless `digits` are all digits, and their number fits.
[[gnu::cold]] inline bool parse_number(std::string_view digits, int& number) {
  number = 0;
  for (const char digit : digits) {
    if (digit < '0' || digit > '9' || number > (INT_MAX - (digit - '0')) / 10) return false;
    number = number * 10 + (digit - '0');
  }
  return !digits.empty();
}

/// The whole number in `digits`, which came from the variable or option `name`.
[[gnu::cold]] inline int whole_number(std::string_view name, std::string_view digits, int least,
                                      int most = INT_MAX) {
  int number = 0;
  if (!parse_number(digits, number) || number < least || number > most) {
    raise(ErrorKind::argument, {name, " is ", in_quotes(digits), ", but must be a whole number from ", least,
                                most == INT_MAX ? " up" : text({" to ", most})});
  }
  return number;
}

[[gnu::cold]] inline std::optional<int> number_variable(const char* name, int least, int most = INT_MAX) {
  const auto value = text_variable(name);
  if (!value) return std::nullopt;
  return whole_number(name, *value, least, most);
}

/// A switch: off when unset or empty.
[[gnu::cold]] inline bool flag_variable(const char* name) {
  const std::string value{variable(name).value_or("")};
  for (const char* word : {"1", "true", "on", "yes"}) {
    if (strcasecmp(value.c_str(), word) == 0) return true;
  }
  for (const char* word : {"", "0", "false", "off", "no"}) {
    if (strcasecmp(value.c_str(), word) == 0) return false;
  }
  raise(ErrorKind::argument, {name, " is ", in_quotes(value), ", but must be 0 or 1"});
}

/// The number that the whole text spells, whatever the locale; else 0. A null or a blank must follow the
/// text.
[[gnu::cold]] inline double decimal_in(std::string_view text) {
  double number = 0;
#ifdef __cpp_lib_to_chars
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
#else  // libc++ before 20 reads only integers
  char* end = nullptr;
  if (const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr)) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): a null or a blank follows
    number = strtod_l(text.data(), &end, plain);
    freelocale(plain);
  }
#endif
  return end == text.data() + text.size() ? number : 0;
}

[[gnu::cold]] inline Milliseconds default_timeout() {
  const auto value = text_variable("TUTTI_TIMEOUT");
  if (!value) return Milliseconds{600'000};
  const double seconds = decimal_in(*value);
  if (!(seconds >= 0.001)) {
    raise(ErrorKind::argument,
          {"TUTTI_TIMEOUT is ", in_quotes(*value), ", but must be a number of seconds, from 0.001 up"});
  }
  return Milliseconds{static_cast<Milliseconds::rep>(std::min(seconds, 1e12) * 1000)};
}

}  // namespace tutti::detail
