#include "fixtures.hpp"

using namespace support;

namespace {

/// Every rank's tokens and choices, and this rank's rows as a plain loop orders them.
struct Mixture {
  struct Slot {
    int rank;  ///< -1 for padding
    std::int64_t token, choice, expert;
  };

  /// Rank 1 has no tokens. The last expert gets none, and the first the most.
  Mixture(const Comm& world, std::int64_t most_tokens, std::int64_t choices, std::int64_t all,
          std::int64_t room = 0)
      : k{choices}, experts{all}, capacity{room} {
    std::minstd_rand random{static_cast<unsigned>(most_tokens + room)};
    for (int rank = 0; rank < world.size(); ++rank) {
      ids.emplace_back(
          static_cast<std::size_t>(rank == 1 ? 0 : std::max<std::int64_t>(most_tokens - rank, 0) * k));
      for (std::int64_t& id : ids.back()) {
        const auto draw = static_cast<std::int64_t>(random() % static_cast<unsigned>(experts + 2));
        id = draw > experts ? -1 : draw < experts - 1 ? draw : 0;
      }
    }
    std::int64_t first = 0;
    const auto share_of = [&](int rank) {
      return experts / world.size() + (rank < experts % world.size() ? 1 : 0);
    };
    for (int rank = 0; rank < world.rank(); ++rank) first += share_of(rank);
    own = {first, first + share_of(world.rank())};
    for (std::int64_t expert = own.start; expert < own.stop; ++expert) {
      const std::size_t before = rows.size();
      for (int rank = 0; rank < world.size(); ++rank) {
        for (std::int64_t slot = 0; slot < std::ssize(at(ids, rank)); ++slot) {
          if (at(at(ids, rank), slot) == expert) rows.push_back({rank, slot / k, slot % k, expert});
        }
      }
      filled.push_back(static_cast<std::int64_t>(rows.size() - before));
      if (capacity != 0)
        rows.resize(before + static_cast<std::size_t>(capacity * world.size()), {-1, 0, 0, 0});
      counts.push_back(rows.size() - before);
    }
  }

  [[nodiscard]] std::int64_t tokens_of(int rank) const { return std::ssize(at(ids, rank)) / k; }

  std::int64_t k, experts, capacity;
  std::vector<Ids> ids;
  tutti::Slice own;
  std::vector<Slot> rows;
  std::vector<std::size_t> counts;
  Ids filled;
};

/// Expert e multiplies by e + 1, so a row that went to the wrong one shows.
template <Float T, Float Gate = T>
void check_passes(const Comm& world, const Mixture& mixture, const tutti::Routing<Backend>& routing,
                  std::int64_t hidden) {
  CAPTURE(hidden);
  const std::int64_t tokens = mixture.tokens_of(world.rank()), k = mixture.k,
                     count = std::ssize(mixture.rows);
  std::vector<Doubles> x, gates, out_gradients;
  for (int rank = 0; rank < world.size(); ++rank) {
    x.push_back(eighths(mixture.tokens_of(rank) * hidden, rank));
    gates.push_back(eighths(mixture.tokens_of(rank) * k, 10 + rank));
    out_gradients.push_back(eighths(mixture.tokens_of(rank) * hidden, 20 + rank));
  }
  Doubles rows, y, y_gradients;
  for (const auto& [rank, token, choice, expert] : mixture.rows) {
    for (std::int64_t index = token * hidden; index < (token + 1) * hidden; ++index) {
      rows.push_back(rank < 0 ? 0 : at(at(x, rank), index));
      y.push_back(rank < 0 ? NAN : rows.back() * static_cast<double>(expert + 1));
      y_gradients.push_back(
          rank < 0 ? 0 : at(at(gates, rank), token * k + choice) * at(at(out_gradients, rank), index));
    }
  }
  const Doubles &own_x = at(x, world.rank()), &own_gradients = at(out_gradients, world.rank());
  Doubles own_gates = at(gates, world.rank());
  Doubles out(own_x.size()), x_gradients(own_x.size()), gate_gradients(own_gates.size());
  for (std::int64_t slot = 0; slot < tokens * k; ++slot) {
    const std::int64_t expert = at(at(mixture.ids, world.rank()), slot);
    if (expert < 0) at(own_gates, slot) = NAN;
    for (std::int64_t index = slot / k * hidden; expert >= 0 && index < (slot / k + 1) * hidden; ++index) {
      const double result = at(own_x, index) * static_cast<double>(expert + 1);
      at(out, index) += at(own_gates, slot) * result;
      at(x_gradients, index) += result;
      at(gate_gradients, slot) += at(own_gradients, index) * result;
    }
  }

  auto of_rows = blank<T>(world, {count, hidden}), of_tokens = blank<T>(world, {tokens, hidden});
  auto of_gates = blank<float>(world, {tokens, k});
  const auto results = matrix<T>(world, y, {count, hidden});
  const auto factors = matrix<Gate>(world, own_gates, {tokens, k});
  tutti::dispatch(world, routing, matrix<T>(world, own_x, {tokens, hidden}), of_rows);
  check_close(world, of_rows, rows);
  tutti::combine(world, routing, results, factors, of_tokens);
  check_close(world, of_tokens, out);
  tutti::dispatch_backward(world, routing, results, of_tokens);
  check_close(world, of_tokens, x_gradients);
  tutti::combine_backward(world, routing, results, factors, matrix<T>(world, own_gradients, {tokens, hidden}),
                          of_rows, of_gates);
  check_close(world, of_rows, y_gradients);
  check_close(world, of_gates, gate_gradients);
}

void check_counts(const Comm& world, const Mixture& mixture, const tutti::Routing<Backend>& routing) {
  CHECK(routing.experts() == mixture.own);
  CHECK(tutti::shard_experts(mixture.experts, world.rank(), world.size()) == mixture.own);
  CHECK(routing.counts() == mixture.counts);
  CHECK(routing.rows() == mixture.rows.size());
  CHECK(download(world, routing.filled_counts()) == mixture.filled);
}

Array<int> ids_of(const Comm& world, const Mixture& mixture) {
  return matrix<int>(world, at(mixture.ids, world.rank()), {mixture.tokens_of(world.rank()), mixture.k});
}

}  // namespace

