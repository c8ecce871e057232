#pragma once

#include <cstddef>
#include <cstdint>

#include <tutti/comm/submit.hpp>
#include <tutti/core/layout.hpp>

namespace tutti::detail {

/// A call without a Dim lays the ranks' parts end to end. This refuses one whose two shapes show that the
/// parts were meant to interleave, since it would mix their rows. Any other shapes are a reshaping, and pass.
class MissingDim {
 public:
  MissingDim(const CommInfo& info, const Op& op, const Shape& in, const Shape& out)
      : info_{info}, op_{op}, in_{in}, out_{out} {}

  [[gnu::noinline]] void check() const {
    if (op_.in.bytes == 0 || op_.out.bytes == 0 || info_.size == 1) return;
    switch (op_.kind) {
      case Kind::all_gather:
      case Kind::gather: return check_parts(in_, out_, "input");
      case Kind::reduce_scatter:
      case Kind::scatter: return check_parts(out_, in_, "output");
      case Kind::all_to_all: return check_cut_and_join();
      default: return;
    }
  }

  /// For parts of different sizes.
  [[gnu::noinline]] void check_uneven() const {
    if (op_.in.bytes == 0 || op_.out.bytes == 0 || in_.size() != out_.size()) return;
    for (std::size_t axis = 1; axis < in_.size(); ++axis) {
      if (in_[axis] != out_[axis] && with(in_, axis, out_[axis]) == out_ && interleaves(in_, axis))
        refuse({"they differ in dimension ", axis, ", so pass tutti::Dim{", axis, "}, or make both flat"});
    }
  }

 private:
  static Shape with(Shape shape, std::size_t axis, std::int64_t extent) {
    shape[axis] = extent;
    return shape;
  }

  static bool interleaves(const Shape& part, std::size_t axis) {
    for (std::size_t outer = 0; outer < axis; ++outer) {
      if (part[outer] > 1) return true;
    }
    return false;
  }

  /// Whether `whole` is a `part` for each rank, along `axis`.
  [[nodiscard]] bool is_joined(const Shape& part, const Shape& whole, std::size_t axis) const {
    return whole[axis] % info_.size == 0 && with(whole, axis, whole[axis] / info_.size) == part;
  }

  void check_parts(const Shape& part, const Shape& whole, const char* part_name) const {
    const bool stacks = whole.size() == part.size() + 1;
    for (std::size_t axis = 0; axis < whole.size(); ++axis) {
      Shape slice = part;
      if (stacks) {
        slice = with(whole, axis, 1);
        for (std::size_t from = 0; from < part.size(); ++from)
          slice[from < axis ? from : from + 1] = part[from];
      }
      if (!is_joined(slice, whole, axis)) continue;
      if (!interleaves(slice, axis)) return;
      refuse({stacks ? text({"view the ", part_name, " as ", to_string(slice), " and "}) : "", "call ",
              name_of(op_.kind), " with tutti::Dim{", axis, "}, or make a buffer flat"});
    }
  }

  void check_cut_and_join() const {
    if (in_.size() != out_.size() || in_ == out_) return;
    for (std::size_t cut = 0; cut < in_.size(); ++cut) {
      const Shape part = with(in_, cut, out_[cut]);
      if (!is_joined(part, in_, cut)) continue;
      for (std::size_t join = 0; join < in_.size(); ++join) {
        if (is_joined(part, out_, join) && (interleaves(part, cut) || interleaves(part, join)))
          refuse(
              {"call all_to_all with tutti::Dim{", cut, "}, tutti::Dim{", join, "}, or make a buffer flat"});
      }
    }
  }

  [[noreturn, gnu::cold]] void refuse(TextParts advice) const {
    info_.refuse(
        name_of(op_), op_.site,
        {"the input is ", to_string(in_), " and the output ", to_string(out_),
         ", but this call lays the ranks' parts end to end, which would mix their rows; ", text(advice)});
  }

  const CommInfo& info_;
  const Op& op_;
  const Shape& in_;
  const Shape& out_;
};

/// A call without a Dim also takes a tensor with more dimensions than a Shape holds.
template <Buffer T>
[[gnu::always_inline]] inline Shape shape_or_flat(T& buffer) {
  try {
    return shape_of(buffer);
  } catch (const ArgumentError&) {
    return Shape{count_of(buffer)};
  }
}

/// `with_buffers` for a call without a Dim. It makes `check` unless a buffer is flat.
template <void (MissingDim::*check)() const = &MissingDim::check, Target To, Buffer In, Buffer Out>
[[gnu::always_inline]] inline Op with_buffers_end_to_end(const To& to, const Op& call, In& in, Out& out) {
  Op op = with_buffers(to, call, in, out);
  if constexpr (Shaped<In> && Shaped<Out>) {
    if (shape_or_flat(in).size() > 1 && shape_or_flat(out).size() > 1) {
      const Op copy = op;  // so that `op` does not escape, and the compiler still knows its kind
      (MissingDim{state_at(to, op.site).info(), copy, shape_of(in), shape_of(out)}.*check)();
    }
  }
  return op;
}

}  // namespace tutti::detail
