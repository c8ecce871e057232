#pragma once

#include <cstddef>

#include <tutti/comm/validate.hpp>

namespace tutti::detail {

TUTTI_INLINE void Validation::refuse_overlap(const Region& part, const Region& whole, const char* part_name,
                                             std::size_t in_place) const {
  if (is_strided()) refuse({"the input and the output overlap, which only a call along dimension 0 allows"});
  const auto offset = static_cast<std::ptrdiff_t>(part.first() - whole.first()) /
                      static_cast<std::ptrdiff_t>(op_.element_bytes);
  refuse({"the input and the output overlap: the ", part_name, " starts at element ", offset,
          " of the other, but in place it must start at element ", in_place / op_.element_bytes});
}

TUTTI_INLINE void Validation::refuse_unequal() const {
  refuse({"the input has ", count(op_.in), " elements and the output ", count(op_.out),
          ", but they must be equal"});
}

TUTTI_INLINE void Validation::refuse_part_size(const Region& part, const Region& whole, const char* part_name,
                                               const char* whole_name) const {
  refuse({"the ", whole_name, " has ", count(whole), " elements, but must have ",
          count(part) * to_size(info_.size), ": the ", part_name, "'s ", count(part), " for each of ",
          info_.size, " ranks"});
}

TUTTI_INLINE void Validation::refuse_null() const {
  refuse({"a buffer has elements, but its pointer is null"});
}

TUTTI_INLINE void Validation::refuse_reduction() const {
  refuse({"there is no reduction number ", static_cast<int>(op_.reduction)});
}

TUTTI_INLINE void Validation::refuse_rank() const {
  refuse({is_transfer(op_.kind) ? "peer " : "root ", op_.root,
          " is not a rank of this communicator, whose ranks are 0 to ", info_.size - 1});
}

TUTTI_INLINE void Validation::refuse_indivisible() const {
  refuse({"the input's ", count(op_.in), " elements do not divide among ", info_.size, " ranks"});
}

TUTTI_INLINE void Validation::refuse(TextParts reason) const { info_.refuse(name_of(op_), op_.site, reason); }

}  // namespace tutti::detail
