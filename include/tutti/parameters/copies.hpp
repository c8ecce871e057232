#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <tutti/parallel/context.hpp>
#include <tutti/parameters/parameter.hpp>
#include <tutti/sharding/boxes.hpp>

namespace tutti::detail {

template <Backend B>
using Entries = std::set<Entry<B>, ByName>;

/// A parameter, or one box of it, of which every rank of a group has a copy.
template <Backend B>
struct Replica {
  const Entry<B>* entry;
  const SharedBox<B>* box;
  std::optional<Reduction> gradient;

  [[nodiscard]] std::string label() const {
    return text({in_quotes(entry->name), box ? " at " : "", box ? to_string(box->pair.global_slices) : ""});
  }
};

/// The replicas that one group has in common, in an order that all of its ranks share.
template <Backend B>
struct Circle {
  enum class Bond { data, model, tie, shards };

  const Communicator<B>* comm;
  Bond bond;
  std::vector<Replica<B>> replicas{};
};

/// Works out which ranks hold copies of what. All ranks visit their circles in one order, so none deadlocks.
template <Backend B>
class Copies {
 public:
  explicit Copies(const ParallelContext<B>& ctx)
      : axes_{&ctx.ep(), &ctx.pp(), &ctx.dp(), &ctx.cp(), &ctx.tp()} {}

  [[nodiscard]] const Communicator<B>& along(Axis axis) const {
    return *axes_[static_cast<std::size_t>(axis)];
  }

  /// The entries have changed.
  void forget() { circles_.reset(); }

  /// Collective where a circle has changed, whose ranks then compare their lists.
  const std::vector<Circle<B>>& circles(const Entries<B>& entries, const Cause& cause) {
    if (circles_) return *circles_;
    std::vector<Circle<B>> found;
    for (const Axis axis : {Axis::dp, Axis::cp, Axis::tp, Axis::ep})
      found.push_back(circle_along(axis, entries));
    for (const Circle<B>& circle : found) agree_on(circle, cause);
    find_shared_boxes(entries, cause);

    ByGroup boxes;
    ByGroup ties;
    for (const Entry<B>& entry : entries) {
      if (entry.tie) join(ties, entry.tie_group, Bond::tie).push_back({&entry, nullptr, entry.tie->gradient});
      if (!entry.shared_boxes) continue;
      for (const SharedBox<B>& box : *entry.shared_boxes)
        join(boxes, box.holders, Bond::model).push_back({&entry, &box, Reduction::sum});
    }
    for (auto& [id, circle] : boxes) found.push_back(std::move(circle));
    for (auto& [id, circle] : ties) {
      std::sort(circle.replicas.begin(), circle.replicas.end(), [](const auto& left, const auto& right) {
        return left.entry->tie->key < right.entry->tie->key;
      });
      agree_on(circle, cause);
      found.push_back(std::move(circle));
    }
    std::erase_if(found, [](const Circle<B>& circle) { return circle.comm->size() == 1; });
    return circles_.emplace(std::move(found));
  }

  /// Collective. The same, with every circle comparing its lists again.
  const std::vector<Circle<B>>& fresh_circles(const Entries<B>& entries, const Cause& cause) {
    forget();
    agreed_.clear();
    return circles(entries, cause);
  }

 private:
  using Bond = typename Circle<B>::Bond;
  using ByGroup = std::map<std::uint64_t, Circle<B>>;

  static std::uint64_t id_of(const Communicator<B>& comm) {
    return state_at(comm, Site::current()).info().id;
  }

  static std::vector<Replica<B>>& join(ByGroup& groups, const Communicator<B>* comm, Bond bond) {
    return groups.try_emplace(id_of(*comm), Circle<B>{comm, bond}).first->second.replicas;
  }

  [[nodiscard]] Circle<B> circle_along(Axis axis, const Entries<B>& entries) const {
    const bool splits_data = axis == Axis::dp || axis == Axis::cp;
    Circle<B> circle{&along(axis), splits_data ? Bond::data : Bond::model};
    for (const Entry<B>& entry : entries) {
      if (entry.distinct_along[static_cast<std::size_t>(axis)] ||
          share_a_peer(entry.shard_group, circle.comm))
        continue;
      std::optional<Reduction> gradient;
      if (splits_data) gradient = Reduction::avg;
      if (axis == Axis::tp && entry.sequence_parallel) gradient = Reduction::sum;
      circle.replicas.push_back({&entry, nullptr, gradient});
    }
    return circle;
  }

