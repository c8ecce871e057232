#pragma once

#include <span>
#include <string>
#include <string_view>

#include <tutti/core/failure_texts.hpp>
#include <tutti/core/signature.hpp>

// The failures that a transport reports, with the advice that the order check adds to them.
namespace tutti::detail::cpu {

[[gnu::cold]] inline Failure deadlock_failure(const CommInfo& info, bool checks_order,
                                              std::string_view cycle) {
  return failures::deadlock(
      info, cycle,
      checks_order ? ". The check follows NCCL: a send waits for its recv, and both must come after "
                     "the same collectives, those of their own Group included"
                   : "");
}

/// The deadlock search sees only one communicator, so a deadlock across two ends in this.
[[gnu::cold]] inline Failure timeout_failure(const CommInfo& info, bool checks_order,
                                             std::span<const int> late_ranks, std::string_view awaited,
                                             std::string_view last_calls) {
  const char* advice =
      checks_order
          ? "\n  If it is waiting on another communicator: with the check, as on a GPU, a call waits "
            "for its peers at any size, so use communicators in one order. Asynchronous calls may "
            "cross, except with a communicator's first collective"
          : "";
  return failures::late(info, late_ranks, info.timeout, awaited, text({last_calls, advice}));
}

/// The last line of the MismatchError for two collectives, if only their grouping differs.
inline const char* grouping_advice(const Signature& own, const Signature& other) {
  return own.is_followed() != other.is_followed() && own.followed(false) == other.followed(false)
             ? "\n  NCCL needs all ranks to put the same collectives in one Group"
             : "";
}

inline Failure transfer_failure(const CommInfo& info, int sender, std::string_view send,
                                std::string_view recv) {
  return failures::transfer_mismatch(
      info, failures::call_line(sender, send) + failures::call_line(info.rank, recv));
}

[[gnu::cold]] inline Failure unreceived_send_failure(const CommInfo& info, int sender, int receiver,
                                                     std::string_view send) {
  return failures::transfer_mismatch(
      info, failures::call_line(sender, send) + failures::call_line(receiver, "left without receiving it"));
}

}  // namespace tutti::detail::cpu
