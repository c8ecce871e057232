#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <tutti/comm/split.hpp>

namespace tutti::detail {

TUTTI_INLINE SplitRequest new_group_request(const CommInfo& parent, std::span<const int> ranks,
                                            const Site& site) {
  if (ranks.empty()) parent.refuse("new_group", site, {"the list of ranks is empty"});
  SplitRequest request;
  std::vector<int> times_listed(to_size(parent.size));
  for (int index = 0; const int member : ranks) {
    if (!parent.has(member))
      parent.refuse("new_group", site, {"there is no rank ", member, " among ", parent.size});
    if (++times_listed[to_size(member)] > 1)
      parent.refuse("new_group", site, {"rank ", member, " is listed twice"});
    request.ranks_digest = mix(request.ranks_digest, to_size(member));
    if (member == parent.rank) {
      request.color = 0;
      request.key = index;
    }
    ++index;
  }
  return request;
}

TUTTI_INLINE CommInfo child_info(const CommInfo& parent, std::span<const SplitRequest> requests,
                                 std::uint64_t salt, Options& options) {
  std::vector<int> members;
  for (int member = 0; member < parent.size; ++member) {
    const SplitRequest& request = requests[to_size(member)];
    if (request.color != requests[to_size(parent.rank)].color) continue;
    members.push_back(member);
    // The members must not differ in these, so any one's check and the least limit hold for all.
    if (request.check >= 0) options.check = request.check != 0 || options.check.value_or(false);
    if (request.max_ctas < options.max_ctas.value_or(INT_MAX)) options.max_ctas = request.max_ctas;
  }
  std::sort(members.begin(), members.end(), [&](int left, int right) {
    return std::pair{requests[to_size(left)].key, left} < std::pair{requests[to_size(right)].key, right};
  });
  CommInfo child = parent.subset(members, salt);
  child.name = options.name.empty() ? parent.name + "/split" : options.name;
  child.timeout = options.timeout.value_or(parent.timeout);
  return child;
}

}  // namespace tutti::detail
