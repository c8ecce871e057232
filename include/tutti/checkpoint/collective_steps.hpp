#pragma once

#include <concepts>
#include <cstddef>
#include <exception>
#include <string>
#include <string_view>

#include <tutti/checkpoint/errors.hpp>
#include <tutti/checkpoint/set_access.hpp>

// A save or a resume goes in steps, none of which begins before all ranks have succeeded in the one before.
namespace tutti::detail {

inline constexpr const char* last_save = "the last save in the background";

/// As `failure_of`, with the exceptions of which no other rank knows.
template <std::invocable Action>
Failure any_failure_of(Action action) {
  try {
    return failure_of(action);
  } catch (const ArgumentError& error) {
    const std::string_view reason = reason_of(error);
    return {ErrorKind::argument, std::string{reason.substr(0, reason.find('\n'))}};
  } catch (const std::exception& error) {
    const std::string reason = describe_foreign_exception();
    return {ErrorKind::backend, reason.empty() ? error.what() : reason};
  }
}

/// Collective. If any rank has a failure, all throw the first such rank's. `subject` reads like "the save".
inline void throw_first_failure(const SetAccess& set, const char* subject, const Failure& own) {
  const auto reports = set.all_gather(own.message.empty() ? "" : static_cast<char>(own.kind) + own.message);
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    if (reports[rank].empty()) continue;
    set.world.raise(static_cast<ErrorKind>(reports[rank][0]), set.call.name(), set.call.site,
                    {subject, " failed on rank ", rank, ": ", reports[rank].substr(1)});
  }
}

}  // namespace tutti::detail
