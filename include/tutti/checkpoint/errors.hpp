#pragma once

#include <cerrno>
#include <concepts>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <new>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/core/error.hpp>

// Checkpoint code throws a Failure, which a save can send to the other ranks. The public call turns it into
// an Error, with its own name and site.
namespace tutti::detail {

namespace fs = std::filesystem;

/// A name from a file or a user, quoted and cut short for a message.
inline std::string excerpt(std::string_view name) {
  constexpr std::size_t longest = 300;
  return in_quotes(name.substr(0, longest)) + (name.size() > longest ? "..." : "");
}

[[noreturn]] inline void reject_file(const fs::path& path, TextParts reason) {
  throw Failure{ErrorKind::argument, text({in_quotes(path.native()), ": ", text(reason)})};
}

/// Reports the system call that has just failed.
[[noreturn]] inline void fail_to(const char* verb, const fs::path& path, int code = errno) {
  const bool wrong_path = code == ENOENT || code == ENOTDIR || code == ENAMETOOLONG || code == ELOOP;
  throw Failure{wrong_path ? ErrorKind::argument : ErrorKind::backend,
                text({"cannot ", verb, " ", in_quotes(path.native()), ": ", std::strerror(code)})};
}

/// Runs `action`. The result has no message if it succeeds.
template <std::invocable Action>
Failure failure_of(Action&& action) {
  try {
    try {
      action();
    } catch (const fs::filesystem_error& error) {
      fail_to("use", error.path1(), error.code().value());
    }
  } catch (Failure& failure) {
    return std::move(failure);
  }
  return {};
}

/// Runs `action`, and throws its Failure or lack of memory as an Error. A user's callback may throw anything.
template <std::invocable Action>
void run_as(const char* call, const Site& site, Action&& action) {
  try {
    if (const Failure failure = failure_of(action); !failure.message.empty())
      raise(failure.kind, {failure.message, "\n  in ", call, " at ", file_of(site), ":", site.line()});
  } catch (const std::bad_alloc&) {
    rethrow_as_error(call, site);
  }
}

}  // namespace tutti::detail
