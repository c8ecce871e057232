// Which files of a folder make up its checkpoint.
#include "counting_model.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::Checkpoint;
using Floats = std::vector<float>;
using Strings = std::vector<std::string>;

TEST_CASE("Hugging Face folders open, through the links of its cache too", "[checkpoint]") {
  const Folder cache;
  const fs::path folder = cache / "snapshots/main";
  fs::create_directories(folder);
  check_does_not_open(folder, {"snapshots/main", "no .safetensors file"});
  write_file(cache / "blobs/1", one_tensor("a", "F32", {1}, bytes_of<float>({1})));
  write_file(cache / "blobs/2", one_tensor("b", "F32", {1}, bytes_of<float>({2})));
  fs::create_symlink("../../blobs/1", folder / "one.safetensors");
  CHECK(whole_of(Checkpoint{folder}, "a") == Floats{1});
  fs::create_symlink("../../blobs/2", folder / "two.safetensors");
  check_does_not_open(folder, {"2 files"});

  fs::create_symlink("../../blobs/3", folder / "model.safetensors.index.json");
  const auto index_with = [&](const std::string& file) {
    write_file(
        cache / "blobs/3",
        R"({"metadata":{"weight_map":[1,{"c":"d"}]},"weight_map":{"a":"one.safetensors","b":)" + file + "}}");
  };
  index_with("\"two.safetensors\"");
  CHECK(whole_of(Checkpoint{folder}, "a") == Floats{1});
  CHECK(whole_of(Checkpoint{folder / "model.safetensors.index.json"}, "b") == Floats{2});
  const std::pair<std::string, const char*> cases[] = {
      {"\"../../blobs/2\"", "outside its folder"},
      {'"' + (cache / "blobs/2").string() + '"', "outside its folder"},
      {"\"three.safetensors\"", "\"three.safetensors\", which is missing"},
      {"\"one.safetensors\"", "does not have it"},
      {"7", "not a string"},
      {R"({"b":"two.safetensors"})", "not a string"},
      {R"("two.safetensors"},"more":)" + std::string(1000, '['), "nested"},
      {R"("two.safetensors"},"weight_map":[],"more":{)", "no object \"weight_map\""},
      {"", "not valid JSON"}};
  for (const auto& [file, cause] : cases) {
    index_with(file);
    check_does_not_open(folder, {"model.safetensors.index.json", cause});
  }
}

TEST_CASE("nanotron's shards must make up their tensor", "[checkpoint]") {
  const Folder folder;
  const auto shard = [&](int rank, const std::string& pairs, const std::string& shape = "(np.int64(4),)",
                         int ranks = 2) {
    const std::string name =
        tutti::detail::text({"model/a/model_b_pp-rank-1-of-2_tp-rank-", rank, "-of-", ranks, ".safetensors"});
    return write_file(folder / name, safetensors(R"({"__metadata__":{"local_global_slices_pairs":")" + pairs +
                                                     R"(","unsharded_shape":")" + shape + "\"}," +
                                                     header_entry("data", "F32", "[2]", 0, 8) + "}",
                                                 bytes_of(counting(2, static_cast<float>(2 * rank)))));
  };
  shard(0, "None,None,None#None,2,None");
  check_does_not_open(folder.path(), {"tp-rank-0-of-2", "\"a.b\" is missing", "2 of the 4"});
  const std::pair<const char*, const char*> cases[] = {
      {"0,2,None#1,3,None", "overlap"},    {"0,2,None#0,2,None", "overlap"},
      {"0,2,None#3,5,None", "do not fit"}, {"0,1,None#2,4,None", "joins a box"},
      {"0,2,None#0,4,2", "a step of 1"},   {"0,2,None", "\"#\" is expected"}};
  shard(1, "0,1,None#2,3,None;0,1,None#3,4,None");
  check_does_not_open(folder.path(), {"tp-rank-1-of-2", "overlap in the shard"});
  for (const auto& [pairs, cause] : cases) {
    shard(1, pairs);
    check_does_not_open(folder.path(), {"tp-rank-1-of-2", cause});
  }
  shard(1, "0,2,None#2,4,None", "(6,)");
  check_does_not_open(folder.path(), {"tp-rank-1-of-2", "[6]", "[4]"});
  shard(1, "0,2,1#2,None,None");
  CHECK(whole_of(Checkpoint{folder.path()}, "a.b") == Floats{0, 1, 2, 3});
  // What a save leaves if it dies between its two renames, on a file system that cannot swap folders.
  fs::rename(folder / "model", folder / ".model.previous");
  CHECK(whole_of(Checkpoint{folder.path()}, "a.b") == Floats{0, 1, 2, 3});
  fs::rename(folder / ".model.previous", folder / "model");
  shard(0, "0,2,None#0,2,None", "(4,)", 3);
  check_does_not_open(folder.path(), {"tp-rank-0-of-3", "overlaps", "another number of ranks"});
}

