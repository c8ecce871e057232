// Marking parameters, keeping their copies equal, and moving them to and from whole tensors.
#include <cmath>
#include <string>

#include "parallel/model.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::MismatchError;
using tutti::Shape;
using Model = MarkedModel;
using Floats = std::vector<float>;
using Names = std::vector<std::string>;

namespace {

/// On pp = dp = tp = 2, where a rank is 4 pp + 2 dp + tp.
void add_every_kind(Model& model) {
  auto& [world, ctx, memory, parameters] = model;
  const std::string embedding = ctx.is_first_stage() ? "embed" : "lm_head";
  for (const std::string& name : Names{"plain", "norm", "expert", "cut", "zero", embedding})
    model.add(name, {1});
  parameters.mark_sequence_parallel("norm");
  parameters.mark_distinct("expert", tutti::Axis::tp);
  parameters.mark_sharded("cut", ctx.tp(), {.split_dim = 0});
  parameters.mark_sharded("zero", ctx.dp(), {.split_dim = 0});
  parameters.mark_sharded(embedding, ctx.tp(), {.split_dim = 0});
  if (const Comm* ends = ctx.pipeline_ends()) parameters.mark_tied(embedding, *ends, {.key = "embedding"});
}

void check_round_trip(const Comm& world, const tutti::SplitConfig& config, const Shape& shape,
                      const Floats& shard) {
  Model model{world, {.tp = world.size()}};
  auto& parameters = model.parameters;
  model.add("w", {shard.size()});
  parameters.mark_sharded("w", model.ctx.tp(), config, shape);
  const Floats whole = counting(element_count(shape), 1.0F);
  const Floats none;
  scatter_parameter(parameters, "w", world.rank() == 1 ? whole : none, 1);
  CHECK(model.values("w") == shard);

  auto everywhere = tutti::allocate<float>(world, shape);
  gather_parameter(parameters, "w", everywhere);
  CHECK(download(world, everywhere) == whole);
  Floats on_root(world.rank() == 2 ? whole.size() : 0);
  gather_parameter(parameters, "w", on_root, 2);
  CHECK(on_root == (world.rank() == 2 ? whole : none));

  model.set("w", Floats(shard.size(), -1));
  scatter_parameter(parameters, "w", everywhere, 3);
  CHECK(model.values("w") == shard);
}

}  // namespace

TEST_CASE("parameters show their bytes, shapes and marks in name order", "[parallel]") {
  on_world(2, [](Comm& world) {
    Model model{world, {.tp = 2}};
    auto& [comm, ctx, memory, parameters] = model;
    model.add("qkv", {6, 3});
    constexpr tutti::SplitConfig qkv{.split_dim = 0, .contiguous_chunks = {8, 2, 2}};
    parameters.mark_sharded("qkv", *ctx.pipeline_ends(), {.split_dim = 1});
    parameters.mark_replicated("qkv");
    parameters.mark_sharded("qkv", ctx.tp(), qkv);
    auto halves = tutti::allocate<tutti::bfloat16>(world, {2, 2});
    parameters.add("bias", halves);

    Names names;
    for (const tutti::Parameter& parameter : parameters) names.push_back(parameter.name);
    CHECK(names == Names{"bias", "qkv"});
    const tutti::Parameter& bias = parameters.at("bias");
    CHECK((bias.dtype == tutti::DType::bfloat16 && bias.shape == Shape{2, 2} && !bias.sharding && !bias.tie));
    CHECK((bias.bytes.data() == static_cast<void*>(halves.data()) && bias.bytes.size() == 8));
    CHECK(bias.gradient_bytes.empty());
    const tutti::Sharding& sharding = *parameters.at("qkv").sharding;
    CHECK(sharding.global_ranks == std::vector{0, 1});
    CHECK(to_string(sharding.unsharded_shape) == "[12, 3]");
    CHECK(to_string(sharding.slices_pairs[1].global_slices) ==
          (world.rank() == 0 ? "8,9,None|None,None,None" : "9,10,None|None,None,None"));
  });
}

