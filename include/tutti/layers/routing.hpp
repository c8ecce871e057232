#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include <tutti/layers/expert_exchange_rounds.hpp>
#include <tutti/layers/expert_exchange_staged.hpp>
#include <tutti/memory/copy.hpp>
#include <tutti/sharding/heads.hpp>

namespace tutti {

/// The most experts that a layer can have.
inline constexpr std::int64_t max_experts = std::int64_t{1} << 20;
/// The most experts that a token can choose.
inline constexpr std::int64_t max_choices = 1024;

/// The experts that a rank owns. They are dealt in order, the first ranks getting one more.
constexpr Slice shard_experts(std::int64_t experts, int rank, int size, Site site = Site::current()) {
  detail::expect_rank_of("shard_experts", rank, size, site);
  if (experts < 1) detail::refuse("shard_experts", site, {"there are ", experts, " experts"});
  return detail::uneven_share(experts, rank, size);
}

/// The sizes of a Routing with a fixed capacity.
struct RoutingOptions {
  std::int64_t tokens = 0;    ///< of this rank
  std::int64_t k = 1;         ///< the choices of each token
  std::int64_t experts = 0;   ///< of all ranks together
  std::int64_t capacity = 0;  ///< the most rows that one rank may send one expert; the same on all ranks
};

/// Which rows go to which experts. It serves any number of calls on its communicator, and must outlive them
/// and their graphs.
template <Backend B>
class Routing {
 public:
  /// The experts that this rank owns.
  [[nodiscard]] Slice experts() const {
    return {state_.layout.first_own, state_.layout.first_own + state_.layout.own_experts};
  }
  /// The rows of each of them, on the host. With a capacity each has `ranks * capacity`, padding included.
  [[nodiscard]] const std::vector<std::size_t>& counts() const { return state_.counts; }
  /// The sum of those.
  [[nodiscard]] std::size_t rows() const { return static_cast<std::size_t>(state_.rows); }
  /// The rows of each without padding, in the back end's memory.
  [[nodiscard]] View<const std::int64_t, B::memory> filled_counts() const {
    return {state_.filled.data(), state_.filled.shape()};
  }

 private:
  friend detail::RoutingState<B>& contents_of(Routing& routing) { return routing.state_; }
  friend const detail::RoutingState<B>& contents_of(const Routing& routing) { return routing.state_; }

