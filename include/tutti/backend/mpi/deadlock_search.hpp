#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/mpi/context.hpp>

namespace tutti::detail::mpi {

/// One wait's part in the search for a deadlock, by edge chasing. A rank is stalled if none of its messages
/// has moved since the search's last step. A stalled rank sends a probe to the rank that it waits for, and
/// forwards the probes of others there. If a probe comes back during the same stall, the ranks on its path
/// wait for each other.
class DeadlockSearch {
 public:
  /// `own` is the call that has `waited` for the rank `awaited`. The caller holds the context's mutex.
  std::optional<Failure> step(MpiContext& context, const MessageHeader& own, int awaited,
                              Milliseconds waited) {
    const CommInfo& info = context.info;
    const auto probes = std::exchange(context.probes, {});
    const std::uint64_t stall = mix(mix(info.id, context.messages.progress()), to_size(awaited));
    if (std::exchange(stall_, stall) != stall || !context.messages.has_only_probes_pending())
      return std::nullopt;
    for (const auto& [sender, contents] : probes) {
      ByteReader reader{contents};
      const auto probe = reader.take<Probe>();
      // A message that is still on its way to the sender may end its wait.
      if (probe.received != context.messages.traffic(sender).sent) continue;
      if (probe.initiator == info.rank && probe.stall == stall)
        return cpu::deadlock_failure(info, context.checks_order, text({reader.rest(), unlisted(probe)}));
      if (probe.initiator != info.rank && probe.hops < info.size)
        forward(context, own, awaited, probe, reader.rest());
    }
    // Probes become ever rarer, since they pile up at a rank that is only late.
    if (waited >= next_probe_) {
      next_probe_ = 2 * waited;
      forward(context, own, awaited, {info.rank, 0, stall, 0}, {});
    }
    return std::nullopt;
  }

 private:
  /// The calls of the ranks on its path follow it, as text.
  struct Probe {
    int initiator;
    int hops;
    std::uint64_t stall;     ///< tells the initiator's stall from its later ones
    std::uint64_t received;  ///< the messages that the probe's sender has had from its addressee
  };

  static std::string unlisted(const Probe& probe) {
    if (probe.hops <= failures::listed_ranks) return {};
    return text({"\n  and so on, in a cycle of ", probe.hops, " ranks"});
  }

  static void forward(MpiContext& context, const MessageHeader& own, int awaited, const Probe& probe,
                      std::string_view path) {
    std::string contents;
    put(contents,
        Probe{probe.initiator, probe.hops + 1, probe.stall, context.messages.traffic(awaited).received});
    contents += path;
    if (probe.hops < failures::listed_ranks)
      contents += failures::wait_line(context.info.rank, awaited, own.call());
    context.messages.send(awaited, Tag::probe, contents);
  }

  Milliseconds next_probe_{100};
  std::uint64_t stall_ = 0;
};

}  // namespace tutti::detail::mpi
