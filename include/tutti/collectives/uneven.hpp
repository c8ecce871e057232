#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <tutti/collectives/counts.hpp>
#include <tutti/collectives/missing_dim.hpp>
#include <tutti/collectives/result.hpp>
#include <tutti/comm/group.hpp>
#include <tutti/memory/array.hpp>

// Each uneven collective is a group of even ones, so it works wherever they do.
namespace tutti {

/// The ranks' parts of different sizes, one after another, and how many elements each has.
template <Transferable T, Memory memory>
struct Uneven {
  Array<T, memory> values;          ///< all parts, in rank order
  std::vector<std::size_t> counts;  ///< the elements in each rank's part, or its extent along a Dim
};

namespace detail {

/// Refuses counts that are not one for each rank, or not from 0 to `most`, which `limit` explains.
template <Backend B>
std::int64_t total_of(const CommState<B>& comm, const Op& op, const Counts& counts, std::int64_t most,
                      TextParts limit) {
  const CommInfo& info = comm.info();
  comm.await_unwaited({.read = borrowed_by(counts)}, name_of(op), op.site);
  if (counts.size() != to_size(info.size))
    info.refuse(name_of(op), op.site, {"there are ", counts.size(), " counts for ", info.size, " ranks"});
  std::int64_t total = 0;
  for (int rank = 0; rank < info.size; ++rank) {
    if (counts[rank] < 0 || counts[rank] > most) {
      info.refuse(name_of(op), op.site,
                  {"the count for rank ", rank, " is ", counts[rank], ", but ", text(limit)});
    }
    total += counts[rank];
  }
  return total;
}

/// `counts` are of the elements of `whole`.
template <Backend B>
void expect_counts(const CommState<B>& comm, const Op& op, Region whole, const Counts& counts,
                   const char* role) {
  const auto elements = static_cast<std::int64_t>(whole.bytes / op.element_bytes);
  const std::int64_t total =
      total_of(comm, op, counts, elements, {"the ", role, " has ", elements, " elements"});
  if (total != elements) {
    comm.info().refuse(name_of(op), op.site,
                       {"the counts add up to ", total, ", but the ", role, " has ", elements, " elements"});
  }
}

/// Takes the next part off the front of `rest`.
inline Region take_part(Region& rest, std::int64_t count, std::size_t unit_bytes) {
  const std::size_t bytes = static_cast<std::size_t>(count) * unit_bytes;
  rest.bytes -= bytes;
  return {std::exchange(rest.data, rest.data + bytes), bytes};
}

/// An `all_to_all_v` of the regions of `op`, whose counts are valid, and in units of `unit_bytes`.
template <Target To>
auto exchange_uneven(const To& to, Op op, const Counts& in_counts, const Counts& out_counts,
                     std::size_t unit_bytes) {
  Region sent = std::exchange(op.in, {}), received = std::exchange(op.out, {});
  op.origin = origin_named<"all_to_all_v">();
  Group group{to, op.site};
  for (op.root = 0; op.root < group.size(); ++op.root) {
    Op send = op;
    send.kind = Kind::send;
    send.in = take_part(sent, in_counts[op.root], unit_bytes);
    submit(group, send);
    Op recv = op;
    recv.kind = Kind::recv;
    recv.out = take_part(received, out_counts[op.root], unit_bytes);
    submit(group, recv);
  }
  return group.launch();
}

/// One broadcast or reduce for each rank, with that rank as its root and its part of the whole.
template <Target To>
auto once_for_each_root(const To& to, const Op& op, const Counts& counts) {
  const CommInfo& info = state_at(to, op.site).info();
  const bool gathers = op.kind == Kind::broadcast;
  Region rest = gathers ? op.out : op.in;
  expect_counts(state_at(to, op.site), op, rest, counts, gathers ? "output" : "input");
  const std::size_t own = (gathers ? op.in : op.out).bytes / op.element_bytes;
  if (static_cast<std::int64_t>(own) != counts[info.rank]) {
    info.refuse(name_of(op), op.site,
                {"this rank's count is ", counts[info.rank], ", but its ", gathers ? "input" : "output",
                 " has ", own, " elements"});
  }
  Group group{to, op.site};
  for (Op part = op; part.root < info.size; ++part.root) {
    (gathers ? part.out : part.in) = take_part(rest, counts[part.root], op.element_bytes);
    submit(group, part);
  }
  return group.launch();
}

/// Allocates `shape` with the sum of `counts` along `dim`, and has `fill` make the call. Returns an Uneven,
/// or a Future of one.
template <Transferable T, Unrecorded To, std::invocable<ArrayOn<T, BackendOf<To>>&, Counts> Fill>
auto into_new_uneven(const To& to, std::vector<std::size_t> counts, const char* call, const Site& site,
                     Fill fill, Shape shape = {0}, Dim dim = {}) {
  std::int64_t& total = shape[axis_of(shape, dim.index)] = 0;
  for (const std::size_t count : counts) total += static_cast<std::int64_t>(count);
  Uneven<T, BackendOf<To>::memory> result{allocate_output<T>(to, shape, call, site), std::move(counts)};
  if constexpr (mode_of<To> == Mode::overlapped) {
    Work work = fill(result.values, result.counts);
    return Future{std::move(result), std::move(work)};
  } else {
    fill(result.values, result.counts);
    return result;
  }
}

/// The sizes of all ranks' outputs. Every rank refuses if any rank's input is not their sum.
template <Backend B>
std::vector<std::size_t> output_counts(CommState<B>& comm, std::size_t in, std::size_t out,
                                       const Site& site) {
  struct Sizes {
    std::size_t in, out;
  };
  const auto ranks = gather_values(comm, Sizes{in, out}, origin_named<"reduce_scatter_v">(), site);
  std::vector<std::size_t> counts;
  std::size_t total = 0;
  for (const Sizes& sizes : ranks) total += counts.emplace_back(sizes.out);
  for (int rank = 0; const Sizes& sizes : ranks) {
    if (sizes.in != total) {
      comm.info().refuse("reduce_scatter_v", site,
                         {"the ranks' outputs add up to ", total, " elements, but the input of rank ", rank,
                          " has ", sizes.in});
    }
    ++rank;
  }
  return counts;
}

}  // namespace detail

/// `all_gather` in which rank r gives `counts[r]` elements. `in` may be this rank's part of `out`.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto all_gather_v(To&& to, In&& in, Out&& out, const Counts& counts, Site site = Site::current()) {
  using namespace detail;
  return once_for_each_root(
      to,
      with_buffers_end_to_end<&MissingDim::check_uneven>(
          to, {.kind = Kind::broadcast, .origin = origin_named<"all_gather_v">(), .site = site}, in, out),
      counts);
}

