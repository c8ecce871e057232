#pragma once

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include <strings.h>

#include <tutti/core/error.hpp>
#include <tutti/os/parse.hpp>

// Environment variables. Each function returns nothing for one that is unset, and throws an ArgumentError
// that names one with a wrong value.
namespace tutti::detail {

/// The value without the blanks around it, which files written on Windows leave behind.
[[gnu::cold]] inline std::optional<std::string_view> env_string(const char* name) {
  const char* raw = std::getenv(name);
  if (raw == nullptr) return std::nullopt;
  constexpr std::string_view blanks = " \t\r\n";
  std::string_view value = raw;
  value.remove_prefix(std::min(value.find_first_not_of(blanks), value.size()));
  return value.substr(0, value.find_last_not_of(blanks) + 1);
}

inline std::optional<std::string_view> env_nonempty(const char* name) {
  const auto value = env_string(name);
  if (value && value->empty()) raise(ErrorKind::argument, {name, " is set but empty"});
  return value;
}

inline std::optional<int> env_int(const char* name, int least, int most = INT_MAX) {
  const auto value = env_nonempty(name);
  if (!value) return std::nullopt;
  return parse_int_setting(name, *value, least, most);
}

/// False when unset or empty.
[[gnu::cold]] inline bool env_flag(const char* name) {
  const std::string value{env_string(name).value_or("")};
  for (const char* word : {"1", "true", "on", "yes"}) {
    if (::strcasecmp(value.c_str(), word) == 0) return true;
  }
  for (const char* word : {"", "0", "false", "off", "no"}) {
    if (::strcasecmp(value.c_str(), word) == 0) return false;
  }
  raise(ErrorKind::argument, {name, " is ", in_quotes(value), ", but must be 0 or 1"});
}

}  // namespace tutti::detail
