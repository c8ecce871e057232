// The proof of a layout: gradients are those of a one-rank run, or the layout is refused by name.
#include <cmath>
#include <new>
#include <string>

#include <tutti/parameters/replicas.hpp>

#include "parallel/model.hpp"
#include "parallel/random_layout.hpp"

using namespace support;
using tutti::Axis;
using tutti::MismatchError;
using tutti::Slice;
using Model = MarkedModel;
using Floats = std::vector<float>;

namespace {

/// A shard that consists of these ranges of a vector.
tutti::ShardedInfo ranges_of(std::int64_t whole, std::initializer_list<Slice> ranges) {
  tutti::ShardedInfo info{{0}, {whole}};
  for (const Slice range : ranges) {
    const std::int64_t start = info.local_shape[0];
    info.local_shape[0] += range.length(whole);
    info.slices_pairs.push_back({{Slice{start, info.local_shape[0]}}, {range}});
  }
  return info;
}

/// Returns false if the layout is refused.
bool check_against_one_rank(Model& model, const RandomLayout& layout) {
  const Comm& world = model.world;
  const std::size_t rank = rank_of(world);
  const RandomLayout::Marks& marks = layout.marks(rank);
  const std::vector<int>& elements = layout.elements(rank);
  const Comm shards = world.split(marks.shard_color);
  const Comm tie = world.split(marks.tie_color);
  model.clear();
  model.add("w", layout.shard(rank).local_shape);
  if (all_reduce_value(world, layout.mark(model.parameters, "w", shards, tie) ? 0 : 1) != 0) return false;

  Floats equal, own, gradient;
  for (const int element : elements) {
    equal.push_back(static_cast<float>(element == 0 ? world.rank() : element));
    own.push_back(static_cast<float>(100 * world.rank() + element));
    gradient.push_back(layout.local_gradient(rank, element));
  }
  model.set("w", equal);
  if (const std::string error = model.error(); !error.empty()) {
    check_mentions(error, {"\"w\""});
    CHECK(error.find("should be equal") == std::string::npos);
    return false;
  }

  model.set("w", own);
  model.set_gradient("w", gradient);
  initial_sync(model.parameters);
  reduce_gradients(model.parameters);
  const Floats synced = model.values("w"), reduced = model.gradient("w");
  constexpr std::size_t stride = RandomLayout::rows * RandomLayout::columns + 1;
  Floats by_element(stride);
  for (std::size_t i = 0; i < elements.size(); ++i)
    by_element[static_cast<std::size_t>(elements[i])] = synced[i];
  const Floats everywhere = download(world, all_gather(world, upload(world, by_element)));
  for (std::size_t i = 0; i < elements.size(); ++i) {
    if (elements[i] == 0) continue;
    const double expected = layout.one_rank_gradient(rank, elements[i]);
    const std::size_t first = layout.holders(rank, elements[i]).front();
    if (std::abs(reduced[i] - expected) > 1e-5 * expected)
      FAIL("element " << elements[i] << " has the gradient " << reduced[i] << ", not " << expected);
    if (synced[i] != everywhere[first * stride + static_cast<std::size_t>(elements[i])] ||
        static_cast<int>(synced[i]) % 100 != elements[i])
      FAIL("element " << elements[i] << " is " << synced[i] << " after initial_sync");
  }
  return true;
}

/// The meshes have one size.
void check_random_layouts(std::vector<tutti::Mesh> meshes, unsigned seeds) {
  std::ranges::transform(meshes, meshes.begin(), mesh_to_test);
  on_world(ranks_of(meshes[0]), [&](Comm& world) {
    unsigned seed = 0;
    unsigned refused = 0;
    for (const tutti::Mesh& mesh : meshes) {
      Model model{world, mesh};
      for (const unsigned end = seed + seeds; seed < end; ++seed) {
        INFO("seed " << seed << " on " << to_string(mesh));
        const bool is_ordinary = seed % 2 == 0;
        const bool is_accepted = check_against_one_rank(model, RandomLayout{mesh, seed, is_ordinary});
        CHECK((is_accepted || !is_ordinary));
        refused += is_accepted ? 0 : 1;
      }
    }
    CHECK(refused != 0);
  });
}

}  // namespace

