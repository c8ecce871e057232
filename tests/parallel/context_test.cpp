// The mesh and its communicators, and the random streams that follow from it.
#include <set>
#include <string>

#include "support/suite.hpp"
#include "support/table.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::RngScope;
using tutti::RngState;
using tutti::RngTracker;

namespace {

tutti::Mesh mesh_of(const Row& row) {
  const auto extent = [&](const char* axis) { return std::stoi(row.at(axis)); };
  return {extent("ep"), extent("pp"), extent("dp"), extent("cp"), extent("tp")};
}

void check_group(const Comm& group, const std::string& expected) {
  const std::vector<std::int64_t> ranks = numbers(expected);
  CHECK(std::vector<std::int64_t>(group.global_ranks().begin(), group.global_ranks().end()) == ranks);
  CHECK(all_reduce_value(group, std::int64_t{group.global_rank(group.rank())}) ==
        std::accumulate(ranks.begin(), ranks.end(), std::int64_t{0}));
}

std::vector<bool> dropout_mask(RngTracker& rng) {
  const RngState state = rng.take(1);
  std::vector<bool> kept(64);
  for (std::size_t i = 0; i < kept.size(); ++i) kept[i] = tutti::philox(state, i) >= 0x8000'0000U;
  return kept;
}

bool is_equal_on(const Comm& comm, const std::vector<bool>& mask) {
  std::uint64_t bits = 0;
  for (const bool kept : mask) bits = bits * 2 + (kept ? 1 : 0);
  return all_reduce_value(comm, bits, tutti::min) == all_reduce_value(comm, bits, tutti::max);
}

}  // namespace

static_assert(tutti::coordinates_of({.ep = 2, .pp = 3, .dp = 5, .cp = 7, .tp = 11},
                                    1155 + 770 + 231 + 44 + 5) == tutti::Coordinates{1, 2, 3, 4, 5});
static_assert(tutti::rank_at({2, 3, 5, 7, 11}, {1, 2, 3, 4, 5}) == 1155 + 770 + 231 + 44 + 5);

TEST_CASE("a context's groups equal the reference mesh", "[parallel]") {
  const std::vector<Row> rows = read_table("mesh.tsv");
  REQUIRE(rows.size() == 50);
  for (std::size_t first = 0; first < rows.size();) {
    const tutti::Mesh mesh = mesh_of(rows[first]);
    const int ranks = mesh.ep * mesh.pp * mesh.dp * mesh.cp * mesh.tp;
    const auto body = [&](Comm& world) {
      const Row& row = rows[first + rank_of(world)];
      REQUIRE(std::stoi(row.at("rank")) == world.rank());
      const tutti::ParallelContext ctx{world, mesh};
      check_group(ctx.ep(), row.at("ep_group"));
      check_group(ctx.pp(), row.at("pp_group"));
      check_group(ctx.dp(), row.at("dp_group"));
      check_group(ctx.cp(), row.at("cp_group"));
      check_group(ctx.tp(), row.at("tp_group"));
      check_group(ctx.mp(), row.at("mp_group"));
      CHECK(ctx.coordinates() == tutti::Coordinates{ctx.ep().rank(), ctx.pp().rank(), ctx.dp().rank(),
                                                    ctx.cp().rank(), ctx.tp().rank()});
      CHECK(rank_at(ctx.mesh(), ctx.coordinates()) == world.rank());
    };
    // On one simulated GPU, 24 ranks connect all their groups over loopback, beside other tests.
    on_world(ranks, body, {}, {.deadline = std::chrono::minutes{7}});
    first += static_cast<std::size_t>(ranks);
  }
}

TEST_CASE("ep is the outermost axis, and part of mp", "[parallel]") {
  on_world(4, [](Comm& world) {
    const tutti::ParallelContext ctx{world, {.ep = 2, .dp = 2}};
    check_group(ctx.ep(), world.rank() % 2 == 0 ? "0,2" : "1,3");
    check_group(ctx.dp(), world.rank() < 2 ? "0,1" : "2,3");
    CHECK(&ctx.mp() == &ctx.ep());
  });
}

