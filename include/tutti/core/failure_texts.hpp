#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <tutti/core/comm_info.hpp>
#include <tutti/core/deadline.hpp>
#include <tutti/core/error.hpp>

// The words in which every back end reports a failed communicator. A message is a summary, followed by lines
// about single ranks. Each such line starts with its own line break, so `details` are joined with `+`.
namespace tutti::detail::failures {

/// A mismatch lists the calls of this many ranks, besides those that are known to differ.
inline constexpr int listed_ranks = 16;
/// How long a rank that sees a mismatch waits for the remaining ranks, so that it can list their calls.
inline constexpr Milliseconds mismatch_grace{250};
/// A timeout lists the last calls of at most this many late ranks.
inline constexpr std::size_t listed_late_ranks = 8;

/// In place of the call of a rank that is behind.
inline constexpr const char* call_not_made = "has not made this call yet";

/// For a call after the exit hooks have run.
inline constexpr const char* left_at_exit = "this rank has left the communicator, as its process is ending";

/// Reads like "\n  rank 1: barrier at train.cpp:12".
inline std::string call_line(int rank, std::string_view call) {
  return text({"\n  rank ", rank, ": ", call});
}

/// One edge of a deadlock's cycle.
inline std::string wait_line(int rank, int awaited, std::string_view call) {
  return text({"\n  rank ", rank, " waits for rank ", awaited, ": ", call});
}

/// What this rank waits in: collective `number`, or a send or a recv if that is 0.
inline std::string awaited_call(const CommInfo& info, std::uint64_t number, std::string_view call) {
  return number == 0 ? text({"rank ", info.rank, "'s ", call}) : text({"call ", number, ", ", call});
}

/// `event` reads like " died", and may be followed by more parts.
inline Failure lost(const CommInfo& info, int rank, TextParts event) {
  return {ErrorKind::peer, text({info.who(rank), " of ", info.label(), text(event)})};
}

inline Failure died(const CommInfo& info, int rank, std::string_view details) {
  return lost(info, rank, {" died", details});
}

/// `rank` has left, and will never make the `awaited` call.
inline Failure left(const CommInfo& info, int rank, std::string_view awaited, std::string_view details) {
  return lost(info, rank, {" left before ", awaited, details});
}

/// What the peers hear of an error that is one rank's alone.
inline Failure cannot_go_on(const CommInfo& info, int rank, std::string_view reason) {
  return lost(info, rank, {" cannot go on: ", reason});
}

inline Failure cannot_go_on(const CommInfo& info, std::string_view reason) {
  return cannot_go_on(info, info.rank, reason);
}

inline Failure late(const CommInfo& info, std::span<const int> ranks, Milliseconds timeout,
                    std::string_view awaited, std::string_view details) {
  return {ErrorKind::timeout, text({info.who(ranks), " of ", info.label(), " did not arrive within ",
                                    to_text(timeout), " for ", awaited, details})};
}

/// `advice` continues the summary.
[[gnu::cold]] inline Failure deadlock(const CommInfo& info, std::string_view details,
                                      std::string_view advice = {}) {
  return {
      ErrorKind::mismatch,
      text({"ranks wait for each other on ", info.label(),
            "; make calls in one order, and put sends and receives that depend on each other in one Group",
            advice, details})};
}

inline Failure disagreement(const CommInfo& info, TextPart subject, std::string_view details) {
  return {ErrorKind::mismatch, text({"ranks disagree about ", subject, " on ", info.label(), details})};
}

inline Failure collective_mismatch(const CommInfo& info, std::uint64_t number, std::string_view details) {
  return disagreement(info, text({"call ", number}), details);
}

inline Failure transfer_mismatch(const CommInfo& info, std::string_view details) {
  return disagreement(info, "a send and its recv", details);
}

}  // namespace tutti::detail::failures
