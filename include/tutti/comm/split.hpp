#pragma once

#include <climits>
#include <cstdint>
#include <span>

#include <tutti/bootstrap/options.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/config.hpp>

// The part of `split` and `new_group` that is the same on all back ends. Each rank makes a SplitRequest, the
// ranks all-gather them, and each works out from those the communicator that it joins.
namespace tutti::detail {

struct SplitRequest {
  int color = -1;  ///< negative if the rank joins no communicator
  int key = 0;
  std::uint64_t ranks_digest = 0;  ///< of the list that `new_group` was given
  int check = -1;                  ///< Options::check, or negative if it was not given
  int max_ctas = INT_MAX;
};

/// This rank's request for `new_group(ranks)`. A bad list is an ArgumentError.
TUTTI_INLINE SplitRequest new_group_request(const CommInfo& parent, std::span<const int> ranks,
                                            const Site& site);

/// The communicator of the ranks that have this rank's color. It also makes `options` agree with theirs.
TUTTI_INLINE CommInfo child_info(const CommInfo& parent, std::span<const SplitRequest> requests,
                                 std::uint64_t salt, Options& options);

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/comm/split_impl.hpp>
#endif
