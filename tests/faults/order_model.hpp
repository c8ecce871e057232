#pragma once

// Random programs on one communicator, and what NCCL's rules of order and grouping say of each.

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "chaos_program.hpp"

namespace order {

using chaos::Rng;
using tutti::detail::Kind;
using tutti::detail::to_size;

struct Call {
  Kind kind = Kind::all_reduce;  ///< or broadcast, send or recv
  std::size_t count = 0;
  int peer = 0;  ///< or the root

  friend bool operator==(const Call&, const Call&) = default;
};
using Launch = std::vector<Call>;
using Launches = std::vector<Launch>;
/// Each rank's launches.
using Program = std::vector<Launches>;

/// All ranks first follow one order of calls. Then some swap, join or cut launches.
inline Program random_program(int ranks, Rng& rng) {
  constexpr std::size_t counts[] = {0, 1, 300, 70'000};
  const std::size_t message = counts[rng.below(std::size(counts))];
  Program program(to_size(ranks));
  const bool circles = rng.below(4) == 0;  // one message goes round, so that a swap can close a ring
  for (std::size_t step = 0, steps = circles ? program.size() : 3 + rng.below(6); step < steps; ++step) {
    const std::size_t from = circles ? step : rng.below(program.size());
    if (circles || rng.below(3) != 0) {
      const std::size_t to = (from + 1 + (circles ? 0 : rng.below(program.size() - 1))) % program.size();
      program[from].push_back({{Kind::send, message, static_cast<int>(to)}});
      program[to].push_back({{Kind::recv, message, static_cast<int>(from)}});
      continue;
    }
    Launch collectives(1 + rng.below(2));
    for (Call& call : collectives) {
      call.count = counts[rng.below(std::size(counts))];
      if (rng.below(2) == 0) call = {Kind::broadcast, call.count, static_cast<int>(from)};
    }
    for (Launches& launches : program) launches.push_back(collectives);
  }
  for (std::size_t left = 1 + rng.below(2); left > 0; --left) {
    Launches& launches = program[rng.below(program.size())];
    if (launches.size() < 2) continue;
    const auto first = launches.begin() + static_cast<std::ptrdiff_t>(rng.below(launches.size() - 1));
    if (rng.below(2) == 0) {
      std::swap(first[0], first[1]);
    } else if (first->size() > 1 && rng.below(2) == 0) {
      const Call last = first->back();
      first->pop_back();
      launches.insert(first + 1, Launch{last});
    } else {
      first->insert(first->end(), first[1].begin(), first[1].end());
      launches.erase(first + 1);
    }
  }
  return program;
}

inline std::string describe(const Program& program) {
  std::string out;
  for (std::size_t rank = 0; rank < program.size(); ++rank) {
    tutti::detail::append(out, {"\nrank ", rank, ":"});
    for (const Launch& launch : program[rank]) {
      out += " {";
      for (const Call& call : launch)
        tutti::detail::append(out, {" ", name_of(call.kind), "(", call.count, ", ", call.peer, ")"});
      out += " }";
    }
  }
  return out;
}

/// The first rule that a program breaks.
enum class Verdict {
  accepted,
  other_collectives,   ///< they differ, or their order does
  other_groups,        ///< they are cut into launches differently
  across_collectives,  ///< a send and its recv come after different numbers of them
  crossed,             ///< two ranks' launches each need a later launch of the other
  ring,                ///< the same among more ranks
};

/// Judges a program from its text, without running it.
class Rules {
 public:
  explicit Rules(const Program& program) : program_{program}, groups_(program.size()) {
    std::map<std::pair<int, int>, std::vector<End>> sends;
    std::map<std::pair<int, int>, std::vector<End>> receives;
    for (int rank = 0; to_size(rank) < program.size(); ++rank) {
      End end{to_size(rank), 0, 0};
      for (const Launch& launch : program[end.rank]) {
        Launch group = launch;
        std::erase_if(group, [](const Call& call) { return is_transfer(call.kind); });
        end.collectives += group.size();
        if (!group.empty()) groups_[end.rank].push_back(group);
        for (const Call& call : launch) {
          if (call.kind == Kind::send) sends[{rank, call.peer}].push_back(end);
          if (call.kind == Kind::recv) receives[{call.peer, rank}].push_back(end);
        }
        ++end.launch;
      }
    }
    for (const auto& [pair, ends] : sends) {
      for (std::size_t index = 0; index < ends.size(); ++index) {
        needs_.emplace_back(ends[index], receives[pair].at(index));
        needs_.emplace_back(receives[pair].at(index), ends[index]);
      }
    }
  }

  [[nodiscard]] Verdict verdict() const {
    using std::ranges::any_of;
    if (any_of(groups_, [&](const Launches& groups) { return joined(groups) != joined(groups_[0]); }))
      return Verdict::other_collectives;
    if (any_of(groups_, [&](const Launches& groups) { return groups != groups_[0]; }))
      return Verdict::other_groups;
    if (any_of(needs_, [](const Need& need) { return need.first.collectives != need.second.collectives; }))
      return Verdict::across_collectives;
    for (const auto& [early, needed] : needs_) {
      for (const auto& [late, also_needed] : needs_) {
        if (early.rank == late.rank && needed.rank == also_needed.rank && early.launch < late.launch &&
            needed.launch > also_needed.launch)
          return Verdict::crossed;
      }
    }
    return has_cycle() ? Verdict::ring : Verdict::accepted;
  }

 private:
  /// Where a send or a receive is, and how many collectives come before it or in its launch.
  struct End {
    std::size_t rank, launch, collectives;
  };
  /// The first's launch cannot finish until the second's has begun.
  using Need = std::pair<End, End>;

  static Launch joined(const Launches& launches) {
    Launch all;
    for (const Launch& launch : launches) all.insert(all.end(), launch.begin(), launch.end());
    return all;
  }

  [[nodiscard]] bool has_cycle() const {
    std::vector<std::size_t> finished(program_.size());
    const auto is_waiting = [&](std::size_t rank) {
      return std::ranges::any_of(needs_, [&](const Need& need) {
        return need.first.rank == rank && need.first.launch == finished[rank] &&
               need.second.launch > finished[need.second.rank];
      });
    };
    for (bool moved = true; std::exchange(moved, false);) {
      for (std::size_t rank = 0; rank < program_.size(); ++rank) {
        for (; finished[rank] < program_[rank].size() && !is_waiting(rank); ++finished[rank]) moved = true;
      }
    }
    return !std::ranges::equal(finished, program_, {}, {}, [](const Launches& all) { return all.size(); });
  }

  const Program& program_;
  std::vector<Launches> groups_;  // each rank's collectives, as they are cut into launches
  std::vector<Need> needs_;
};

}  // namespace order
