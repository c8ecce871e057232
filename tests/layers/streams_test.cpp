// The layers on Nccl's streams and in graphs.
#include "backend/nccl/fixtures.hpp"
#include "fixtures.hpp"

using namespace support;

TEST_CASE("a graph of the layers replays with new ids", "[layers]") {
  on_world(2, [](Comm& world) {
    const Stream stream;
    const auto tp = world.on(stream.get());
    const tutti::Slice words = tutti::shard_vocabulary(4, world.rank(), 2);
    // Word w is a row of 8 with a 2 in column w.
    Doubles one_hot(16);
    at(one_hot, words.start) = at(one_hot, 8 + words.start + 1) = 2;
    const auto table = matrix<float>(world, one_hot, {2, 8});
    auto routing = tutti::allocate_routing(world, {.tokens = 3, .experts = 4, .capacity = 3});
    auto ids = upload(world, Ids(3)), found = upload(world, Ids(3));
    auto x = blank<float>(world, {3, 8}), residual = blank<float>(world, {3, 8});
    auto rows = blank<float>(world, {routing.rows(), 8}), ones = blank<float>(world, 8),
         losses = blank<float>(world, 3);
    const auto step = [&] {
      tutti::fill(tp, ones, 1);
      tutti::fill(tp, residual, 0);
      tutti::vocab_embedding(tp, table, words, ids, x);
      tutti::route(tp, ids, routing);
      tutti::dispatch(tp, routing, x, rows);
      tutti::scale(tp, rows, 3);
      tutti::combine(tp, routing, rows, ones.subview(0, 3), x);
      tutti::all_reduce_rms_norm(tp, x, residual, ones, x);
      tutti::vocab_argmax(tp, x, {8 * world.rank(), 8 * world.rank() + 8}, found);
      tutti::vocab_cross_entropy(tp, residual, {8 * world.rank(), 8 * world.rank() + 8}, ids, losses);
    };
    step();  // connects the ranks
    world.synchronize();
    const CapturedGraph graph{stream.get(), [&] {
                                step();
                                check_throws<tutti::ArgumentError>(
                                    [&] { static_cast<void>(tutti::route(tp, ids, 4)); },
                                    {"allocate_routing"});
                              }};
    tutti::MemoryBuffer<Backend>::instance().release();
    for (const Ids& next : {Ids{3, 0, 2}, Ids{1, 1, 1}}) {
      tutti::copy(world, next, ids);
      stream.delay();
      graph.launch(stream.get());
      world.synchronize();
      CHECK(download(world, found) == next);
      check_close(world, losses, Doubles(3, std::log(2 * std::exp(12) + 14) - 12), 1e-5);
    }
  });
}

TEST_CASE("an overflow in a replayed graph fails the communicator with no call", "[layers][faults]") {
  on_world(2, [](Comm& world) {
    const Stream stream;
    auto routing = tutti::allocate_routing(world, {.tokens = 2, .experts = 2, .capacity = 1});
    auto ids = upload(world, Ids{0, 1});
    connect(world);
    tutti::route(world, ids, routing);
    world.synchronize();
    const CapturedGraph graph{stream.get(), [&] { tutti::route(world.on(stream.get()), ids, routing); }};
    tutti::copy(world, Ids{0, 1 - world.rank()}, ids);
    graph.launch(stream.get());
    check_fails_soon<tutti::ArgumentError>(world, {"overflow", "kernel of route at streams_test.cpp"});
  });
}

TEST_CASE("a destructor prints an assertion that no call has thrown", "[layers][faults]") {
  tutti::on_ranks(1, [] {
    const std::string printed = stderr_of([] {
      const Comm world = start();
      auto table = blank<float>(world, {2, 2}), out = blank<float>(world, {1, 2});
      auto ids = upload(world, Ids{2});
      tutti::vocab_embedding(world, table, {0, 2}, ids, out);
    });
    check_mentions(printed, {"tutti::ArgumentError", "the id 2"});
  });
}
