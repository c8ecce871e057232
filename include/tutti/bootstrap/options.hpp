#pragma once

#include <chrono>
#include <optional>
#include <string>

#include <tutti/core/deadline.hpp>
#include <tutti/core/error.hpp>

namespace tutti {

/// How to start a communicator. What is set here beats the environment. In `split` and `new_group`,
/// what is not given comes from the parent.
struct Options {
  /// How long to wait for another rank, in place of `TUTTI_TIMEOUT` seconds or ten minutes.
  std::optional<std::chrono::milliseconds> timeout{};
  /// The communicator's name in messages and traces. It also keeps apart the worlds of one process's threads,
  /// and those of one store.
  std::string name{};
  /// This rank's number, in place of the launcher's.
  std::optional<int> rank{};
  /// The number of ranks, in place of the launcher's.
  std::optional<int> size{};
  /// Where rank 0 listens, in place of `MASTER_ADDR` and `MASTER_PORT`: "host", "host:port" or "[::1]:port".
  std::string address{};
  /// Rank 0's port, in place of the one in `address` or `MASTER_PORT`.
  std::optional<int> port{};
  /// The CUDA device, in place of the local rank.
  std::optional<int> device{};
  /// The priority of the stream that asynchronous calls run on, as CUDA counts it. The highest by default.
  std::optional<int> stream_priority{};
  /// The most thread blocks that NCCL may use for one call. The least that any rank gives holds for all.
  std::optional<int> max_ctas{};
  /// The stricter checks, in place of `TUTTI_CHECK`; one rank turns them on for all. `Nccl` compares each
  /// call before its launch and inspects pointers; `Host` and `Mpi` refuse the orders that `Nccl` refuses.
  std::optional<bool> check{};
  /// The key that admits ranks to the job, in place of `TUTTI_TOKEN` or the user's key file. It is never
  /// sent.
  std::string token{};
};

namespace detail {

inline void expect_valid(const Options& options, const char* call, const Site& site) {
  constexpr std::size_t longest_name = 256;
  if (options.timeout && options.timeout->count() <= 0)
    refuse(call, site, {"Options::timeout is ", to_text(*options.timeout), ", but must be positive"});
  if (options.max_ctas.value_or(1) < 1)
    refuse(call, site, {"Options::max_ctas is ", *options.max_ctas, ", but must be positive"});
  if (options.name.size() > longest_name)
    refuse(call, site, {"Options::name is longer than ", longest_name, " bytes"});
}

}  // namespace detail
}  // namespace tutti
