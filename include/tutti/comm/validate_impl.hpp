#pragma once

#include <cstddef>
#include <string>

#include <tutti/comm/validate.hpp>

namespace tutti::detail {

TUTTI_INLINE void Validation::refuse(Op op, const CommInfo& info, Fault fault) {
  info.refuse(name_of(op), op.site, {describe(op, info, fault)});
}

TUTTI_INLINE std::string Validation::describe(const Op& op, const CommInfo& info, Fault fault) {
  const auto count = [&](const Region& region) { return region.bytes / op.element_bytes; };
  const KindTraits& kind = traits_of(op.kind);
  const bool is_output_part = kind.splits_in && !kind.joins_out;
  const Region& part = is_output_part ? op.out : op.in;
  const Region& whole = is_output_part ? op.in : op.out;
  const char* const part_name = is_output_part ? "output" : "input";
  const char* const whole_name = is_output_part ? "input" : "output";
  switch (fault) {
    case Fault::rank:
      return text({is_transfer(op.kind) ? "peer " : "root ", op.root,
                   " is not a rank of this communicator, whose ranks are 0 to ", info.size - 1});
    case Fault::reduction: return text({"there is no reduction number ", static_cast<int>(op.reduction)});
    case Fault::null: return "a buffer has elements, but its pointer is null";
    case Fault::indivisible:
      return text({"the input's ", count(op.in), " elements do not divide among ", info.size, " ranks"});
    case Fault::unequal:
      return text({"the input has ", count(op.in), " elements and the output ", count(op.out),
                   ", but they must be equal"});
    case Fault::part_size:
      return text({"the ", whole_name, " has ", count(whole), " elements, but must have ",
                   count(part) * to_size(info.size), ": the ", part_name, "'s ", count(part), " for each of ",
                   info.size, " ranks"});
    default: break;
  }
  if (is_strided(op)) return "the input and the output overlap, which only a call along dimension 0 allows";
  const auto offset = static_cast<std::ptrdiff_t>(part.first() - whole.first()) /
                      static_cast<std::ptrdiff_t>(op.element_bytes);
  const std::size_t in_place = kind.splits_in == kind.joins_out ? 0 : count(part) * to_size(info.rank);
  return text({"the input and the output overlap: the ", part_name, " starts at element ", offset,
               " of the other, but in place it must start at element ", in_place});
}

}  // namespace tutti::detail
