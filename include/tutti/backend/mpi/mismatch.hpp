#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/mpi/message.hpp>

namespace tutti::detail::mpi {

/// The failure for collective `number`. `calls` has each rank's, or nothing for one that has not made it.
[[gnu::cold]] inline Failure mismatch_failure(const CommInfo& info, std::uint64_t number,
                                              const MessageHeader& own,
                                              std::span<const std::optional<MessageHeader>> calls) {
  std::string lines;
  const char* advice = "";
  for (int rank = 0, differing = 0; rank < info.size; ++rank) {
    const std::optional<MessageHeader> call = rank == info.rank ? own : calls[to_size(rank)];
    const bool differs = call && call->signature != own.signature && differing++ < failures::listed_ranks;
    if (differs && *advice == '\0') advice = cpu::grouping_advice(own.signature, call->signature);
    if (rank < failures::listed_ranks || rank == info.rank || differs)
      lines += failures::call_line(rank, call ? call->call() : failures::call_not_made);
  }
  return failures::collective_mismatch(info, number, lines + advice);
}

}  // namespace tutti::detail::mpi