TEST_CASE("dispatch, combine and their backward passes equal plain loops", "[layers]") {
  on_world(GENERATE_RANKS(1, 2, 3, 4), [](Comm& world) {
    const Mixture many{world, 150, 3, 7};
    const auto routing = tutti::route(world, ids_of(world, many), many.experts);
    check_counts(world, many, routing);
    for_each_float([&]<Float T>() { check_passes<T>(world, many, routing, 35); });
    check_passes<float, tutti::bfloat16>(world, many, routing, 300);  // several rounds

    // Fewer experts than 4 ranks, and a token's rows that do not fit one round.
    const Mixture few{world, 4, 4, 3};
    const auto other = tutti::route(world, ids_of(world, few), few.experts);
    check_counts(world, few, other);
    check_passes<float>(world, few, other, 20'001);
    check_passes<float>(world, few, other, 0);
    check_passes<float>(world, many, routing, 1);
  });
}

TEST_CASE("dispatch and combine are right with outputs that exceed the cache", "[layers]") {
  SKIP_UNLESS(Backend::memory == tutti::Memory::host, "only a CPU writes them differently");
  on_world(2, [](Comm& world) {
    constexpr std::size_t tokens = 1100, hidden = 4001;
    std::vector<int> ids(tokens);
    std::vector<float> gates(tokens), x(tokens * hidden), expected(x.size());
    for (std::size_t token = 0; token < tokens; ++token) {
      ids[token] = static_cast<int>(token * token % 7 % 4);
      gates[token] = static_cast<float>(token % 3 + 1);
      float *const row = &x[token * hidden], *const result = &expected[token * hidden];
      std::iota(row, row + hidden, static_cast<float>(token * 2) + static_cast<float>(world.rank()));
      for (std::size_t column = 0; column < hidden; ++column) result[column] = row[column] * gates[token];
    }
    const auto routing = tutti::route(world, matrix<int>(world, ids, {tokens, 1}), 4);
    auto in = upload(world, x);
    auto rows = tutti::allocate<float>(world, {routing.rows(), hidden});
    auto out = tutti::allocate<float>(world, {tokens, hidden});
    tutti::dispatch(world, routing, in, rows);
    tutti::combine(world, routing, rows, upload(world, gates), out);
    CHECK(std::ranges::equal(download(world, out), expected));
  });
}

TEST_CASE("a routing with a capacity pads each expert's rows, and is filled anew", "[layers]") {
  on_world(GENERATE_RANKS(1, 2, 3), [](Comm& world) {
    Mixture mixture{world, 9, 2, 5, 12};
    auto routing = tutti::allocate_routing(
        world, {.tokens = mixture.tokens_of(world.rank()), .k = 2, .experts = 5, .capacity = 12});
    tutti::route(world, ids_of(world, mixture), routing);
    check_counts(world, mixture, routing);
    for_each_float([&]<Float T>() { check_passes<T>(world, mixture, routing, 35); });

    // One expert is full, and then another.
    for (const int expert : {4, 0}) {
      const std::int64_t tokens = mixture.tokens_of(world.rank());
      Ids ids(static_cast<std::size_t>(2 * tokens), -1);
      std::fill_n(ids.begin(), std::min<std::int64_t>(2 * tokens, 12), expert);
      tutti::route(world, upload(world, ids), routing);
      Ids filled(mixture.filled.size());
      for (int rank = 0; rank < world.size() && expert >= mixture.own.start && expert < mixture.own.stop;
           ++rank)
        at(filled, expert - mixture.own.start) += std::min<std::int64_t>(2 * mixture.tokens_of(rank), 12);
      CHECK(download(world, routing.filled_counts()) == filled);
    }
    tutti::route(world, ids_of(world, mixture), routing);
    check_passes<float>(world, mixture, routing, 3);
  });
}

TEST_CASE("the calls on experts refuse wrong ids, shapes and routings", "[layers]") {
  on_world(2, [](Comm& world) {
    using tutti::ArgumentError;
    const auto route = [&](const Ids& ids, std::int64_t experts) {
      return tutti::route(world, matrix<int>(world, ids, {2, 1}), experts);
    };
    check_throws<ArgumentError>([&] { route({0, 4 * world.rank()}, 4); },
                                {"token 1 of rank 1", "id 4", "4 experts", "experts_test.cpp"});
    check_throws<ArgumentError>([&] { route({-2, 0}, 4); }, {"token 0 of rank 0", "id -2"});
    check_throws<ArgumentError>([&] { route({0, 0}, 0); }, {"0 experts"});
    check_throws<ArgumentError>([&] { route({0, 0}, 1LL << 40); }, {"1048576"});

    auto routing = route({0, 3}, 4);
    auto x = blank<float>(world, {2, 3}), rows = blank<float>(world, {2, 3}),
         wide = blank<float>(world, {2, 4});
    check_throws<ArgumentError>([&] { tutti::dispatch(world, routing, x, wide); },
                                {"rows is [2, 4]", "[2, 3]"});
    check_throws<ArgumentError>([&] { tutti::dispatch(world, routing, x, x); }, {"rows overlaps x"});
    check_throws<ArgumentError>([&] { tutti::combine(world, routing, rows, wide, x); },
                                {"gates is [2, 4]", "[2, 1]"});
    check_throws<ArgumentError>([&] { tutti::dispatch(world.split(0), routing, x, rows); },
                                {"this communicator"});
    check_throws<ArgumentError>([&] { tutti::route(world, upload(world, Ids{0, 0}), routing); },
                                {"no capacity"});
    check_throws<ArgumentError>([&] { static_cast<void>(tutti::allocate_routing(world, {.experts = 2})); },
                                {"capacity 0"});
    const auto empty = tutti::allocate_routing(world, {.tokens = 2, .experts = 2, .capacity = 1});
    check_throws<ArgumentError>([&] { tutti::dispatch(world, empty, x, rows); }, {"routing is empty"});
    tutti::dispatch(world, routing, x, rows);
  });
}

TEST_CASE("an overflow, and ranks that disagree about experts, are errors", "[layers][faults]") {
  using tutti::ArgumentError, tutti::MismatchError;
  const auto fixed = [](std::int64_t last_id) {
    return [=](Comm& world) {
      auto routing = tutti::allocate_routing(world, {.tokens = 3, .experts = 4, .capacity = 2});
      auto ids = upload(world, Ids{1, 1, world.rank() == 1 ? last_id : 0});
      auto x = blank<float>(world, {3, 5}), rows = blank<float>(world, {routing.rows(), 5});
      tutti::route(world, ids, routing);
      tutti::dispatch(world, routing, x, rows);
    };
  };
  check_all_throw<ArgumentError>(2, fixed(1), {"overflow", "rank 1 sends expert 1 3 rows", "capacity is 2"});
  check_all_throw<ArgumentError>(2, fixed(9), {"token 2 of rank 1", "id 9"});
  check_all_throw<MismatchError>(
      2, [](Comm& world) { static_cast<void>(tutti::route(world, upload(world, Ids{0}), 4 + world.rank())); },
      {"rank 0: 4 experts", "rank 1: 5 experts"});

  check_all_throw<MismatchError>(2,
                                 [](Comm& world) {
                                   auto routing = tutti::allocate_routing(
                                       world, {.tokens = 1, .experts = 2, .capacity = 1});
                                   auto ids = upload(world, Ids{0});
                                   auto x = blank<float>(world, {1, 3}), rows = blank<float>(world, {2, 3});
                                   tutti::route(world, ids, routing);
                                   world.rank() == 0 ? tutti::dispatch(world, routing, x, rows)
                                                     : tutti::dispatch_backward(world, routing, rows, x);
                                   world.synchronize();  // before the buffers go
                                 },
                                 {"disagree"});

  const auto dispatch = [](bool other_routing, int hidden_on_1) {
    return [=](Comm& world) {
      const auto first = tutti::route(world, upload(world, Ids{0, 1}), 2);
      const auto second = tutti::route(world, upload(world, Ids{1, 0}), 2);
      const int hidden = world.rank() == 0 ? 3 : hidden_on_1;
      auto x = blank<float>(world, {2, hidden}), rows = blank<float>(world, {2, hidden});
      tutti::dispatch(world, other_routing && world.rank() == 1 ? second : first, x, rows);
    };
  };
  check_all_throw<MismatchError>(2, dispatch(true, 3), {"with tag", "experts_test.cpp"});
  check_all_throw<MismatchError>(2, dispatch(false, 4), {"3 float32", "4 float32"});
}
