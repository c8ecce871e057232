#include <algorithm>
#include <atomic>
#include <span>
#include <thread>

#include "support/suite.hpp"

using namespace support;
using Pool = tutti::MemoryBuffer<Backend>;

static_assert(std::same_as<tutti::ElementOf<decltype(Pool::instance().get("", {}))>, tutti::bfloat16>);

TEST_CASE("the pool reuses memory by name and dtype, and grows") {
  on_world(1, [](Comm& world) {
    Pool& pool = Pool::instance();
    const auto first = pool.get<float>("logits", {4, 100});
    CHECK(first.shape() == tutti::Shape{4, 100});
    CHECK(pool.get<float>("logits", {20, 20}).data() == first.data());
    CHECK(pool.get<float>("logits", {3}).data() == first.data());
    CHECK(pool.get<float>("other", {3}).data() != first.data());
    CHECK(static_cast<void*>(pool.get<int>("logits", {3}).data()) != first.data());
    CHECK(pool.get<float>("nothing", {0, 5}).empty());
    CHECK(pool.bytes() == 1600 + 12 + 12);

    tutti::copy(world, counting(400, 0.0F), first);
    const auto grown = pool.get<float>("logits", {1000});
    tutti::copy(world, std::vector<float>(1000), grown);
    CHECK(pool.get<float>("logits", {4, 100}).data() == grown.data());
    CHECK(pool.bytes() == 4000 + 12 + 12);

    pool.release("logits");
    const std::vector<tutti::PoolEntry> left = pool.entries();
    REQUIRE(left.size() == 1);
    CHECK((left[0].name == "other" && left[0].dtype == tutti::DType::float32 && left[0].bytes == 12));
    pool.release();
    CHECK(pool.bytes() == 0);
    CHECK(download(world, first) == counting(400, 0.0F));

    check_throws<tutti::ArgumentError>([&] { static_cast<void>(pool.get("bad", {2, -1})); },
                                       {"[2, -1]", "negative"});
    check_throws<tutti::ArgumentError>([&] { static_cast<void>(pool.get("bad", {1LL << 40, 1LL << 40})); },
                                       {"2^63"});
    check_throws<tutti::ArgumentError>([&] { static_cast<void>(pool.get<double>("bad", {1LL << 62})); },
                                       {"too large"});
  });
}

TEST_CASE("the pool does not hand out a block that a call still uses") {
  on_world(2, [](Comm& world) {
    Pool& pool = Pool::instance();
    const auto filled = [&](std::size_t count, int value) {
      auto scratch = pool.get<int>("grads", count);
      tutti::copy(world, std::vector(count, value), scratch);
      return scratch;
    };
    const auto first = filled(100, 1);
    tutti::Work work = tutti::all_reduce(world.async(), std::span{first.data() + 50, 50});
    const auto second = filled(100, 5);
    CHECK(second.data() != first.data());
    auto result = tutti::allocate<int>(world, 200);
    {
      tutti::Group group{world};
      tutti::all_reduce(group, filled(200, 7), result);  // nothing but the call keeps this block
      filled(200, -1);
      filled(1000, -1);
    }
    work.wait();
    CHECK(download(world, first.subview(49, 2)) == std::vector{1, 2});
    CHECK(download(world, result) == std::vector(200, 14));
    CHECK(pool.get<int>("grads", 100).data() == first.data());
  });
}

TEST_CASE("a view or a registration of a temporary request keeps its block alive") {
  on_world(1, [](Comm& world) {
    Pool& pool = Pool::instance();
    const auto is_alive = [](const int* data) {
      const std::span element{data, 1};
      return tutti::detail::keep_alive(tutti::detail::region_of(element)) != nullptr;
    };
    const int* addresses[4]{};
    {
      const auto shaped = tutti::view(pool.get<int>("shaped", 6), {2, 3});
      const auto whole = tutti::view(pool.get<int>("whole", 6));
      const auto part = pool.get<int>("part", 6).subview(2, 3);
      const std::span registered{pool.get<int>("registered", 6).data(), 6};
      const tutti::Registration registration = tutti::register_buffer(world, registered);
      CHECK((shaped.shape() == tutti::Shape{2, 3} && whole.size() == 6 && part.size() == 3));
      std::ranges::copy(std::vector{shaped.data(), whole.data(), part.data(), registered.data()}, addresses);
      static_cast<void>(pool.get<int>("shaped", 1000));
      pool.release();
      CHECK(std::ranges::all_of(addresses, is_alive));
    }
    CHECK(std::ranges::none_of(addresses, is_alive));
  });
}

