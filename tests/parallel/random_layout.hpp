#pragma once

// Random marks for one parameter, and by plain loops the gradient that one rank would compute for it.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "support/suite.hpp"

namespace support {

/// Every rank makes the same one. An ordinary layout has the same marks everywhere, on groups that follow the
/// axes. Any other has groups of arbitrary ranks, or one rank whose marks differ.
class RandomLayout {
 public:
  static constexpr std::int64_t rows = 12, columns = 2;
  enum : std::size_t { ep, pp, dp, cp, tp, no_axis };

  /// One rank's. Ranks with the same color form a group.
  struct Marks {
    int shard_color = 0, tie_color = 0;
    bool is_sharded = false, is_tied = false, is_sequence_parallel = false;
    std::size_t split = 0, distinct_axis = no_axis;
  };

  RandomLayout(const tutti::Mesh& mesh, unsigned seed, bool is_ordinary)
      : random_{seed},
        extents_{mesh.ep, mesh.pp, mesh.dp, mesh.cp, mesh.tp},
        is_ordinary_{is_ordinary},
        marks_(size()) {
    // Along an axis of 4, shards may be cut among pairs, and tied across the pairs.
    Spans shards{}, ties{};
    Marks common{
        .is_sharded = below(3) != 0, .is_tied = below(2) == 0, .split = below(5), .distinct_axis = below(12)};
    for (std::size_t axis = 0; axis < no_axis; ++axis) {
      if (common.is_sharded && below(axis == pp ? 6 : 2) == 0)
        shards[axis] = extents_[axis] == 4 && below(2) == 0 ? Span::pair : Span::all;
      if (common.is_tied && shards[axis] != Span::all && below(2) == 0)
        ties[axis] = shards[axis] == Span::pair ? Span::across_pairs : Span::all;
    }
    common.is_sequence_parallel =
        shards[tp] == Span::none && ties[tp] == Span::none && common.distinct_axis != tp && below(2) == 0;
    for (std::size_t rank = 0; rank < size(); ++rank) {
      marks_[rank] = common;
      marks_[rank].shard_color = color_of(rank, shards);
      marks_[rank].tie_color = color_of(rank, ties);
    }
    if (!is_ordinary) {
      disturb();
    } else if (common.is_tied && below(3) == 0) {
      averaged_copies_ = (ties[pp] == Span::none  ? 1
                          : ties[pp] == Span::all ? extents_[pp]
                                                  : 2) *
                         (ties[tp] == Span::none  ? 1
                          : ties[tp] == Span::all ? extents_[tp]
                                                  : 2);
    }
    connect();
  }

  [[nodiscard]] bool is_ordinary() const { return is_ordinary_; }
  [[nodiscard]] const Marks& marks(std::size_t rank) const { return marks_[rank]; }
  [[nodiscard]] tutti::Reduction tie_gradient() const { return averaged_copies_ ? tutti::avg : tutti::sum; }

  [[nodiscard]] std::size_t tensor_of(std::size_t rank) const { return tensor_[rank]; }

  /// Gives a parameter the marks of this rank, whose groups are `shards` and `tie`. False if one is refused.
  bool mark(tutti::Parameters<Backend>& parameters, std::string_view name, const Comm& shards,
            const Comm& tie) const try {
    const auto rank = static_cast<std::size_t>(shards.global_rank(shards.rank()));
    const Marks& own = marks_[rank];
    if (own.is_sharded) parameters.mark_sharded(name, shards, shard(rank));
    if (own.is_tied) parameters.mark_tied(name, tie, {.gradient = tie_gradient()});
    if (own.is_sequence_parallel) parameters.mark_sequence_parallel(name);
    if (own.distinct_axis < no_axis)
      parameters.mark_distinct(name, static_cast<tutti::Axis>(own.distinct_axis));
    return true;
  } catch (const tutti::ArgumentError&) {
    return false;
  }

