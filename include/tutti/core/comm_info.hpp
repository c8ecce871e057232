#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/core/config.hpp>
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
  [[nodiscard]] TUTTI_INLINE CommInfo subset(std::span<const int> members, std::uint64_t salt) const;

  /// Reads like `communicator "tp" (world ranks 2,3)`.
  [[nodiscard]] TUTTI_INLINE std::string label() const;

  /// Reads like "rank 1", or "rank 1 (world rank 3)" where the two differ.
  [[nodiscard]] TUTTI_INLINE std::string who(int member) const;

  [[nodiscard]] TUTTI_INLINE std::string who(std::span<const int> members) const;

  /// Throws `message`, adding what this rank called and where.
  [[noreturn, gnu::cold]] TUTTI_INLINE void raise(ErrorKind kind, std::string_view call, const Site& site,
                                                  TextParts message) const;

  [[noreturn]] void refuse(std::string_view call, const Site& site, TextParts reason) const {
    raise(ErrorKind::argument, call, site, reason);
  }
};

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/core/comm_info_impl.hpp>
#endif
