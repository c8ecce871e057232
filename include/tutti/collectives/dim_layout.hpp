#pragma once

#include <cstddef>
#include <cstdint>

#include <tutti/comm/submit.hpp>
#include <tutti/core/layout.hpp>
#include <tutti/core/packed_shape.hpp>

namespace tutti::detail {

/// Works out how the ranks' parts lie in a tensor that is gathered or scattered along a dimension.
class DimLayout {
 public:
  DimLayout(const CommInfo& info, const char* call, const Site& site)
      : info_{info}, call_{call}, site_{site} {}

  template <Target To>
  DimLayout(const To& to, const char* call, const Site& site)
      : DimLayout{state_at(to, site).info(), call, site} {}

  /// The shape of all ranks' parts together.
  [[nodiscard]] Shape gathered_shape(Shape part, Dim dim) const {
    std::int64_t& extent = part[axis(part, dim)];
    if (extent < 0 || extent > INT64_MAX / info_.size) {
      info_.refuse(call_, site_,
                   {"dimension ", dim.index, " of the input ", to_string(part), " cannot be joined over ",
                    info_.size, " ranks, as the result must be from 0 to 2^63 - 1"});
    }
    extent *= info_.size;
    return part;
  }

  /// The shape of one rank's part.
  [[nodiscard]] Shape scattered_shape(Shape whole, Dim dim) const {
    std::int64_t& extent = whole[axis(whole, dim)];
    if (extent % info_.size != 0) {
      info_.refuse(call_, site_,
                   {"dimension ", dim.index, " of the input ", to_string(whole), " is ", extent,
                    ", which does not divide among ", info_.size, " ranks"});
    }
    extent /= info_.size;
    return whole;
  }

  /// How many rows the parts are interleaved in: see Region.
  [[nodiscard]] std::size_t rows(const Shape& shape, Dim dim) const {
    std::size_t product = 1;
    for (std::size_t outer = 0; outer < axis(shape, dim); ++outer)
      product *= static_cast<std::size_t>(shape[outer]);
    return info_.size == 1 || element_count(shape, site_) == 0 ? 1 : product;
  }

  /// What the ranks must agree on beside the size: see Op::shape.
  [[nodiscard]] std::uint64_t packed(const Shape& in, Dim cut, Dim join) const {
    return PackedShape{in, axis(in, cut), axis(in, join)}.word();
  }

  /// An output may be flat. If it has a shape, that must be the right one.
  void expect_output(const Shape& given, const Shape& expected, Dim dim) const {
    if (given.size() > 1 ? given != expected
                         : element_count(given, site_) != element_count(expected, site_)) {
      info_.refuse(
          call_, site_,
          {"the output is ", to_string(given), ", but along dimension ", dim.index, " over ", info_.size,
           " ranks it must be ", to_string(expected), " (", element_count(expected), " elements)"});
    }
  }

  /// Makes `op` gather its input, of shape `in`, along `dim`.
  [[nodiscard]] Op with_gather_dim(Op op, const Shape& in, const Shape& out, Dim dim) const {
    expect_true_shape(op, in);
    op.out.rows = rows(in, dim);
    op.shape = packed(in, {}, dim);
    if (op.kind != Kind::gather || op.root == info_.rank) expect_output(out, gathered_shape(in, dim), dim);
    return op;
  }

  /// Makes `op` scatter its input, of shape `in`, along `dim`.
  [[nodiscard]] Op with_scatter_dim(Op op, const Shape& in, const Shape& out, Dim dim) const {
    if (op.kind == Kind::scatter && op.root != info_.rank) return op;
    expect_true_shape(op, in);
    expect_output(out, scattered_shape(in, dim), dim);
    op.in.rows = rows(in, dim);
    if (op.kind != Kind::scatter) op.shape = packed(in, dim, {});  // only a scatter's root has an input
    return op;
  }

  /// A user's class may state a shape and a size that disagree.
  void expect_true_shape(const Op& op, const Shape& in) const {
    if (element_count(in, site_) * op.element_bytes != op.in.bytes) {
      info_.refuse(
          call_, site_,
          {"the input has the shape ", to_string(in), ", but ", op.in.bytes / op.element_bytes, " elements"});
    }
  }

  /// `dim`, counted from the front.
  [[nodiscard]] std::size_t axis(const Shape& shape, Dim dim) const {
    if (!has_dimension(shape, dim.index)) {
      info_.refuse(call_, site_,
                   {"the input ", to_string(shape), " has no dimension ", dim.index,
                    "; tutti::view gives a buffer a shape"});
    }
    return axis_of(shape, dim.index);
  }

 private:
  const CommInfo& info_;
  const char* call_;
  Site site_;
};

}  // namespace tutti::detail