  detail::RoutingState<B> state_;
};

namespace detail {

template <Backend B>
using ExpertExchange =
    std::conditional_t<RoundEngine<typename B::Engine>, RoundsExchange<B>, StagedExchange<B>>;

template <Backend B>
void expect_own_routing(const KernelCall<B>& call, const RoutingState<B>& routing) {
  if (routing.comm_id != call.info().id || std::ssize(routing.sent_rows) != call.info().size)
    call.refuse({"the routing was not made on this communicator, or has been moved from"});
}

/// Takes the sizes of what this rank exchanges from `rows_of(rank, expert)`.
template <Backend B, std::invocable<int, std::int64_t> RowsOf>
void count_rows(RoutingState<B>& routing, const CommInfo& info, RowsOf rows_of) {
  const ExpertLayout& layout = routing.layout;
  routing.counts.assign(static_cast<std::size_t>(layout.own_experts), 0);
  routing.sent_rows.assign(to_size(info.size), 0);
  routing.received_rows.assign(to_size(info.size), 0);
  for (int rank = 0; rank < info.size; ++rank) {
    const Slice theirs = uneven_share(layout.experts, rank, info.size);
    for (std::int64_t expert = theirs.start; expert < theirs.stop; ++expert)
      routing.sent_rows[to_size(rank)] += rows_of(info.rank, expert);
    for (std::int64_t expert = layout.first_own; std::size_t& count : routing.counts) {
      const std::int64_t rows = rows_of(rank, expert++);
      count += static_cast<std::size_t>(rows);
      routing.received_rows[to_size(rank)] += rows;
      routing.rows += rows;
    }
  }
}

/// Blocks the host until the ranks are known to agree on the sizes, and allocates for them.
template <Backend B>
void begin_routing(KernelCall<B>& call, RoutingState<B>& routing, const RoutingOptions& sizes) {
  const CommInfo& info = call.info();
  if (sizes.experts < 1 || sizes.experts > max_experts)
    call.refuse({"there are ", sizes.experts, " experts, but must be 1 to ", max_experts});
  if (sizes.k < 0 || sizes.k > max_choices) {
    call.refuse({"each token has ", sizes.k, " choices, but the most is ", max_choices,
                 "; tutti::view gives expert_ids the shape [tokens, k]"});
  }
  if (call.comm().engine().stream_id(call.route().stream()).capture != 0) {
    call.refuse(
        {"it blocks the host, so it cannot be captured; call allocate_routing before the capture, and route "
         "with its result"});
  }
  const auto describe = [](const RoutingOptions& of) {
    return text(
        {of.experts, " experts", of.capacity == 0 ? "" : text({" with a capacity of ", of.capacity})});
  };
  const auto all = gather_values(call.comm(), sizes, origin_named<"route">(), call.site());
  for (int rank = 0; const RoutingOptions& theirs : all) {
    if (theirs.experts != all[0].experts || theirs.capacity != all[0].capacity)
      call.comm().fail_for_disagreement(call.name(), call.site(), "a routing", describe(all[0]), rank,
                                        describe(theirs));
    ++rank;
  }

  const Slice own = uneven_share(sizes.experts, info.rank, info.size);
  routing.layout = {sizes.experts, sizes.capacity, info.size, own.start, own.stop - own.start};
  routing.comm_id = info.id;
  routing.tag = call.comm().next_salt();
  routing.tokens = sizes.tokens;
  routing.k = sizes.k;
  routing.slot_positions =
      allocate_output<std::int64_t>(call.route(), {sizes.tokens, sizes.k}, call.name(), call.site());
  routing.filled =
      allocate_output<std::int64_t>(call.route(), routing.layout.own_experts, call.name(), call.site());
}

/// Without a capacity, the host needs the table for the sizes.
template <Backend B>
void read_table(KernelCall<B>& call, RoutingState<B>& routing, std::span<std::int64_t> gathered) {
  std::vector<std::int64_t> words(gathered.size());
  const auto wait = [&] { call.comm().engine().finish(call.route().stream(), call.name(), call.site()); };
  wait();  // a copy to pageable memory would wait with no deadline
  call.comm().copy({region_of(words).data, region_of(gathered).data, gathered.size_bytes()},
                   call.route().stream(), call.name(), call.site());
  wait();

  const RoutingTable table{words.data(), RoutingTable::header_words + routing.layout.experts};
  for (std::int64_t rank = 0; rank < routing.layout.ranks; ++rank) {
    if (table.bad_token(rank) < 0) continue;
    call.raise(
        LayOutSegments::describe({LayOutSegments::ids_are_in_range,
                                  {rank, table.bad_token(rank), table.bad_id(rank), routing.layout.experts}},
                                 call.info()));
  }
  count_rows(routing, call.info(), [&](int rank, std::int64_t expert) { return table.count(rank, expert); });
}

template <Backend B>
void route_slots(KernelCall<B>& call, RoutingState<B>& routing, const Integers& ids) {
  const ExpertLayout& layout = routing.layout;
  const std::int64_t rank = call.info().rank;
  const std::int64_t part = RoutingTable::header_words + layout.experts;
  const std::int64_t partitions =
      std::clamp<std::int64_t>(ids.count / layout.experts, 1, B::memory == Memory::device ? 256 : 1);
  const std::span all{call.template scratch<std::int64_t>("tutti.routing", part * layout.ranks),
                      static_cast<std::size_t>(part * layout.ranks)};
  auto* const cursors =
      call.template scratch<std::int64_t>("tutti.cursors", (partitions + 1) * layout.experts);
  auto* const segments =
      call.template scratch<ExpertSegment>("tutti.segments", layout.own_experts * layout.ranks);
  const RoutingTable table{all.data(), part};

  routing.is_routed = false;
  call.launch(
      SortSlots{1, rank, routing.k, partitions, layout, ids, table, cursors, routing.slot_positions.data()});
  submit(call.route(), call.template collective<std::int64_t>(
                           Kind::all_gather, {&table.bad_token(rank), static_cast<std::size_t>(part)}, all,
                           PackedShape::of_tag(routing.tag)));
  call.comm().collective_step(call.name(), call.site(), [&] {
    if (layout.capacity == 0) read_table(call, routing, all);
    call.launch(LayOutSegments{1, layout, table, segments, routing.filled.data(),
                               call.assertion(LayOutSegments::describe)});
    ExpertExchange<B>::prepare(call, routing, ids, segments);
  });
  routing.is_routed = true;
}

}  // namespace detail

/// Collective, and blocks the host. `expert_ids` is [tokens, k], with -1 for none; a flat one is [tokens, 1].
/// Ranks may have different numbers of tokens, or none.
template <OrderedTarget To, IdsOn<To> Ids>
[[nodiscard]] Routing<BackendOf<To>> route(To&& ep, Ids&& expert_ids, std::int64_t experts,
                                           Site site = Site::current()) {
  using namespace detail;
  KernelCall call{ep, origin_named<"route">(), site};
  const Integers ids = call.integers("expert_ids", expert_ids);
  const auto [tokens, k] =
      shape_of(expert_ids).size() > 1 ? call.matrix_of("expert_ids", expert_ids) : MatrixShape{ids.count, 1};
  Routing<BackendOf<To>> routing;
  begin_routing(call, contents_of(routing), {tokens, k, experts});
  route_slots(call, contents_of(routing), ids);
  return routing;
}

/// Collective, and blocks the host. A Routing whose sizes do not depend on the ids, for `route` to fill.
template <OrderedTarget To>
[[nodiscard]] Routing<BackendOf<To>> allocate_routing(To&& ep, const RoutingOptions& options,
                                                      Site site = Site::current()) {
  using namespace detail;
  KernelCall call{ep, origin_named<"allocate_routing">(), site};
  if (options.capacity < 1 || options.capacity > INT32_MAX / ep.size() || options.tokens < 0) {
    call.refuse({"tokens is ", options.tokens, " and the capacity ", options.capacity,
                 ", but they must be from 0, and from 1 to ", INT32_MAX / ep.size()});
  }
  Routing<BackendOf<To>> routing;
  auto& state = contents_of(routing);
  begin_routing(call, state, options);
  call.comm().collective_step(call.name(), site, [&] {
    count_rows(state, call.info(), [&](int /*rank*/, std::int64_t /*expert*/) { return options.capacity; });
  });
  return routing;
}

/// Fills a Routing from `allocate_routing`, anew each time. It does not block the host, and can be captured
/// in a graph. An overflow of the capacity is an ArgumentError on all ranks.
template <OrderedTarget To, IdsOn<To> Ids>
void route(To&& ep, Ids&& expert_ids, Routing<BackendOf<To>>& routing, Site site = Site::current()) {
  using namespace detail;
  KernelCall call{ep, origin_named<"route">(), site};
  auto& state = contents_of(routing);
  expect_own_routing(call, state);
  if (state.layout.capacity == 0)
    call.refuse({"the routing has no capacity; allocate_routing makes one that has"});
  call.expect_matrix("expert_ids", expert_ids, {state.tokens, state.k}, "[tokens, k]");
  route_slots(call, state, call.integers("expert_ids", expert_ids));
}

}  // namespace tutti
