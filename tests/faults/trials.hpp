#pragma once

// What the tests of the rules of order share.

#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "faults.hpp"

namespace faults {

/// What makes the back end enforce the rules.
inline constexpr std::optional<bool> enforcing = support::on_host ? std::optional{true} : std::nullopt;

/// Runs series of calls, each on a new communicator.
class Trials {
 public:
  using Calls = std::function<void(support::Comm&)>;

  Trials(support::Comm& world, const Gate& gate) : rank{world.rank()}, world_{world}, fresh_{world, gate} {}

  const int rank;

  /// `count` floats that hold `value`, until the end of the next trial.
  std::span<float> buffer(std::size_t count, float value = 0) {
    return {buffers_.emplace_back(support::upload(world_, std::vector(count, value))).data(), count};
  }

  /// Every rank must get a MismatchError that holds `parts`, at the latest when it waits for its peers.
  void refuses(std::initializer_list<std::string_view> parts, const Calls& calls,
               tutti::Site site = tutti::Site::current()) {
    support::Comm comm = fresh_.next();
    support::check_throws<tutti::MismatchError>([&] { finish(comm, calls); }, parts, site);
    fresh_.recover();
    buffers_.clear();
  }

  /// Afterwards each buffer in `results` must be filled with its value.
  void accepts(const std::vector<std::pair<std::span<float>, float>>& results, const Calls& calls) {
    support::Comm comm = fresh_.next();
    finish(comm, calls);
    for (const auto& [result, value] : results)
      CHECK((support::download(comm, result) == std::vector(result.size(), value)));
    buffers_.clear();
  }

 private:
  static void finish(support::Comm& comm, const Calls& calls) {
    calls(comm);
    comm.synchronize();
    tutti::barrier(comm);
  }

  support::Comm& world_;
  FreshCommunicators fresh_;
  std::vector<support::Array<float>> buffers_;
};

inline void try_on(int ranks, const std::function<void(Trials&)>& body) {
  const Gate gate;
  const auto with_trials = [&](support::Comm& world) {
    Trials trials{world, gate};
    body(trials);
    tutti::barrier(world);
  };
  support::on_world(ranks, with_trials, with_long_timeout(enforcing), {.deadline = 10min});
}

}  // namespace faults
