#pragma once

#include <concepts>
#include <cstddef>
#include <iterator>
#include <type_traits>

#include <tutti/collectives/missing_dim.hpp>
#include <tutti/comm/group.hpp>

// A coalesced call is a Group of plain ones, so it copies nothing, and launches whole or not at all.
namespace tutti {
namespace detail {

/// A range whose items, if they are made on the way, do not own the elements that they show.
template <class List>
concept ListOfBorrowed =
    std::ranges::forward_range<List> && BorrowedBuffer<std::ranges::range_reference_t<List>>;

/// A list's item as an argument: a temporary if it goes when the list does.
template <std::ranges::forward_range List>
using ItemOf = std::conditional_t<std::ranges::borrowed_range<List>, std::ranges::range_reference_t<List>,
                                  std::remove_reference_t<std::ranges::range_reference_t<List>>>;

/// A range of such ranges. One that is made on the way does not own the elements either.
template <class List>
concept ListOfLists =
    std::ranges::forward_range<List> && ListOfBorrowed<std::ranges::range_reference_t<List>> &&
    (std::ranges::borrowed_range<std::ranges::range_reference_t<List>> ||
     BorrowedBuffer<std::ranges::range_value_t<std::ranges::range_reference_t<List>>>);

}  // namespace detail

/// A range of buffers that a call on `To` can read.
template <class List, class To>
concept ReadableListOn = detail::ListOfBorrowed<List> && ReadableOn<detail::ItemOf<List>, To>;

/// A range of buffers that a call on `To` can write.
template <class List, class To>
concept WritableListOn = detail::ListOfBorrowed<List> && WritableOn<detail::ItemOf<List>, To>;

namespace detail {

template <std::ranges::forward_range List>
std::size_t length_of(List& list) {
  return static_cast<std::size_t>(std::ranges::distance(list));
}

/// Has `record` add the calls for each input and its output to one Group, and launches that.
template <Target To, std::ranges::forward_range Ins, std::ranges::forward_range Outs, Object Record>
auto coalesce(const To& to, Ins& ins, Outs& outs, const Op& call, Record record) {
  if (length_of(ins) != length_of(outs)) {
    state_at(to, call.site)
        .info()
        .refuse(name_of(call), call.site,
                {"there are ", length_of(ins), " inputs and ", length_of(outs),
                 " outputs, but they go in pairs"});
  }
  Group group{to, call.site};
  auto next_out = std::ranges::begin(outs);
  for (std::size_t index = 0; auto&& in : ins) {
    auto&& out = *next_out;
    try {
      record(group, in, out);
    } catch (const ArgumentError& error) {
      throw ArgumentError{text({error.what(), "\n  for tensor ", index, " of the list, counting from 0"})};
    }
    ++next_out;
    ++index;
  }
  if constexpr (HasOwnAlgorithm<To>) {
    auto& batch = batch_of(Access::route(group, call.site));
    batch.order_after_unwaited();
    if (Access::try_run(Access::route(to, call.site), batch.calls())) return batch.clear();
  }
  return group.launch();
}

/// One `call` for each input and its output.
template <Target To, std::ranges::forward_range Ins, std::ranges::forward_range Outs>
auto coalesce(const To& to, Ins& ins, Outs& outs, const Op& call) {
  return coalesce(to, ins, outs, call, [&](auto& group, auto& in, auto& out) {
    submit(group, with_buffers_end_to_end(group, call, in, out));
  });
}

/// Records a broadcast into, or a reduce from, each rank's buffer in `parts`, with that rank as the root.
template <Target To, std::ranges::forward_range Parts, Buffer Own>
void record_for_each_rank(const To& group, Op call, Parts& parts, Own& own) {
  const CommInfo& info = state_at(group, call.site).info();
  if (length_of(parts) != to_size(info.size)) {
    info.refuse(
        name_of(call), call.site,
        {"the tensor has ", length_of(parts), " buffers, but needs one for each of ", info.size, " ranks"});
  }
  for (auto&& part : parts) {
    submit(group, call.kind == Kind::broadcast ? with_buffers(group, call, own, part)
                                               : with_buffers(group, call, part, own));
    ++call.root;
  }
}

template <Target To, Buffer T>
Op reducing_call(Kind kind, Origin origin, Reduction op, const Site& site) {
  return {.kind = kind, .origin = origin, .reduction = op, .kernel = kernel_for<To, T>(), .site = site};
}

}  // namespace detail

/// `all_reduce` of each of `ins` into its place in `outs`, as one launch.
template <Target To, ReadableListOn<To> Ins, WritableListOn<To> Outs>
  requires SameElement<detail::ItemOf<Ins>, detail::ItemOf<Outs>> && Reducible<ElementOf<detail::ItemOf<Ins>>>
auto all_reduce_coalesced(To&& to, Ins&& ins, Outs&& outs, Reduction op = sum, Site site = Site::current()) {
  using namespace detail;
  return coalesce(
      to, ins, outs,
      reducing_call<To, ItemOf<Ins>>(Kind::all_reduce, origin_named<"all_reduce_coalesced">(), op, site));
}

/// The same in place.
template <Target To, WritableListOn<To> Buffers>
  requires Reducible<ElementOf<detail::ItemOf<Buffers>>>
auto all_reduce_coalesced(To&& to, Buffers&& buffers, Reduction op = sum, Site site = Site::current()) {
  return all_reduce_coalesced(to, buffers, buffers, op, site);
}

/// `all_gather` of each of `ins` into its place in `outs`, as one launch.
template <Target To, ReadableListOn<To> Ins, WritableListOn<To> Outs>
  requires SameElement<detail::ItemOf<Ins>, detail::ItemOf<Outs>>
auto all_gather_coalesced(To&& to, Ins&& ins, Outs&& outs, Site site = Site::current()) {
  using namespace detail;
  return coalesce(to, ins, outs,
                  {.kind = Kind::all_gather, .origin = origin_named<"all_gather_coalesced">(), .site = site});
}

/// The same with a buffer for each rank: `outs[t][r]` gets `ins[t]` of rank r, and has its size.
template <Target To, ReadableListOn<To> Ins, detail::ListOfLists Outs>
  requires WritableListOn<detail::ItemOf<Outs>, To> &&
           SameElement<detail::ItemOf<Ins>, detail::ItemOf<detail::ItemOf<Outs>>>
auto all_gather_coalesced(To&& to, Ins&& ins, Outs&& outs, Site site = Site::current()) {
  using namespace detail;
  const Op call{.kind = Kind::broadcast, .origin = origin_named<"all_gather_coalesced">(), .site = site};
  return coalesce(to, ins, outs, call,
                  [&](auto& group, auto& in, auto& parts) { record_for_each_rank(group, call, parts, in); });
}

/// `reduce_scatter` of each of `ins` into its place in `outs`, as one launch.
template <Target To, ReadableListOn<To> Ins, WritableListOn<To> Outs>
  requires SameElement<detail::ItemOf<Ins>, detail::ItemOf<Outs>> && Reducible<ElementOf<detail::ItemOf<Ins>>>
auto reduce_scatter_coalesced(To&& to, Ins&& ins, Outs&& outs, Reduction op = sum,
                              Site site = Site::current()) {
  using namespace detail;
  return coalesce(to, ins, outs,
                  reducing_call<To, ItemOf<Ins>>(Kind::reduce_scatter,
                                                 origin_named<"reduce_scatter_coalesced">(), op, site));
}

/// The same with a buffer for each rank: `outs[t]` of rank r combines all ranks' `ins[t][r]`, and has its
/// size.
template <Target To, detail::ListOfLists Ins, WritableListOn<To> Outs>
  requires ReadableListOn<detail::ItemOf<Ins>, To> &&
           SameElement<detail::ItemOf<detail::ItemOf<Ins>>, detail::ItemOf<Outs>> &&
           Reducible<ElementOf<detail::ItemOf<Outs>>>
auto reduce_scatter_coalesced(To&& to, Ins&& ins, Outs&& outs, Reduction op = sum,
                              Site site = Site::current()) {
  using namespace detail;
  const Op call =
      reducing_call<To, ItemOf<Outs>>(Kind::reduce, origin_named<"reduce_scatter_coalesced">(), op, site);
  return coalesce(to, ins, outs, call, [&](auto& group, auto& parts, auto& out) {
    record_for_each_rank(group, call, parts, out);
  });
}

}  // namespace tutti
