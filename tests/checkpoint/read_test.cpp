// Reading files: the ordinary, the odd and the broken.
#include <algorithm>
#include <cfenv>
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
  const auto packed = [&](const char* dtype, int dim, int size, std::size_t bytes) {
    std::vector<std::byte> part(bytes);
    Checkpoint{folder / dtype}.load("x", tutti::shard_of({.split_dim = dim}, {2, 4}, 1, size), part);
    return bytes_of(part);
  };
  CHECK(packed("F4", 0, 2, 2) == "\3\4");
  CHECK(packed("F4", 1, 2, 2) == "\2\4");
  CHECK(packed("F6_E2M3", 0, 2, 3) == "\4\5\6");
  check_throws<ArgumentError>([&] { packed("F4", 1, 4, 1); }, {"less than a byte"});
  check_throws<ArgumentError>([&] { packed("F6_E2M3", 1, 2, 3); }, {"less than a byte"});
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

TEST_CASE("a value outside the buffer's range is refused", "[checkpoint]") {
  const Folder folder;
  const auto stored = [&](const char* dtype, const std::string& value) {
    return Checkpoint{write_file(folder / "f", one_tensor("x", dtype, {1}, value))};
  };
  const auto refused = [&]<tutti::Reducible T>(T, const char* dtype, const std::string& value,
                                               const char* shown) {
    // The zeros before it fill more than a block of a conversion.
    const Checkpoint checkpoint{write_file(
        folder / "f", one_tensor("x", dtype, {2001}, std::string(2000 * value.size(), '\0') + value))};
    std::vector<T> buffer(2001, T{1.0F});
    const std::string before = bytes_of(buffer);
    check_throws<ArgumentError>([&] { checkpoint.load("x", buffer); }, {"\"x\"", shown, "outside the range"});
    CHECK(bool{bytes_of(buffer) == before});
  };
  const auto f32 = [](float value) { return bytes_of<float>({value}); };
  refused(tutti::float16{}, "BF16", bytes_of<std::uint16_t>({0x4800}), "131072");
  refused(tutti::float16{}, "F32", f32(-65520), "-65520");
  refused(tutti::float16{}, "F8_E8M0", "\x8F", "65536");
  refused(tutti::bfloat16{}, "F32", f32(3.4e38F), "e+38");
  refused(float{}, "F64", bytes_of<double>({1e300}), "1e+300");
  refused(tutti::float8_e4m3{}, "F32", f32(465), "465");
  refused(tutti::float8_e4m3{}, "F32", f32(INFINITY), "inf");
  refused(tutti::float8_e5m2{}, "F32", f32(61440), "61440");
  CHECK(whole_of<tutti::float16>(stored("F32", f32(65519)), "x")[0].bits == 0x7BFF);
  CHECK(whole_of<tutti::float16>(stored("F32", f32(-INFINITY)), "x")[0].bits == 0xFC00);
  CHECK(whole_of<tutti::float8_e4m3>(stored("F32", f32(464)), "x")[0].bits == 0x7E);
  CHECK(whole_of<tutti::float8_e5m2>(stored("F32", f32(INFINITY)), "x")[0].bits == 0x7C);
  CHECK(std::isnan(float{whole_of<tutti::float8_e4m3>(stored("F32", f32(NAN)), "x")[0]}));
  CHECK(whole_of<double>(stored("F32", f32(-INFINITY)), "x")[0] == -HUGE_VAL);
  // Through `float` this would be a tie, and round down.
  CHECK(whole_of<tutti::float16>(stored("F64", bytes_of<double>({1 + 0x1p-11 + 0x1p-40})), "x")[0].bits ==
        0x3C01);
}

TEST_CASE("small values load whatever the FPU's mode", "[checkpoint]") {
  const Folder folder;
  const Checkpoint checkpoint{
      write_file(folder / "f", tensors_file({{"half", "F16", {1}, "\x01\x80"},
                                             {"e4m3", "F8_E4M3", {1}, "\x01"},
                                             {"e8m0", "F8_E8M0", {1}, std::string(1, '\0')},
                                             {"brain", "BF16", {1}, "\x01\x80"},
                                             {"double", "F64", {1}, bytes_of<double>({0x1.cp-148})}}))};
  std::fenv_t saved;
  std::fegetenv(&saved);
  std::fesetround(FE_TOWARDZERO);
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);  // as linking with -ffast-math does
#endif
  std::string floats;
  std::string doubles;
  for (const char* name : {"half", "e4m3", "e8m0", "brain", "double"}) {
    floats += bytes_of(whole_of(checkpoint, name));
    doubles += bytes_of(whole_of<double>(checkpoint, name));
  }
  std::fesetenv(&saved);
  CHECK(bool{floats == bytes_of<float>({-0x1p-24F, 0x1p-9F, 0x1p-127F, -0x1p-133F, 0x1p-147F})});
  CHECK(bool{doubles == bytes_of<double>({-0x1p-24, 0x1p-9, 0x1p-127, -0x1p-133, 0x1.cp-148})});
}

