// Saving: the layouts, who writes what, and what is refused.
#include <array>
#include <cstring>
#include <set>

#include <sys/resource.h>

#include <nlohmann/json.hpp>

#include "counting_model.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::Checkpoint;
using tutti::Remainder;
using tutti::Shape;
using Floats = std::vector<float>;
using Names = std::set<std::string>;

namespace {

/// Two layers, spread over the stages, and a tied embedding.
void build(CountingModel& model) {
  const Comm& tp = model.ctx.tp();
  for (int layer = model.ctx.pp().rank(); layer < 2; layer += model.ctx.pp().size()) {
    const std::string at = std::to_string(layer) + ".";
    model.add(at + "qkv", {16, 3}, tp, {.contiguous_chunks = {12, 2, 2}, .granule = 2, .replicate = true});
    model.add(at + "out", {3, 2, 5}, tp, {.split_dim = -1, .remainder = Remainder::uneven});
    model.add(at + "few", {1}, tp, {.remainder = Remainder::uneven});
    model.add(at + "flat", {9}, model.ctx.dp(), {.remainder = Remainder::pad});
    model.add(at + "experts", {4, 2}, model.ctx.ep(), {});
    model.add(at + "scale", {});
    model.add(at + "empty", {0, 2});
  }
  const char* name = model.ctx.is_first_stage() ? "embed" : "head";
  model.add(name, {7, 2}, tp, {.remainder = Remainder::pad});
  model.parameters.mark_tied(name, model.ctx.pp(), {.key = "embed"});
}

nlohmann::json header_of(const std::string& content) {
  std::uint64_t length = 0;
  std::memcpy(&length, content.data(), sizeof length);
  CHECK(length % 8 == 0);
  return nlohmann::json::parse(content.substr(8, length));
}

/// A field of /proc/self/status, in bytes.
}  // namespace

TEST_CASE("what one mesh saves, any other loads", "[checkpoint]") {
  const Folder folder;
  const fs::path paths[] = {folder / "new/step", folder / "merged/model.safetensors"};
  float first = 0;
  for (const tutti::Mesh& mesh : {tutti::Mesh{.pp = 2, .tp = 2}, {.dp = 2, .tp = 2}, {.ep = 2, .cp = 2}}) {
    first += 100;
    on_world(4, [&](Comm& world) {
      CountingModel model{world, mesh, first};
      build(model);
      for (const fs::path& path : paths) model.save(path);
    });
    for (const fs::path& path : paths) check_counts_from(path, 15, first);
  }
  CHECK(files_under(folder / "new/step")
            .contains("model/1/model_experts_pp-rank-0-of-1_tp-rank-0-of-1_exp-rank-1-of-2.safetensors"));
  CHECK(files_under(folder / "merged") == Names{"model.safetensors"});
  on_world(6, [&](Comm& world) {
    CountingModel model{world, {.pp = 2, .tp = 3}, first};
    build(model);
    const auto expected = model.buffers;
    for (const fs::path& path : paths) {
      for (Floats& buffer : model.buffers) std::ranges::fill(buffer, -1.0F);
      Checkpoint{path}.load(model.parameters);
      CHECK(bool{model.buffers == expected});
    }
  });
}

TEST_CASE("shards that are cut among a part of dp are saved once", "[checkpoint]") {
  const Folder folder;
  on_world(4, [&](Comm& world) {
    const Comm pair = world.split(world.rank() / 2);
    CountingModel model{world, {.dp = 4}};
    model.add("w", {6}, pair, {});
    model.add("empty", {0}, pair, {});
    model.save(folder / "step");
    // Along pp, the second pair's shards are no copies.
    CountingModel stages{world, {.pp = 4}};
    stages.add("w", {6}, pair, {});
    check_throws<ArgumentError>([&] { stages.save(folder / "step"); }, {"unrelated", "\"w\""});
  });
  check_counts_from(folder / "step", 2, 1);
  CHECK(files_under(folder / "step/model") ==
        Names{"manifest.tutti", "model_w_pp-rank-0-of-1_tp-rank-0-of-1_part-0-of-2.safetensors",
              "model_w_pp-rank-0-of-1_tp-rank-0-of-1_part-1-of-2.safetensors",
              "model_empty_pp-rank-0-of-1_tp-rank-0-of-1_part-0-of-1.safetensors"});
}

