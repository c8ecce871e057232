// Broadcasts of objects and of tensor dictionaries, and the readers of what they send.
#include <array>
#include <fstream>
#include <string>
#include <tuple>

#include <sys/resource.h>

#include <tutti/objects/manifest_codec.hpp>

#include "faults/faults.hpp"
#include "support/targets.hpp"

using namespace support;
using namespace std::string_literals;
using tutti::ArgumentError;
using tutti::MismatchError;
using tutti::Shape;

namespace {

using Dict = tutti::TensorDict<Backend>;
using Strings = std::vector<std::string>;

struct Sampling {
  double temperature = 0;
  int top_k = 0;
  bool operator==(const Sampling&) const = default;
};

static_assert(tutti::Serializable<std::vector<std::pair<std::string, Sampling>>>);
static_assert(!tutti::Serializable<const char*> && !tutti::Serializable<std::string_view> &&
              !tutti::Serializable<std::vector<int*>> && !tutti::Serializable<Array<int>>);

/// The other ranks start with `stale`.
template <tutti::Serializable T>
void check_arrives(const Comm& comm, const T& sent, const T& stale = {}) {
  const int root = comm.size() / 2;
  T value = comm.rank() == root ? sent : stale;
  tutti::broadcast_object(comm, value, root);
  CHECK(bool{value == sent});
}

Dict one_value() {
  Dict dict;
  dict.set_value("old", 1);
  return dict;
}

#ifdef __SANITIZE_ADDRESS__
constexpr bool survives_no_memory = false;
#elif defined(__has_feature)
constexpr bool survives_no_memory = !__has_feature(address_sanitizer);
#else
constexpr bool survives_no_memory = true;
#endif

/// Runs `action` as under a `ulimit -v` that leaves 32 MiB.
void with_little_memory(const std::function<void()>& action) {
  rlim_t pages = 0;
  std::ifstream{"/proc/self/statm"} >> pages;
  rlimit before{};
  REQUIRE(getrlimit(RLIMIT_AS, &before) == 0);
  const rlimit tight{pages * static_cast<rlim_t>(getpagesize()) + (32 << 20), before.rlim_max};
  REQUIRE(setrlimit(RLIMIT_AS, &tight) == 0);
  action();
  REQUIRE(setrlimit(RLIMIT_AS, &before) == 0);
}

}  // namespace

TEST_CASE("objects of every kind arrive from the root", "[objects]") {
  for (const int ranks : ranks_to_test({1, 2, 3, 4, 8})) {
    on_world(ranks, [](Comm& comm) {
      check_arrives(comm, "nul \0, \"quote\" and é"s);
      check_arrives(comm, ""s, "stale"s);
      check_arrives(comm, Sampling{0.7, 40});
      check_arrives(comm, counting(3 * slot_bytes / sizeof(int) + 1, 5), {1, 2});
      check_arrives(comm,
                    std::vector<std::pair<std::string, std::vector<bool>>>{{"a", {true, false}}, {"", {}}});

      Strings prompts(rank_of(comm), "stale");
      if (comm.rank() == 0) prompts = {"one", "", "three"};
      tutti::broadcast_objects(comm, prompts, 0);
      CHECK(prompts == Strings{"one", "", "three"});

      std::string model;
      Sampling sampling;
      if (comm.rank() == 0) std::tie(model, sampling) = std::tuple{"small", Sampling{0.5, 8}};
      tutti::broadcast_objects(comm, std::tie(model, sampling), 0);
      CHECK(model == "small");
      CHECK(bool{sampling == Sampling{0.5, 8}});
    });
  }
}

TEST_CASE("an object may be larger than the stack", "[objects]") {
  on_world(2, [](Comm& comm) {
    using Table = std::array<char, 12 << 20>;
    std::vector<std::pair<std::string, Table>> tables(1);
    Table& table = tables[0].second;
    if (comm.rank() == 0) table.back() = 'a';
    tutti::broadcast_object(comm, table, 0);
    CHECK(table.back() == 'a');
    if (comm.rank() == 0) table.back() = 'b';
    tutti::broadcast_objects(comm, tables, 0);
    CHECK(tables[0].second.back() == 'b');
  });
}