TEST_CASE("a whole module is marked at once, biases included", "[parallel]") {
  on_world(2, [](Comm& world) {
    Model model{world, {.tp = 2}};
    auto& [comm, ctx, memory, parameters] = model;
    for (const std::string layer : {"mlp.1", "mlp.10"}) {
      model.add(layer + ".weight", {4, 3});
      model.add(layer + ".bias", {4});
    }
    const auto shapes = [&model] {
      std::string all;
      for (const auto& parameter : model.parameters) all += to_string(parameter.unsharded_shape());
      model.parameters.mark_replicated("");
      return all;
    };
    parameters.mark_all_sharded("mlp", ctx.tp(), {.split_dim = 0});
    CHECK(shapes() == "[8][8, 3][8][8, 3]");
    for (const int dim : {1, -1}) {
      parameters.mark_all_sharded("mlp.1", ctx.tp(), {.split_dim = dim});
      CHECK(shapes() == "[4][4, 6][4][4, 3]");
    }
    parameters.mark_linear("mlp.1", ctx.tp(), tutti::Linear::column);
    parameters.mark_linear("mlp.10", ctx.tp(), tutti::Linear::row);
    CHECK(shapes() == "[8][8, 3][4][4, 6]");
    // With an output of 3, the vectors of 4 are no biases.
    parameters.mark_linear("mlp.1", ctx.tp(), tutti::Linear::column, tutti::WeightLayout::in_out);
    parameters.mark_linear("mlp.10", ctx.tp(), tutti::Linear::row, tutti::WeightLayout::in_out);
    CHECK(shapes() == "[4][4, 6][4][8, 3]");

    // Beside a matrix of [3, 8], only a vector of 3 is a bias. Beside one of [8, 8], its name must say so.
    for (const char* name : {"fused.weight", "square.fc1_weight"}) model.add(name, {*name == 'f' ? 3 : 8, 8});
    for (const char* name : {"fused.b3", "fused.norm.weight"}) model.add(name, {3});
    for (const char* name : {"fused.layer_norm_weight", "square.fc1_bias"}) model.add(name, {8});
    for (const char* module : {"fused", "square"})
      parameters.mark_linear(module, ctx.tp(), tutti::Linear::column);
    CHECK(shapes() == "[6][8][3][6, 8][4][4, 3][4][4, 3][16][16, 8]");
    parameters.mark_all_sharded("fused", ctx.tp(), {.split_dim = 0});
    CHECK(shapes() == "[6][8][6][6, 8][4][4, 3][4][4, 3][8][8, 8]");
    model.add("square.layer_norm_bias", {8});
    check_throws<ArgumentError>(
        [&model] { model.parameters.mark_linear("square", model.ctx.tp(), tutti::Linear::column); },
        {"\"square.layer_norm_bias\"", "both the output and the input"});

    model.add("mlp.odd", {5, 3});
    check_throws<ArgumentError>(
        [&model] { model.parameters.mark_all_sharded("mlp", model.ctx.tp(), {.granule = 2}); },
        {"\"mlp.odd\"", "dimension 0", "[5, 3]", "granule"});
    CHECK(shapes() == "[3][8][3][3, 8][4][4, 3][4][4, 3][5, 3][8][8, 8][8]");

    // A bias of the whole output is replicated, as is a norm's. One of a part of the output may be cut.
    model.clear();
    model.add("qkv.weight", {6, 8});
    model.add("qkv.bias", {12});
    model.add("q_norm.bias", {2});
    parameters.mark_linear("", ctx.tp(), tutti::Linear::column);
    CHECK(shapes() == "[2][12][12, 8]");
    model.add("q_bias", {2});
    check_throws<ArgumentError>(
        [&model] { model.parameters.mark_linear("", model.ctx.tp(), tutti::Linear::column); },
        {"\"q_bias\"", "named as a bias"});
  });
}