TEST_CASE("only the shards that nanotron would cut get its names", "[checkpoint]") {
  const Folder folder;
  on_world(2, [&](Comm& world) {
    const Comm reversed = world.split(0, -world.rank());
    CountingModel model{world, {.tp = 2}};
    model.add("fused", {8}, model.ctx.tp(), {.contiguous_chunks = {4, 2, 2}});
    model.add("heads", {6}, model.ctx.tp(), {.contiguous_chunks = {4, 1, 1}, .replicate = true});
    model.add("padded", {3}, model.ctx.tp(), {.remainder = Remainder::pad});
    model.add("reversed", {4}, reversed, {});
    for (const char* name : {"w1", "w10"}) model.add(name, {2});
    model.save(folder.path());
  });
  check_counts_from(folder.path(), 6, 1);
  const Names files = files_under(folder / "model");
  CHECK(files.contains("model_fused_pp-rank-0-of-1_tp-rank-1-of-2.safetensors"));
  for (const char* name : {"heads", "padded", "reversed"})
    CHECK(files.contains(
        tutti::detail::text({"model_", name, "_pp-rank-0-of-1_tp-rank-1-of-2_part-1-of-2.safetensors"})));
  // With slice pairs, nanotron would merge it into w1.
  CHECK(header_of(content_of(folder / "model/model_w10.safetensors"))["__metadata__"].empty());
}

TEST_CASE("a save has the files, headers and bytes that nanotron writes", "[checkpoint]") {
  const Folder folder;
  const fs::path reference = nanotron_reference;
  on_world(2, [&](Comm& world) {
    const tutti::ParallelContext ctx{world, {.tp = 2}};
    tutti::Parameters parameters{ctx};
    std::vector<tutti::bfloat16> qkv(24 * 24);
    Floats down(24 * 18);
    Floats norm(24);
    parameters.add("decoder.0.attn.qkv_proj.weight", tutti::view(qkv, {24, 24}));
    parameters.add("decoder.0.mlp.down_proj.weight", tutti::view(down, {24, 18}));
    parameters.add("final_norm.weight", norm);
    parameters.mark_sharded("decoder.0.attn.qkv_proj.weight", ctx.tp(), {.contiguous_chunks = {24, 12, 12}});
    parameters.mark_sharded("decoder.0.mlp.down_proj.weight", ctx.tp(), {.split_dim = 1});

    tutti::Checkpoint{reference}.load(parameters);
    tutti::save_checkpoint(parameters, folder / "step-100");
    tutti::save_safetensors(parameters, folder / "model.safetensors");
  });
  Names files = files_under(folder / "step-100");
  CHECK(files.erase("model/manifest.tutti") == 1);
  CHECK(files.size() == 5);
  for (const std::string& name : files) {
    const std::string ours = content_of(folder / "step-100" / name);
    const std::string theirs = content_of(reference / name);
    nlohmann::json expected = header_of(theirs);
    if (name.find("qkv") != std::string::npos) expected["__metadata__"]["unsharded_shape"] = "(48, 24)";
    if (name.find("norm") != std::string::npos) {  // so that nanotron can shard it
      expected["__metadata__"] = {{"version", "1.5"},
                                  {"unsharded_shape", "(24,)"},
                                  {"local_global_slices_pairs", "None,None,None#None,None,None"}};
    }
    CHECK(header_of(ours).dump() == expected.dump());
    const std::size_t bytes = expected["data"]["data_offsets"][1];
    CHECK(bool{ours.substr(ours.size() - bytes) == theirs.substr(theirs.size() - bytes)});
  }
  const Checkpoint merged{folder / "model.safetensors"};
  CHECK(merged.dtype("decoder.0.attn.qkv_proj.weight") == tutti::DType::bfloat16);
  for (const std::string& name : merged.names())
    CHECK(whole_of(merged, name) == whole_of(Checkpoint{reference / "unsharded.safetensors"}, name));
}