TEST_CASE("a dictionary arrives with the shapes and dtypes that only the root knows", "[objects]") {
  for (const int ranks : ranks_to_test({1, 2, 3, 4, 8})) {
    on_world(ranks, [](Comm& comm) {
      const int root = comm.size() - 1;
      const Ints many = counting(slot_bytes / sizeof(int) + 7, 3);
      const auto large = upload(comm, many);
      auto tokens = upload(comm, comm.rank() == root ? counting(6, 1) : Ints(6));
      tutti::TensorDict<Backend> batch;
      if (comm.rank() == root) {
        batch.set_tensor("tokens", tutti::view(tokens, {2, 3}));
        batch.set_value("step", 41);
      }
      tutti::broadcast_tensor_dict(comm, batch, root);
      const auto received = batch.tensor<int>("tokens");
      const int step = batch.value<int>("step");
      CHECK(received.shape() == Shape{2, 3});
      check_same(download(comm, received), counting(6, 1));
      CHECK(step == 41);

      // Another root passes on what it has received, and more.
      if (comm.rank() == 0) {
        batch.set_tensor("tokens", tutti::view(received, {3, 2}));
        batch.set_tensor("large", large);
        batch.set_tensor("none", tutti::allocate<tutti::bfloat16>(comm, {4, 0}));
        batch.set_tensor("plain", upload(comm, std::vector{Sampling{0.5, 2}}));
        batch.set_tensor("scalar", tutti::view(large.subview(2, 1), Shape{}));  // it overlaps "large"
        batch.set_value("a\"\n\0"s, "text");
        CHECK(batch.erase("step"));
      }
      tutti::broadcast_tensor_dict(comm, batch, 0);
      CHECK(batch.names() == Strings{"a\"\n\0"s, "large", "none", "plain", "scalar", "tokens"});
      CHECK(batch.value<std::string>("a\"\n\0"s) == "text");
      CHECK(!batch.is_tensor("a\"\n\0"s));
      CHECK(batch.shape("tokens") == Shape{3, 2});
      CHECK(batch.shape("none") == Shape{4, 0});
      CHECK(batch.shape("scalar").empty());
      CHECK(batch.dtype("none") == tutti::DType::bfloat16);
      check_same(download(comm, batch.tensor<int>("tokens")), counting(6, 1));
      check_same(download(comm, batch.tensor<const int>("large")), many);
      check_same(download(comm, batch.tensor<const int>("scalar")), {5});
      CHECK(bool{download(comm, batch.tensor<Sampling>("plain")) == std::vector{Sampling{0.5, 2}}});

      if (comm.rank() == root) batch = {};
      tutti::broadcast_tensor_dict(comm, batch, root);
      CHECK(batch.empty());
    });
  }
}

TEST_CASE("a root is a rank of the communicator, and the tensors keep to its stream", "[objects]") {
  on_world(4, [](Comm& world) {
    const auto pair = world.new_group({2, 3});
    if (!pair) return;
    const Stream stream;
    const auto produced = upload(*pair, Ints{world.rank()});
    auto tensor = unwritten(*pair, 1);
    Dict dict;
    dict.set_tensor("who", tensor);
    check_throws<ArgumentError>([&] { tutti::broadcast_tensor_dict(*pair, dict, 2); }, {"root 2", "0 to 1"});
    stream.delay();
    tutti::copy(pair->on(stream.get()), produced, tensor);
    tutti::broadcast_tensor_dict(pair->on(stream.get()), dict, 0);
    stream.synchronize();
    check_same(download(*pair, dict.tensor<int>("who")), {2});
  });
}

