// What tutti does beside a stream capture does not spoil it, and graphs share no scratch memory.
#include <future>
#include <optional>

#include "fixtures.hpp"

using namespace faults;
using namespace support;

TEST_CASE("two graphs that were captured on one stream replay on two") {
  const Gate launched;
  on_world(2, [&](Comm& world) {
    constexpr std::int64_t rows = 1 << 17;
    const Stream streams[2];
    const auto on_first = world.on(streams[0].get());
    const Array<int> inputs[] = {upload(world, Ints(2 * rows, 1)), upload(world, Ints(2 * rows, 10))};
    Array<int> sums[] = {unwritten(world, rows), unwritten(world, rows)};
    Array<int> columns[] = {unwritten(world, 2 * rows), unwritten(world, 2 * rows)};
    // The first call packs its input into scratch memory, and the second unpacks its output from there.
    const auto step = [&](int which) {
      tutti::reduce_scatter(on_first, tutti::view(inputs[which], {rows, 2}), sums[which], tutti::Dim{1});
      tutti::all_gather(on_first, tutti::view(sums[which], {rows, 1}), columns[which], tutti::Dim{1});
    };
    step(1);
    world.synchronize();
    const CapturedGraph graphs[] = {{streams[0].get(), [&] { step(0); }},
                                    {streams[0].get(), [&] { step(1); }}};
    if (world.rank() == 1) {  // Both of rank 0's graphs have then packed before either reduces.
      launched.await(1);
      std::this_thread::sleep_for(300ms);
    }
    for (int which = 0; which < 2; ++which) graphs[which].launch(streams[which].get());
    launched.arrive();
    world.synchronize();
    check_holds(world, columns[0], Ints(2 * rows, 2));
    check_holds(world, columns[1], Ints(2 * rows, 20));
  });
}

TEST_CASE("a graph keeps the pooled blocks of its calls alive when the pool grows or is released") {
  enum class Use { call, group, asynchronous, copy };
  const Use how = GENERATE(Use::call, Use::group, Use::asynchronous, Use::copy);
  const bool with_target = GENERATE(false, true);
  CAPTURE(how, with_target);
  on_world(2, [&](Comm& world) {
    auto& pool = tutti::MemoryBuffer<Backend>::instance();
    const Stream stream;
    const auto target = world.on(stream.get());
    const auto request = [&](int count) {
      return with_target ? pool.get<int>(target, "sums", count) : pool.get<int>("sums", count);
    };
    const auto ones = upload(world, Ints(4, 1));
    connect(world);
    const std::span sums{request(4).data(), 4};
    const std::weak_ptr block = tutti::detail::keep_alive(tutti::detail::region_of(sums));
    {
      const CapturedGraph graph{stream.get(), [&] {
                                  if (how == Use::call) tutti::all_reduce(target, ones, sums);
                                  if (how == Use::asynchronous)
                                    tutti::all_reduce(target.async(), ones, sums).wait();
                                  if (how == Use::copy) tutti::copy(target, ones, sums);
                                  if (how != Use::group) return;
                                  tutti::Group group{target};
                                  tutti::all_reduce(group, ones, sums);
                                }};
      CHECK(request(1000).data() != sums.data());
      pool.release();
      REQUIRE_FALSE(block.expired());
      graph.launch(stream.get());
      stream.synchronize();
      check_same(download(world, sums), Ints(4, how == Use::copy ? 1 : 2));
    }
    CHECK(faults::eventually([&] {
      static_cast<void>(tutti::allocate<int>(world, 1));
      return block.expired();
    }));
  });
}

TEST_CASE("a capture may begin as soon as a communicator has been dropped") {
  const Gate idle;
  on_network(GENERATE(Network::shared_memory, Network::loopback), 2, [&](Comm& world) {
    const Stream stream;
    auto values = upload(world, Ints(4, 1));
    connect(world);
    {
      const Comm child = world.split(0);
      connect(child);
      idle.meet(2);
    }
    const CapturedGraph graph{stream.get(), [&] {
                                std::this_thread::sleep_for(1s);
                                tutti::all_reduce(world.on(stream.get()), values);
                              }};
    graph.launch(stream.get());
    world.synchronize();
    check_holds(world, values, Ints(4, 2));
  });
}