TEST_CASE("random marks give the model of one rank, or are refused", "[layout]") {
  if (on_host) {
    check_random_layouts({{.pp = 2, .tp = 2}, {.ep = 2, .dp = 2}, {.dp = 4}, {.tp = 4}}, on_mpi ? 6 : 30);
  } else {
    check_random_layouts({{.ep = 2, .tp = 2}}, 4);
  }
}

TEST_CASE("random marks on three axes give the model of one rank, or are refused", "[layout]") {
  SKIP_UNLESS(on_host && !on_mpi,
              "it makes hundreds of communicators, and the proof is the same on all back ends");
  check_random_layouts(
      {{.pp = 2, .dp = 2, .tp = 2}, {.ep = 2, .cp = 2, .tp = 2}, {.pp = 2, .dp = 4}, {.ep = 4, .tp = 2}}, 20);
  check_random_layouts({{.pp = 3, .tp = 2}, {.dp = 3, .cp = 2}}, 10);
}

TEST_CASE("experts are scaled on a mesh that has no group of one rank", "[layout]") {
  SKIP_UNLESS(on_host && !on_mpi, "it needs 32 ranks");
  on_world(32, [](Comm& world) {
    Model model{world, {2, 2, 2, 2, 2}};
    model.add("expert", {1});
    model.set_gradient("expert", {1});
    model.parameters.mark_distinct("expert", Axis::ep);
    reduce_gradients(model.parameters);
    CHECK(model.gradient("expert") == Floats{0.5F});
  });
}

TEST_CASE("gradients are those of the mean loss, however ties and experts lie", "[layout]") {
  on_world(4, [](Comm& world) {
    const int rank = world.rank();
    const float own = Model::total({rank});
    Model stages{world, {.pp = 2, .dp = 2}};
    stages.add("tied", {1});
    stages.parameters.mark_tied("tied", world);
    stages.add("experts", {1});
    stages.parameters.mark_sharded("experts", stages.ctx.dp(), {.split_dim = 0});
    for (const bool data_parallel : {true, false}) {
      stages.set_gradient("tied", {1});
      stages.set_gradient("experts", {own});
      reduce_gradients(stages.parameters, {.data_parallel = data_parallel});
      CHECK(stages.gradient("tied") == Floats{2});
      CHECK(stages.gradient("experts") == Floats{data_parallel ? own / 2 : own});
    }

    Model moe{world, {.ep = 2, .tp = 2}};
    for (const char* name : {"dense", "expert"}) moe.add(name, {1});
    moe.parameters.mark_distinct("expert", Axis::ep);
    reduce_gradients(moe.parameters, {.expert_parallel = false});
    CHECK((moe.gradient("dense") == Floats{own} && moe.gradient("expert") == Floats{own}));
    const int tp = rank % 2;
    moe.add("overlapping", {2});
    moe.parameters.mark_sharded("overlapping", moe.ctx.tp(), ranges_of(3, {{tp, tp + 2}}));
    reduce_gradients(moe.parameters);
    const float mean = Model::total({tp, 2 + tp}) / 2;
    CHECK(moe.gradient("dense") == Floats{mean});
    CHECK(moe.gradient("expert") == Floats{own / 2});
    CHECK(moe.gradient("overlapping") == (tp == 0 ? Floats{mean, 7.5F} : Floats{7.5F, mean}));

    auto counts = upload(world, std::vector{1, 1});
    moe.parameters.add("counts", counts.subview(0, 1), counts.subview(1, 1));
    moe.parameters.mark_distinct("counts", Axis::ep);
    initial_sync(moe.parameters);
    check_throws<MismatchError>(
        [&] {
          tutti::barrier(world);  // a slow rank may get the error of another in here
          reduce_gradients(moe.parameters);
        },
        {"\"counts\"", "int32", "scaled"});
  });
}

