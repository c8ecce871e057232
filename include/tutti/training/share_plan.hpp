#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/parameters/layout.hpp>
#include <tutti/training/share_kernels.hpp>

// How the segments of the trained parameters are divided into shares, and over which groups a share's
// gradient is combined once it has been reduce-scattered over dp.
//
// Each segment is divided on its own. So ranks that hold copies of it, along another axis, through a tie or
// as a shared box, divide it alike, and those at one dp coordinate combine their shares directly. A group is
// *crossed* if it joins ranks with different shares, as a tie that spans dp does.
namespace tutti::detail {

/// A segment, and this rank's share of it.
template <Backend B>
struct SegmentShare {
  StridedBox box;  ///< within the shard
  UntypedBuffer weights;
  const Communicator<B>* holders = nullptr;  ///< the ranks along dp that divide it; null if this one has all
  float gradient_scale = 1;
  std::uint64_t tag = 0;    ///< tells it from other segments in a call
  std::int64_t length = 0;  ///< of each rank's share, of which the last may end early
  std::int64_t begin = 0, end = 0;
  std::size_t offset = 0;

  [[nodiscard]] int rank() const { return holders != nullptr ? holders->rank() : 0; }
  [[nodiscard]] int ranks() const { return holders != nullptr ? holders->size() : 1; }

  /// Whether the ranks' shares lie end to end in the tensor, as a collective's parts do.
  [[nodiscard]] bool is_evenly_divided() const {
    return box.is_contiguous() && box.count == ranks() * length;
  }
  /// This rank's whole share.
  [[nodiscard]] ShareChunk own() const { return {box, begin, end - begin}; }
  /// How many elements this rank has of the stretch of the shares from `first` on.
  [[nodiscard]] std::int64_t own_length(std::int64_t first, std::int64_t count) const {
    return std::clamp<std::int64_t>(end - begin - first, 0, count);
  }
};

/// Shares start at multiples of this many elements, which keeps the ranks' parts of a call aligned.
inline constexpr std::int64_t share_alignment = 8;

template <Backend B>
class SharePlan {
 public:
  /// One launch that combines shares, or for a crossed group, one share.
  struct Combination {
    const Communicator<B>* comm;
    bool is_crossed;
    std::vector<std::pair<std::size_t, Reduction>> shares{};
  };

  /// Collective over the world, after a proof. Ranks that disagree about `trained` get a MismatchError.
  SharePlan(const ParameterSet<B>& set, const std::set<const ParameterState<B>*>& trained, bool over_ep,
            const UserCall& call)
      : layout_{set.layout} {
    for (const Segment<B>& segment : layout_->plan().segments(set)) {
      if (trained.contains(segment.parameter)) add(segment, over_ep);
    }
    compare_trained(set, trained, call);
    divide(set);
    list_combinations(set, over_ep, call);
  }

  std::vector<SegmentShare<B>> shares;
  std::vector<Share> descriptions;  ///< of the same, in the same order
  std::size_t size = 0;             ///< of all of them together
  std::vector<Combination> combinations;

 private:
  void add(const Segment<B>& segment, bool over_ep) {
    by_parameter_[segment.parameter].push_back(shares.size());
    sources_.push_back(&segment);
    shares.push_back(
        {.box = {segment.pair.local_slices, segment.parameter->shape},
         .weights = segment.parameter->values,
         .gradient_scale = static_cast<float>(segment.placement->gradient_scale(true, over_ep))});
  }

  static const std::string& key_of(const Parameter& parameter) {
    return parameter.tie ? parameter.tie->key : parameter.name;
  }

  /// The same on all ranks that hold the segment.
  [[nodiscard]] std::string label_of(std::size_t index) const {
    const Segment<B>& segment = *sources_[index];
    return text({in_quotes(key_of(*segment.parameter)), " at ", to_string(segment.pair.global_slices)});
  }

  /// The shares of a group's replicas, in an order that its ranks have in common.
  [[nodiscard]] std::vector<std::pair<std::size_t, const Replica<B>*>> shares_in(
      const ReplicaGroup<B>& group) const {
    std::vector<std::pair<std::size_t, const Replica<B>*>> found;
    for (const Replica<B>& replica : group.replicas) {
      const auto known = by_parameter_.find(replica.parameter);
      if (known == by_parameter_.end()) continue;
      for (const std::size_t index : known->second) {
        if (replica.box == nullptr || replica.box == sources_[index]->shared)
          found.emplace_back(index, &replica);
      }
    }
    return found;
  }

