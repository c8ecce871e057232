#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <tutti/collectives/uneven.hpp>
#include <tutti/memory/array.hpp>
#include <tutti/sharding/overlap.hpp>
#include <tutti/sharding/shard_copy.hpp>

namespace tutti {
namespace detail {

/// Moves a tensor from one set of shards to another. Both lists have an entry for each rank.
template <Backend B>
class Resharding {
 public:
  Resharding(const OnStream<B>& route, std::span<const ShardedInfo> from, std::span<const ShardedInfo> into,
             const Site& site)
      : route_{route}, from_{from}, into_{into}, own_{to_size(route.rank())}, site_{site} {
    for (std::size_t rank = 0; rank < from.size(); ++rank) {
      for (const SlicesPair& pair : from[rank].slices_pairs) add_source(rank, pair);
    }
  }

  void run(const Region& in, const Region& out, std::size_t element_bytes) {
    element_bytes_ = element_bytes;
    std::vector<std::size_t> sent(from_.size());
    std::vector<std::size_t> received(from_.size());
    std::vector<Move> leaving;
    std::vector<Move> arriving;
    for (std::size_t peer = 0; peer < from_.size(); ++peer) {
      if (peer == own_) continue;
      sent[peer] = add_moves(own_, peer, leaving);
      received[peer] = add_moves(peer, own_, arriving);
    }
    std::vector<Move> staying;
    add_moves(own_, own_, staying);
    auto outbox = allocate<std::byte>(route_, bytes_in(leaving), site_);
    auto inbox = allocate<std::byte>(route_, bytes_in(arriving), site_);

    const Shape& in_shape = from_[own_].local_shape;
    const Shape& out_shape = into_[own_].local_shape;
    for (std::byte* packed = outbox.data(); const Move& move : leaving) {
      copy_box(packed, move.box, all_of(move.box), in.data, in_shape, move.pair.global_slices);
      packed += element_count(move.box) * element_bytes_;
    }
    all_to_all_v(route_, outbox, inbox, sent, received, site_);
    if (has_padding(into_[own_])) copy({.to = out.data, .width = out.bytes});
    for (const Move& move : staying)
      copy_box(out.data, out_shape, move.pair.local_slices, in.data, in_shape, move.pair.global_slices);
    for (std::byte* packed = inbox.data(); const Move& move : arriving) {
      copy_box(out.data, out_shape, move.pair.local_slices, packed, move.box, all_of(move.box));
      packed += element_count(move.box) * element_bytes_;
    }
    state_of(route_).engine().finish(route_.stream(), "reshard", site_);
  }

 private:
  /// A box of the whole, and the ranks that have it: more than one where heads are replicated.
  struct Source {
    struct Holder {
      std::size_t rank;
      const SlicesPair* pair;
    };
    Slices box;
    std::vector<Holder> holders;

    [[nodiscard]] const Holder& supplier_of(std::size_t rank) const {
      for (const Holder& holder : holders) {
        if (holder.rank == rank) return holder;
      }
      return holders[rank % holders.size()];
    }
  };

  /// Local slices in the receiver's new shard, and global ones in the sender's old shard.
  struct Move {
    SlicesPair pair;
    Shape box;
  };

  [[nodiscard]] const Shape& whole() const { return from_[own_].unsharded_shape; }

  void add_source(std::size_t rank, const SlicesPair& pair) {
    const Slices box = closed(pair.global_slices, whole());
    auto source = std::find_if(sources_.begin(), sources_.end(), [&](auto& one) { return one.box == box; });
    if (source == sources_.end()) source = sources_.insert(source, {box, {}});
    source->holders.push_back({rank, &pair});
  }

  /// Returns the bytes that it has added.
  std::size_t add_moves(std::size_t sender, std::size_t receiver, std::vector<Move>& moves) const {
    const std::size_t before = moves.size();
    for (const Source& source : sources_) {
      const auto& holder = source.supplier_of(receiver);
      if (holder.rank != sender) continue;
      for (const SlicesPair& wanted : into_[receiver].slices_pairs) {
        if (const auto common = overlap_of(wanted, *holder.pair, whole()))
          moves.push_back({*common, extents_of(common->local_slices, whole())});
      }
    }
    return bytes_in(std::span{moves}.subspan(before));
  }