TEST_CASE("a layout that does not add up is refused on all ranks, by name", "[layout]") {
  on_world(4, [](Comm& world) {
    Model model{world, {.pp = 2, .tp = 2}};
    auto& [comm, ctx, memory, set] = model;
    const int tp = ctx.tp().rank();
    const auto fresh = [&model](std::int64_t size) {
      model.clear();
      model.add("w", {size});
      model.set("w", Floats(static_cast<std::size_t>(size)));
    };

    fresh(1);
    if (ctx.is_first_stage()) set.mark_tied("w", ctx.pp());
    check_mentions(model.error(), {"\"w\"", "tied across", "\"pp\"", "no such mark"});
    fresh(2);
    set.mark_sharded("w", ctx.tp(), ranges_of(5, {{3 * tp, 3 * tp + 2}}));
    check_mentions(model.error(), {"\"w\"", "cover 4 of the 5"});
    fresh(2);
    set.mark_sharded("w", ctx.tp(), ranges_of(2, {{tp, tp + 1}, {tp, tp + 1}}));
    check_mentions(model.error(), {"\"w\"", "twice"});
    fresh(1);
    if (world.rank() == 3) set.mark_sequence_parallel("w");
    check_mentions(model.error(), {"\"w\"", "sequence-parallel", "world ranks 2,3"});

    // The stages may write one shard in two ways, but not cut the tensor in two ways.
    fresh(4);
    set.mark_tied("w", ctx.pp());
    set.mark_sharded("w", ctx.tp(),
                     ctx.is_first_stage() ? ranges_of(8, {{4 * tp, 4 * tp + 4}})
                                          : ranges_of(8, {{4 * tp, 4 * tp + 1}, {4 * tp + 1, 4 * tp + 4}}));
    CHECK(model.error().empty());
    set.mark_replicated("w");
    set.mark_tied("w", ctx.pp());
    set.mark_sharded(
        "w", ctx.tp(),
        ctx.is_first_stage() ? tutti::SplitConfig{} : tutti::SplitConfig{.contiguous_chunks = {4, 4}});
    const Floats before = counting(4, 4.0F * static_cast<float>(world.rank()));
    model.set("w", before);
    check_throws<MismatchError>([&] { initial_sync(model.parameters); },
                                {"\"w\" [8]", "#0,4,None", "#4,6,None"});
    CHECK(download_directly(Model::floats(set.at("w").bytes)) == before);
  });
}

TEST_CASE("copies are compared bit by bit, and a change on one rank alone is named", "[layout]") {
  on_world(2, [](Comm& world) {
    Model model{world, {.dp = 2}};
    std::vector<std::int8_t> bytes(16);
    if (world.rank() == 1) bytes[7] = bytes[15] = -128, bytes[12] = 4;
    auto quantized = upload(world, bytes);
    model.parameters.add("quantized", quantized);
    CHECK(unequal_parameters(model.parameters) == std::vector<std::string>{"quantized"});
    model.add("w", {1});
    model.set("w", {10.0F + static_cast<float>(world.rank())});
    check_mentions(model.error(), {"\"w\" differs between rank 0 and rank 1"});
    initial_sync(model.parameters);
    CHECK(model.error().empty());

    const Comm alone = world.split(world.rank());
    Model part{alone, {}};
    part.add("w", {1});
    check_throws<tutti::ArgumentError>([&] { part.parameters.mark_tied("w", world); }, {"\"w\"", "outside"});

    if (world.rank() == 1) model.add("late", {1});
    check_throws<MismatchError>(
        [&] {
          reduce_gradients(model.parameters);
          model.ctx.dp().synchronize();
        },
        {world.rank() == 1 ? "rank 1 has changed parameter \"late\"" : "reduce_gradients"});
  });
}

TEST_CASE("a rank that runs out of memory tells the peers that wait in a group", "[layout]") {
  on_world(2, [](Comm& world) {
    const Model model{world, {.tp = 2}};
    const Comm& tp = model.ctx.tp();
    const auto step = [&] {
      barrier(tp);
      tp.synchronize();
      if (world.rank() == 1) throw std::bad_alloc{};
      barrier(tp);
      tp.synchronize();
    };
    const tutti::detail::UserCall call{tutti::detail::origin_named<"initial_sync">(), tutti::Site::current()};
    const auto run = [&] { step_on(set_of(model.parameters), call, step); };
    if (world.rank() == 1) check_throws<tutti::BackendError>(run, {"initial_sync"});
    check_throws<tutti::PeerError>([&] { world.rank() == 1 ? tp.check() : run(); },
                                   {"rank 1", "cannot go on"});
  });
}