  void agree_on(const Circle<B>& circle, const Cause& cause) {
    if (circle.comm->size() == 1) return;
    std::string lines;
    for (const auto& [entry, box, gradient] : circle.replicas) {
      append(lines, {in_quotes(circle.bond == Bond::tie ? entry->tie->key : entry->name), " ",
                     to_string(entry->unsharded_shape()), " ", name_of(entry->dtype)});
      if (entry->sharding && circle.bond != Bond::shards)
        append(lines, {" in shards of ", to_string(entry->shape)});
      if (gradient && entry->has_gradient())
        append(lines,
               {", with the ", name_of(*gradient), " of a ", name_of(entry->gradient_dtype), " gradient"});
      lines += '\n';
    }
    const std::uint64_t digest =
        digest_of(lines, mix(id_of(*circle.comm), static_cast<unsigned>(circle.bond)));
    if (agreed_.contains(digest)) return;
    expect_same_lines(*circle.comm, lines, "their parameters", cause);
    agreed_.insert(digest);
  }

  void find_shared_boxes(const Entries<B>& entries, const Cause& cause) {
    ByGroup groups;
    for (const Entry<B>& entry : entries) {
      if (entry.may_share_boxes && !entry.shared_boxes)
        join(groups, entry.shard_group, Bond::shards).push_back({&entry, nullptr, Reduction::sum});
    }
    for (const auto& [id, group] : groups) {
      agree_on(group, cause);
      for (const Replica<B>& replica : group.replicas)
        replica.entry->shared_boxes = shared_boxes_of(*replica.entry, cause);
    }
  }

  std::vector<SharedBox<B>> shared_boxes_of(const Entry<B>& entry, const Cause& cause) {
    const Sharding& own = *entry.sharding;
    std::uint64_t digests[max_chunks]{};
    for (std::size_t index = 0; index < own.slices_pairs.size(); ++index) {
      const Slices box = closed(own.slices_pairs[index].global_slices, own.unsharded_shape);
      if (element_count(extents_of(box, own.unsharded_shape)) != 0)
        digests[index] = digest_of(to_string(box)) | 1;
    }
    const auto all = gather_lists(*entry.shard_group, std::span<const std::uint64_t>{digests}, cause);
    std::map<std::uint64_t, std::vector<int>> holders;
    for (std::size_t index = 0; index < all.size(); ++index) {
      std::vector<int>& ranks = holders[all[index]];
      const auto rank = static_cast<int>(index / max_chunks);
      if (ranks.empty() || ranks.back() != rank) ranks.push_back(rank);
    }

    std::vector<SharedBox<B>> boxes;
    for (const auto& [digest, ranks] : holders) {
      if (digest == 0 || ranks.size() == 1) continue;
      if (const Communicator<B>* comm = subgroup(*entry.shard_group, ranks, cause)) {
        const SlicesPair& pair = own.slices_pairs[std::find(digests, digests + max_chunks, digest) - digests];
        boxes.push_back({comm, pair, packing_for(entry, pair.local_slices)});
      }
    }
    return boxes;
  }

  /// Collective over `group` the first time. Null on ranks that are not listed.
  const Communicator<B>* subgroup(const Communicator<B>& group, const std::vector<int>& ranks,
                                  const Cause& cause) {
    if (ranks.size() == to_size(group.size())) return &group;
    const std::uint64_t key = digest_of(list_ranks(ranks), id_of(group));
    auto found = subgroups_.find(key);
    if (found == subgroups_.end()) {
      const Options options{.name = group.name().substr(0, 200) + "/replicas"};
      found = subgroups_.emplace(key, group.new_group(ranks, options, cause.site)).first;
    }
    return found->second ? &*found->second : nullptr;
  }

  static Allocation packing_for(const Entry<B>& entry, const Slices& box) {
    const ShardedInfo info = box_as_shard(box, entry.shape);
    std::size_t runs = 0;
    for_each_patch(info, info.slices_pairs[0], [&](const Patch& patch) { runs += patch.rows; });
    if (runs == 1) return nullptr;
    const std::size_t widest = std::max(entry.values.element_bytes, entry.gradient.element_bytes);
    return B::Engine::allocate(element_count(info.local_shape) * widest, entry.shard_group->device());
  }

  const Communicator<B>* axes_[axis_count];
  std::map<std::uint64_t, std::optional<Communicator<B>>> subgroups_;
  std::set<std::uint64_t> agreed_;
  std::optional<std::vector<Circle<B>>> circles_;
};

}  // namespace tutti::detail