TEST_CASE("equal groups share a communicator unless their Options differ", "[parallel]") {
  on_world(4, [](Comm& world) {
    const tutti::ParallelContext plain{world, {.dp = 2, .tp = 2}};
    CHECK(&plain.world() == &world);
    CHECK(&plain.mp() == &plain.tp());
    CHECK(&plain.ep() == &plain.cp());
    CHECK(plain.dp().name() == "dp");
    CHECK(plain.pp().name() == "ep,pp,cp");
    check_throws<ArgumentError>([&] { static_cast<void>(plain.tp().global_rank(2)); },
                                {"communicator \"tp\""});

    using namespace std::chrono_literals;
    tutti::ParallelContext ctx{world, {.dp = 2, .tp = 2}, {.dp = {.name = "data"}, .tp = {.timeout = 90s}}};
    CHECK(ctx.dp().name() == "data");
    CHECK(ctx.tp().timeout() == 90s);
    CHECK(ctx.mp().timeout() == world.timeout());
    CHECK(ctx.mp().name() == "mp");

    const Comm* tp = &ctx.tp();
    const auto moved = std::move(ctx);
    CHECK(&moved.tp() == tp);
    const tutti::ParallelContext owner{world.split(0), {.tp = 4}};
    CHECK(all_reduce_value(owner.world(), 1) == 4);
    CHECK(owner.tp().name() == "tp");
  });
}

TEST_CASE("a pipeline knows its neighbours and its ends", "[parallel]") {
  on_world(3, [](Comm& world) {
    tutti::ParallelContext ctx{world, {.pp = 3}};
    auto activations = upload(world, std::vector{world.rank() + 7});
    if (const auto from = ctx.previous_stage()) recv(ctx.pp(), activations, *from);
    if (const auto to = ctx.next_stage()) send(ctx.pp(), activations, *to);
    CHECK(download(world, activations) == std::vector{7});
    CHECK(ctx.is_first_stage() == (world.rank() == 0));
    CHECK(ctx.is_last_stage() == (world.rank() == 2));
    const Comm* ends = ctx.pipeline_ends();
    REQUIRE((ends == nullptr) == (world.rank() == 1));
    if (ends != nullptr) check_group(*ctx.pipeline_ends(), "0,2");
  });
}

TEST_CASE("a wrong mesh is refused with its numbers", "[parallel]") {
  on_world(2, [](Comm& world) {
    const auto form = [&](tutti::Mesh mesh) {
      return [&world, mesh] { tutti::ParallelContext{world, mesh}; };
    };
    check_throws<ArgumentError>(form({.dp = 2, .tp = 3}), {"dp 2", "tp 3", "has 6 ranks", "world has 2"});
    check_throws<ArgumentError>(form({.dp = -1, .tp = -2}), {"dp -1", "below 1"});
    check_throws<ArgumentError>(form({.dp = tutti::inferred, .tp = 3}), {"make 3 ranks", "world's 2"});
    check_throws<ArgumentError>(form({.dp = tutti::inferred, .tp = tutti::inferred}),
                                {"two extents to infer"});
    check_throws<ArgumentError>(form({65'536, 65'536, 65'536, 65'536, 2}), {"2^31", "world has 2"});
    check_throws<ArgumentError>([] { tutti::rank_at({.tp = 2}, {.tp = 2}); }, {"no tp coordinate 2"});
    check_throws<ArgumentError>([] { tutti::coordinates_of({.tp = 2}, 2); }, {"no rank 2"});
    check_throws<tutti::MismatchError>(form(world.rank() == 0 ? tutti::Mesh{.dp = 2} : tutti::Mesh{.tp = 2}),
                                       {"the mesh", "dp 2 x cp 1 x tp 1", "dp 1 x cp 1 x tp 2"});
  });
}