/// The same when each rank knows only its own count. It blocks the host to exchange the counts, and returns
/// an Uneven, or on an asynchronous target a Future of one.
template <detail::Unrecorded To, ReadableOn<To> In>
[[nodiscard]] auto all_gather_v(To&& to, In&& in, Site site = Site::current()) {
  using namespace detail;
  validate_early(to, origin_named<"all_gather_v">(), site, in);
  return into_new_uneven<ElementOf<In>>(
      to, gather_values(state_at(to, site), count_of(in), origin_named<"all_gather_v">(), site),
      "all_gather_v", site,
      [&](auto& out, const Counts& counts) { return all_gather_v(to, in, out, counts, site); });
}

/// `reduce_scatter` in which rank r gets `counts[r]` elements. `out` may be this rank's part of `in`.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
auto reduce_scatter_v(To&& to, In&& in, Out&& out, const Counts& counts, Reduction op = sum,
                      Site site = Site::current()) {
  using namespace detail;
  const Op call{.kind = Kind::reduce,
                .origin = origin_named<"reduce_scatter_v">(),
                .reduction = op,
                .kernel = kernel_for<To, In>(),
                .site = site};
  return once_for_each_root(to, with_buffers_end_to_end<&MissingDim::check_uneven>(to, call, in, out),
                            counts);
}

/// The same with the sizes of the ranks' outputs as the counts. It blocks the host to exchange them.
template <detail::Unrecorded To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
auto reduce_scatter_v(To&& to, In&& in, Out&& out, Reduction op = sum, Site site = Site::current()) {
  using namespace detail;
  validate_early(to, origin_named<"reduce_scatter_v">(), site, in);
  validate_early(to, origin_named<"reduce_scatter_v">(), site, out);
  with_buffers_end_to_end<&MissingDim::check_uneven>(
      to, {.kind = Kind::reduce, .origin = origin_named<"reduce_scatter_v">(), .site = site}, in, out);
  return reduce_scatter_v(to, in, out, output_counts(state_at(to, site), count_of(in), count_of(out), site),
                          op, site);
}

/// `all_to_all` in which this rank sends `in_counts[r]` elements to rank r, and receives `out_counts[r]`.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto all_to_all_v(To&& to, In&& in, Out&& out, const Counts& in_counts, const Counts& out_counts,
                  Site site = Site::current()) {
  using namespace detail;
  const CommInfo& info = state_at(to, site).info();
  const Op op = with_buffers(to, {.origin = origin_named<"all_to_all_v">(), .site = site}, in, out);
  expect_counts(state_at(to, site), op, op.in, in_counts, "input");
  expect_counts(state_at(to, site), op, op.out, out_counts, "output");
  if (op.in.overlaps(op.out)) info.refuse(name_of(op), site, {"the input and the output overlap"});
  if (in_counts[info.rank] != out_counts[info.rank]) {
    info.refuse(
        name_of(op), site,
        {"this rank sends itself ", in_counts[info.rank], " elements, but expects ", out_counts[info.rank]});
  }
  return exchange_uneven(to, op, in_counts, out_counts, op.element_bytes);
}

/// The same when each rank knows only what it sends. It blocks the host to exchange the counts, and returns
/// an Uneven, or on an asynchronous target a Future of one.
template <detail::Unrecorded To, ReadableOn<To> In>
[[nodiscard]] auto all_to_all_v(To&& to, In&& in, const Counts& in_counts, Site site = Site::current()) {
  using namespace detail;
  auto& comm = state_at(to, site);
  const Op op = validate_early(to, origin_named<"all_to_all_v">(), site, in);
  expect_counts(comm, op, op.in, in_counts, "input");
  std::vector<std::size_t> counts(in_counts.size());
  for (int rank = 0; std::size_t& count : counts) count = static_cast<std::size_t>(in_counts[rank++]);
  run_on_host(
      comm, with_buffers(to, {.kind = Kind::all_to_all, .origin = op.origin, .site = site}, counts, counts));
  return into_new_uneven<ElementOf<In>>(to, std::move(counts), "all_to_all_v", site,
                                        [&](auto& out, const Counts& out_counts) {
                                          return all_to_all_v(to, in, out, in_counts, out_counts, site);
                                        });
}

}  // namespace tutti
