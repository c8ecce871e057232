#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/core/hash.hpp>
#include <tutti/core/ranks.hpp>
#include <tutti/core/reduction.hpp>
#include <tutti/parallel/mesh.hpp>

// Where a parameter's marks put its copies, and how often each copy's gradient is counted.
//
// Along each axis, some coordinates hold the same shard: all where it is replicated, one where it is sharded
// or distinct, and one of each shard group where such a group has only a part of the axis. The ranks that
// this connects are a replica set, which is named by its first rank. Shard groups and ties connect replica
// sets.
//
// The data axes are ep, dp and cp. The model's loss is the mean of the losses along them, so an element's
// gradient is the sum of all its copies' gradients, less those that only repeat another along tp, over the
// size of the data axes. Averaging in a replica set gives a part of that divisor, and a tie that has several
// ranks of a replica set sums that set's gradient several times. `gradient_scale` makes up for both.
namespace tutti::detail {

/// What one rank's marks say of a parameter. Ranks are those of the mesh, in the order of their group.
struct PlacementMarks {
  Mesh mesh{};
  int rank = 0;
  /// For each axis and coordinate, the first coordinate that holds the same shard.
  std::vector<int> first_copies[axis_count]{};
  std::vector<int> shard_ranks{rank};
  std::vector<int> tie_ranks{rank};
  std::optional<Reduction> tie_gradient{};
  bool shards_overlap = false;
  bool sequence_parallel = false;
};

/// What follows from them.
class Placement {
 public:
  explicit Placement(PlacementMarks marks) : marks_{std::move(marks)} {
    std::vector<int> common;
    for (const Axis axis : all_axes) {
      const std::vector<int>& first = marks_.first_copies[axis_index(axis)];
      copies_[axis_index(axis)] = static_cast<int>(std::count(first.begin(), first.end(), 0));
      common.insert(common.end(), first.begin(), first.end());
    }
    count_tie();
    const std::vector<int> shards = replica_sets_of(marks_.shard_ranks);
    const std::vector<int> tied = replica_sets_of(marks_.tie_ranks);
    error_ = find_error(shards, tied);
    all_copies_ = static_cast<int>(tied.size());
    for (const int count : copies_) all_copies_ *= count;

    // Where shards overlap and are tied, sums over the one and then the other reach every copy only if all
    // shard groups are one group shifted, and all ties too.
    const auto shifts = [&](std::vector<int> sets) {
      for (int& set : sets) set -= replica_set_of(marks_.rank);
      return marks_.shards_overlap && shards.size() > 1 && tied.size() > 1 ? sets : std::vector<int>{};
    };
    const std::vector<int> counts{tie_.dp_and_cp, tie_.ep, tie_.tp, tie_.data_shards, tie_.expert_shards};
    const std::string marked = describe_marks();
    for_replicas_ = marked + describe_groups({common, counts, shards, tied});
    for_shards_ = marked + describe_groups({common, counts, shifts(tied)});
    for_tie_ = describe_axes() + describe_groups({common, shifts(shards)});
  }

  /// Why some gradient would be counted twice or not at all; empty if none is.
  [[nodiscard]] const std::string& error() const { return error_; }

  /// What must be equal on the ranks of a replica set, of a shard group and of a tie.
  [[nodiscard]] const std::string& for_replicas() const { return for_replicas_; }
  [[nodiscard]] const std::string& for_shards() const { return for_shards_; }
  [[nodiscard]] const std::string& for_tie() const { return for_tie_; }

  /// How many ranks hold this rank's shard, along the axes and through its tie.
  [[nodiscard]] int copies() const { return all_copies_; }

  /// True on exactly one copy of an element, and on the copies that differ from that one only along dp.
  /// `holders` are the ranks of the shard group that have the element.
  [[nodiscard]] bool is_first_apart_from_dp(std::vector<int> holders) const {
    holders.insert(holders.end(), marks_.tie_ranks.begin(), marks_.tie_ranks.end());
    const std::vector<int> sets = replica_sets_of(holders);
    return first_copy(marks_.rank, {Axis::ep, Axis::cp, Axis::tp}) == marks_.rank &&
           *std::min_element(sets.begin(), sets.end()) == replica_set_of(marks_.rank);
  }

  /// The factor of a gradient before it is combined, if the loss is averaged over dp and cp, and over ep.
  [[nodiscard]] double gradient_scale(bool over_dp_and_cp, bool over_ep) const {
    const auto shards_along = [&](Axis axis) { return extent_of(marks_.mesh, axis) / copies_along(axis); };
    const bool adds_up = marks_.tie_gradient == Reduction::sum || marks_.tie_gradient == Reduction::prod;
    double factor = 1;
    double divisor = adds_up ? tie_.dp_and_cp : 1;
    if (over_dp_and_cp) {
      divisor *= shards_along(Axis::dp) * shards_along(Axis::cp);
      if (!adds_up) factor *= tie_.data_shards;
    }
    if (over_ep) {
      divisor *= shards_along(Axis::ep) * (adds_up ? tie_.ep : 1);
      if (!adds_up) factor *= tie_.expert_shards;
    }
    return factor / divisor;
  }

 private:
  /// How the ranks of the tie lie in the mesh.
  struct TieCounts {
    int dp_and_cp = 1, ep = 1, tp = 1;  // its ranks in each of its replica sets, along these axes
    int data_shards = 1;                // the places of its replica sets along dp and cp
    int expert_shards = 1;              // and along ep
    bool is_even = true;                // each count holds throughout the tie
  };

