#pragma once

#include <algorithm>
#include <chrono>
#include <string>

#include <tutti/bootstrap/options.hpp>
#include <tutti/core/deadline.hpp>
#include <tutti/os/environment.hpp>

namespace tutti::detail {

/// The timeout of a communicator that has no parent: the option, else `TUTTI_TIMEOUT`, else ten minutes.
[[gnu::cold]] inline Milliseconds timeout_of(const Options& options) {
  if (options.timeout) return *options.timeout;
  const auto value = env_nonempty("TUTTI_TIMEOUT");
  if (!value) return std::chrono::minutes{10};
  const double seconds = parse_double(std::string{*value}).value_or(0);
  if (!(seconds >= 0.001)) {
    raise(ErrorKind::argument,
          {"TUTTI_TIMEOUT is ", in_quotes(*value), ", but must be a number of seconds, from 0.001 up"});
  }
  return Milliseconds{static_cast<Milliseconds::rep>(std::min(seconds, 1e12) * 1000)};
}

}  // namespace tutti::detail
