#pragma once

#include <cstddef>
#include <cstdint>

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
    const KindTraits& kind = traits_of(op_.kind);
    if (kind.rank != RankArgument::none && !info_.has(op_.root)) refuse_rank();
    if (op_.reduction > Reduction::avg) refuse_reduction();
    const bool is_root = op_.root == info_.rank;
    if (!is_root && kind.out == UsedBy::root) op_.out = {.rows = op_.out.rows};
    if (!is_root && kind.in == UsedBy::root) op_.in = {};
    if ((op_.in.data == nullptr && op_.in.bytes != 0) || (op_.out.data == nullptr && op_.out.bytes != 0))
      refuse_null();
    const bool uses_both =
        kind.in != UsedBy::none && kind.out != UsedBy::none && (is_root || !has_root(op_.kind));
    if (!uses_both) return;

    if (kind.splits_in == kind.joins_out) {
      if (kind.splits_in && count(op_.in) % to_size(info_.size) != 0) refuse_indivisible();
      expect_equal();
    } else if (kind.joins_out) {
      expect_part_of(op_.in, op_.out, "input", "output");
    } else {
      expect_part_of(op_.out, op_.in, "output", "input");
    }
  }

 private:
  [[nodiscard]] std::size_t count(const Region& region) const { return region.bytes / op_.element_bytes; }
  [[nodiscard]] bool is_strided() const { return op_.in.rows != 1 || op_.out.rows != 1; }

  [[gnu::always_inline]] void expect_equal() const {
    if (op_.in.bytes != op_.out.bytes) refuse_unequal();
    if ((op_.in.data != op_.out.data || is_strided()) && op_.in.overlaps(op_.out))
      refuse_overlap(op_.in, op_.out, "input", 0);
  }

  [[gnu::always_inline]] void expect_part_of(const Region& part, const Region& whole, const char* part_name,
                                             const char* whole_name) const {
    if (whole.bytes != part.bytes * to_size(info_.size)) refuse_part_size(part, whole, part_name, whole_name);
    const std::size_t own_offset = part.bytes * to_size(info_.rank);
    if (part.overlaps(whole) && (part.data != whole.data + own_offset || is_strided()))
      refuse_overlap(part, whole, part_name, own_offset);
  }

  [[noreturn, gnu::cold]] TUTTI_INLINE void refuse_overlap(const Region& part, const Region& whole,
                                                           const char* part_name, std::size_t in_place) const;
  [[noreturn, gnu::cold]] TUTTI_INLINE void refuse_unequal() const;
  [[noreturn, gnu::cold]] TUTTI_INLINE void refuse_part_size(const Region& part, const Region& whole,
                                                             const char* part_name,
                                                             const char* whole_name) const;
  [[noreturn, gnu::cold]] TUTTI_INLINE void refuse_null() const;
  [[noreturn, gnu::cold]] TUTTI_INLINE void refuse_reduction() const;
  [[noreturn, gnu::cold]] TUTTI_INLINE void refuse_rank() const;
  [[noreturn, gnu::cold]] TUTTI_INLINE void refuse_indivisible() const;
  [[noreturn, gnu::cold]] TUTTI_INLINE void refuse(TextParts reason) const;

  Op& op_;
  const CommInfo& info_;
};

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/comm/validate_impl.hpp>
#endif