TEST_CASE("what earlier versions saved opens whole", "[checkpoint]") {
  for (const char* name : {"merged.safetensors", "pp2-tp2", "ep2-dp2", "pp2-tp2/model"}) {
    const fs::path path = fs::path{"tests/data/saved-by-88b741a"} / name;
    const Checkpoint checkpoint{path};
    REQUIRE(checkpoint.names() == Strings{"model.embed.weight", "model.qkv.weight", "norm.weight", "step"});
    CHECK(checkpoint.shape("model.embed.weight") == tutti::Shape{7, 2});
    CHECK(checkpoint.shape("model.qkv.weight") == tutti::Shape{8, 3});
    check_counts_from(path, 4, 1);
  }
}

TEST_CASE("an earlier save opens with overlapping slices, and beside a newer version", "[checkpoint]") {
  const Folder folder;
  fs::copy("tests/data/saved-by-88b741a/overlapping", folder.path(), fs::copy_options::recursive);
  const Floats stored{1, 2, 2, 3};
  CHECK(whole_of(Checkpoint{folder.path()}, "model.w") == stored);
  const std::string other = one_tensor("model.w", "F32", {4}, bytes_of(Floats(4)));
  for (const char* name : {"optimizer.safetensors", "model-ema.safetensors"})
    write_file(folder / name, other);
  CHECK(whole_of(Checkpoint{folder.path()}, "model.w") == stored);
  write_file(folder / "final.safetensors", other);
  check_does_not_open(folder.path(), {"two checkpoints", "final.safetensors"});
  CHECK(whole_of(Checkpoint{folder / "model"}, "model.w") == stored);
  write_file(folder / "model/manifest.tutti", "");
  check_does_not_open(folder / "model", {"overlap in the shard"});
}

TEST_CASE("numbered files without an index open only if all are there", "[checkpoint]") {
  const std::pair<const char*, const char*> names[] = {
      {"model-0000", "-of-00002.safetensors"},
      {"model-0000", "-of-00002.fp16.safetensors"},
      {"model.safetensors-0000", "-of-000002.safetensors"},
      {"diffusion_pytorch_model.fp16-0000", "-of-00002.safetensors"}};
  for (const auto& name : names) {
    const Folder folder;
    const auto file = [&](int number) {
      return folder / tutti::detail::text({name.first, number, name.second});
    };
    write_file(file(2), tensors_file({one_float("b", 2)}));
    check_does_not_open(folder.path(), {"incomplete", "file 1 of 2"});
    CHECK(Checkpoint{file(2)}.names() == Strings{"b"});
    write_file(file(1), tensors_file({one_float("a", 1)}));
    CHECK(Checkpoint{folder.path()}.names() == Strings{"a", "b"});
    CHECK(whole_of(Checkpoint{folder.path()}, "b") == Floats{2});
    write_file(file(0), tensors_file({one_float("c", 3)}));
    CHECK(Checkpoint{folder.path()}.names() == Strings{"a", "b", "c"});
    write_file(file(0), tensors_file({one_float("a", 3)}));
    check_does_not_open(folder.path(), {"\"a\"", "00000-of", "00001-of"});
    fs::remove(file(2));
    check_does_not_open(folder.path(), {"incomplete", "file 2 of 2"});
  }
}

TEST_CASE("a folder's model is found among its variants, and in the cache's root", "[checkpoint]") {
  const Folder root;
  const fs::path folder = root / "snapshots/abc";
  write_file(folder / "pytorch_model.bin", "PK");
  check_does_not_open(root.path(), {"snapshots/abc", "\"pytorch_model.bin\" is in another format"});
  write_file(folder / "half.safetensors", tensors_file({one_float("a", 1)}));
  write_file(folder / "other.safetensors", tensors_file({one_float("b", 2)}));
  const std::string index = R"({"weight_map":{"a":"half.safetensors"}})";
  write_file(folder / "model.safetensors.index.fp16.json", index);
  CHECK(Checkpoint{root.path()}.names() == Strings{"a"});
  CHECK(Checkpoint{write_file(folder / "INDEX.JSON", index)}.names() == Strings{"a"});
  CHECK(Checkpoint{write_file(folder / "x.json", tensors_file({one_float("x", 1)}))}.names() == Strings{"x"});
  check_does_not_open(write_file(folder / "null.json", index + '\0' + "junk"), {"null.json", "null byte"});
  check_does_not_open(write_file(folder / "twice.json", R"({"weight_map":{"a":"x","a":"y"}})"),
                      {"two files"});

  write_file(root / "snapshots/def/unet.safetensors", tensors_file({one_float("a", 3)}));
  write_file(root / "snapshots/def/unet.fp16.safetensors", tensors_file({one_float("a", 4)}));
  check_does_not_open(root.path(), {"2 snapshots"});
  write_file(root / "refs/main", "def\n");
  CHECK(whole_of(Checkpoint{root.path()}, "a") == Floats{3});
  write_file(root / "refs/main", "..");
  check_does_not_open(root.path(), {"refs/main", "missing"});
}

