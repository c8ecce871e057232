#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <tutti/collectives/dim_layout.hpp>
#include <tutti/collectives/uneven.hpp>
#include <tutti/memory/kernel_call.hpp>

namespace tutti {
namespace detail {

/// A gather or a scatter in which each rank has `counts[rank]` indices of one dimension. Parts that
/// interleave go through scratch memory, in which they follow each other.
template <Target To>
class UnevenAlong {
 public:
  /// `op` is a broadcast or a reduce, and `in` its input's shape.
  UnevenAlong(const To& to, const Op& op, const Shape& in, const Shape& out, const Counts& counts, Dim dim)
      : to_{to}, op_{op}, gathers_{op.kind == Kind::broadcast} {
    const CommInfo& info = state_at(to, op.site).info();
    const DimLayout layout{info, name_of(op), op.site};
    layout.expect_true_shape(op, in);
    const std::size_t axis = layout.axis(in, dim);
    const std::int64_t most = INT64_MAX / info.size;
    const std::int64_t total =
        total_of(state_at(to, op.site), op, counts, most, {"must be from 0 to ", most});
    Shape whole = in, own = in;
    whole[axis] = total;
    own[axis] = counts[info.rank];
    if (in != (gathers_ ? own : whole)) {
      info.refuse(
          name_of(op), op.site,
          {"dimension ", dim.index, " of the input ", to_string(in), " is ", in[axis], ", but ",
           gathers_ ? "this rank's count is " : "the counts add up to ", gathers_ ? own[axis] : total});
    }
    layout.expect_output(out, gathers_ ? whole : own, dim);
    op_.shape = layout.packed(whole, dim, dim);
    for (std::size_t outer = 0; outer < axis; ++outer) rows_ *= static_cast<std::size_t>(in[outer]);
    const auto per_index = total == 0 ? 0 : static_cast<std::int64_t>(element_count(whole, op.site)) / total;
    for (int rank = 0; rank < info.size; ++rank) elements_.push_back(counts[rank] * per_index);
  }

  auto run() const {
    if constexpr (OrderedTarget<To>) {
      if (rows_ > 1) return run_staged();
    } else if (rows_ > 1) {
      state_at(to_, op_.site)
          .info()
          .refuse(
              name_of(op_), op_.site,
              {"uneven parts that interleave are copied, so this call cannot be asynchronous or in a Group"});
    }
    return once_for_each_root(to_, op_, elements_);
  }

 private:
  void run_staged() const {
    KernelCall call{to_, op_.origin, op_.site};
    const std::span in{op_.in.data, op_.in.bytes}, out{op_.out.data, op_.out.bytes};
    call.use("the input", in, false);
    call.use("the output", out, true);
    Op staged = op_;
    Region& whole = gathers_ ? staged.out : staged.in;
    std::byte* interleaved = whole.data;
    std::byte* packed = whole.data =
        call.template scratch<std::byte>("tutti.uneven", static_cast<std::int64_t>(whole.bytes));

    if (gathers_) once_for_each_root(to_, staged, elements_);
    for (const std::int64_t count : elements_) {
      const std::size_t width = static_cast<std::size_t>(count) * op_.element_bytes / rows_;
      const std::size_t pitch = whole.bytes / rows_;
      call.comm().copy(gathers_ ? Copy{interleaved, packed, width, rows_, pitch, width}
                                : Copy{packed, interleaved, width, rows_, width, pitch},
                       call.route().stream(), call.name(), op_.site);
      interleaved += width;
      packed += width * rows_;
    }
    if (!gathers_) once_for_each_root(to_, staged, elements_);
  }

  const To& to_;
  Op op_;
  bool gathers_;
  std::size_t rows_ = 1;
  std::vector<std::int64_t> elements_;
};

/// Each rank's extent of `own` along `dim`. It blocks the host.
template <Target To>
std::vector<std::size_t> gather_extents(const To& to, const Shape& own, Dim dim, Origin origin,
                                        const Site& site) {
  const auto extent = static_cast<std::size_t>(own[DimLayout{to, origin.name, site}.axis(own, dim)]);
  return gather_values(state_at(to, site), extent, origin, site);
}

}  // namespace detail

/// The same along a dimension of `in`'s shape, of which rank r has `counts[r]` indices. If a dimension before
/// it is above 1, the call cannot be in place, asynchronous or in a Group.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto all_gather_v(To&& to, In&& in, Out&& out, const Counts& counts, Dim dim, Site site = Site::current()) {
  using namespace detail;
  const Op op = with_buffers(
      to, {.kind = Kind::broadcast, .origin = origin_named<"all_gather_v">(), .site = site}, in, out);
  return UnevenAlong{to, op, shape_of(in), shape_of(out), counts, dim}.run();
}

/// The same along a dimension, when each rank knows only its own extent. The Uneven has the whole shape, and
/// its counts are extents.
template <detail::Unrecorded To, ReadableOn<To> In>
[[nodiscard]] auto all_gather_v(To&& to, In&& in, Dim dim, Site site = Site::current()) {
  using namespace detail;
  validate_early(to, origin_named<"all_gather_v">(), site, in);
  const Shape shape = shape_of(in);
  return into_new_uneven<ElementOf<In>>(
      to, gather_extents(to, shape, dim, origin_named<"all_gather_v">(), site), "all_gather_v", site,
      [&](auto& out, const Counts& counts) { return all_gather_v(to, in, out, counts, dim, site); }, shape,
      dim);
}

/// The same along a dimension of `in`'s shape, of which rank r gets `counts[r]` indices. If a dimension
/// before it is above 1, the call cannot be in place, asynchronous or in a Group.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
auto reduce_scatter_v(To&& to, In&& in, Out&& out, const Counts& counts, Reduction op, Dim dim,
                      Site site = Site::current()) {
  using namespace detail;
  const Op call{.kind = Kind::reduce,
                .origin = origin_named<"reduce_scatter_v">(),
                .reduction = op,
                .kernel = kernel_for<To, In>(),
                .site = site};
  return UnevenAlong{to, with_buffers(to, call, in, out), shape_of(in), shape_of(out), counts, dim}.run();
}

// In these two the Dim is deduced, or a number in braces would pass for one.

/// The sum along a dimension.
template <Target To, ReadableOn<To> In, WritableOn<To> Out, std::same_as<Dim> Along>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
auto reduce_scatter_v(To&& to, In&& in, Out&& out, const Counts& counts, Along dim,
                      Site site = Site::current()) {
  return reduce_scatter_v(to, in, out, counts, sum, dim, site);
}

/// The sum along a dimension, with the extents of the ranks' shaped outputs as the counts. It blocks the host
/// to exchange them.
template <detail::Unrecorded To, ReadableOn<To> In, WritableOn<To> Out, std::same_as<Dim> Along>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
auto reduce_scatter_v(To&& to, In&& in, Out&& out, Along dim, Site site = Site::current()) {
  using namespace detail;
  constexpr Origin origin = origin_named<"reduce_scatter_v">();
  validate_early(to, origin, site, in);
  validate_early(to, origin, site, out);
  if (shape_of(out).size() != shape_of(in).size()) {
    state_at(to, site).info().refuse(
        origin.name, site,
        {"the output is ", to_string(shape_of(out)), ", but with no counts it needs the ",
         shape_of(in).size(), " dimensions of the input"});
  }
  return reduce_scatter_v(to, in, out, gather_extents(to, shape_of(out), dim, origin, site), sum, dim, site);
}

}  // namespace tutti
