// Saving: the layouts, who writes what, and what a failure leaves.
#include <csignal>
#include <cstring>
#include <deque>
#include <set>

#include <sys/resource.h>

#include <nlohmann/json.hpp>

#include "fixtures.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::Checkpoint;
using tutti::Remainder;
using tutti::Shape;
using Floats = std::vector<float>;
using Names = std::set<std::string>;

namespace {

/// Parameters whose elements count up from `first`.
struct Model {
  Model(const Comm& world, const tutti::Mesh& mesh, float first = 1) : ctx{world, mesh}, first{first} {}

  void add(const std::string& name, const Shape& shape) {
    parameters.add(name,
                   tutti::view(buffers.emplace_back(counting(tutti::element_count(shape), first)), shape));
  }

  void add(const std::string& name, const Shape& shape, const Comm& group, const tutti::SplitConfig& config) {
    const auto info = tutti::shard_of(config, shape, group.rank(), group.size());
    parameters.add(name, tutti::view(buffers.emplace_back(numbered_shard(info, first)), info.local_shape));
    parameters.mark_sharded(name, group, config, shape);
  }

  void save(const fs::path& path) const {
    path.has_extension() ? tutti::save_safetensors(parameters, path)
                         : tutti::save_checkpoint(parameters, path);
  }