TEST_CASE("a weight with a scale loads only as it is stored", "[checkpoint]") {
  const Folder folder;
  const auto beside = [&](const char* scale, float value, const char* dtype = "F8_E4M3",
                          const std::string& two = "\x40") {
    return Checkpoint{write_file(
        folder / "f",
        tensors_file({{"up.weight", dtype, {1}, two}, one_float(scale, value)}, R"({"twin":"up.weight"})"))};
  };
  for (const char* scale :
       {"up.weight_scale_inv", "up.weight_scale", "up.scale_weight", "up.scale", "up.weight._scale"}) {
    const Checkpoint checkpoint = beside(scale, 1.0F / 256);
    for (const char* name : {"up.weight", "twin"})
      check_throws<ArgumentError>([&] { whole_of<tutti::bfloat16>(checkpoint, name); }, {name, scale});
    CHECK(whole_of<tutti::float8_e4m3>(checkpoint, "up.weight")[0].bits == 0x40);
    CHECK(bytes_of(whole_of<std::byte>(checkpoint, "up.weight")) == "\x40");
    CHECK(whole_of<double>(checkpoint, scale)[0] == 1.0 / 256);
  }
  for (const char* other : {"up.input_scale", "down.weight_scale", "up.weight_2_scale"})
    CHECK(whole_of(beside(other, 3), "up.weight") == Floats{2});
  CHECK(whole_of(beside("up.weight_scale", 1), "up.weight") == Floats{2});
  CHECK(whole_of(beside("up.weight_scale", 3, "BF16", {'\0', '\x40'}), "up.weight") == Floats{2});
}

TEST_CASE("odd but valid headers open", "[checkpoint]") {
  const Folder folder;
  const Checkpoint checkpoint{
      write_file(folder / "odd",
                 safetensors(R"({ "b\u00e9\"" : {"data_offsets":[5,9], "new":{"shape":[-1,null]}, "shape":[],
        "dtype":"F32"}, "__metadata__":{"dtype":"any"},)" +
                                 header_entry("empty", "F16", "[3,0]", 5, 5) + "," +
                                 header_entry("", "F32", "[1,1]", 1, 5) + "," +
                                 header_entry("flag", "BOOL", "[1]", 0, 1) + "}     ",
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
  const std::string first = header_entry("a", "U8", "[4]", 0, 4) + ",";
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
      {safetensors(std::string{"{}\0junk", 7}), "null byte"},
      {safetensors("[]"), "not a JSON object"},
      {with("\"x\":3"), "not an object"},
      {with(R"("x":{"more":)" + std::string(1000, '[')), "nested"},
      {with(R"("__metadata__":{"step":3})"), "must be a string"},
      {with(R"("x":{"shape":[8],"data_offsets":[0,8]})"), "no dtype"},
      {with(R"("x":{"dtype":"F64","data_offsets":[0,8]})"), "no shape"},
      {with(R"("x":{"dtype":"U8","shape":[8],"data_offsets":[8]})"), "two data_offsets"},
      {with(header_entry("x", "F33", "[2]", 0, 8)), "unknown dtype \"F33\""},
      {with(header_entry("x", "F32", "[-2]", 0, 8)), "-2 in \"shape\""},
      {with(header_entry("x", "F32", "[2.0]", 0, 8)), "whole numbers"},
      {with(header_entry("x", "F32", "[[2]]", 0, 8)), "a list in"},
      {with(header_entry("x", "F32", "[3]", 0, 8)), "takes 12 bytes"},
      {with(header_entry("x", "F4", "[17]", 0, 8)), "not whole bytes"},
      {with(header_entry("x", "F32", "[4294967296,4294967296,0]", 0, 0)), "too large"},
      {with(header_entry("x", "F32", "[1,1,1,1,1,1,1,1,2]", 0, 8)), "more than 8 dimensions"},
      {with(header_entry("x", "F32", "[2]", 800, 808)), "outside the file"},
      {with(header_entry("x", "F32", "[2]", 8, 0)), "wrong order"},
      {with(first + header_entry("b", "U8", "[5]", 3, 8)), "overlap"},
      {with(first + header_entry("b", "U8", "[3]", 5, 8)), "gap"},
      {with(first + header_entry("a", "U8", "[4]", 4, 8)), "listed twice"}};
  for (const auto& [content, cause] : cases)
    check_does_not_open(write_file(folder / "bad.safetensors", content), {"bad.safetensors", cause});
  check_does_not_open(folder / "absent", {"absent", "No such file"});
  check_does_not_open("", {"empty"});
  REQUIRE(mkfifo((folder / "pipe").c_str(), 0600) == 0);
  check_does_not_open(folder / "pipe", {"not a regular file"});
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
