#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <tutti/collectives/uneven.hpp>
#include <tutti/memory/array.hpp>
#include <tutti/parameters/reshard.hpp>
#include <tutti/sharding/overlap.hpp>

namespace tutti::detail {

/// Moves a tensor from one set of shards to another; both lists have an entry for each rank. A piece is the
/// overlap of a cell of the old shards with a box of a new one. Each rank packs the pieces that others need,
/// exchanges them in one all-to-all, and unpacks those that it gets. Its own pieces are copied directly.
template <Backend B>
class Resharding {
 public:
  Resharding(const OnStream<B>& route, std::span<const ShardedInfo> from, std::span<const ShardedInfo> into,
             const Site& site)
      : route_{route}, from_{from}, into_{into}, own_{to_size(route.rank())}, site_{site} {
    std::vector<Slices> boxes;
    for (std::size_t rank = 0; rank < from.size(); ++rank) {
      for (const SlicesPair& pair : from[rank].slices_pairs) {
        holders_.push_back({rank, &pair});
        boxes.push_back(with_explicit_stops(pair.global_slices, whole()));
      }
    }
    cells_ = cells_of(boxes);
    for (const Cell& cell : cells_) {
      for (const std::size_t index : cell.inside) holders_[index].cells.push_back(&cell);
    }
  }

  void run(const ReshardBuffers& buffers) {
    const Region& in = buffers.in;
    const Region& out = buffers.out;
    element_bytes_ = buffers.element_bytes;
    std::vector<std::size_t> sent(from_.size());
    std::vector<std::size_t> received(from_.size());
    std::vector<Piece> outgoing;
    std::vector<Piece> incoming;
    for (std::size_t peer = 0; peer < from_.size(); ++peer) {
      if (peer == own_) continue;
      sent[peer] = add_pieces(own_, peer, outgoing);
      received[peer] = add_pieces(peer, own_, incoming);
    }
    std::vector<Piece> local;
    add_pieces(own_, own_, local);
    auto send_buffer = allocate<std::byte>(route_, bytes_in(outgoing), site_);
    auto recv_buffer = allocate<std::byte>(route_, bytes_in(incoming), site_);

    const Shape& in_shape = from_[own_].local_shape;
    const Shape& out_shape = into_[own_].local_shape;
    for (std::byte* packed = send_buffer.data(); const Piece& piece : outgoing) {
      copy_box(packed, piece.box, full_box(piece.box), in.data, in_shape, piece.pair.global_slices);
      packed += element_count(piece.box) * element_bytes_;
    }
    all_to_all_v(route_, send_buffer, recv_buffer, sent, received, site_);
    if (has_padding(into_[own_])) copy({.to = out.data, .width = out.bytes});
    for (const Piece& piece : local)
      copy_box(out.data, out_shape, piece.pair.local_slices, in.data, in_shape, piece.pair.global_slices);
    for (std::byte* packed = recv_buffer.data(); const Piece& piece : incoming) {
      copy_box(out.data, out_shape, piece.pair.local_slices, packed, piece.box, full_box(piece.box));
      packed += element_count(piece.box) * element_bytes_;
    }
    state_of(route_).engine().finish(route_.stream(), "reshard", site_);
  }

 private:
  /// A box of an old shard. Where heads are shared, a cell has several.
  struct Holder {
    std::size_t rank;
    const SlicesPair* pair;
    std::vector<const Cell*> cells{};
  };

  /// Local slices in the receiver's new shard, and global ones in the sender's old shard.
  struct Piece {
    SlicesPair pair;
    Shape box;
  };

  [[nodiscard]] const Shape& whole() const { return from_[own_].unsharded_shape; }

  /// Where `receiver` gets a cell from: itself if it is a holder; the others are spread over the holders.
  [[nodiscard]] const Holder& source_for(std::size_t receiver, const Cell& cell) const {
    const auto rank_of = [&](std::size_t index) { return holders_[index].rank; };
    const auto own = std::ranges::lower_bound(cell.inside, receiver, {}, rank_of);
    const bool holds = own != cell.inside.end() && rank_of(*own) == receiver;
    return holders_[holds ? *own : cell.inside[receiver % cell.inside.size()]];
  }