TEST_CASE("a save that would lose something is refused on all ranks", "[checkpoint]") {
  const Folder folder;
  write_file(folder / "used/model/notes.txt", "keep");
  fs::create_directories(folder / "merged/model");
  fs::copy(fs::path{nanotron_reference} / "unsharded.safetensors",
           folder / "merged/model/model_all.safetensors");
  on_world(2, [&](Comm& world) {
    const auto refused = [&](const tutti::Mesh& mesh, const std::string& name, const std::string& path,
                             const char* cause) {
      CountingModel model{world, mesh};
      model.add(name, {2});
      check_throws<ArgumentError>([&] { model.save(folder / path); }, {cause});
    };
    refused({.pp = 2}, "a", "out", "ranks 0 and 1 have unrelated parameters named \"a\"");
    refused({.tp = 2}, "a", "out" + std::to_string(world.rank()), "rank 0 saves to");
    refused({.tp = 2}, "a/b", "out", "cannot be a path");
    refused({.tp = 2}, "..a", "out", "cannot be a path");
    refused({.tp = 2}, "__metadata__", "out.safetensors", "reserved");
    refused({.tp = 2}, "\xFF", "out.safetensors", "UTF-8");
    refused({.tp = 2}, "a", "used", "notes.txt");
    refused({.tp = 2}, "a", "merged", "model_all.safetensors");
    for (const char* path : {"out", "out.safetensors"}) {
      refused({.ep = 2}, "expert" + std::to_string(world.rank()), path, "no rank would save \"expert1\"");
      CountingModel model{world, {.tp = 2}};
      model.add("a", {2 + world.rank()});
      check_throws<ArgumentError>([&] { model.save(folder / path); }, {"[2] of F32 on rank 0", "[3] of F32"});
    }
    check_throws<ArgumentError>([&] { CountingModel{world, {.tp = 2}}.save(folder / "out"); },
                                {"no rank has a parameter"});
  });
  CHECK(files_under(folder.path()) == Names{"used/model/notes.txt", "merged/model/model_all.safetensors"});
}

TEST_CASE("a parameter set is checked before any of it is loaded", "[checkpoint]") {
  on_world(1, [&](Comm& world) {
    CountingModel model{world, {}};
    model.add("embed.weight", {48, 24});
    model.add("final_norm.weight", {25});
    const auto before = model.buffers;
    const Checkpoint checkpoint{nanotron_reference};
    check_throws<ArgumentError>([&] { checkpoint.load(model.parameters); },
                                {"final_norm.weight", "[24]", "[25]"});
    CHECK(bool{model.buffers == before});
    check_throws<ArgumentError>(
        [&] { checkpoint.load(world, "embed.weight", {.granule = 5}, model.buffers[0]); },
        {"embed.weight", "granule 5"});
  });
}