TEST_CASE("two versions of a model in one folder must agree", "[checkpoint]") {
  const Folder folder;
  on_world(1, [&](Comm& world) {
    CountingModel model{world, {}};
    model.add("model.a", {3, 70'000});  // several blocks of a comparison
    model.save(folder / "step");
    write_file(folder / "step/optimizer.safetensors", tensors_file({one_float("moment", 1)}));
    for (const char* name : {"step/model.safetensors", "step/model_final.safetensors"}) {
      model.save(folder / name);
      check_counts_from(folder / "step", 1, 1);
      model.buffers[0].back() += 1;
      model.save(folder / name);
      check_does_not_open(folder / "step", {"step/model\"", name, "\"model.a\""});
      CHECK(bool{whole_of(Checkpoint{folder / name}, "model.a") == model.buffers[0]});
      model.buffers[0].back() -= 1;
      CHECK(bool{whole_of(Checkpoint{folder / "step/model"}, "model.a") == model.buffers[0]});
      fs::remove(folder / name);
    }
  });

  const fs::path single = write_file(folder / "hub/model.safetensors", tensors_file({one_float("a", 1)}));
  const std::string shard = "model-00001-of-00001.safetensors";
  const fs::path index =
      write_file(folder / "hub/model.safetensors.index.json", R"({"weight_map":{"a":")" + shard + "\"}}");
  CHECK(whole_of(Checkpoint{folder / "hub"}, "a") == Floats{1});  // all that the index lists is gone
  write_file(folder / "hub" / shard, tensors_file({one_float("a", 2), one_float("b", 3)}));
  check_does_not_open(folder / "hub", {"model.safetensors\"", "index.json", "\"a\""});
  write_file(index, R"({"weight_map":{"b":")" + shard + "\"}}");
  check_does_not_open(folder / "hub", {"model.safetensors\"", "index.json", "names"});
  write_file(index, R"({"weight_map":{"a":"model.safetensors","b":")" + shard + "\"}}");
  CHECK(Checkpoint{folder / "hub"}.names() == Strings{"a", "b"});
  CHECK(Checkpoint{single}.names() == Strings{"a"});
}

TEST_CASE("a saved folder that lacks any one file does not open as less", "[checkpoint]") {
  const Folder folder;
  on_world(2, [&](Comm& world) {
    CountingModel model{world, {.pp = 2}};
    model.add(world.rank() == 0 ? "a.b" : "c", {2});
    model.save(folder.path());
  });
  for (const char* name : {"a/model_b.safetensors", "model_c.safetensors"}) {
    fs::rename(folder / "model" / name, folder / "away");
    for (const char* path : {".", "model"}) check_does_not_open(folder / path, {"incomplete", name});
    fs::rename(folder / "away", folder / "model" / name);
  }
  fs::rename(folder / "model", folder / "renamed");
  check_counts_from(folder / "renamed", 2, 1);
}

TEST_CASE("every link to a folder is read, and a loop of links ends", "[checkpoint]") {
  const Folder folder;
  write_file(folder / "shared/model_w.safetensors", tensors_file({one_float("data", 1)}));
  fs::create_directory(folder / "model");
  for (const char* name : {"model/a", "model/b"}) fs::create_directory_symlink("../shared", folder / name);
  fs::create_directory_symlink("../model", folder / "shared/loop");
  CHECK(Checkpoint{folder.path()}.names() == Strings{"a.w", "b.w"});
}

TEST_CASE("a tensor that shared its memory loads under the name in the metadata", "[checkpoint]") {
  const Folder folder;
  const std::vector tensors{one_float("model.embed_tokens.weight", 1), one_float("model.norm.weight", 2),
                            one_float("pt", 3)};
  check_throws<ArgumentError>(
      [&] { whole_of(Checkpoint{write_file(folder / "f", tensors_file(tensors))}, "lm_head.weight"); },
      {"may be tied", "model.embed_tokens.weight"});
  write_file(folder / "f",
             tensors_file(
                 tensors,
                 R"({"format":"pt","lm_head.weight":"model.embed_tokens.weight","pt":"model.norm.weight"})"));
  write_file(folder / "index.json",
             R"({"weight_map":{"model.embed_tokens.weight":"f","model.norm.weight":"f","pt":"f"}})");
  for (const char* name : {"f", "index.json"}) {
    const Checkpoint checkpoint{folder / name};
    CHECK(whole_of(checkpoint, "lm_head.weight") == Floats{1});
    CHECK(whole_of(checkpoint, "pt") == Floats{3});
    CHECK(checkpoint.names().size() == 3);
    CHECK(!checkpoint.contains("format"));
  }
}
