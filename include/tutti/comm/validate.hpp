#pragma once

#include <cstddef>
#include <cstdint>

#include <tutti/core/comm_info.hpp>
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
    if (kind.rank != RankArgument::none && !info_.has(op_.root)) no_such_rank();
    if (op_.reduction > Reduction::avg) no_such_reduction();
    const bool is_root = op_.root == info_.rank;
    if (!is_root && kind.out == UsedBy::root) op_.out = {.rows = op_.out.rows};
    if (!is_root && kind.in == UsedBy::root) op_.in = {};
    if ((op_.in.data == nullptr && op_.in.bytes != 0) || (op_.out.data == nullptr && op_.out.bytes != 0))
      null_pointer();
    const bool uses_both =
        kind.in != UsedBy::none && kind.out != UsedBy::none && (is_root || !has_root(op_.kind));
    if (!uses_both) return;

    if (kind.splits_in == kind.joins_out) {
      if (kind.splits_in && count(op_.in) % to_size(info_.size) != 0) does_not_divide();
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
    if (op_.in.bytes != op_.out.bytes) unequal();
    if ((op_.in.data != op_.out.data || is_strided()) && op_.in.overlaps(op_.out))
      overlap(op_.in, op_.out, "input", 0);
  }

  [[gnu::always_inline]] void expect_part_of(const Region& part, const Region& whole, const char* part_name,
                                             const char* whole_name) const {
    if (whole.bytes != part.bytes * to_size(info_.size)) not_a_part(part, whole, part_name, whole_name);
    const std::size_t own_offset = part.bytes * to_size(info_.rank);
    if (part.overlaps(whole) && (part.data != whole.data + own_offset || is_strided()))
      overlap(part, whole, part_name, own_offset);
  }

  [[noreturn, gnu::cold, gnu::noinline]] void overlap(const Region& part, const Region& whole,
                                                      const char* part_name, std::size_t in_place) const {
    if (is_strided())
      refuse({"the input and the output overlap, which only a call along dimension 0 allows"});
    const auto offset = static_cast<std::ptrdiff_t>(part.first() - whole.first()) /
                        static_cast<std::ptrdiff_t>(op_.element_bytes);
    refuse({"the input and the output overlap: the ", part_name, " starts at element ", offset,
            " of the other, but in place it must start at element ", in_place / op_.element_bytes});
  }

  [[noreturn, gnu::cold, gnu::noinline]] void unequal() const {
    refuse({"the input has ", count(op_.in), " elements and the output ", count(op_.out),
            ", but they must be equal"});
  }

  [[noreturn, gnu::cold, gnu::noinline]] void not_a_part(const Region& part, const Region& whole,
                                                         const char* part_name,
                                                         const char* whole_name) const {
    refuse({"the ", whole_name, " has ", count(whole), " elements, but must have ",
            count(part) * to_size(info_.size), ": the ", part_name, "'s ", count(part), " for each of ",
            info_.size, " ranks"});
  }

  [[noreturn, gnu::cold, gnu::noinline]] void null_pointer() const {
    refuse({"a buffer has elements, but its pointer is null"});
  }

  [[noreturn, gnu::cold, gnu::noinline]] void no_such_reduction() const {
    refuse({"there is no reduction number ", static_cast<int>(op_.reduction)});
  }

  [[noreturn, gnu::cold, gnu::noinline]] void no_such_rank() const {
    refuse({is_transfer(op_.kind) ? "peer " : "root ", op_.root,
            " is not a rank of this communicator, whose ranks are 0 to ", info_.size - 1});
  }

  [[noreturn, gnu::cold, gnu::noinline]] void does_not_divide() const {
    refuse({"the input's ", count(op_.in), " elements do not divide among ", info_.size, " ranks"});
  }

  [[noreturn, gnu::cold, gnu::noinline]] void refuse(TextParts reason) const {
    info_.refuse(name_of(op_), op_.site, reason);
  }

  Op& op_;
  const CommInfo& info_;
};

}  // namespace tutti::detail