  [[nodiscard]] tutti::ShardedInfo shard(std::size_t rank) const {
    using tutti::Remainder, tutti::Slice;
    const int index = shard_index(rank, rank), count = shard_index(rank, size());
    if (marks_[rank].is_sharded && marks_[rank].split == 4) {  // each shard reaches two rows into the next
      const std::int64_t start = rows * index / count, stop = std::min(rows * (index + 1) / count + 2, rows);
      return {{stop - start, columns},
              {rows, columns},
              tutti::SlicesPair{{Slice{}, Slice{}}, {Slice{start, stop}, Slice{}}}};
    }
    const tutti::SplitConfig splits[] = {
        {.remainder = Remainder::uneven},
        {.remainder = Remainder::pad},
        {.contiguous_chunks = {9, 2, 1}, .replicate = true, .remainder = Remainder::pad},
        {.split_dim = 1, .replicate = true, .remainder = Remainder::uneven}};
    return tutti::shard_of(splits[marks_[rank].split % 4], {rows, columns}, index, count);
  }

  /// The element of the whole, from 1, at each place of a rank's shard; 0 for padding.
  [[nodiscard]] const std::vector<int>& elements(std::size_t rank) const { return elements_[rank]; }

  /// The ranks that hold a copy of this rank's `element`.
  [[nodiscard]] std::vector<std::size_t> holders(std::size_t rank, int element) const {
    std::vector<std::size_t> found;
    for (std::size_t other = 0; other < size(); ++other) {
      if (tensor_[other] == tensor_[rank] && std::ranges::count(elements_[other], element) != 0)
        found.push_back(other);
    }
    return found;
  }

  /// The gradient of a rank's own loss.
  [[nodiscard]] float local_gradient(std::size_t rank, int element) const {
    return static_cast<float>((1 << computed_by(rank) % 8) + element);
  }

  /// The gradient of the mean loss: every part that some rank has computed, once.
  [[nodiscard]] double one_rank_gradient(std::size_t rank, int element) const {
    std::set<std::size_t> parts;
    for (const std::size_t holder : holders(rank, element)) parts.insert(computed_by(holder));
    double total = 0;
    for (const std::size_t part : parts) total += local_gradient(part, element);
    return total / (extents_[ep] * extents_[dp] * extents_[cp] * averaged_copies_.value_or(1));
  }

 private:
  enum class Span { none, all, pair, across_pairs };
  using Spans = std::array<Span, no_axis>;
  using Link = std::function<bool(std::size_t, std::size_t)>;

  [[nodiscard]] std::size_t size() const {
    return static_cast<std::size_t>(std::accumulate(extents_.begin(), extents_.end(), 1, std::multiplies{}));
  }
  std::size_t below(std::size_t limit) { return random_() % limit; }

  [[nodiscard]] int at(std::size_t rank, std::size_t axis) const {
    auto rest = static_cast<int>(rank);
    for (std::size_t inner = tp; inner > axis; --inner) rest /= extents_[inner];
    return rest % extents_[axis];
  }

  /// The one axis along which two ranks differ, if there is just one.
  [[nodiscard]] std::size_t axis_between(std::size_t left, std::size_t right) const {
    std::size_t found = no_axis;
    for (std::size_t axis = 0; axis < no_axis; ++axis) {
      if (at(left, axis) == at(right, axis)) continue;
      if (found != no_axis) return no_axis;
      found = axis;
    }
    return found;
  }

  [[nodiscard]] int color_of(std::size_t rank, const Spans& spans) const {
    int color = 0;
    for (std::size_t axis = 0; axis < no_axis; ++axis) {
      const int parts[] = {at(rank, axis), 0, at(rank, axis) / 2, at(rank, axis) % 2};
      color = color * extents_[axis] + parts[static_cast<std::size_t>(spans[axis])];
    }
    return color;
  }