// The first known answer of Random123, and numbers from cuRAND's Philox compiled for the host.
static_assert(tutti::philox({}, 0, 0) == 0x6627'E8D5 && tutti::philox({}, 0, 3) == 0x9B00'DBD8);
static_assert(tutti::philox({0x0123'4567'89AB'CDEF, 0x30'0000'000C}, 0x5'0000'0007) == 0xF92B'AAA4);
static_assert(tutti::philox({0x0123'4567'89AB'CDEF, 0x30'0000'000C}, 0x5'0000'0007, 6) == 0x0819'2248);

TEST_CASE("dropout differs where activations are sharded, agrees where not, and replays", "[parallel]") {
  on_world(4, [](Comm& world) {
    const tutti::ParallelContext ctx{world, {.dp = 2, .tp = 2}};
    tutti::RngTracker rng{1234, ctx};
    const auto saved = rng.save();
    const auto outside = dropout_mask(rng);
    std::vector<bool> inside;
    {
      const tutti::RngScope scope{rng};
      inside = dropout_mask(rng);
    }
    CHECK(is_equal_on(ctx.tp(), outside));
    CHECK(!is_equal_on(ctx.dp(), outside));
    CHECK(!is_equal_on(ctx.tp(), inside));
    CHECK(!is_equal_on(ctx.dp(), inside));
    CHECK(dropout_mask(rng) != outside);

    rng.restore(saved);
    const RngScope disabled{rng, RngTracker::sharded, false};
    CHECK(dropout_mask(rng) == outside);
    const RngScope again{rng};
    CHECK(dropout_mask(rng) == inside);
    const RngScope everywhere{rng, RngTracker::global};
    CHECK(is_equal_on(world, dropout_mask(rng)));

    // A run with another seed resumes from its own stored states, but not from those of rank 0.
    const auto own = rng.save();
    auto first = own;
    tutti::broadcast_object(world, first, 0);
    CHECK((first == own) == (world.rank() == 0));
    for (const std::uint64_t seed : {1234U, 99U}) {
      RngTracker resumed{seed, ctx};
      const auto before = resumed.save();
      if (world.rank() != 0) {
        check_throws<ArgumentError>(
            [&] { resumed.restore(first); },
            {world.rank() == 1 ? "\"sharded\"" : "\"replicated\"", "place in the mesh"});
      }
      CHECK(resumed.save() == before);
      resumed.restore(tutti::parse_rng_states(to_string(own)));
      CHECK(resumed.save() == own);
    }
    RngTracker placeless{0};
    placeless.restore(own);
    CHECK(placeless.save() == own);
  });
}

TEST_CASE("a tracker's seeds differ across a mesh and between neighbouring seeds", "[parallel]") {
  constexpr tutti::Mesh mesh{2, 4, 8, 2, 8};
  std::set<std::uint64_t> seeds;
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    for (int rank = 0; rank < 1024; ++rank) {
      for (const auto& named : RngTracker{seed, coordinates_of(mesh, rank)}.save())
        seeds.insert(named.state.seed);
    }
  }
  CHECK(seeds.size() == 4 * (1024 + 4 * 8 * 2 + 1));
}

TEST_CASE("a tracker counts offsets, unwinds scopes and refuses misuse", "[parallel]") {
  RngTracker rng{5};
  rng.add("noise", 77);
  check_throws<ArgumentError>([&] { rng.add("noise", 78); }, {"already a state \"noise\""});
  check_throws<ArgumentError>([&] { rng.add("other", 77); }, {"\"noise\"", "seed 77"});
  check_throws<ArgumentError>(
      [&] {
        const RngScope noise{rng, "noise"};
        CHECK(rng.take(5) == RngState{77, 0});
        CHECK(rng.take(4) == RngState{77, 8});
        const RngScope missing{rng, "typo"};
      },
      {"no state \"typo\""});
  CHECK(rng.current().name == "replicated");
  CHECK(rng.current().state.offset == 0);

  RngTracker resumed{6};
  resumed.restore(rng.save());
  const RngScope noise{resumed, "noise"};
  check_throws<ArgumentError>([&] { static_cast<void>(resumed.take(UINT64_MAX - 12)); }, {"past the end"});
  CHECK(resumed.take(0) == RngState{77, 12});
}

TEST_CASE("random states are stored as text, and damaged text is refused", "[parallel]") {
  const std::vector<tutti::NamedRngState> states{{"two\nlines ", {UINT64_MAX, 8}}, {"", {1, 0}}};
  const std::string stored = to_string(states);
  CHECK(stored == "18446744073709551615 8 10 two\nlines \n1 0 0 \n");
  CHECK(tutti::parse_rng_states(stored) == states);
  for (const char* damaged :
       {"", "1 2 3 ab\n", "1 2 1 ab\n", "-1 2 1 a\n", "1 2 1 a\n3", "18446744073709551616 0 1 a\n"})
    check_throws<ArgumentError>([&] { tutti::parse_rng_states(damaged); }, {"not as to_string writes it"});
}

TEST_CASE("one extent of a mesh is inferred from the world's size", "[parallel]") {
  on_world(4, [](Comm& world) {
    const tutti::ParallelContext ctx{world, {.dp = tutti::inferred, .tp = 2}};
    CHECK(ctx.mesh() == tutti::Mesh{.dp = 2, .tp = 2});
    CHECK(ctx.dp().global_ranks() == std::vector{world.rank() % 2, world.rank() % 2 + 2});
  });
}
