#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include <tutti/backend/shm/rounds.hpp>

namespace tutti::detail::shm {

/// The collectives that read the peers' inputs where they lie; see peer_memory.hpp. The all-reduce is a
/// proposal. The others begin with a round of offers, and end with one that releases the inputs.
///
/// The all-reduce and the broadcast also write to the peers' outputs, if those lie in windows. They write
/// only pages that hold nothing but the output, which a rank whose call throws stops sharing.
class ZeroCopy {
 public:
  /// Below these sizes, a second round costs more than a copy.
  static constexpr std::size_t min_all_reduce_bytes = std::size_t{4} << 10;
  static constexpr std::size_t min_window_bytes = std::size_t{128} << 10;

  ZeroCopy(ShmContext& context, RoundProtocol& rounds)
      : context_{context},
        memory_{context.peer_memory},
        rounds_{rounds},
        rank_{context.info.rank},
        size_{context.info.size},
        sources_(to_size(size_)),
        offers_(to_size(size_)) {}

  [[nodiscard]] bool may_propose(const Op& op) const {
    return op.kind == Kind::all_reduce && op.in.bytes >= min_all_reduce_bytes && !memory_.windows.empty();
  }

  /// Between two barriers, each rank reduces its segment straight from all inputs into all outputs. False
  /// also if this rank's buffers lie in no window, or too little of the output lies in whole pages.
  bool all_reduce(const Op& op, Signature signature) {
    const auto in = memory_.windows.find(op.in);
    const auto out = memory_.windows.find(op.out);
    // The edges, outside those pages, cost more than staging does.
    if (in.window == 0 || out.own_pages.bytes < op.out.bytes / 8 * 7) return false;
    signature.shape = RoundProtocol::proposal | mix(mix(in.digest(), out.digest() * 3), signature.shape);
    rounds_.begin(op, signature);
    rounds_.post();
    try {
      if (!rounds_.collect()) return false;
      reduce_in_windows(op, in.stride, out);
    } catch (...) {
      make_private({op.out.data + out.own_pages.offset, out.own_pages.bytes});
      throw;
    }
    context_.check_after_reading_peers(op);
    return true;
  }

  /// Whether a call with parts of this size begins with offers. It is the same on all ranks.
  [[nodiscard]] bool takes_offers(const Op& op, std::size_t part) const {
    if (part * to_size(size_) < min_window_bytes || op.kind == Kind::all_reduce || size_ == 1) return false;
    if (PeerMemory::cma_bytes(op.kind, part, size_) >= PeerMemory::min_cma_bytes) return true;
    const KindTraits& traits = traits_of(op.kind);
    return !memory_.windows.empty() && (traits.splits_in || traits.joins_out || part >= min_window_bytes);
  }

  /// Runs a call that has begun. False, on all ranks, if they must stage it, and then call `finish_staging`.
  [[gnu::noinline]] bool run(const Op& op, std::size_t part) try {
    if (!exchange_offers(op, part)) return false;
    if (op.kind == Kind::reduce) {
      reduce(op);
    } else if (op.kind == Kind::reduce_scatter) {
      reduce_scatter(op);
    } else if (!all_succeeded(offers_[to_size(op.root)].root_writes ? broadcast(op) : move(op, part))) {
      trial_ = {};
      return false;
    }
    context_.check_after_reading_peers(op);
    trial_.finish(true);
    return true;
  } catch (...) {
    const cpu::Chunk share = senders_share(offer_output(op), op.out.bytes, size_);
    make_private({op.out.data + share.offset, share.bytes});
    throw;
  }

  void finish_staging() const { trial_.finish(false); }

 private:
  [[nodiscard]] static bool sends(const Op& op, int rank) {
    return traits_of(op.kind).in == UsedBy::all || rank == op.root;
  }
  [[nodiscard]] bool receives(const Op& op) const {
    return traits_of(op.kind).out == UsedBy::all || rank_ == op.root;
  }

  /// A broadcast's receiver lets the root write to an output that lies in a window.
  [[nodiscard]] Offer offer_output(const Op& op) const {
    return op.kind == Kind::broadcast && rank_ != op.root ? memory_.offer(op.out, 0) : Offer{};
  }