TEST_CASE("if the root's input is bad, every rank gets the error and keeps what it had", "[objects]") {
  for (const int ranks : ranks_to_test({1, 3})) {
    on_world(ranks, [](Comm& comm) {
      const bool is_root = comm.rank() == 0;
      std::string words(is_root ? tutti::max_object_bytes : 4, 'x');
      check_throws<ArgumentError>([&] { tutti::broadcast_object(comm, words, 0); },
                                  {"string takes 67108872 bytes", "limit is 67108864", "objects_test.cpp"});
      check_throws<ArgumentError>([&] { tutti::broadcast_object(comm, words, -1); }, {"root -1"});
      CHECK((is_root || words == "xxxx"));

      const auto refused = [&](const std::function<void(Dict&)>& spoil,
                               std::initializer_list<std::string_view> parts) {
        Dict dict = one_value();
        if (is_root) spoil(dict);
        check_throws<ArgumentError>([&] { tutti::broadcast_tensor_dict(comm, dict, 0); }, parts);
        CHECK((is_root || dict.names() == Strings{"old"}));
      };
      auto ints = unwritten(comm, 6);
      const auto with = [](StridedTensor tensor) {
        return [=](Dict& dict) { dict.set_tensor("w", tensor); };
      };
      constexpr std::size_t vast = std::size_t{1} << 39;
      refused(with({ints.data(), 6, {3, 2}, {1, 3}}), {"\"w\"", "transposed"});
      refused(with({ints.data(), 6, {2, 4}, {4, 1}}), {"\"w\"", "[2, 4]", "6 elements"});
      refused(with({ints.data(), 6, {-6}, {1}}), {"\"w\"", "negative"});
      refused(with({nullptr, 6, {6}, {1}}), {"\"w\"", "null"});
      refused(with({ints.data(), vast, {vast}, {1}}), {"\"w\"", "limit of 1099511627776"});
      refused([&](Dict& dict) { dict.set_value("w", words); }, {"limit is 67108864"});
      refused(
          [](Dict& dict) {
            while (dict.size() <= tutti::max_dict_entries) dict.set_value(std::to_string(dict.size()), 0);
          },
          {"65537 entries", "limit is 65536"});
      check_arrives(comm, "still usable"s);
    });
  }
}

TEST_CASE("ranks that expect another type or root all get a MismatchError", "[objects][faults]") {
  const int ranks = GENERATE_RANKS(3);
  on_world(ranks, [](Comm& world) {
    std::string words = "four";
    Ints numbers{1};
    check_throws<MismatchError>(
        [&] {
          world.rank() == 2 ? tutti::broadcast_object(world, numbers, 0)
                            : tutti::broadcast_object(world, words, 0);
        },
        {"rank 0: string", "rank 2: vector<int32>"});
  });
  on_world(ranks, [](Comm& world) {
    std::string words = "four";
    check_throws<MismatchError>([&] { tutti::broadcast_object(world, words, world.rank() % 2); },
                                {"rank 0: string with root 0", "rank 1: string with root 1"});
  });
}

TEST_CASE("structs of one size match if their members do, whatever their names", "[objects][faults]") {
  struct Renamed {
    double heat;
    std::array<int, 1> best;
  };
  struct Swapped {
    int top_k;
    double temperature;
  };
  on_world(2, [](Comm& world) {
    Sampling sent{0.5, 8};
    const auto receive = [&](tutti::Serializable auto& into) {
      world.rank() == 0 ? tutti::broadcast_object(world, sent, 0) : tutti::broadcast_object(world, into, 0);
    };
    Renamed renamed{};
    receive(renamed);
    CHECK((world.rank() == 0 || (renamed.heat == 0.5 && renamed.best[0] == 8)));
    Swapped swapped{};
    check_throws<MismatchError>([&] { receive(swapped); }, {"{float64, int32}", "{int32, float64}"});
  });
}

TEST_CASE("a rank without memory gets a BackendError that names the call, and its peers do not go on",
          "[objects][faults]") {
  SKIP_UNLESS(survives_no_memory, "a sanitizer ends the process when memory runs out");
  const std::string call = GENERATE("broadcast_object", "broadcast_tensor_dict", "all_gather");
  const faults::Gate gate;
  on_world(2, [&](Comm& comm) {
    const int poor = call == "broadcast_tensor_dict" ? 1 : 0;  // a receiver, or the root
    const bool is_poor = comm.rank() == poor;
    std::string words(comm.rank() == 0 ? tutti::max_object_bytes - 100 : 0, 'x');
    Dict dict;
    if (poor == 1) dict.set_value("words", words);
    auto ints = unwritten(comm, 1);
    // The failure must not reach a rank that is still preparing.
    gate.meet(2);
    const auto make_call = [&] {
      if (call == "broadcast_object") tutti::broadcast_object(comm, words, 0);
      if (call == "broadcast_tensor_dict") tutti::broadcast_tensor_dict(comm, dict, 0);
      if (call == "all_gather")
        static_cast<void>(
            tutti::all_gather(comm, std::span{ints.data(), std::size_t{1} << (is_poor ? 45 : 0)}));
      tutti::barrier(comm);
    };
    if (!is_poor)
      return check_throws<tutti::PeerError>(make_call, {"rank " + std::to_string(poor), "memory"});
    with_little_memory([&] {
      if (poor == 0)
        check_throws<tutti::BackendError>([&] { dict.set_value("words", words); }, {"TensorDict", "memory"});
      check_throws<tutti::BackendError>(make_call, {call, "memory", "objects_test.cpp"});
    });
  });
}

