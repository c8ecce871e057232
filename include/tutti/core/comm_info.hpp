#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/core/deadline.hpp>
#include <tutti/core/error.hpp>
#include <tutti/core/hash.hpp>
#include <tutti/core/ranks.hpp>

namespace tutti::detail {

/// A communicator's identity, members and timeout, as one rank sees them.
struct CommInfo {
  std::uint64_t id = 0;  ///< the same on all members, and on no other communicator
  std::string name{};
  int rank = 0;
  int size = 1;
  std::vector<int> world_ranks{};
  Milliseconds timeout{};

  [[nodiscard]] bool has(int member) const { return 0 <= member && member < size; }

  /// The communicator of these members, in this order. This rank is one of them.
  [[gnu::cold]] [[nodiscard]] CommInfo subset(std::span<const int> members, std::uint64_t salt) const {
    CommInfo child{
        .id = mix(id, salt), .name = name, .size = static_cast<int>(members.size()), .timeout = timeout};
    for (const int member : members) {
      if (member == rank) child.rank = static_cast<int>(child.world_ranks.size());
      child.world_ranks.push_back(world_ranks[to_size(member)]);
      child.id = mix(child.id, to_size(member));
    }
    return child;
  }

  /// Reads like `communicator "tp" (world ranks 2,3)`.
  [[gnu::cold]] [[nodiscard]] std::string label() const {
    return text({"communicator ", in_quotes(name), " (world rank", size == 1 ? " " : "s ",
                 list_ranks(world_ranks), ")"});
  }

  /// Reads like "rank 1", or "rank 1 (world rank 3)" where the two differ.
  [[gnu::cold]] [[nodiscard]] std::string who(int member) const {
    const int world_rank = world_ranks[to_size(member)];
    return world_rank == member ? text({"rank ", member})
                                : text({"rank ", member, " (world rank ", world_rank, ")"});
  }

  [[gnu::cold]] [[nodiscard]] std::string who(std::span<const int> members) const {
    return members.size() == 1 ? who(members[0]) : text({"ranks ", list_ranks(members)});
  }

  /// The first line of a MismatchError, which each rank's call follows. Call 0 is a transfer.
  [[gnu::cold]] [[nodiscard]] std::string disagreement(std::uint64_t call) const {
    return text({"ranks disagree about ", call == 0 ? "a send and its recv" : text({"call ", call}), " on ",
                 label()});
  }

  /// Throws `message`, adding what this rank called and where.
  [[noreturn, gnu::cold, gnu::noinline]] void raise(ErrorKind fault, std::string_view call, const Site& site,
                                                    TextParts message) const {
    detail::raise(fault, {text(message), "\n  in ", call, " at ", file_of(site), ":", site.line(),
                          ", on rank ", rank, " of ", label()});
  }

  [[noreturn]] void refuse(std::string_view call, const Site& site, TextParts reason) const {
    raise(ErrorKind::argument, call, site, reason);
  }
};

}  // namespace tutti::detail