  [[nodiscard]] int copies_along(Axis axis) const { return copies_[axis_index(axis)]; }

  /// The first rank with the same shard among those that differ from `rank` along `axes`.
  [[nodiscard]] int first_copy(int rank, std::initializer_list<Axis> axes) const {
    for (const Axis axis : axes) {
      const int coordinate = coordinate_of(marks_.mesh, rank, axis);
      rank = moved_along(marks_.mesh, rank, axis, marks_.first_copies[axis_index(axis)][to_size(coordinate)]);
    }
    return rank;
  }

  [[nodiscard]] int replica_set_of(int rank) const {
    return first_copy(rank, {Axis::ep, Axis::dp, Axis::cp, Axis::tp});
  }

  /// Each once, in the order of `ranks`.
  [[nodiscard]] std::vector<int> replica_sets_of(const std::vector<int>& ranks) const {
    std::vector<int> sets;
    std::vector<bool> is_listed(static_cast<std::size_t>(ranks_in(marks_.mesh)));
    for (const int rank : ranks) {
      const int set = replica_set_of(rank);
      if (!is_listed[to_size(set)]) sets.push_back(set);
      is_listed[to_size(set)] = true;
    }
    return sets;
  }

  /// How many ranks the tie has if copies along `merged` count as one, and the axes `ignored` are left out.
  int count_in_tie(std::initializer_list<Axis> merged, std::initializer_list<Axis> ignored = {}) {
    std::vector<int> times(static_cast<std::size_t>(ranks_in(marks_.mesh)));
    int count = 0;
    int most = 0;
    for (const int member : marks_.tie_ranks) {
      int rank = first_copy(member, merged);
      for (const Axis axis : ignored) rank = moved_along(marks_.mesh, rank, axis, 0);
      if (++times[to_size(rank)] == 1) ++count;
      most = std::max(most, times[to_size(rank)]);
    }
    tie_.is_even = tie_.is_even && to_size(count * most) == marks_.tie_ranks.size();
    return count;
  }

  void count_tie() {
    using enum Axis;
    tie_.data_shards = count_in_tie({dp, cp}, {ep, pp, tp});
    tie_.expert_shards = count_in_tie({ep}, {pp, dp, cp, tp});
    if (count_in_tie({ep, dp, cp}, {pp, tp}) != tie_.data_shards * tie_.expert_shards) tie_.is_even = false;
    if (!marks_.tie_gradient) return;
    const int without_dp_and_cp = count_in_tie({dp, cp});
    const int without_data_axes = count_in_tie({ep, dp, cp});
    tie_.dp_and_cp = static_cast<int>(marks_.tie_ranks.size()) / without_dp_and_cp;
    tie_.ep = without_dp_and_cp / without_data_axes;
    tie_.tp = without_data_axes / count_in_tie({ep, dp, cp, tp});
  }

  [[nodiscard]] std::string find_error(const std::vector<int>& shards, const std::vector<int>& tied) const {
    if (shards.size() != marks_.shard_ranks.size())
      return "two ranks of its shard group are also copies of each other along the axes of the mesh";
    std::vector<int> both = shards;
    both.insert(both.end(), tied.begin(), tied.end());
    if (replica_sets_of(both).size() + 1 != both.size())
      return "it is tied to a copy of another of its shards";
    if (!tie_.is_even) return "its tie has more of some copies than of others, so they would not count alike";
    for (const auto& [axis, count] : {std::pair{Axis::ep, tie_.ep}, std::pair{Axis::tp, tie_.tp}}) {
      if (count != 1 && count != copies_along(axis)) {
        return text({"its tie has ", count, " of the ", copies_along(axis), " copies along ", name_of(axis),
                     ", so their gradients would differ; tie it across all of them or one"});
      }
    }
    if (marks_.sequence_parallel && tie_.tp != 1)
      return "its gradient would be reduced along tp twice: as tied and as sequence-parallel";
    return {};
  }

  [[nodiscard]] std::string describe_axes() const {
    std::string axes;
    for (const Axis axis : all_axes) {
      if (copies_along(axis) > 1) append(axes, {axes.empty() ? "" : ",", name_of(axis)});
    }
    return axes.empty() ? "" : ", with copies along " + axes;
  }

  [[nodiscard]] std::string describe_marks() const {
    std::string marks = describe_axes();
    if (marks_.sequence_parallel && copies_along(Axis::tp) > 1) marks += ", sequence-parallel";
    if (marks_.shard_ranks.size() > 1)
      append(marks, {", sharded among ", marks_.shard_ranks.size(), " ranks"});
    if (marks_.tie_ranks.size() > 1) {
      append(marks, {", tied across ", marks_.tie_ranks.size(), " ranks by ",
                     marks_.tie_gradient ? name_of(*marks_.tie_gradient) : "no reduction"});
    }
    return marks;
  }

  /// Stands for lists that are too long to show.
  static std::string describe_groups(std::initializer_list<std::vector<int>> lists) {
    std::uint64_t digest = 0;
    for (const std::vector<int>& list : lists) digest = digest_of(list_ranks(list), digest);
    return text({" (arrangement of groups ", digest, ")"});
  }

  PlacementMarks marks_;
  int copies_[axis_count]{};
  int all_copies_ = 1;
  TieCounts tie_;
  std::string error_;
  std::string for_replicas_;
  std::string for_shards_;
  std::string for_tie_;
};

}  // namespace tutti::detail