TEST_CASE("wrong parameters and marks are refused by name", "[parallel]") {
  on_world(4, [](Comm& world) {
    Model model{world, {.tp = 4}};
    auto& set = model.parameters;
    const Comm& tp = model.ctx.tp();
    model.add("kv", {64, 2});
    model.add("norm", {2});
    auto spare = tutti::allocate<float>(world, 8);
    const auto refused =
        [](const std::function<void()>& action, std::initializer_list<std::string_view> parts,
           tutti::Site site = tutti::Site::current()) { check_throws<ArgumentError>(action, parts, site); };
    refused([&] { set.add("kv", spare); }, {"\"kv\"", "already", "parameters_test.cpp"});
    refused([&] { set.add("", spare); }, {"empty"});
    refused([&] { set.add("alias", model.memory[0].subview(5, 2)); }, {"\"alias\"", "overlaps", "\"kv\""});
    refused([&] { set.add("w", spare.subview(0, 4), spare.subview(4, 3)); }, {"[4]", "gradient has 3"});
    refused([&] { set.add("w", spare, spare); }, {"overlap"});
    refused([&] { set.mark_tied("line\nbreak", tp); }, {"\"line\\u000abreak\"", "not among the 2"});
    refused([&] { set.mark_sequence_parallel("k"); }, {"no parameter or module"});
    refused([&] { set.mark_sharded("kv", tp, {.split_dim = 2}); }, {"\"kv\"", "dimension 2", "[64, 2]"});
    refused([&] { set.mark_all_sharded("", tp, {.split_dim = -3}); }, {"\"kv\"", "no dimension -3"});
    refused([&] { set.mark_sharded("kv", tp, {.granule = 128}); }, {"\"kv\"", "2 granules of 128", "by 4"});
    refused([&] { set.mark_sharded("kv", tp, {.replicate = true}); }, {"\"kv\"", "unsharded shape"});
    refused([&] { set.mark_sharded("kv", tp, {.split_dim = 0}, {128, 2}); }, {"[64, 2]", "is [32, 2]"});
    refused([&] { set.mark_linear("norm", tp, tutti::Linear::row); }, {"no matrix"});
    const tutti::ShardedInfo outside{{2}, {8}, tutti::SlicesPair{{tutti::Slice{}}, {tutti::Slice{7, 9}}}};
    refused([&] { set.mark_sharded("norm", tp, outside); }, {"\"norm\"", "do not fit"});
    const tutti::SlicesPair first{{tutti::Slice{}}, {tutti::Slice{0, 2}}};
    const tutti::SlicesPair second{{tutti::Slice{1, 2}}, {tutti::Slice{5, 6}}};
    refused([&] { set.mark_sharded("norm", tp, tutti::ShardedInfo{{2}, {8}, {first, second}}); },
            {"\"norm\"", "overlap in the shard"});
    CHECK((set.size() == 2 && !set.at("kv").sharding && !set.at("norm").sharding));

    set.mark_sharded("kv", tp, {.split_dim = 0});
    set.mark_tied("norm", tp);
    refused([&] { set.mark_sharded("kv", tp, {.split_dim = 1}); }, {"sharded already"});
    refused([&] { set.mark_tied("kv", tp); }, {"another shard"});
    refused([&] { set.mark_tied("kv", model.ctx.pp(), {.key = "norm"}); }, {"\"norm\" has the key"});
    refused([&] { set.mark_sequence_parallel("kv"); }, {"differ along tp"});
    refused([&] { set.mark_sequence_parallel("norm"); }, {"twice"});
    set.mark_replicated("norm");
    set.mark_tied("kv", model.ctx.pp(), {.key = "norm"});
  });
}

