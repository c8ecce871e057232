#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <tutti/core/comm_info.hpp>

namespace tutti::detail {

TUTTI_INLINE CommInfo CommInfo::subset(std::span<const int> members, std::uint64_t salt) const {
  CommInfo child{
      .id = mix(id, salt), .name = name, .size = static_cast<int>(members.size()), .timeout = timeout};
  for (const int member : members) {
    if (member == rank) child.rank = static_cast<int>(child.world_ranks.size());
    child.world_ranks.push_back(world_ranks[to_size(member)]);
    child.id = mix(child.id, to_size(member));
  }
  return child;
}

TUTTI_INLINE std::string CommInfo::label() const {
  return text({"communicator ", in_quotes(name), " (world rank", size == 1 ? " " : "s ",
               list_ranks(world_ranks), ")"});
}

TUTTI_INLINE std::string CommInfo::who(int member) const {
  const int world_rank = world_ranks[to_size(member)];
  return world_rank == member ? text({"rank ", member})
                              : text({"rank ", member, " (world rank ", world_rank, ")"});
}

TUTTI_INLINE std::string CommInfo::who(std::span<const int> members) const {
  return members.size() == 1 ? who(members[0]) : text({"ranks ", list_ranks(members)});
}

TUTTI_INLINE void CommInfo::raise(ErrorKind kind, std::string_view call, const Site& site,
                                  TextParts message) const {
  detail::raise(kind, {text(message), "\n  in ", call, " at ", file_of(site), ":", site.line(), ", on rank ",
                       rank, " of ", label()});
}

}  // namespace tutti::detail
