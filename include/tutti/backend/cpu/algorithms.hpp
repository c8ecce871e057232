#pragma once

#include <concepts>
#include <cstddef>
#include <vector>

#include <tutti/backend/cpu/chunking.hpp>
#include <tutti/backend/cpu/partitioned_region.hpp>
#include <tutti/backend/cpu/peers.hpp>
#include <tutti/core/op.hpp>

// Collectives are sequences of rounds. In a round, each rank fills its send buffers, posts them, collects the
// posts of all peers, and reads its receive buffers. A rank that receives nothing may return without
// collecting; it then completes the round before it fills a send buffer again.
//
// A one-shot reduction takes one round, in which each rank reads all inputs. A two-shot reduction takes two
// for each chunk: a reduce-scatter of its segments, then an all-gather. Either reduces each element in rank
// order, so all ranks get the same bits, on every run and on every transport.
//
// Here are the algorithms that are the same on all transports. Each transport has its own for the rest.
namespace tutti::detail::cpu {

template <class R>
concept RoundExchange = requires(R& rounds, int peer, std::size_t bytes) {
  { rounds.rank() } -> std::same_as<int>;
  { rounds.size() } -> std::same_as<int>;
  { rounds.max_bytes_per_peer() } -> std::same_as<std::size_t>;
  { rounds.send_buffer(peer, bytes) } -> std::same_as<std::byte*>;
  { rounds.recv_buffer(peer, bytes) } -> std::convertible_to<const std::byte*>;
  { rounds.shared_send_buffer(bytes) } -> std::same_as<std::byte*>;
  { rounds.shared_recv_buffer(peer, bytes) } -> std::convertible_to<const std::byte*>;
  rounds.post();
  rounds.collect();
  rounds.complete_round();
};

/// `sources` is scratch space, with an element for each rank.
template <RoundExchange Rounds>
void reduce_scatter(Rounds& rounds, const Op& op, std::vector<const std::byte*>& sources) {
  const int own = rounds.rank();
  const PartitionedRegion in{op.in, op.out.bytes};
  for (const Chunk chunk : Chunks{op.out.bytes, rounds.max_bytes_per_peer()}) {
    for (const int peer : Peers{own, rounds.size()})
      in.read(peer, chunk.offset, chunk.bytes, rounds.send_buffer(peer, chunk.bytes));
    rounds.post();
    rounds.collect();
    const auto reduce_run = [&](const std::byte* run, std::size_t offset, std::size_t bytes) {
      for (int rank = 0; rank < rounds.size(); ++rank)
        sources[to_size(rank)] = rank == own ? run : rounds.recv_buffer(rank, chunk.bytes) + offset;
      op.kernel(op.reduction, sources, op.out.data + chunk.offset + offset, nullptr, bytes);
    };
    in.for_each_run(own, chunk.offset, chunk.bytes, reduce_run);
  }
}

/// Scatter and all-to-all, in which each peer gets its own part of `part` bytes. `fill(in, peer, chunk)`
/// copies a chunk of the peer's part to its send buffer.
template <RoundExchange Rounds, std::invocable<const PartitionedRegion&, int, Chunk> Fill>
void exchange_parts(Rounds& rounds, const Op& op, std::size_t part, Fill fill) {
  const int own = rounds.rank();
  const Peers peers{own, rounds.size()};
  const bool all_send = op.kind == Kind::all_to_all;
  const PartitionedRegion in{op.in, part};
  const PartitionedRegion out{op.out, part};
  for (const Chunk chunk : Chunks{part, rounds.max_bytes_per_peer()}) {
    rounds.complete_round();
    if (!all_send && op.root != own) {
      rounds.post();
      rounds.collect();
      out.write(0, chunk.offset, chunk.bytes, rounds.recv_buffer(op.root, chunk.bytes));
      continue;
    }
    for (const int peer : peers) fill(in, peer, chunk);
    rounds.post();
    const auto keep_run = [&](const std::byte* run, std::size_t offset, std::size_t bytes) {
      out.write(all_send ? own : 0, chunk.offset + offset, bytes, run);
    };
    in.for_each_run(own, chunk.offset, chunk.bytes, keep_run);
    if (!all_send) continue;
    rounds.collect();
    for (const int peer : peers)
      out.write(peer, chunk.offset, chunk.bytes, rounds.recv_buffer(peer, chunk.bytes));
  }
}

}  // namespace tutti::detail::cpu