TEST_CASE("initial_sync and reduce_gradients use each parameter's own groups", "[parallel]") {
  const auto how = GENERATE(tutti::Sync::broadcast, tutti::Sync::average);
  on_world(8, [how](Comm& world) {
    Model model{world, {.pp = 2, .dp = 2, .tp = 2}};
    add_every_kind(model);
    const int stage = world.rank() & 4, dp = world.rank() & 2, tp = world.rank() & 1;
    const char* embedding = stage == 0 ? "embed" : "lm_head";
    CHECK(unequal_parameters(model.parameters) ==
          Names{"cut", "embed", "expert", "lm_head", "norm", "plain", "zero"});

    initial_sync(model.parameters, how);
    const auto synced = [how](std::initializer_list<int> ranks) {
      return Floats{how == tutti::Sync::average ? Model::total(ranks) / static_cast<float>(ranks.size())
                                                : Model::total({*ranks.begin()})};
    };
    CHECK(model.values("plain") == synced({stage, stage + 1, stage + 2, stage + 3}));
    CHECK(model.values("norm") == model.values("plain"));
    CHECK(model.values("cut") == synced({stage + tp, stage + 2 + tp}));
    CHECK(model.values("expert") == model.values("cut"));
    CHECK(model.values("zero") == synced({stage + dp, stage + dp + 1}));
    CHECK(model.values(embedding) == synced({tp, 2 + tp, 4 + tp, 6 + tp}));
    CHECK(unequal_parameters(model.parameters).empty());
    check_in_sync(model.parameters);

    const bool over_dp = how == tutti::Sync::average;
    reduce_gradients(model.parameters, {.data_parallel = over_dp});
    const auto own = [&](int rank) {
      return over_dp ? Model::total({rank, rank + 2}) / 2 : Model::total({rank + dp});
    };
    CHECK(model.gradient("plain") == Floats{own(stage + tp)});
    CHECK(model.gradient("cut") == Floats{own(stage + tp)});
    CHECK(model.gradient("norm") == Floats{own(stage) + own(stage + 1)});
    CHECK(model.gradient("zero") == Floats{Model::total({world.rank()}) / (over_dp ? 2.0F : 1.0F)});
    CHECK(model.gradient(embedding) == Floats{own(tp) + own(4 + tp)});

    // One stage changes its set, which the other need not know.
    if (stage == 0) model.add("late", {1});
    reduce_gradients(model.parameters);
    if (stage == 0) CHECK(model.gradient("late") == Floats{Model::total({tp, 2 + tp}) / 2});

    if (world.rank() == 7) model.set("cut", {std::nextafter(model.values("cut")[0], 0.0F)});
    CHECK(unequal_parameters(model.parameters) == Names{"cut", "late"});
    check_throws<MismatchError>([&] { check_in_sync(model.parameters); },
                                {"\"cut\" differs", "world rank 7", "\"dp\" (world ranks 5,7)"});
  });
}

TEST_CASE("cp averages gradients, and a tie across ep may leave them alone", "[parallel]") {
  on_world(4, [](Comm& world) {
    Model model{world, {.ep = 2, .cp = 2}};
    model.add("router", {1});
    model.parameters.mark_tied("router", model.ctx.ep(), {.gradient = std::nullopt});
    auto counter = upload(world, std::vector{INT32_MAX - world.rank()});
    model.parameters.add("counter", counter);
    initial_sync(model.parameters, tutti::Sync::average);
    reduce_gradients(model.parameters);
    CHECK(model.values("router") == Floats{15.0F / 4});
    CHECK(model.gradient("router") == Floats{world.rank() < 2 ? 1.5F : 6.0F});
    CHECK(download(world, counter) == std::vector{INT32_MAX});
  });
}

TEST_CASE("a broadcast keeps every bit of equal weights, on the set's own stream", "[parallel]") {
  on_world(3, [](Comm& world) {
    const tutti::ParallelContext ctx{world, {.dp = 3}};
    const Stream stream;
    tutti::Parameters parameters{ctx, stream.get()};
    Floats start = counting(1'100'000, 1.0F);
    for (float& value : start) value = 1 / value;
    auto weights = upload(world, start);
    parameters.add("w", weights);
    stream.delay();
    initial_sync(parameters);
    Floats whole(start.size());
    gather_parameter(parameters, "w", whole);
    CHECK((whole == start));
    if (world.rank() == 2) copy(world, Floats{0}, weights.subview(start.size() - 1, 1));
    CHECK(unequal_parameters(parameters) == Names{"w"});
  });
}

TEST_CASE("ranks with different parameters are told which, and nothing is written", "[parallel]") {
  const bool misnamed = GENERATE(false, true);
  on_world(2, [misnamed](Comm& world) {
    Model model{world, {.dp = 2}};
    model.add("a", {2});
    if (world.rank() == 0) model.add("b", {2});
    if (world.rank() == 1 && misnamed) model.add("c", {2});
    check_throws<MismatchError>(
        [&] { initial_sync(model.parameters); },
        {"rank 0: \"b\" [2] float32", misnamed ? "rank 1: \"c\"" : "rank 1: nothing more"});
    CHECK(download_directly(Model::floats(model.parameters.at("a").bytes)) ==
          Floats(2, Model::total({world.rank()})));
  });
}

