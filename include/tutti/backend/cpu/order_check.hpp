#pragma once

// The order check, which `Options::check` turns on. Host and Mpi then run calls as NCCL does when its buffers
// are full, so that an order that can block a GPU fails at any size:
//   - a collective finishes only once all ranks have begun it, and they compare its place in its launch;
//   - a send finishes only once its receive has begun;
//   - a launch takes its communicators one after another, and runs the collectives of each before its sends
//     and receives;
//   - first calls block the host, as first_calls.hpp says.
// Ranks that then wait for each other on one communicator are found by the transport's deadlock search.

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <optional>
#include <span>

#include <tutti/comm/backend.hpp>
#include <tutti/os/environment.hpp>

namespace tutti::detail::cpu {

/// Whether this rank asks for the check in `init` or `borrow`.
inline bool asks_for_check(const Options& options) { return options.check.value_or(env_flag("TUTTI_CHECK")); }

/// Runs a launch in NCCL's order. `run_collective(call, followed)` learns whether the communicator has a
/// later collective in the launch. `run_transfers(id)` runs the sends and receives of the communicator with
/// that id.
template <Object Engine, std::semiregular Stream,
          std::invocable<const Call<Engine, Stream>&, bool> RunCollective,
          std::invocable<std::uint64_t> RunTransfers>
void run_in_nccl_order(std::span<const Call<Engine, Stream>> calls, RunCollective run_collective,
                       RunTransfers run_transfers) {
  const auto least_id_above = [&](std::optional<std::uint64_t> floor) {
    std::optional<std::uint64_t> least;
    for (const auto& call : calls) {
      const std::uint64_t id = call.engine->info().id;
      if ((!floor || id > *floor) && (!least || id < *least)) least = id;
    }
    return least;
  };
  for (auto id = least_id_above({}); id; id = least_id_above(id)) {
    const auto is_collective = [&](const auto& call) {
      return call.engine->info().id == *id && !is_transfer(call.op.kind);
    };
    for (auto next = std::ranges::find_if(calls, is_collective); next != calls.end();) {
      const auto& call = *next;
      next = std::find_if(next + 1, calls.end(), is_collective);
      run_collective(call, next != calls.end());
    }
    run_transfers(*id);
  }
}

}  // namespace tutti::detail::cpu