TEST_CASE("a dictionary keeps a pooled block alive, and an object waits for the call that writes it",
          "[objects]") {
  on_world(2, [](Comm& comm) {
    auto& pool = tutti::MemoryBuffer<Backend>::instance();
    Dict dict;
    dict.set_tensor("grad", pool.get<int>("grad", {1000}));
    tutti::copy(comm, counting(1000, comm.rank()), dict.tensor<int>("grad"));
    static_cast<void>(pool.get<int>("grad", {100'000}));
    const auto reused = unwritten(comm, 1000);  // it would take the memory of a freed block
    tutti::broadcast_tensor_dict(comm, dict, 0);
    check_same(download(comm, dict.tensor<int>("grad")), counting(1000, 0));

    if (!on_host) return;  // no call on Nccl writes an object
    const Comm other = comm.split(0, 0);
    Ints sums{1, 2};
    if (comm.rank() == 1) usleep(50'000);
    const tutti::Work work = tutti::all_reduce(other.async(), tutti::view(sums.data(), 2));
    tutti::broadcast_object(comm, sums, 0);
    CHECK(sums == Ints{2, 4});
  });
}

TEST_CASE("a dictionary's entry is read only as what it is", "[objects]") {
  const tutti::View<const int> lent{nullptr, 0};
  Dict dict = one_value();
  dict.set_tensor("lent", lent);
  const auto reading = [&](const char* name) { return [=] { static_cast<void>(dict.tensor<int>(name)); }; };
  check_throws<ArgumentError>(reading("new\n"), {"\"new\\u000a\" is not among", "objects_test.cpp"});
  check_throws<ArgumentError>(reading("old"), {"\"old\" holds int32, not a tensor"});
  check_throws<ArgumentError>(reading("lent"), {"lent as const"});
  check_throws<ArgumentError>([&] { static_cast<void>(dict.tensor<Sampling>("lent")); },
                              {"int32, not of 16 bytes"});
  check_throws<ArgumentError>([&] { static_cast<void>(dict.value<int>("lent")); }, {"is a tensor"});
  check_throws<ArgumentError>([&] { static_cast<void>(dict.value<std::string>("old")); },
                              {"int32, not string"});
}

TEST_CASE("received bytes that are cut short, padded or false are refused", "[objects]") {
  using namespace tutti::detail;
  const std::string bytes = encode<Strings>(Strings{"ab", "c"});
  Strings strings;
  CHECK(decode(bytes, strings));
  for (std::size_t size = 0; size < bytes.size(); ++size) CHECK(!decode(bytes.substr(0, size), strings));
  CHECK(!decode(bytes + "x", strings));
  CHECK(!decode(std::string(16, '\xFF'), strings));

  const auto accepts = [](const std::vector<ManifestEntry>& entries) {
    std::string manifest;
    ObjectWriter writer{&manifest};
    writer.put_length(entries.size());
    for (const ManifestEntry& entry : entries) write_entry(writer, entry);
    std::vector<ManifestEntry> read;
    return read_manifest(manifest, read);
  };
  const Shape most{tutti::max_dict_tensor_bytes};
  CHECK(accepts({{.name = "a", .shape = most}, {.name = "b"}}));
  CHECK(!accepts({{.name = "a", .shape = most}, {.name = "b", .shape = 1}}));
  CHECK(!accepts({{.name = "a"}, {.name = "a"}}));
  CHECK(!accepts({{.dtype = static_cast<tutti::DType>(200)}}));
  CHECK(!accepts({{.dtype = tutti::DType::float32, .element_bytes = 6}}));
  CHECK(!accepts({{.element_bytes = 0}}));
  CHECK(!accepts({{.shape = {0, -1}}}));
  CHECK(!accepts({{.shape = {INT64_MAX, INT64_MAX}}}));
}