TEST_CASE("a load that is refused for a later value or file changes no buffer", "[checkpoint]") {
  const Folder folder;
  on_world(1, [&](Comm& world) {
    CountingModel model{world, {}};
    model.add("a", {1});
    model.add("b", {140'000});  // more than one read
    const auto before = model.buffers;
    std::vector<double> values(140'000, 0.5);
    const auto write_b = [&](double last) {
      values.back() = last;
      const std::string content = one_tensor("data", "F64", {values.size()}, bytes_of(values));
      fs::rename(write_file(folder / "next", content), folder / "model/model_b.safetensors");
    };
    write_file(folder / "model/model_a.safetensors", tensors_file({one_float("data", 7)}));
    write_b(-1e300);
    const Checkpoint checkpoint{folder.path()};
    check_throws<ArgumentError>([&] { checkpoint.load(model.parameters); }, {"\"b\"", "-1e+300"});
    write_b(3);
    check_throws<ArgumentError>([&] { checkpoint.load(model.parameters); }, {"model_b", "has changed"});
    CHECK(bool{model.buffers == before});
    Checkpoint{folder.path()}.load(model.parameters);
    CHECK(bool{model.buffers[0][0] == 7 && model.buffers[1].back() == 3});
  });
}

TEST_CASE("a tied parameter that is stored twice must be equal", "[checkpoint]") {
  const Folder folder;
  on_world(1, [&](Comm& world) {
    CountingModel model{world, {}};
    model.add("head", {1});
    model.parameters.mark_tied("head", model.ctx.pp(), {.key = "embed"});
    const auto load = [&](const FileTensor& embed) {
      Checkpoint{write_file(folder / "f", tensors_file({one_float("head", 2), embed}))}.load(
          model.parameters);
    };
    check_throws<ArgumentError>([&] { load(one_float("embed", 3)); }, {"\"head\" and \"embed\" differ"});
    CHECK(model.buffers[0] == Floats{1});
    load(one_float("embed", 2));
    load({"embed", "F8_E4M3", {1}, "\x40"});
    CHECK(model.buffers[0] == Floats{2});
  });
}

TEST_CASE("dtypes that cannot be reduced are saved as they were loaded", "[checkpoint]") {
  const Folder folder;
  const std::vector<FileTensor> tensors{
      {"bool", "BOOL", {2}, {'\0', '\1'}}, {"i16", "I16", {2}, "abcd"},    {"u16", "U16", {2}, "efgh"},
      {"scale", "F8_E8M0", {2}, "ij"},     {"rows", "F4", {2, 4}, "klmn"}, {"columns", "F4", {2, 4}, "opqr"},
      {"six", "F6_E2M3", {1, 4}, "stu"}};
  const Checkpoint source{write_file(folder / "source", tensors_file(tensors))};
  on_world(2, [&](Comm& world) {
    const tutti::ParallelContext ctx{world, {.tp = 2}};
    tutti::Parameters parameters{ctx};
    std::array<bool, 1> flags{};
    std::array<std::int16_t, 2> signed_values{};
    std::array<std::uint16_t, 2> unsigned_values{};
    std::vector<std::byte> scale(2);
    std::vector<std::byte> rows(2);
    std::vector<std::byte> six(3);
    std::vector<TwoF4> columns(2);
    parameters.add("bool", flags);
    parameters.add("i16", signed_values);
    parameters.add("u16", unsigned_values);
    parameters.add("scale", scale);
    parameters.add("rows", tutti::view(rows, {1, 2}));
    parameters.add("six", tutti::view(six, {1, 3}));
    parameters.add("columns", tutti::view(columns, {2, 1}));
    for (const char* name : {"bool", "rows"}) parameters.mark_sharded(name, ctx.tp(), {.split_dim = 0});
    parameters.mark_sharded("columns", ctx.tp(), {.split_dim = 1});
    check_throws<ArgumentError>([&] { tutti::save_checkpoint(parameters, folder / "step"); },
                                {"\"rows\"", "not of a dtype"});
    source.load(parameters);
    CHECK(bytes_of(rows) == (world.rank() == 0 ? "kl" : "mn"));
    CHECK(bytes_of(columns) == (world.rank() == 0 ? "oq" : "pr"));
    tutti::save_checkpoint(parameters, folder / "step");
    tutti::save_safetensors(parameters, folder / "merged");
  });
  for (const char* path : {"step", "merged"}) {
    const Checkpoint saved{folder / path};
    for (const auto& [name, dtype, shape, data] : tensors) {
      std::vector<std::byte> bytes(data.size());
      saved.load(name, bytes);
      CHECK(saved.stored_dtype(name) == dtype);
      CHECK(saved.shape(name) == shape);
      CHECK(bytes_of(bytes) == data);
    }
  }
}

TEST_CASE("a lack of memory is a BackendError that names the call, on all ranks of a save", "[checkpoint]") {
  SKIP_UNLESS(has_plain_allocator(), "a sanitizer cannot run under a limit on memory");
  const Folder folder;
  constexpr std::size_t large = 90'000'000;
  fs::resize_file(write_file(folder / "f", bytes_of<std::uint64_t>({large})), large + 8);
  on_world(2, [&](Comm& world) {
    CountingModel model{world, {.pp = 2}};
    model.add(std::string(world.rank() == 1 ? large : 1, 'a'), {1});
    const rlimit limit{status_bytes("VmSize:") + (8 << 20), RLIM_INFINITY};
    REQUIRE(setrlimit(RLIMIT_AS, &limit) == 0);
    check_throws<tutti::BackendError>([&] { Checkpoint{folder / "f"}; },
                                      {"out of memory", "in Checkpoint at"});
    check_throws<tutti::BackendError>([&] { model.save(folder / "step"); },
                                      {"on rank 1", "out of memory", "save_checkpoint"});
  });
}

TEST_CASE("adding and saving takes less than 2 KiB for each tensor", "[checkpoint]") {
  SKIP_UNLESS(has_plain_allocator(), "a sanitizer pads allocations");
  const Folder folder;
  on_world(1, [&](Comm& world) {
    constexpr std::size_t count = 10'000;
    CountingModel model{world, {}};
    model.add("first", {8});
    model.save(folder / "model.safetensors");
    const std::size_t before = status_bytes("VmHWM:");
    for (std::size_t index = 0; index < count; ++index) model.add(std::to_string(index), {8});
    model.save(folder / "model.safetensors");
    CHECK(status_bytes("VmHWM:") - before < count * 2048);
  });
}
