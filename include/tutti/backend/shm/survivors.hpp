#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include <tutti/backend/shm/context.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::shm {

/// Whether a rank is known to take no part in a shrink.
inline bool is_out_of_shrink(const ShmContext& context, int rank) {
  return context.layout.rank_slot(rank).declines_shrink.load() || context.has_left(rank) ||
         context.has_vanished(rank);
}

/// The ranks that go on after a failure; empty if this one is dropped. Each rank's survival is decided once,
/// by itself or by whoever gives up on it first, so all survivors get the same list, and no rank has to lead.
inline std::vector<int> agree_on_survivors(const ShmContext& context, std::size_t attempt) {
  const auto is_out = [&](int rank) {
    return is_out_of_shrink(context, rank) ||
           (attempt != 0 && context.layout.rank_slot(rank).survival[attempt - 1].load() == KeepOrDrop::drop);
  };

  const KeepOrDrop own = is_out(context.info.rank) ? KeepOrDrop::drop : KeepOrDrop::keep;
  if (decide(context.own_slot().survival[attempt], own) == KeepOrDrop::drop) return {};

  std::vector<int> survivors;
  const Deadline deadline{context.info.timeout};
  for (int rank = 0; rank < context.info.size; ++rank) {
    std::atomic<KeepOrDrop>& survival = context.layout.rank_slot(rank).survival[attempt];
    for (Backoff backoff; survival.load() == KeepOrDrop::undecided; backoff.pause()) {
      if (is_out(rank) || deadline.passed()) decide(survival, KeepOrDrop::drop);
    }
    if (survival.load() == KeepOrDrop::keep) survivors.push_back(rank);
  }
  return survivors;
}

}  // namespace tutti::detail::shm