  tutti::ParallelContext<Backend> ctx;
  float first;
  tutti::Parameters<Backend> parameters{ctx};
  std::deque<Floats> buffers;
};

/// Two layers, spread over the stages, and a tied embedding.
void build(Model& model) {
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

void check_counts_from(const fs::path& path, std::size_t tensors, float first) {
  const Checkpoint checkpoint{path};
  CHECK(checkpoint.names().size() == tensors);
  for (const std::string& name : checkpoint.names())
    CHECK(bool{whole_of(checkpoint, name) == counting(tutti::element_count(checkpoint.shape(name)), first)});
}

Names files_under(const fs::path& folder) {
  Names names;
  for (const auto& entry : fs::recursive_directory_iterator{folder}) {
    if (!entry.is_directory()) names.insert(entry.path().lexically_relative(folder));
  }
  return names;
}

nlohmann::json header_of(const std::string& content) {
  std::uint64_t length = 0;
  std::memcpy(&length, content.data(), sizeof length);
  CHECK(length % 8 == 0);
  return nlohmann::json::parse(content.substr(8, length));
}

}  // namespace

TEST_CASE("what one mesh saves, any other loads", "[checkpoint]") {
  const Folder folder;
  const fs::path paths[] = {folder / "new/step", folder / "merged/model.safetensors"};
  float first = 0;
  for (const tutti::Mesh& mesh : {tutti::Mesh{.pp = 2, .tp = 2}, {.dp = 2, .tp = 2}, {.ep = 2, .cp = 2}}) {
    first += 100;
    on_world(4, [&](Comm& world) {
      Model model{world, mesh, first};
      build(model);
      for (const fs::path& path : paths) model.save(path);
    });
    for (const fs::path& path : paths) check_counts_from(path, 15, first);
  }
  CHECK(files_under(folder / "new/step")
            .contains("model/1/model_experts_pp-rank-0-of-1_tp-rank-0-of-1_exp-rank-1-of-2.safetensors"));
  CHECK(files_under(folder / "merged") == Names{"model.safetensors"});
  on_world(6, [&](Comm& world) {
    Model model{world, {.pp = 2, .tp = 3}, first};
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
    Model model{world, {.dp = 4}};
    model.add("w", {6}, pair, {});
    model.add("empty", {0}, pair, {});
    model.save(folder / "step");
  });
  check_counts_from(folder / "step", 2, 1);
  CHECK(files_under(folder / "step/model") == Names{"model_w_pp-rank-0-of-1_tp-rank-0-of-2.safetensors",
                                                    "model_w_pp-rank-0-of-1_tp-rank-1-of-2.safetensors",
                                                    "model_empty_pp-rank-0-of-1_tp-rank-0-of-1.safetensors"});
}

TEST_CASE("a save keeps the permissions of what it replaces, damaged or not", "[checkpoint]") {
  const Folder folder;
  write_file(folder / "step/model/model_a.safetensors", "damaged");
  write_file(folder / "model.safetensors", "damaged");
  const fs::path replaced[] = {folder / "step/model", folder / "model.safetensors"};
  for (const fs::path& path : replaced) fs::permissions(path, fs::perms::owner_all);
  on_world(1, [&](Comm& world) {
    Model model{world, {}};
    model.add("a", {2});
    for (const char* name : {"step", "model.safetensors"}) model.save(folder / name);
  });
  for (const fs::path& path : replaced) {
    check_counts_from(path, 1, 1);
    CHECK(bool{fs::status(path).permissions() == fs::perms::owner_all});
  }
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
  const Names files = files_under(folder / "step-100");
  CHECK(files.size() == 5);
  for (const std::string& name : files) {
    const std::string ours = content_of(folder / "step-100" / name);
    const std::string theirs = content_of(reference / name);
    nlohmann::json expected = header_of(theirs);
    if (name.find("qkv") != std::string::npos) expected["__metadata__"]["unsharded_shape"] = "(48, 24)";
    CHECK(header_of(ours).dump() == expected.dump());
    const std::size_t bytes = expected["data"]["data_offsets"][1];
    CHECK(bool{ours.substr(ours.size() - bytes) == theirs.substr(theirs.size() - bytes)});
  }
  const Checkpoint merged{folder / "model.safetensors"};
  CHECK(merged.dtype("decoder.0.attn.qkv_proj.weight") == tutti::DType::bfloat16);
  for (const std::string& name : merged.names())
    CHECK(whole_of(merged, name) == whole_of(Checkpoint{reference / "unsharded.safetensors"}, name));
}

TEST_CASE("a full disk or a killed rank leaves the previous checkpoint whole", "[checkpoint]") {
  for (const char* name : {"step", "model.safetensors"}) {
    const Folder folder;
    // A limit on the size of files stops one rank's write halfway, with an error or with a signal.
    const auto save = [&](const Comm& world, float first, int failing_rank = -1,
                          void (*handler)(int) = SIG_IGN) {
      Model model{world, {.tp = 2}, first};
      model.add("a", {4}, model.ctx.tp(), {});
      model.add("b", {2, 4096}, model.ctx.tp(), {});
      const rlimit limit{8192, 8192};
      std::signal(SIGXFSZ, handler);
      if (world.rank() == failing_rank) setrlimit(RLIMIT_FSIZE, &limit);
      model.save(folder / name);
    };
    on_world(2, [&](Comm& world) { save(world, 1); });
    const Names files = files_under(folder.path());

    on_world(2, [&](Comm& world) {
      check_throws<tutti::BackendError>([&] { save(world, 50, 1, SIG_IGN); },
                                        {"on rank 1", "cannot write", "too large"});
      tutti::barrier(world);
    });
    check_counts_from(folder / name, 2, 1);
    CHECK(files_under(folder.path()) == files);

    for (const int failing_rank : {1, 0}) {
      const auto body = [&](Comm& world) {
        check_throws<tutti::PeerError>(
            [&] { save(world, 50, failing_rank, [](int) { std::raise(SIGKILL); }); });
      };
      on_world(2, body, {}, {.casualties = {failing_rank}});
      check_counts_from(folder / name, 2, 1);
    }
    CHECK(files_under(folder.path()) != files);
    on_world(2, [&](Comm& world) { save(world, 9); });
    check_counts_from(folder / name, 2, 9);
    CHECK(files_under(folder.path()) == files);
  }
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
      Model model{world, mesh};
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
      Model model{world, {.tp = 2}};
      model.add("a", {2 + world.rank()});
      check_throws<ArgumentError>([&] { model.save(folder / path); }, {"[2] of F32 on rank 0", "[3] of F32"});
    }
    check_throws<ArgumentError>([&] { Model{world, {.tp = 2}}.save(folder / "out"); },
                                {"no rank has a parameter"});
  });
  CHECK(files_under(folder.path()) == Names{"used/model/notes.txt", "merged/model/model_all.safetensors"});
}

TEST_CASE("a parameter set is checked before any of it is loaded", "[checkpoint]") {
  on_world(1, [&](Comm& world) {
    Model model{world, {}};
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
