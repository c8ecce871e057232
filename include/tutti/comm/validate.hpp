#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/core/comm_info.hpp>
#include <tutti/core/config.hpp>
#include <tutti/core/op.hpp>

namespace tutti::detail {

inline constexpr const char* unpaired_own_transfer =
    "a rank can send to itself only in a Group that also has the recv";

/// The checks of one rank's arguments, for every call on every back end.
class Validation {
 public:
  Validation(Op& op, const CommInfo& info) : op_{op}, info_{info} {}

  /// Throws ArgumentError, or empties the regions that this rank does not use.
  /// It is inlined where the kind is a constant, so a call pays only for its own checks.
  [[gnu::always_inline]] void run() {
    if (const Fault fault = find_fault(); fault != Fault::none) [[unlikely]]
      refuse(op_, info_, fault);
  }

 private:
  enum class Fault : std::uint8_t { none, rank, reduction, null, indivisible, unequal, part_size, overlap };

  [[gnu::always_inline]] Fault find_fault() {
    const KindTraits& kind = traits_of(op_.kind);
    if (kind.rank != RankArgument::none && !info_.has(op_.root)) return Fault::rank;
    if (op_.reduction > Reduction::avg) return Fault::reduction;
    const bool is_root = op_.root == info_.rank;
    if (!is_root && kind.out == UsedBy::root) op_.out = {.rows = op_.out.rows};
    if (!is_root && kind.in == UsedBy::root) op_.in = {};
    if ((op_.in.data == nullptr && op_.in.bytes != 0) || (op_.out.data == nullptr && op_.out.bytes != 0))
      return Fault::null;
    const bool uses_both =
        kind.in != UsedBy::none && kind.out != UsedBy::none && (is_root || !has_root(op_.kind));
    if (!uses_both) return Fault::none;

    if (kind.splits_in != kind.joins_out)
      return kind.joins_out ? check_part_of(op_.in, op_.out) : check_part_of(op_.out, op_.in);
    if (kind.splits_in && op_.in.bytes / op_.element_bytes % to_size(info_.size) != 0)
      return Fault::indivisible;
    if (op_.in.bytes != op_.out.bytes) return Fault::unequal;
    const bool is_in_place = op_.in.data == op_.out.data && !is_strided(op_);
    return !is_in_place && op_.in.overlaps(op_.out) ? Fault::overlap : Fault::none;
  }

  [[nodiscard]] TUTTI_FORCE_INLINE Fault check_part_of(const Region& part, const Region& whole) const {
    if (whole.bytes != part.bytes * to_size(info_.size)) return Fault::part_size;
    const std::size_t own_offset = part.bytes * to_size(info_.rank);
    return part.overlaps(whole) && (part.data != whole.data + own_offset || is_strided(op_)) ? Fault::overlap
                                                                                             : Fault::none;
  }

  TUTTI_FORCE_INLINE static bool is_strided(const Op& op) { return op.in.rows != 1 || op.out.rows != 1; }

  [[noreturn, gnu::cold]] TUTTI_INLINE static void refuse(Op op, const CommInfo& info, Fault fault);
  [[gnu::cold]] TUTTI_INLINE static std::string describe(const Op& op, const CommInfo& info, Fault fault);

  Op& op_;
  const CommInfo& info_;
};

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/comm/validate_impl.hpp>
#endif