TEST_CASE("scratch memory that one rank cannot allocate ends the proof on all", "[layout]") {
  SKIP_UNLESS(!on_host, "on the host, a sanitizer ends a process that asks for so much");
  on_world(2, [](Comm& world) {
    // Both hold the first column, which only rank 1 must copy to make it contiguous. No element is read.
    constexpr std::int64_t rows = std::int64_t{1} << 48;
    const tutti::Shape shape{rows, world.rank() + 1};
    const tutti::Slices box{Slice{}, Slice{0, shape[1]}};
    Model model{world, {.tp = 2}};
    auto first = upload(world, Floats{0});
    model.parameters.add("w", std::span{first.data(), element_count(shape)});
    model.parameters.mark_sharded("w", model.ctx.tp(),
                                  tutti::ShardedInfo{shape, {rows, 2}, tutti::SlicesPair{box, box}});
    const auto prove = [&] { reduce_gradients(model.parameters); };
    if (world.rank() == 0) check_throws<tutti::PeerError>(prove, {"rank 1", "cannot go on"});
    if (world.rank() == 1) check_throws<tutti::BackendError>(prove, {"cudaErrorMemoryAllocation"});
  });
}

TEST_CASE("a gradient that is ready in a bucket is not reduced again before finish", "[layout]") {
  on_world(2, [](Comm& world) {
    Model model{world, {.tp = 2}};
    for (const char* name : {"gain", "plain", "late"}) model.add(name, {1});
    model.parameters.mark_sequence_parallel("gain");
    const auto gradient = [&](const char* name) {
      return Model::floats(model.parameters.at(name).gradient_bytes);
    };
    tutti::GradientBuckets buckets{world, {gradient("gain"), gradient("plain"), gradient("late")}};
    buckets.ready(0);
    buckets.finish();
    buckets.ready(1);  // which `reduce_gradients` leaves alone
    reduce_gradients(model.parameters);
    CHECK((model.gradient("gain") == Floats{6} && model.gradient("plain") == Floats{3}));

    if (world.rank() == 1) buckets.ready(0);
    check_throws<MismatchError>(
        [&] {
          barrier(world);  // a slow rank gets the error of the other in here
          reduce_gradients(model.parameters);
          model.ctx.tp().synchronize();
        },
        {"\"gain\"", "rank 1", "finish()"});
  });
}

TEST_CASE("pooled gradients stay alive while parameters or buckets have them", "[layout]") {
  on_world(2, [](Comm& world) {
    auto& pool = tutti::MemoryBuffer<Backend>::instance();
    const tutti::ParallelContext ctx{world, {.tp = 2}};
    constexpr std::size_t count = 100'000;
    auto values = upload(world, Floats(count));
    tutti::Parameters parameters{ctx};
    parameters.add("w", values, pool.get<float>(world, "gradient", {count}));
    parameters.mark_sequence_parallel("w");
    const std::span<float> gradient = Model::floats(parameters.at("w").gradient_bytes);
    const std::span<float> other{pool.get<float>(world, "other", {count}).data(), count};
    tutti::GradientBuckets buckets{world, {gradient, other}, {.bucket_bytes = 1}};
    initial_sync(parameters);

    // The pool lets go of both blocks, and what takes their place must not be reduced in their stead.
    pool.release();
    auto larger = pool.get<float>(world, "gradient", {2 * count});
    copy(world, Floats(2 * count, -1), larger);
    for (const std::span<float> buffer : {gradient, other}) copy(world, Floats(count, 1), buffer);
    buckets.ready(0);
    buckets.finish();
    reduce_gradients(parameters);
    CHECK(bool{download(world, gradient) == Floats(count, 4)});
    CHECK(bool{download(world, other) == Floats(count, 2)});
    CHECK(bool{download(world, larger) == Floats(2 * count, -1)});

    const auto is_alive = [](std::span<float> block) {
      return tutti::detail::keep_alive(tutti::detail::region_of(block)) != nullptr;
    };
    CHECK(is_alive(other));
    buckets = tutti::GradientBuckets<Backend>{world, {}};
    CHECK((is_alive(gradient) && !is_alive(other)));
    parameters = tutti::Parameters{ctx};
    CHECK(!is_alive(gradient));
  });
}