TEST_CASE("a target's pooled memory is its rank's, on all of its communicators") {
  on_world(2, [](Comm& world) {
    Pool& pool = Pool::instance();
    const Comm reversed = world.split(0, -world.rank());
    const auto first = pool.get<int>(world, "logits", {4, 100});
    CHECK(first.shape() == tutti::Shape{4, 100});
    CHECK(pool.get<int>(world.on(Backend::default_stream()), "logits", 3).data() == first.data());
    CHECK(pool.get<int>(reversed, "logits", 400).data() == first.data());
    CHECK(pool.get<int>(world, "other", 3).data() != first.data());
    CHECK(pool.get(world, "nothing", 0).empty());
    CHECK(pool.entries().at(0).device == world.device());
    CHECK(!pool.entries().at(0).symmetric);

    tutti::copy(world, std::vector(400, 1), first);
    const tutti::Work work = tutti::all_reduce(world.async(), first);
    CHECK(pool.get<int>(world, "logits", 400).data() != first.data());
    work.synchronize();
    CHECK(download(world, first) == std::vector(400, 2));
    static_cast<void>(pool.get<int>(world, "logits", 1000));
    CHECK(pool.bytes() == 4000 + 12);
    pool.release("logits");
    CHECK(pool.bytes() == 12);
  });
}

TEST_CASE("one name on two streams has two blocks") {
  on_world(2, [](Comm& world) {
    const Comm comms[] = {world.split(0), world.split(0)};
    const Stream streams[2];
    const Array<int> inputs[] = {upload(world, std::vector(1000, 1)), upload(world, std::vector(1000, 50))};
    tutti::Scratch<int, Backend::memory> sums[2];
    const auto reduce = [&](std::size_t lane) {
      const auto target = comms[lane].on(streams[lane].get());
      sums[lane] = Pool::instance().get<int>(target, "sums", 1000);
      tutti::all_reduce(target, inputs[lane], sums[lane]);
    };
    reduce(0);
    on_host ? std::thread{reduce, 1}.join() : reduce(1);  // the host's stream is the calling thread
    for (const Comm& comm : comms) comm.synchronize();
    CHECK(download(world, sums[0]) == std::vector(1000, 2));
    CHECK(download(world, sums[1]) == std::vector(1000, 100));
  });
}

#ifdef SUITE_ON_NCCL
TEST_CASE("each thread's cudaStreamPerThread has its own pooled memory, and the legacy stream has one") {
  on_world(1, [](Comm& world) {
    for (const cudaStream_t stream : {cudaStreamPerThread, cudaStreamLegacy}) {
      const auto address = [&] { return Pool::instance().get<int>(world.on(stream), "sums", 8).data(); };
      const int* own = address();
      const int* other = nullptr;
      std::thread{[&] { other = address(); }}.join();
      CHECK(address() == own);
      CHECK((other == own) == (stream == cudaStreamLegacy));
    }
  });
}

TEST_CASE("graphs that are captured on one stream have their own pooled memory") {
  on_world(1, [](Comm& world) {
    Pool& pool = Pool::instance();
    const Stream captured;
    const auto target = world.on(captured.get());
    const Array<int> inputs[] = {upload(world, std::vector(8, 1)), upload(world, std::vector(8, 2))};
    const auto eager = pool.get<int>(target, "sums", 8);
    tutti::copy(world, std::vector(8, -1), eager);
    std::span<int> written[2];
    cudaGraphExec_t replays[2]{};
    for (std::size_t index = 0; index < 2; ++index) {
      cudaGraph_t graph = nullptr;
      REQUIRE(cudaStreamBeginCapture(captured.get(), cudaStreamCaptureModeGlobal) == cudaSuccess);
      written[index] = {pool.get<int>(target, "sums", 8).data(), 8};
      CHECK(pool.get<int>(target, "sums", 4).data() == written[index].data());
      tutti::copy(target, inputs[index], written[index]);
      static_cast<void>(pool.get<int>(target, "sums", 100));  // the graph still needs the smaller block
      REQUIRE(cudaStreamEndCapture(captured.get(), &graph) == cudaSuccess);
      REQUIRE(cudaGraphInstantiateWithFlags(&replays[index], graph, 0) == cudaSuccess);
      REQUIRE(cudaGraphDestroy(graph) == cudaSuccess);
    }
    const Stream streams[2];
    for (std::size_t index = 0; index < 2; ++index)
      REQUIRE(cudaGraphLaunch(replays[index], streams[index].get()) == cudaSuccess);
    for (const Stream& stream : streams) stream.synchronize();
    CHECK(download(world, written[0]) == std::vector(8, 1));
    CHECK(download(world, written[1]) == std::vector(8, 2));
    CHECK(download(world, eager) == std::vector(8, -1));
    CHECK(pool.bytes() == 32 + 2 * (32 + 400));
    for (const cudaGraphExec_t replay : replays) REQUIRE(cudaGraphExecDestroy(replay) == cudaSuccess);
  });
}
#endif

