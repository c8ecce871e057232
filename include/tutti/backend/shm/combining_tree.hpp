#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include <tutti/backend/shm/layout.hpp>

// The combining tree spares the ranks of a large communicator from reading each other's headers. Ranks are
// its leaves. Each node counts its children's arrivals in a round, and the last child to arrive compares
// their signatures and arrives at the parent, so no rank waits on the way. The last of all publishes the
// round's summary, a header with the signature that all ranks share.
//
// The summary is a shortcut only. If it is late, or the ranks differ, they read the headers after all.
namespace tutti::detail::shm {

/// In a node or a summary, for ranks that differ. No call has it.
inline Signature no_common_signature() { return {UINT64_MAX, 0, 0}; }

/// Arrives for a rank that has posted `round` in its ring. If it is the last, this returns the summary,
/// complete but for its `sequence`.
[[gnu::noinline]] inline MessageHeader* arrive(const ShmLayout& layout, int rank, int ranks,
                                               std::uint64_t round) {
  MessageHeader* const summary = layout.tree(round);
  MessageHeader* level = summary + 1;
  const MessageHeader* below = nullptr;  // the ranks' headers
  Signature common = layout.ring_header(rank, round).signature;
  for (int index = rank, width = ranks; width > 1; index /= fan_in) {
    const int first = index / fan_in * fan_in;
    const int end = std::min(first + fan_in, width);
    MessageHeader& node = level[index / fan_in];
    if (node.sequence.fetch_add(1, std::memory_order_acq_rel) + 1 != to_size(end - first)) return nullptr;
    node.sequence.store(0, std::memory_order_relaxed);
    for (int child = first; child < end; ++child) {
      if ((below == nullptr ? layout.ring_header(child, round) : below[child]).signature != common)
        common = no_common_signature();
    }
    node.signature = common;
    width = (width + fan_in - 1) / fan_in;
    below = level;
    level += width;
  }
  summary->signature = common;
  return summary;
}

}  // namespace tutti::detail::shm