  void compare_trained(const ParameterSet<B>& set, const std::set<const ParameterState<B>*>& trained,
                       const UserCall& call) const {
    std::string first;
    for (const ReplicaGroups<B>* groups : {&layout_->plan().groups(), &layout_->plan().shard_groups()}) {
      for (const auto& [key, group] : *groups) {
        std::string lines;
        if (group.kind == ReplicaKind::shards) {
          for (const Replica<B>& replica : group.replicas)
            lines += trained.contains(replica.parameter) ? replica.label() + '\n' : "";
        } else {
          for (const auto& [index, replica] : shares_in(group)) append(lines, {label_of(index), "\n"});
        }
        std::string error =
            disagreement_about("what they train", *group.comm, digest_of(lines), [&] { return lines; }, call);
        if (first.empty()) first = std::move(error);
      }
    }
    if (first = first_text(*set.world, first, call); !first.empty())
      state_at(*set.world, call.site).fail_for_mismatch(call.name(), call.site, {first});
  }

  void divide(const ParameterSet<B>& set) {
    for (const auto& [key, group] : layout_->plan().groups()) {
      if (group.kind != ReplicaKind::dp) continue;
      for (const auto& [index, replica] : shares_in(group)) shares[index].holders = group.comm;
    }
    for (std::size_t index = 0; index < shares.size(); ++index) {
      SegmentShare<B>& share = shares[index];
      const std::int64_t step = share.ranks() * share_alignment;
      share.tag = digest_of(label_of(index)) % 1'000'000'000 + 1;
      share.length = (share.box.count + step - 1) / step * share_alignment;
      share.begin = std::min(share.length * share.rank(), share.box.count);
      share.end = std::min(share.begin + share.length, share.box.count);
      share.offset = std::exchange(size, size + static_cast<std::size_t>(share.end - share.begin));

      const Segment<B>& segment = *sources_[index];
      const Parameter& parameter = *segment.parameter;
      std::vector<int> holders;
      for (int rank = 0; segment.shared != nullptr && rank < segment.shared->holders->size(); ++rank)
        holders.push_back(set.world->group_rank(segment.shared->holders->global_rank(rank)));
      descriptions.push_back({parameter.name, key_of(parameter), parameter.unsharded_shape(),
                              segment.pair.global_slices, share.begin, share.end, share.offset,
                              segment.copies() / share.ranks(),
                              segment.placement->is_first_apart_from_dp(std::move(holders))});
    }
  }

  /// The labels of the segments that have a crossed group anywhere, each after the group's kind.
  [[nodiscard]] std::set<std::string> find_crossed(const ParameterSet<B>& set, const UserCall& call) const {
    std::string own;
    for (const auto& [key, group] : layout_->plan().groups()) {
      if (group.kind != ReplicaKind::box && group.kind != ReplicaKind::tie) continue;
      const auto members = shares_in(group);
      std::vector<int> ranks;
      for (const auto& [index, replica] : members) ranks.push_back(shares[index].rank());
      const std::vector<int> all = gather_lists(*group.comm, std::span<const int>{ranks}, call);
      for (std::size_t member = 0; group.comm->rank() == 0 && member < members.size(); ++member) {
        bool is_crossed = false;
        for (std::size_t at = member; at < all.size(); at += ranks.size())
          is_crossed = is_crossed || all[at] != ranks[member];
        if (is_crossed) append(own, {static_cast<int>(group.kind), label_of(members[member].first), "\n"});
      }
    }
    std::set<std::string> crossed;
    for (const std::string& lines : gather_texts(*set.world, own, call)) {
      for (std::string_view rest = lines; !rest.empty();) crossed.emplace(take_until(rest, '\n'));
    }
    return crossed;
  }

  /// In the order of `reduce_gradients`. A crossed group also involves the ranks along dp, so those of one
  /// kind go in the order of their labels, which all ranks share.
  void list_combinations(const ParameterSet<B>& set, bool over_ep, const UserCall& call) {
    const std::set<std::string> crossed = find_crossed(set, call);
    std::map<std::pair<ReplicaKind, std::string>, std::vector<Combination>> in_order;
    for (const auto& [key, group] : layout_->plan().groups()) {
      if (group.kind == ReplicaKind::dp || (group.kind == ReplicaKind::ep && !over_ep)) continue;
      Combination direct{group.comm, false};
      for (const auto& [index, replica] : shares_in(group)) {
        if (!replica->gradient) continue;
        if (shares[index].holders != nullptr &&
            crossed.contains(text({static_cast<int>(group.kind), label_of(index)}))) {
          in_order[{group.kind, label_of(index)}].push_back(
              {group.comm, true, {{index, *replica->gradient}}});
        } else if (shares[index].end != shares[index].begin) {
          direct.shares.emplace_back(index, *replica->gradient);
        }
      }
      if (!direct.shares.empty()) in_order[{group.kind, ""}].push_back(std::move(direct));
    }
    for (const auto& [place, some] : in_order)
      combinations.insert(combinations.end(), some.begin(), some.end());
  }

  std::shared_ptr<Layout<B>> layout_;  // owns the communicators that a proof has made

  // Only while it is constructed.
  std::vector<const Segment<B>*> sources_;
  std::map<const ParameterState<B>*, std::vector<std::size_t>> by_parameter_;
};

}  // namespace tutti::detail
