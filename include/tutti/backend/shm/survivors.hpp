#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include <tutti/backend/shm/link.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::shm {

/// Sets a verdict that is still open, and returns the one that stands.
inline Verdict decide(std::atomic<Verdict>& verdict, Verdict proposed) {
  auto found = Verdict::open;
  return verdict.compare_exchange_strong(found, proposed) ? proposed : found;
}

/// The ranks that go on after a failure. Each rank's verdict is set once, by itself or by whoever gives up
/// on it first, so all who survive get the same list, and no rank has to lead.
[[gnu::cold]] inline std::vector<int> agree_on_survivors(const Link& link, std::size_t attempt) {
  const auto is_out = [&](int rank) {
    const Seat& seat = link.board.seat(rank);
    return seat.resigned.load() || link.has_left(rank) ||
           (attempt != 0 && seat.verdicts[attempt - 1].load() == Verdict::dropped) ||
           link.state_of(rank) == Vitals::State::dead;
  };

  const Verdict own = is_out(link.info.rank) ? Verdict::dropped : Verdict::survives;
  if (decide(link.own_seat().verdicts[attempt], own) == Verdict::dropped) return {};

  std::vector<int> survivors;
  const Deadline deadline{link.info.timeout};
  for (int rank = 0; rank < link.info.size; ++rank) {
    std::atomic<Verdict>& verdict = link.board.seat(rank).verdicts[attempt];
    for (Backoff backoff; verdict.load() == Verdict::open; backoff.pause()) {
      if (is_out(rank) || deadline.passed()) decide(verdict, Verdict::dropped);
    }
    if (verdict.load() == Verdict::survives) survivors.push_back(rank);
  }
  return survivors;
}

}  // namespace tutti::detail::shm