  /// True if all senders' offers can be read. One receiver's tuner decides about CMA for all.
  bool exchange_offers(const Op& op, std::size_t part) {
    const int decider = sends(op, (op.root + 1) % size_) ? op.root : (op.root + 1) % size_;
    const bool decides = rank_ == decider;
    const std::size_t bytes = PeerMemory::cma_bytes(op.kind, part, size_);
    trial_ = decides ? memory_.begin_trial(op.kind, op.out, bytes) : PeerMemory::Trial{};
    const bool overwrites_input = op.kind == Kind::all_to_all && op.in.overlaps(op.out);
    Offer own = sends(op, rank_) && !overwrites_input ? memory_.offer(op.in, bytes) : offer_output(op);
    own.root_writes = op.kind == Kind::broadcast && own.access == Offer::window && op.in.data == op.out.data;
    own.accepts_cma = decides ? trial_.uses_cma() : memory_.may_use_cma(op.out, bytes);
    std::memcpy(rounds_.shared_send_buffer(sizeof own), &own, sizeof own);
    rounds_.post();
    rounds_.collect();

    bool needs_cma = false;
    bool all_accept_cma = true;
    bool are_readable = true;
    for (int rank = 0; rank < size_; ++rank) {
      Offer& offer = offers_[to_size(rank)] = own;
      if (rank != rank_) std::memcpy(&offer, rounds_.shared_recv_buffer(rank, sizeof offer), sizeof offer);
      all_accept_cma = all_accept_cma && offer.accepts_cma;
      needs_cma = needs_cma || offer.access == Offer::cma;
      // A reduction in place cannot be repeated, so it needs a window that no rank has freed.
      if ((sends(op, rank) && offer.access == Offer::none) || (reduces(op.kind) && offer.owner != own.owner))
        are_readable = false;
    }
    if (!are_readable || !needs_cma) trial_ = {};
    trial_.start();
    return are_readable && (all_accept_cma || !needs_cma);
  }

  /// The round that releases the buffers.
  bool all_succeeded(bool has_succeeded) {
    *rounds_.shared_send_buffer(1) = std::byte{has_succeeded};
    rounds_.post();
    rounds_.collect();
    for (const int peer : peers())
      has_succeeded = has_succeeded && *rounds_.shared_recv_buffer(peer, 1) != std::byte{};
    return has_succeeded;
  }

  /// The root writes its share of each output, and the receivers read the rest. False if this rank has freed
  /// a window that it needs.
  bool broadcast(const Op& op) {
    const std::size_t bytes = op.out.bytes;
    if (rank_ != op.root) {
      const std::shared_ptr<std::byte> input = memory_.map(op.root, offers_[to_size(op.root)]);
      if (!input) return false;
      copy_around(op.out.data, input.get(), bytes, senders_share(offers_[to_size(rank_)], bytes, size_));
      return true;
    }
    for (const int peer : peers()) {
      const cpu::Chunk share = senders_share(offers_[to_size(peer)], bytes, size_);
      if (share.bytes == 0) continue;
      const std::shared_ptr<std::byte> output = memory_.map(peer, offers_[to_size(peer)]);
      if (!output) return false;
      copy_chunk(output.get(), op.in.data, bytes, share);
    }
    return true;
  }

  /// False if this rank could not read.
  bool move(const Op& op, std::size_t part) {
    const KindTraits& traits = traits_of(op.kind);
    const auto part_for = [&](bool has_parts, int rank) {
      return has_parts ? PeerMemory::Part{rank, size_} : PeerMemory::Part{};
    };
    const PeerMemory::Part from = part_for(traits.splits_in, rank_);
    // This rank's own part comes first, while it may still be in the nearest cache.
    if (receives(op) && sends(op, rank_))
      cpu::PartitionedRegion{op.out, part}.copy_part(traits.joins_out ? rank_ : 0, {op.in, part}, from.index,
                                                     part);
    bool has_read = true;
    for (const int peer : peers()) {
      if (receives(op) && sends(op, peer))
        has_read = has_read &&
                   memory_.read(peer, offers_[to_size(peer)], from, op.out, part_for(traits.joins_out, peer));
    }
    return has_read;
  }

