#pragma once

// Random programs of calls, and what each call must give, worked out one rank at a time.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include <tutti/core/comm_info.hpp>
#include <tutti/core/op.hpp>

namespace chaos {

using tutti::detail::Kind;
using tutti::detail::to_size;

/// A call on whichever communicator a rank has. A `send` stands for a shift: to the next rank, from the last.
struct Call {
  Kind kind = Kind::all_reduce;
  std::size_t count = 1;  ///< of one rank's part
  std::size_t root = 0;   ///< modulo the number of ranks
  tutti::Reduction reduction = tutti::sum;
  std::uint64_t salt = 0;
};

/// One launch, or a split. Communicators are numbered in the order in which they are made, from the world's
/// 0.
struct Step {
  std::size_t communicator = 0;
  std::vector<Call> calls{};  ///< none in a split
  bool grouped = false;
  bool asynchronous = false;
  std::vector<int> colors{};  ///< of a split, by world rank
  std::vector<int> keys{};
};

/// Seeded numbers that are the same with every standard library.
class Rng {
 public:
  explicit Rng(std::uint64_t seed) : engine_{seed} {}
  std::size_t below(std::size_t limit) { return engine_() % limit; }

 private:
  std::mt19937_64 engine_;
};

class Program {
 public:
  Program(Rng& rng, std::optional<int> given_ranks)
      : ranks{given_ranks.value_or(2 + static_cast<int>(rng.below(7)))} {
    std::vector<int> all;
    all.reserve(to_size(ranks));
    for (int rank = 0; rank < ranks; ++rank) all.push_back(rank);
    members_.emplace_back(to_size(ranks), all);
    for (std::size_t left = 4 + rng.below(12); left > 0; --left) {
      Step step{.communicator = rng.below(members_.size())};
      rng.below(6) == 0 ? make_split(step, rng) : make_launch(step, rng);
      steps.push_back(step);
    }
    steps.push_back({.calls = {Call{}}});
  }

  /// The world ranks of the communicator that `world_rank` has under this number.
  [[nodiscard]] const std::vector<int>& members(std::size_t communicator, int world_rank) const {
    return members_[communicator][to_size(world_rank)];
  }

  int ranks;
  std::vector<Step> steps;

 private:
  static void make_launch(Step& step, Rng& rng) {
    constexpr tutti::Reduction reductions[] = {tutti::sum, tutti::min, tutti::max};
    constexpr std::size_t limits[] = {2, 10, 10, 300, 300, 300, 3000, 3000, 20'000};
    step.grouped = rng.below(3) == 0;
    step.asynchronous = rng.below(3) == 0;
    for (std::size_t left = step.grouped ? 1 + rng.below(4) : 1; left > 0; --left) {
      // All-reduces come oftener, since neighbours in a group take a way of their own.
      const auto kind =
          rng.below(4) == 0 ? Kind::all_reduce : static_cast<Kind>(rng.below(step.grouped ? 10 : 9));
      const std::size_t limit = limits[rng.below(std::size(limits))];
      step.calls.push_back(
          {kind, rng.below(limit), rng.below(840), reductions[rng.below(3)], rng.below(1000)});
    }
  }

  void make_split(Step& step, Rng& rng) {
    for (int rank = 0; rank < ranks; ++rank) {
      step.colors.push_back(static_cast<int>(rng.below(2)));
      step.keys.push_back(static_cast<int>(rng.below(3)));
    }
    std::vector<std::vector<int>> made(to_size(ranks));
    for (int rank = 0; rank < ranks; ++rank) {
      for (int key = 0; key < 3; ++key) {
        for (const int other : members(step.communicator, rank)) {
          if (step.colors[to_size(other)] == step.colors[to_size(rank)] && step.keys[to_size(other)] == key)
            made[to_size(rank)].push_back(other);
        }
      }
    }
    members_.push_back(made);
  }

  std::vector<std::vector<std::vector<int>>> members_;
};

/// One call as one rank sees it.
struct Model {
  Call call;
  const std::vector<int>& members;
  std::size_t rank;

  static constexpr int untouched = -1;

  [[nodiscard]] std::size_t root() const { return call.root % members.size(); }

  [[nodiscard]] std::vector<int> input() const {
    const bool in_parts =
        call.kind == Kind::reduce_scatter || call.kind == Kind::scatter || call.kind == Kind::all_to_all;
    std::vector<int> values(call.count * (in_parts ? members.size() : 1));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = element(rank, i);
    return values;
  }

  [[nodiscard]] std::vector<int> output() const {
    const bool in_parts =
        call.kind == Kind::all_gather || call.kind == Kind::gather || call.kind == Kind::all_to_all;
    std::vector<int> values(call.count * (in_parts ? members.size() : 1));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = result(i / call.count, i % call.count);
    return values;
  }

 private:
  [[nodiscard]] int element(std::size_t of_rank, std::size_t index) const {
    return static_cast<int>((call.salt + index * 7919 + to_size(members[of_rank]) * (index + 104'729)) %
                            100'003);
  }

  [[nodiscard]] int reduced(std::size_t index) const {
    int total = element(0, index);
    for (std::size_t other = 1; other < members.size(); ++other) {
      const int value = element(other, index);
      total = call.reduction == tutti::sum   ? total + value
              : call.reduction == tutti::min ? std::min(total, value)
                                             : std::max(total, value);
    }
    return total;
  }

  [[nodiscard]] int result(std::size_t part, std::size_t index) const {
    const std::size_t in_own_part = rank * call.count + index;
    switch (call.kind) {
      case Kind::all_reduce: return reduced(index);
      case Kind::reduce: return rank == root() ? reduced(index) : untouched;
      case Kind::reduce_scatter: return reduced(in_own_part);
      case Kind::broadcast: return element(root(), index);
      case Kind::all_gather: return element(part, index);
      case Kind::gather: return rank == root() ? element(part, index) : untouched;
      case Kind::scatter: return element(root(), in_own_part);
      case Kind::all_to_all: return element(part, in_own_part);
      case Kind::send: return element((rank + members.size() - 1) % members.size(), index);
      default: return untouched;
    }
  }
};

}  // namespace chaos