  [[nodiscard]] std::size_t bytes_in(std::span<const Move> moves) const {
    std::size_t bytes = 0;
    for (const Move& move : moves) bytes += element_count(move.box) * element_bytes_;
    return bytes;
  }

  void copy(const Copy& copy) const {
    state_of(route_).engine().copy(copy, route_.stream(), "reshard", site_);
  }

  void copy_box(std::byte* to, const Shape& to_shape, const Slices& to_box, std::byte* from,
                const Shape& from_shape, const Slices& from_box) const {
    for_each_patch({to_shape, from_shape}, {to_box, from_box}, [&](const Patch& patch) {
      copy(copy_of(Toward::shard, patch, to, from, element_bytes_));
    });
  }

  OnStream<B> route_;
  std::span<const ShardedInfo> from_;
  std::span<const ShardedInfo> into_;
  std::size_t own_;
  Site site_;
  std::size_t element_bytes_ = 1;
  std::vector<Source> sources_;
};

template <Buffer In, Buffer Out>
void expect_shards(const ShardedInfo& from, In& in, const ShardedInfo& into, Out& out, const Site& site) {
  expect_shape("reshard", "input", in, from.local_shape, site);
  expect_shape("reshard", "output", out, into.local_shape, site);
  if (region_of(in).overlaps(region_of(out))) refuse("reshard", site, {"the input and the output overlap"});
}

}  // namespace detail

/// Collective, with the same shape and splits on all ranks. `in` is this rank's shard under `from`, and `out`
/// becomes its shard under `into`, with zeros as padding. It takes one launch, and blocks the host.
template <OrderedTarget To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
void reshard(To&& to, const Shape& unsharded_shape, const SplitConfig& from, In&& in, const SplitConfig& into,
             Out&& out, Site site = Site::current()) {
  using namespace detail;
  const auto route = Access::route(to, site);
  std::vector<ShardedInfo> before;
  std::vector<ShardedInfo> after;
  for (int rank = 0; rank < route.size(); ++rank) {
    before.push_back(shard_of(from, unsharded_shape, rank, route.size(), site));
    after.push_back(shard_of(into, unsharded_shape, rank, route.size(), site));
  }
  expect_shards(before[to_size(route.rank())], in, after[to_size(route.rank())], out, site);
  Resharding<BackendOf<To>>{route, before, after, site}.run(region_of(in), region_of(out),
                                                            sizeof(ElementOf<In>));
}

/// The same between explicit slice pairs, which the ranks first tell each other. The old shards must make up
/// the tensor; ranks that name the same box hold copies of it.
template <OrderedTarget To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
void reshard(To&& to, const ShardedInfo& from, In&& in, const ShardedInfo& into, Out&& out,
             Site site = Site::current()) {
  using namespace detail;
  const auto route = Access::route(to, site);
  const CommInfo& info = state_of(route).info();
  expect_shards(from, in, into, out, site);
  for (const std::string& flaw : {flaw_in(from), flaw_in(into)}) {
    if (!flaw.empty()) info.refuse("reshard", site, {flaw});
  }
  const auto before = gather_values(state_of(route), from, origin_named<"reshard">(), site);
  const auto after = gather_values(state_of(route), into, origin_named<"reshard">(), site);
  const Shape& whole = before[0].unsharded_shape;
  for (std::size_t rank = 0; rank < before.size(); ++rank) {
    if (before[rank].unsharded_shape == whole && after[rank].unsharded_shape == whole) continue;
    info.refuse("reshard", site,
                {"rank 0 has a shard of ", to_string(whole), ", but rank ", rank, " reshards ",
                 to_string(before[rank].unsharded_shape), " into ", to_string(after[rank].unsharded_shape)});
  }
  if (const std::string flaw = flaw_in_cover(before); !flaw.empty()) info.refuse("reshard", site, {flaw});
  Resharding<BackendOf<To>>{route, before, after, site}.run(region_of(in), region_of(out),
                                                            sizeof(ElementOf<In>));
}

}  // namespace tutti