TEST_CASE("a capture is not spoiled when the other ranks drop a communicator later") {
  const Gate idle;
  const Gate capturing;
  const Gate dropped;
  on_network(GENERATE(Network::shared_memory, Network::loopback, Network::hosts_of_two), 3, [&](Comm& world) {
    const Stream stream;
    auto cleared = upload(world, Ints(4, 1));
    std::optional<Comm> child = world.split(0);
    connect(*child);
    idle.meet(3);
    if (world.rank() != 0) {
      capturing.await(1);
      child.reset();
      dropped.arrive();
    } else {
      child.reset();  // NCCL's destroy would go on until rank 1 drops its own
      const CapturedGraph graph{
          stream.get(), [&] {
            capturing.arrive();
            dropped.await(2);
            std::this_thread::sleep_for(1s);
            REQUIRE(cudaMemsetAsync(cleared.data(), 0, 4 * sizeof(int), stream.get()) == cudaSuccess);
          }};
      graph.launch(stream.get());
      stream.synchronize();
      check_holds(world, cleared, Ints(4, 0));
    }
    Comm next = world.split(0);
    check_works(next, {0, 1, 2});
  });
}

TEST_CASE("a communicator of one machine may end during a capture", "[faults]") {
  SKIP_UNLESS(count_devices() > 1, "ranks that share a GPU use the network, where NCCL's proxy thread does");
  const bool aborts = GENERATE(false, true);
  const Gate idle;
  const Gate capturing;
  on_world(2, [&](Comm& world) {
    const Stream stream;
    auto values = upload(world, Ints(4, 1));
    std::optional<Comm> child = world.split(0);
    connect(*child);
    connect(world);
    idle.meet(2);
    // NCCL's destroy waits for the peers, so rank 0's goes on until rank 1 drops its own.
    if (world.rank() == 0 && !aborts) child.reset();
    const CapturedGraph graph{stream.get(), [&] {
                                capturing.meet(2);
                                if (world.rank() == 1 && aborts) child->abort("enough");
                                if (world.rank() == 1) child.reset();
                                std::this_thread::sleep_for(1s);
                                tutti::all_reduce(world.on(stream.get()), values);
                              }};
    graph.launch(stream.get());
    world.synchronize();
    check_holds(world, values, Ints(4, 2));
  });
}

TEST_CASE("blocking calls do not spoil another thread's capture") {
  on_world(2, [](Comm& world) {
    const Stream captured;
    const Stream other;
    auto values = upload(world, Ints(4, 1));
    auto cleared = upload(world, Ints(4, 1));
    connect(world);
    const auto beside = [&] {
      tutti::all_reduce(world.on(other.get()), values);
      world.synchronize();
      tutti::all_reduce(world.on(other.get()).async(), values).synchronize();
      tutti::barrier(world);
      return tutti::all_reduce_value(world, download(world, values)[0]);
    };
    const CapturedGraph graph{
        captured.get(), [&] {
          CHECK(std::async(std::launch::async, beside).get() == 8);
          REQUIRE(cudaMemsetAsync(cleared.data(), 0, 4 * sizeof(int), captured.get()) == cudaSuccess);
        }};
    graph.launch(captured.get());
    captured.synchronize();
    check_holds(world, cleared, Ints(4, 0));
  });
}

TEST_CASE("calls on host data do not spoil another thread's capture of a blocking stream") {
  on_world(2, [](Comm& world) {
    cudaStream_t stream = nullptr;
    REQUIRE(cudaStreamCreate(&stream) == cudaSuccess);
    auto cleared = upload(world, Ints(4, 1));
    connect(world);
    const auto beside = [&] {
      world.synchronize();
      tutti::barrier(world);
      return tutti::all_reduce_value(world, 1);
    };
    const CapturedGraph graph{
        stream, [&] {
          CHECK(std::async(std::launch::async, beside).get() == 2);
          REQUIRE(cudaMemsetAsync(cleared.data(), 0, 4 * sizeof(int), stream) == cudaSuccess);
        }};
    graph.launch(stream);
    check_holds(world, cleared, Ints(4, 0));
    REQUIRE(cudaStreamDestroy(stream) == cudaSuccess);
  });
}

TEST_CASE("freeing arrays and registrations does not spoil a capture") {
  on_world(2, [](Comm& world) {
    const Stream stream;
    auto cleared = upload(world, Ints(4, 1));
    auto plain = unwritten(world, 4);
    auto symmetric = tutti::allocate_symmetric<int>(world, 4);
    tutti::Registration registered = tutti::register_buffer(world, plain);
    const CapturedGraph graph{
        stream.get(), [&] {
          registered = {};
          plain = {};
          symmetric = {};
          REQUIRE(cudaMemsetAsync(cleared.data(), 0, 4 * sizeof(int), stream.get()) == cudaSuccess);
        }};
    graph.launch(stream.get());
    stream.synchronize();
    check_holds(world, cleared, Ints(4, 0));
  });
}