  void disturb() {
    Marks& odd = marks_[below(size())];
    const std::size_t how = below(9);
    const std::size_t groups = 1 + below(size() / 2);
    if (how == 0) odd.is_tied = !odd.is_tied;
    if (how == 1) odd.split = (odd.split + 1) % 5;
    if (how == 2) odd.distinct_axis = below(no_axis);
    if (how == 3) odd.is_sequence_parallel = !odd.is_sequence_parallel;
    if (how == 4) std::swap(odd.tie_color, marks_[below(size())].tie_color);
    if (how == 5) std::swap(odd.shard_color, marks_[below(size())].shard_color);
    for (std::size_t rank = 0; how > 5 && rank < size(); ++rank) {
      int Marks::* const color = how == 6 ? &Marks::shard_color : &Marks::tie_color;
      marks_[rank].*color = static_cast<int>(rank % groups);
      std::swap(marks_[rank].*color, marks_[below(rank + 1)].*color);
    }
  }

  [[nodiscard]] bool share_shard_group(std::size_t left, std::size_t right) const {
    return left == right ||
           (marks_[left].is_sharded && marks_[left].shard_color == marks_[right].shard_color);
  }
  [[nodiscard]] bool share_tie(std::size_t left, std::size_t right) const {
    return marks_[left].is_tied && marks_[left].tie_color == marks_[right].tie_color;
  }

  /// How many ranks below `end` are in the shard group of `rank`.
  [[nodiscard]] int shard_index(std::size_t rank, std::size_t end) const {
    int count = 0;
    for (std::size_t other = 0; other < end; ++other) count += share_shard_group(rank, other) ? 1 : 0;
    return count;
  }

  /// For each rank, the first that it reaches through links.
  [[nodiscard]] std::vector<std::size_t> components(const Link& is_linked) const {
    std::vector<std::size_t> first = counting(size(), std::size_t{0});
    for (std::size_t left = 0; left < size(); ++left) {
      for (std::size_t right = 0; right < size(); ++right) {
        const std::size_t low = std::min(first[left], first[right]),
                          high = std::max(first[left], first[right]);
        if (is_linked(left, right)) std::ranges::replace(first, high, low);
      }
    }
    return first;
  }

  void connect() {
    const Link is_same_name = [this](std::size_t left, std::size_t right) {
      const std::size_t axis = axis_between(left, right);
      return axis != no_axis && axis != pp && axis != marks_[left].distinct_axis;
    };
    tensor_ = components([&](std::size_t left, std::size_t right) {
      return is_same_name(left, right) || share_shard_group(left, right) || share_tie(left, right);
    });
    replica_ = components([&](std::size_t left, std::size_t right) {
      return is_same_name(left, right) && shard_index(left, left) == shard_index(right, right);
    });
    for (std::size_t rank = 0; rank < size(); ++rank) {
      const tutti::ShardedInfo info = shard(rank);
      tutti::extract_shard(info, counting(rows * columns, 1),
                           elements_.emplace_back(element_count(info.local_shape)));
    }
  }

  /// Replicas along tp repeat the first one's gradient, unless a mark says that each has its own part.
  [[nodiscard]] std::size_t computed_by(std::size_t rank) const {
    std::size_t first = rank;
    for (std::size_t other = 0; other < size(); ++other) {
      if (replica_[other] != replica_[rank] || at(other, tp) == at(rank, tp)) continue;
      if (marks_[rank].is_sequence_parallel || share_tie(rank, other)) return rank;
      if (axis_between(rank, other) == tp) first = std::min(first, other);
    }
    return first;
  }

  std::mt19937 random_;
  std::array<int, no_axis> extents_;
  bool is_ordinary_;
  std::vector<Marks> marks_;
  std::optional<int> averaged_copies_;  // of a tie that averages, among those that see the same data
  std::vector<std::size_t> tensor_;     // equal on the ranks that hold shards or copies of one tensor
  std::vector<std::size_t> replica_;    // equal on those that the axes alone make copies of each other
  std::vector<std::vector<int>> elements_;
};

}  // namespace support
