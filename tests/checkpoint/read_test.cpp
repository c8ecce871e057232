// Reading files and folders: the ordinary, the odd and the broken.
#include <algorithm>
#include <cmath>
#include <complex>
#include <random>

#include <sys/stat.h>

#include <nlohmann/json.hpp>

#include "fixtures.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::Checkpoint;
using tutti::Remainder;
using tutti::Shape;
using Floats = std::vector<float>;
using Words = std::initializer_list<std::string_view>;

namespace {

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  std::size_t begin, std::size_t end) {
  return tutti::detail::text({"\"", name, R"(":{"dtype":")", dtype, R"(","shape":)", shape,
                              R"(,"data_offsets":[)", begin, ",", end, "]}"});
}

std::string one_tensor(const std::string& name, const std::string& dtype, const Shape& shape,
                       const std::string& data) {
  return safetensors("{" + entry(name, dtype, to_string(shape), 0, data.size()) + "}", data);
}

void check_refused(const fs::path& path, Words parts, tutti::Site site = tutti::Site::current()) {
  check_throws<ArgumentError>([&] { Checkpoint{path}; }, parts, site);
}

}  // namespace

TEST_CASE("nanotron's own checkpoint loads on any number of ranks, bit for bit", "[checkpoint]") {
  const Checkpoint checkpoint{nanotron_reference};
  const std::string file = content_of(fs::path{nanotron_reference} / "unsharded.safetensors");
  const std::size_t data_start = file.find_first_not_of(' ', file.find("]}}") + 3);
  const auto header = nlohmann::json::parse(file.substr(8, data_start - 8));
  REQUIRE(checkpoint.names().size() == header.size());
  for (const std::string& name : checkpoint.names()) {
    const std::size_t begin = header[name]["data_offsets"][0];
    const std::size_t end = header[name]["data_offsets"][1];
    const Shape shape = checkpoint.shape(name);
    CHECK(shape == Shape{header[name]["shape"].get<std::vector<int>>()});
    CHECK(checkpoint.stored_dtype(name) == header[name]["dtype"].get<std::string>());
    const std::size_t width = (end - begin) / tutti::element_count(shape);
    tutti::SplitConfig fused;
    if (name.find("qkv") != std::string::npos) fused.contiguous_chunks = {24, 12, 12};
    if (name.find("gate_up") != std::string::npos) fused.contiguous_chunks = {36, 36};
    for (const tutti::SplitConfig& config : {fused, tutti::SplitConfig{.split_dim = -1}}) {
      for (int size = 1; size <= 4; ++size) {
        for (int rank = 0; rank < size; ++rank) {
          const auto info = tutti::shard_of(config, shape, rank, size);
          std::string expected;
          for (const float index : numbered_shard(info, 0))
            expected += file.substr(data_start + begin + static_cast<std::size_t>(index) * width, width);
          std::vector<std::byte> shard(expected.size());
          checkpoint.load(name, info, shard);
          CHECK(bool{bytes_of(shard) == expected});
        }
      }
    }
  }
  CHECK(Checkpoint{fs::path{nanotron_reference} / "model/"}.names() == checkpoint.names());
}

TEST_CASE("random splits of random tensors load, converted or not", "[checkpoint]") {
  const Folder folder;
  std::mt19937 random{6};
  const auto below = [&](int limit) { return static_cast<int>(random() % static_cast<unsigned>(limit)); };
  for (int round = 0; round < 60; ++round) {
    Shape shape;
    for (int axes = 1 + below(3); axes > 0; --axes) shape.push_back(below(7));
    if (round % 4 == 0) shape.push_back(2000 + below(1000));  // rows too far apart for one read
    const Floats values = counting(tutti::element_count(shape), 1.0F);
    const Checkpoint checkpoint{write_file(folder / "x", one_tensor("x", "F32", shape, bytes_of(values)))};
    const int size = 1 + below(5);
    const int axis = round % 4 == 0 ? -1 : below(static_cast<int>(shape.size()));
    tutti::SplitConfig config{.split_dim = axis, .remainder = below(2) ? Remainder::pad : Remainder::uneven};
    const std::int64_t extent = shape[axis < 0 ? shape.size() - 1 : static_cast<std::size_t>(axis)];
    if (round % 3 == 0) config.contiguous_chunks = {extent / 2, extent - extent / 2};
    const auto info = tutti::shard_of(config, shape, below(size), size);
    const Floats expected = numbered_shard(info);
    Floats same(expected.size(), -1);
    std::vector<double> wider(expected.size(), -1);
    checkpoint.load("x", info, same);
    checkpoint.load("x", info, wider);
    CHECK(bool{same == expected});
    CHECK(std::ranges::equal(wider, expected));
  }
}