TEST_CASE("replicated key/value heads stay equal, and their gradients add up", "[parallel]") {
  const int dim = GENERATE(0, 1);
  on_world(4, [dim](Comm& world) {
    Model model{world, {.tp = 4}};
    auto& [comm, ctx, memory, parameters] = model;
    // 4 query heads, 2 key heads and 1 value head, of 2 each.
    model.add("qkv", dim == 0 ? Shape{6, 2} : Shape{2, 6});
    parameters.mark_sharded(
        "qkv", ctx.tp(), {.split_dim = dim, .contiguous_chunks = {8, 4, 2}, .granule = 2, .replicate = true});
    const auto shard = [dim](float q, float k, float v) {
      return dim == 0 ? Floats{q, q, q, q, k, k, k, k, v, v, v, v}
                      : Floats{q, q, k, k, v, v, q, q, k, k, v, v};
    };
    const float own = Model::total({world.rank()});
    const int first = world.rank() & 2;
    CHECK(unequal_parameters(parameters) == Names{"qkv"});
    initial_sync(parameters);
    CHECK(model.values("qkv") == shard(own, Model::total({first}), 1));
    check_in_sync(parameters);
    reduce_gradients(parameters);
    CHECK(model.gradient("qkv") == shard(own, Model::total({first, first + 1}), 15));
  });
}

TEST_CASE("a parameter is scattered and gathered under every kind of split", "[parallel]") {
  on_world(4, [](Comm& world) {
    using tutti::Remainder;
    const auto mine = [&](const std::vector<Floats>& shards) { return shards[rank_of(world)]; };
    check_round_trip(world, {.split_dim = -1}, {2, 4}, mine({{1, 5}, {2, 6}, {3, 7}, {4, 8}}));
    check_round_trip(world, {.contiguous_chunks = {8, 4}}, {12},
                     mine({{1, 2, 9}, {3, 4, 10}, {5, 6, 11}, {7, 8, 12}}));
    check_round_trip(world, {.remainder = Remainder::pad}, {5}, mine({{1, 2}, {3, 4}, {5, 0}, {0, 0}}));
    check_round_trip(world, {.remainder = Remainder::uneven}, {3, 2}, mine({{1, 2}, {3, 4}, {5, 6}, {}}));
    check_round_trip(world, {.granule = 2, .replicate = true}, {4}, mine({{1, 2}, {1, 2}, {3, 4}, {3, 4}}));
  });
}

TEST_CASE("explicit pairs gather to a root of their own group, and bad input fails on all ranks",
          "[parallel]") {
  on_world(4, [](Comm& world) {
    using tutti::Slice;
    Model model{world, {.dp = 2, .tp = 2}};
    auto& set = model.parameters;
    const int tp = model.ctx.tp().rank();
    const auto place = [&](const char* name, std::int64_t start, std::int64_t whole) {
      model.add(name, {2});
      set.mark_sharded(
          name, model.ctx.tp(),
          tutti::ShardedInfo{{2}, {whole}, tutti::SlicesPair{{Slice{}}, {Slice{start, start + 2}}}});
    };
    place("reversed", 2 - 2 * tp, 4);
    place("gap", 3 * tp, 5);
    const auto refused = [&](const char* name, std::size_t count, int root, std::string_view reason) {
      Floats whole(count, -1);
      check_throws<ArgumentError>([&] { gather_parameter(set, name, whole, root); }, {name, reason});
      CHECK(whole == Floats(count, -1));
    };
    refused("gap", 5, 0, "cover 4 of the 5");
    refused("reversed", 4, 2, "root 2 is not among the 2");
    refused("reversed", 3, 1, "on rank 1 of its group, the whole tensor is [3], but must be [4]");
    check_throws<ArgumentError>([&] { scatter_parameter(set, "reversed", std::vector<int>(4), 0); },
                                {"float32", "int32"});

    Floats whole(4);
    gather_parameter(set, "reversed", whole, 0);
    const float own = Model::total({world.rank()});
    CHECK(whole == (tp == 0 ? Floats{2 * own, 2 * own, own, own} : Floats(4)));
  });
}
