#include "fixtures.hpp"

using namespace support;

namespace {

constexpr std::int64_t hidden = 3;
const char* const names[] = {"q_proj.weight", "k_proj.weight", "v_proj.weight"};

/// Of 9 query heads and 3 key/value heads of 2. Every dtype holds them, and five times them.
std::vector<float> whole(int part) {
  return counting((part == 0 ? 18 : 6) * hidden, 60.0F * static_cast<float>(part));
}

fs::path write_projections(const Folder& folder) {
  return write_file(folder / "f", tensors_file({{names[0], "F32", {18, hidden}, bytes_of(whole(0))},
                                                {names[1], "F32", {6, hidden}, bytes_of(whole(1))},
                                                {names[2], "F32", {6, hidden}, bytes_of(whole(2))}}));
}

/// How many ranks hold a key/value head, if query heads are dealt one by one.
float holders_of(std::int64_t head, int ranks) {
  std::vector<int> owners;
  for (int rank = 0; rank < ranks; ++rank)
    owners.insert(owners.end(), static_cast<std::size_t>((9 - rank + ranks - 1) / ranks), rank);
  return static_cast<float>(owners[static_cast<std::size_t>(3 * head + 2)] -
                            owners[static_cast<std::size_t>(3 * head)] + 1);
}

template <tutti::Reducible T>
void check_round_trip(const tutti::ParallelContext<Backend>& ctx, const fs::path& file,
                      const Folder& folder) {
  const Comm& tp = ctx.tp();
  const tutti::Checkpoint checkpoint{file};
  const auto heads = tutti::shard_heads({.query = 9, .key_value = 3, .dim = 2}, tp.rank(), tp.size());
  const tutti::ShardedInfo q = heads.query_shard(checkpoint.shape("q_proj.weight"));
  const tutti::ShardedInfo kv = heads.key_value_shard(checkpoint.shape("k_proj.weight"));
  const std::vector<tutti::FusedPart> parts{
      {"q_proj.weight", q}, {"k_proj.weight", kv}, {"v_proj.weight", kv}};
  auto qkv = tutti::allocate<T>(tp, tutti::fused_shape(parts));
  checkpoint.load_fused(tp, parts, qkv);

  std::vector<T> values, sums;
  for (int part = 0; part < 3; ++part) {
    const tutti::Slice own = part == 0 ? heads.query : heads.key_value;
    for (std::int64_t index = own.start * 2 * hidden; index < own.stop * 2 * hidden; ++index) {
      values.emplace_back(whole(part)[static_cast<std::size_t>(index)]);
      sums.emplace_back(part == 0 ? 1 : holders_of(index / 2 / hidden, tp.size()));
    }
  }
  CHECK(download(tp, qkv) == values);

  auto qkv_gradient = upload(tp, std::vector<T>(qkv.size(), 1.0F));
  tutti::Parameters parameters{ctx};
  parameters.add_fused(tp, parts, qkv, qkv_gradient);
  tutti::reduce_gradients(parameters);
  CHECK(download(tp, qkv_gradient) == sums);

  const std::vector<float> keys = whole(1);
  auto gathered = tutti::allocate<T>(tp, keys.size());
  tutti::gather_parameter(parameters, names[1], gathered);
  CHECK(download(tp, gathered) == std::vector<T>(keys.begin(), keys.end()));
  tutti::copy(tp, std::vector<T>(keys.size()), gathered);
  const auto own_keys =
      qkv.subview(tutti::element_count(q.local_shape), tutti::element_count(kv.local_shape));
  tutti::reshard(tp, kv, own_keys, tutti::shard_of({}, {6, hidden}, 0, 1), gathered);
  CHECK(download(tp, gathered) == std::vector<T>(keys.begin(), keys.end()));

  tutti::save_checkpoint(parameters, folder / "saved");
  tutti::save_safetensors(parameters, folder / "saved.safetensors");
  for (const char* path : {"saved", "saved.safetensors"}) {
    const tutti::Checkpoint saved{folder / path};
    CHECK(saved.names().size() == 3);
    for (int part = 0; part < 3; ++part) {
      std::vector<float> loaded(whole(part).size());
      saved.load(names[part], loaded);
      CHECK(loaded == whole(part));
    }
    tutti::copy(tp, sums, qkv);
    saved.load(parameters);
    CHECK(download(tp, qkv) == values);
  }
  tutti::barrier(tp);
}

}  // namespace

TEST_CASE("a fused weight with shared heads is loaded, trained and saved under its three names",
          "[checkpoint]") {
  const Folder folder;
  const fs::path file = write_projections(folder);
  on_world(GENERATE(1, 2, 4, 5), [&](Comm& world) {
    const tutti::ParallelContext ctx{world, {.tp = tutti::inferred}};
    check_round_trip<float>(ctx, file, folder);
    check_round_trip<tutti::bfloat16>(ctx, file, folder);
    check_round_trip<tutti::float16>(ctx, file, folder);
  });
}

TEST_CASE("a fused load or parameter that is refused changes nothing", "[checkpoint]") {
  const Folder folder;
  const fs::path file = write_projections(folder);
  on_world(1, [&](Comm& world) {
    using tutti::ArgumentError;
    const tutti::Checkpoint checkpoint{file};
    const auto heads = tutti::shard_heads({9, 3, 2}, 0, 3);
    const auto q = heads.query_shard({18, hidden}), kv = heads.key_value_shard({6, hidden});
    auto fused = upload(world, std::vector(8 * hidden, 7.0F));
    check_throws<ArgumentError>([&] { checkpoint.load_fused(world, {{names[0], q}, {"k_proj", kv}}, fused); },
                                {"no tensor", "k_proj"});
    check_throws<ArgumentError>([&] { checkpoint.load_fused(world, {{names[0], q}}, fused); },
                                {"[24]", "[6, 3]"});
    check_throws<ArgumentError>([&] { checkpoint.load_fused(world, {{names[1], q}, {names[1], kv}}, fused); },
                                {"shape [18, 3]"});
    check_throws<ArgumentError>([&] { tutti::fused_shape({{"a", q}, {"b", heads.key_value_shard({6, 4})}}); },
                                {"[2, 4] of \"b\" does not fit"});
    CHECK(download(world, fused) == std::vector(8 * hidden, 7.0F));

    const tutti::ParallelContext ctx{world, {}};
    tutti::Parameters parameters{ctx};
    check_throws<ArgumentError>([&] { parameters.add_fused(ctx.tp(), {{"a", q}, {"a", kv}}, fused); },
                                {"added already"});
    CHECK(parameters.size() == 0);
    parameters.add_fused(ctx.tp(), {{"a", q}, {"b", kv}}, fused);
    CHECK(parameters.at("b").shape == tutti::Shape{2, hidden});
  });
}