TEST_CASE("a long load reports its progress, in bounded steps", "[checkpoint]") {
  const Folder folder;
  const Floats values = counting(700'000, 1.0F);
  const fs::path path = write_file(folder / "x", one_tensor("x", "F32", {values.size()}, bytes_of(values)));
  std::vector<std::uint64_t> done;
  const auto show = [&](const tutti::LoadProgress& progress) {
    CHECK(bool{progress.tensor == "x" && progress.bytes_total == 2'800'000});
    done.push_back(progress.bytes_done);
  };
  const tutti::Checkpoint checkpoint{path, {.progress = show}};
  CHECK(bool{whole_of(checkpoint, "x") == values});
  CHECK(done == std::vector<std::uint64_t>{1 << 20, 2 << 20, 2'800'000});
}

TEST_CASE("every dtype of the format opens, and loads as it is stored", "[checkpoint]") {
  const Folder folder;
  const std::pair<const char*, std::size_t> dtypes[] = {
      {"BOOL", 8},    {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6},     {"U8", 8},          {"I8", 8},
      {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"I16", 16},
      {"U16", 16},    {"F16", 16},    {"BF16", 16},   {"I32", 32},        {"U32", 32},        {"F32", 32},
      {"C64", 64},    {"F64", 64},    {"I64", 64},    {"U64", 64}};
  for (const auto& [dtype, bits] : dtypes) {
    const std::string data = bytes_of(counting<char>(bits, 1));
    const Checkpoint checkpoint{write_file(folder / dtype, one_tensor("x", dtype, {2, 4}, data))};
    std::vector<std::byte> raw(bits);
    checkpoint.load("x", raw);
    CHECK(bytes_of(raw) == data);
  }
  CHECK(whole_of<std::int16_t>(Checkpoint{folder / "I16"}, "x")[0] == 0x0201);
  CHECK(bytes_of(whole_of<std::complex<float>>(Checkpoint{folder / "C64"}, "x")).back() == 64);
  check_throws<ArgumentError>([&] { whole_of<std::int16_t>(Checkpoint{folder / "U16"}, "x"); },
                              {"of U16", "holds I16"});
  check_throws<ArgumentError>([&] { whole_of(Checkpoint{folder / "I32"}, "x"); }, {"of I32", "holds F32"});
  std::vector<std::byte> half(2);
  check_throws<ArgumentError>(
      [&] { Checkpoint{folder / "F4"}.load("x", tutti::shard_of({}, {2, 4}, 0, 2), half); },
      {"less than a byte"});
}

TEST_CASE("floating-point dtypes convert", "[checkpoint]") {
  const Folder folder;
  const auto stored = [&](const char* dtype, int count, const std::string& data) {
    return Checkpoint{write_file(folder / dtype, one_tensor("x", dtype, {count}, data))};
  };
  CHECK(whole_of(stored("BF16", 2, "\x80\x3F\x20\xC0"), "x") == Floats{1, -2.5});
  CHECK(whole_of(stored("F8_E4M3", 2, "\x7E\x81"), "x") == Floats{448, -0x1p-9});
  CHECK(whole_of(stored("F8_E5M2", 2, "\x7B\x81"), "x") == Floats{57344, -0x1p-16});
  CHECK(whole_of(stored("F8_E4M3FNUZ", 3, "\x7F\x40\x81"), "x") == Floats{240, 1, -0x1p-10});
  CHECK(whole_of(stored("F8_E5M2FNUZ", 3, "\x7F\x40\x81"), "x") == Floats{57344, 1, -0x1p-17});
  CHECK(std::isnan(whole_of(stored("F8_E4M3FNUZ", 1, "\x80"), "x")[0]));
  CHECK(whole_of(stored("F8_E8M0", 2, "\x7F\x82"), "x") == Floats{1, 8});
  // Ties round to even.
  const auto narrow = whole_of<tutti::bfloat16>(stored("F32", 2, bytes_of<float>({257, 259})), "x");
  CHECK(Floats(narrow.begin(), narrow.end()) == Floats{256, 260});
  const auto many = counting(2000, 0.0);
  const auto halves = whole_of<tutti::float16>(stored("F64", 2000, bytes_of(many)), "x");
  CHECK(Floats(halves.begin(), halves.end()) == counting(2000, 0.0F));
}

TEST_CASE("odd but valid headers open", "[checkpoint]") {
  const Folder folder;
  const Checkpoint checkpoint{write_file(
      folder / "odd",
      safetensors(R"({ "b\u00e9\"" : {"data_offsets":[5,9], "new":{"shape":[-1,null]}, "shape":[],
        "dtype":"F32"}, "__metadata__":{"dtype":"any"},)" +
                      entry("empty", "F16", "[3,0]", 5, 5) + "," + entry("", "F32", "[1,1]", 1, 5) + "," +
                      entry("flag", "BOOL", "[1]", 0, 1) + "}     ",
                  "\1" + bytes_of<float>({3, 7})))};
  CHECK(checkpoint.names() == std::vector<std::string>{"", "bé\"", "empty", "flag"});
  CHECK(checkpoint.shape("bé\"").empty());
  CHECK(whole_of(checkpoint, "bé\"") == Floats{7});
  CHECK(whole_of(checkpoint, "") == Floats{3});
  CHECK(whole_of(checkpoint, "empty").empty());
  CHECK(checkpoint.dtype("empty") == tutti::DType::float16);
  bool flag[1]{};
  checkpoint.load("flag", flag);
  CHECK(flag[0]);
  CHECK(Checkpoint{write_file(folder / "none", safetensors(R"({"__metadata__":null})"))}.names().empty());
}