  /// Reduces `bytes` from this offset of all inputs, which lie in the window of this rank's.
  void reduce_offers(const Op& op, std::size_t stride, std::size_t offset, std::size_t bytes,
                     std::byte* result) {
    std::byte* const first_buffer = op.in.data - offers_[to_size(rank_)].address - to_size(rank_) * stride;
    for (int rank = 0; rank < size_; ++rank)
      source(rank) = first_buffer + to_size(rank) * stride + offers_[to_size(rank)].address + offset;
    op.kernel(op.reduction, sources_, result, nullptr, bytes);
  }

  void reduce_scatter(const Op& op) {
    const std::size_t stride = memory_.windows.find(op.in).stride;
    cpu::PartitionedRegion{op.in, op.out.bytes}.for_each_run(
        rank_, 0, op.out.bytes, [&](const std::byte* run, std::size_t done, std::size_t bytes) {
          reduce_offers(op, stride, static_cast<std::size_t>(run - op.in.data), bytes, op.out.data + done);
        });
    rounds_.post();
    rounds_.collect();
  }

  /// Each rank reduces a segment of each chunk into its shared slot, where the root collects it.
  void reduce(const Op& op) {
    const std::size_t stride = memory_.windows.find(op.in).stride;
    const bool is_root = rank_ == op.root;
    const cpu::PartitionedRegion out{op.out, op.out.bytes};
    for (const cpu::Chunk chunk : cpu::Chunks{op.in.bytes, ShmLayout::max_slot_bytes * to_size(size_)}) {
      const cpu::Segments segments{chunk, size_};
      const std::size_t own = segments.offset(rank_);
      reduce_offers(op, stride, own, segments.bytes(rank_),
                    is_root ? op.out.data + own : rounds_.shared_send_buffer(segments.stride()));
      rounds_.post();
      rounds_.collect();
      if (!is_root) continue;
      for (const int peer : peers())
        out.write(0, segments.offset(peer), segments.bytes(peer),
                  rounds_.shared_recv_buffer(peer, segments.stride()));
    }
  }

  /// What lies before the output's own pages goes through the first rank's slot, and what lies after them
  /// through the last rank's.
  void reduce_in_windows(const Op& op, std::size_t in_stride, const WindowTable::Location& out) {
    const auto address_on = [this](int rank, std::byte* own, std::size_t stride) {
      return own + (rank - rank_) * static_cast<std::ptrdiff_t>(stride);
    };
    const auto reduce = [&](cpu::Chunk chunk, std::byte* result, std::byte* copy) {
      for (int rank = 0; rank < size_; ++rank)
        source(rank) = address_on(rank, op.in.data + chunk.offset, in_stride);
      op.kernel(op.reduction, sources_, result, copy, chunk.bytes);
    };
    const cpu::Segments segments{out.own_pages, size_};
    const int successor = *peers();
    for (const cpu::Chunk chunk : cpu::Chunks{segments.bytes(rank_), ShmLayout::max_slot_bytes}) {
      const std::size_t offset = segments.offset(rank_) + chunk.offset;
      std::byte* own = op.out.data + offset;
      reduce({offset, chunk.bytes}, own, address_on(successor, own, out.stride));
      for (const int peer : peers()) {
        if (peer != successor) cpu::copy_bytes(address_on(peer, own, out.stride), own, chunk.bytes);
      }
    }

    const std::size_t end = out.own_pages.offset + out.own_pages.bytes;
    const std::pair<int, cpu::Chunk> edges[] = {{0, {0, out.own_pages.offset}},
                                                {size_ - 1, {end, op.out.bytes - end}}};
    for (const auto& [rank, edge] : edges) {
      if (rank == rank_ && edge.bytes != 0)
        reduce(edge, rounds_.shared_send_buffer(edge.bytes), op.out.data + edge.offset);
    }
    rounds_.post();
    rounds_.collect();
    for (const auto& [rank, edge] : edges) {
      if (rank != rank_)
        cpu::copy_bytes(op.out.data + edge.offset, rounds_.shared_recv_buffer(rank, edge.bytes), edge.bytes);
    }
  }

  [[nodiscard]] cpu::Peers peers() const { return {rank_, size_}; }
  const std::byte*& source(int rank) { return sources_[to_size(rank)]; }

  ShmContext& context_;
  PeerMemory& memory_;
  RoundProtocol& rounds_;
  int rank_;
  int size_;
  std::vector<const std::byte*> sources_;
  std::vector<Offer> offers_;  // of the call under way, as is the next
  PeerMemory::Trial trial_;
};

}  // namespace tutti::detail::shm