  /// Returns the bytes that it has added.
  std::size_t add_pieces(std::size_t sender, std::size_t receiver, std::vector<Piece>& pieces) const {
    const std::size_t before = pieces.size();
    auto holder = std::ranges::lower_bound(holders_, sender, {}, &Holder::rank);
    for (; holder != holders_.end() && holder->rank == sender; ++holder) {
      for (const Cell* cell : holder->cells) {
        if (&source_for(receiver, *cell) != &*holder) continue;
        const SlicesPair held = *overlap_of(*holder->pair, {cell->box, cell->box}, whole());
        for (const SlicesPair& wanted : into_[receiver].slices_pairs) {
          if (const auto common = overlap_of(wanted, held, whole()))
            pieces.push_back({*common, extents_of(common->local_slices, whole())});
        }
      }
    }
    return bytes_in(std::span{pieces}.subspan(before));
  }

  [[nodiscard]] std::size_t bytes_in(std::span<const Piece> pieces) const {
    std::size_t bytes = 0;
    for (const Piece& piece : pieces) bytes += element_count(piece.box) * element_bytes_;
    return bytes;
  }

  void copy(const Copy& copy) const { state_of(route_).copy(copy, route_.stream(), "reshard", site_); }

  void copy_box(std::byte* to, const Shape& to_shape, const Slices& to_box, std::byte* from,
                const Shape& from_shape, const Slices& from_box) const {
    for_each_rect({to_shape, from_shape}, {to_box, from_box}, [&](const CopyRect& rect) {
      copy(copy_of(CopyDirection::to_shard, rect, to, from, element_bytes_));
    });
  }

  OnStream<B> route_;
  std::span<const ShardedInfo> from_;
  std::span<const ShardedInfo> into_;
  std::size_t own_;
  Site site_;
  std::size_t element_bytes_ = 1;
  std::vector<Holder> holders_;  // in rank order
  std::vector<Cell> cells_;
};

template <Backend B>
void reshard_splits(const OnStream<B>& route, const Shape& whole, const SplitConfig& from,
                    const SplitConfig& into, const ReshardBuffers& buffers, const Site& site) {
  std::vector<ShardedInfo> before;
  std::vector<ShardedInfo> after;
  for (int rank = 0; rank < route.size(); ++rank) {
    before.push_back(shard_of(from, whole, rank, route.size(), site));
    after.push_back(shard_of(into, whole, rank, route.size(), site));
  }
  Resharding<B>{route, before, after, site}.run(buffers);
}

template <Backend B>
void reshard_slices(const OnStream<B>& route, const ShardedInfo& from, const ShardedInfo& into,
                    const ReshardBuffers& buffers, const Site& site) {
  const CommInfo& info = state_of(route).info();
  const auto before = gather_values(state_of(route), from, origin_named<"reshard">(), site);
  const auto after = gather_values(state_of(route), into, origin_named<"reshard">(), site);
  const Shape& whole = before[0].unsharded_shape;
  for (std::size_t rank = 0; rank < before.size(); ++rank) {
    for (const std::string& reason : {slices_error(before[rank]), slices_error(after[rank])}) {
      if (!reason.empty()) info.refuse("reshard", site, {"on rank ", rank, ", ", reason});
    }
    if (before[rank].unsharded_shape == whole && after[rank].unsharded_shape == whole) continue;
    info.refuse("reshard", site,
                {"rank 0 has a shard of ", to_string(whole), ", but rank ", rank, " reshards ",
                 to_string(before[rank].unsharded_shape), " into ", to_string(after[rank].unsharded_shape)});
  }
  if (const std::string reason = coverage_error(before); !reason.empty())
    info.refuse("reshard", site, {reason});
  Resharding<B>{route, before, after, site}.run(buffers);
}

}  // namespace tutti::detail