TEST_CASE("a broken file is refused with its name and the cause", "[checkpoint]") {
  const Folder folder;
  const std::string good = one_tensor("x", "F32", {2}, "12345678");
  const auto with = [](const std::string& entries) { return safetensors("{" + entries + "}", "12345678"); };
  const std::string first = entry("a", "U8", "[4]", 0, 4) + ",";
  const std::pair<std::string, const char*> cases[] = {
      {"", "is empty"},
      {good.substr(0, 5), "truncated"},
      {good.substr(0, 20), "truncated"},
      {good.substr(0, good.size() - 1), "truncated"},
      {good + "!", "1 bytes after its last tensor"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 352824413\n", "Git LFS pointer"},
      {"<!DOCTYPE html><html></html>", "web page"},
      {"PK\3\4 and so on", "zip archive"},
      {bytes_of<std::uint64_t>({100'000'001}) + "{}", "too large, at 100000001 bytes"},
      {bytes_of<std::uint64_t>({UINT64_MAX}) + "{}", "too large"},
      {safetensors("{\"x\":"), "not valid JSON"},
      {safetensors("{\"\xFF\":{}}"), "not valid JSON"},
      {safetensors("[]"), "not a JSON object"},
      {with("\"x\":3"), "not an object"},
      {with(R"("x":{"more":)" + std::string(1000, '[')), "nested"},
      {with(R"("__metadata__":{"step":3})"), "must be a string"},
      {with(R"("x":{"shape":[8],"data_offsets":[0,8]})"), "no dtype"},
      {with(R"("x":{"dtype":"F64","data_offsets":[0,8]})"), "no shape"},
      {with(R"("x":{"dtype":"U8","shape":[8],"data_offsets":[8]})"), "two data_offsets"},
      {with(entry("x", "F33", "[2]", 0, 8)), "unknown dtype \"F33\""},
      {with(entry("x", "F32", "[-2]", 0, 8)), "-2 in \"shape\""},
      {with(entry("x", "F32", "[2.0]", 0, 8)), "whole numbers"},
      {with(entry("x", "F32", "[[2]]", 0, 8)), "a list in"},
      {with(entry("x", "F32", "[3]", 0, 8)), "takes 12 bytes"},
      {with(entry("x", "F4", "[17]", 0, 8)), "not whole bytes"},
      {with(entry("x", "F32", "[4294967296,4294967296,0]", 0, 0)), "too large"},
      {with(entry("x", "F32", "[1,1,1,1,1,1,1,1,2]", 0, 8)), "more than 8 dimensions"},
      {with(entry("x", "F32", "[2]", 800, 808)), "outside the file"},
      {with(entry("x", "F32", "[2]", 8, 0)), "wrong order"},
      {with(first + entry("b", "U8", "[5]", 3, 8)), "overlap"},
      {with(first + entry("b", "U8", "[3]", 5, 8)), "gap"},
      {with(first + entry("a", "U8", "[4]", 4, 8)), "listed twice"}};
  for (const auto& [content, cause] : cases)
    check_refused(write_file(folder / "bad.safetensors", content), {"bad.safetensors", cause});
  check_refused(folder / "absent", {"absent", "No such file"});
  check_refused("", {"empty"});
  REQUIRE(mkfifo((folder / "pipe").c_str(), 0600) == 0);
  check_refused(folder / "pipe", {"not a regular file"});
}

TEST_CASE("a wrong request is refused before the buffer changes", "[checkpoint]") {
  const Folder folder;
  const std::string content = one_tensor("transformer.wte", "F32", {2, 3}, bytes_of(counting(6, 1.0F)));
  const Checkpoint checkpoint{write_file(folder / "model.safetensors", content)};
  Floats buffer(6, -1);
  const auto refused = [&](const std::function<void()>& action, const char* cause) {
    check_throws<ArgumentError>(action, {"model.safetensors", cause, "read_test.cpp"});
  };
  refused([&] { checkpoint.load("transformer.wte", tutti::view(buffer, {3, 2})); }, "shape is [3, 2]");
  refused([&] { checkpoint.load("transformer.wte", tutti::shard_of({}, {2, 3}, 0, 2), buffer); },
          "needs [1, 3]");
  refused([&] { checkpoint.load("transformer.wte", tutti::shard_of({}, {4, 3}, 0, 2), buffer); },
          "shape [4, 3]");
  auto outside = tutti::shard_of({}, {2, 3}, 0, 1);
  outside.slices_pairs[0].global_slices[0] = {1, 3};
  refused([&] { checkpoint.load("transformer.wte", outside, buffer); }, "do not fit");
  fs::rename(write_file(folder / "next", content), folder / "model.safetensors");
  refused([&] { checkpoint.load("transformer.wte", buffer); }, "has changed");
  CHECK(buffer == Floats(6, -1));

  const Checkpoint model{nanotron_reference};
  for (const char* name :
       {"decoder.0.attn.o_prj.weight", "o_proj.weight", "model.decoder.0.attn.o_proj.weight"})
    check_throws<ArgumentError>([&] { model.load(name, buffer); },
                                {"nanotron-tp2", name, "nearest is \"decoder.0.attn.o_proj.weight\""});
}

TEST_CASE("Hugging Face folders open, through the links of its cache too", "[checkpoint]") {
  const Folder cache;
  const fs::path folder = cache / "snapshots/main";
  fs::create_directories(folder);
  check_refused(folder, {"snapshots/main", "no .safetensors file"});
  write_file(cache / "blobs/1", one_tensor("a", "F32", {1}, bytes_of<float>({1})));
  write_file(cache / "blobs/2", one_tensor("b", "F32", {1}, bytes_of<float>({2})));
  fs::create_symlink("../../blobs/1", folder / "one.safetensors");
  CHECK(whole_of(Checkpoint{folder}, "a") == Floats{1});
  fs::create_symlink("../../blobs/2", folder / "two.safetensors");
  check_refused(folder, {"2 files"});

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
    check_refused(folder, {"model.safetensors.index.json", cause});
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
                                                     entry("data", "F32", "[2]", 0, 8) + "}",
                                                 bytes_of(counting(2, static_cast<float>(2 * rank)))));
  };
  shard(0, "None,None,None#None,2,None");
  check_refused(folder.path(), {"tp-rank-0-of-2", "\"a.b\" is missing", "2 of the 4"});
  const std::pair<const char*, const char*> cases[] = {
      {"0,2,None#1,3,None", "overlap"},    {"0,2,None#0,2,None", "overlap"},
      {"0,2,None#3,5,None", "do not fit"}, {"0,1,None#2,4,None", "joins a box"},
      {"0,2,None#0,4,2", "a step of 1"},   {"0,2,None", "\"#\" is expected"}};
  for (const auto& [pairs, cause] : cases) {
    shard(1, pairs);
    check_refused(folder.path(), {"tp-rank-1-of-2", cause});
  }
  shard(1, "0,2,None#2,4,None", "(6,)");
  check_refused(folder.path(), {"tp-rank-1-of-2", "[6]", "[4]"});
  shard(1, "0,2,1#2,None,None");
  CHECK(whole_of(Checkpoint{folder.path()}, "a.b") == Floats{0, 1, 2, 3});
  // What a save leaves if it dies between its two renames, on a file system that cannot swap folders.
  fs::rename(folder / "model", folder / ".model.previous");
  CHECK(whole_of(Checkpoint{folder.path()}, "a.b") == Floats{0, 1, 2, 3});
  fs::rename(folder / ".model.previous", folder / "model");
  shard(0, "0,2,None#0,2,None", "(4,)", 3);
  check_refused(folder.path(), {"tp-rank-0-of-3", "overlaps", "another number of ranks"});
}