TEST_CASE("the pool is safe across threads") {
  on_world(1, [](Comm& /*world*/) {
    std::vector<std::thread> threads;
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([thread] {
        for (int size = 1; size <= 100; ++size) {
          static_cast<void>(Pool::instance().get<char>("thread " + std::to_string(thread), size));
          static_cast<void>(Pool::instance().get<char>("shared", size));
          Pool::instance().release("shared");
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    CHECK(Pool::instance().bytes() == 400);
  });
}

TEST_CASE("symmetric memory is reduced like any other, and comes from the pool too") {
  on_world(GENERATE_RANKS(1, 2, 3, 8), [](Comm& world) {
    const int ranks = world.size();
    auto in = tutti::allocate_symmetric<int>(world, 200'000);
    const auto out = Pool::instance().get_symmetric<int>(world, "out", {200'000});
    CHECK(Pool::instance().get_symmetric<int>(world, "out", {5}).data() == out.data());
    for (const std::size_t count : {1023U, 1024U, 199'001U}) {
      std::vector<int> sums = counting(count, 0);
      for (int& sum : sums) sum = sum * ranks + ranks * (ranks - 1) / 2;
      const auto own = in.subview(3, count);
      tutti::copy(world, counting(count, world.rank()), own);
      tutti::all_reduce(world, own, out.subview(0, count));
      CHECK((download(world, out.subview(0, count)) == sums));
      tutti::all_reduce(world, own);
      CHECK((download(world, own) == sums));
    }
    CHECK(tutti::allocate_symmetric<int>(world, 0).empty());
    if (ranks == 1) return;
    check_throws<tutti::MismatchError>(
        [&] { static_cast<void>(tutti::allocate_symmetric<int>(world, 1 + world.rank())); },
        {"4 bytes", "8 bytes"});
  });
}

TEST_CASE("a shard is copied from the host to the back end's memory, and back") {
  on_world(2, [](Comm& world) {
    const auto info =
        tutti::shard_of({.split_dim = -1, .contiguous_chunks = {2, 3}, .remainder = tutti::Remainder::pad},
                        {2, 5}, world.rank(), 2);
    auto shard = tutti::allocate<int>(world, info.local_shape);
    tutti::extract_shard(world, info, counting(10, 1), shard);
    CHECK(download(world, shard) ==
          (world.rank() == 0 ? std::vector{1, 3, 4, 6, 8, 9} : std::vector{2, 5, 0, 7, 10, 0}));

    auto whole = upload(world, std::vector(10, 0));
    tutti::insert_shard(world, info, shard, whole);
    tutti::all_reduce(world, whole);
    CHECK(download(world, whole) == counting(10, 1));
  });
}

TEST_CASE("a registered buffer works as before") {
  on_world(2, [](Comm& world) {
    auto values = upload(world, std::vector(8, world.rank() + 1));
    const tutti::Registration registered = tutti::register_buffer(world, values);
    tutti::all_reduce(world, values);
    CHECK(download(world, values) == std::vector(8, 3));
    const auto dangling = tutti::view(static_cast<int*>(nullptr), 4);
    check_throws<tutti::ArgumentError>([&] { static_cast<void>(tutti::register_buffer(world, dangling)); },
                                       {"null", "in register_buffer"});
  });
}

TEST_CASE("symmetric blocks do not pile up after their communicators") {
  on_world(2, [](Comm& world) {
    for (int round = 0; round < 3; ++round)
      static_cast<void>(Pool::instance().get_symmetric<int>(world.split(0), "out", {1024}));
    CHECK(Pool::instance().bytes() == 4096);
  });
}
