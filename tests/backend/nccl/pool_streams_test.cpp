// Pooled memory that was requested with no stream, in calls on two.
#include "fixtures.hpp"

using namespace faults;
using namespace support;

namespace {

enum class Use { call, group, asynchronous, copy };

auto request() { return tutti::MemoryBuffer<Backend>::instance().get<int>("scratch", 4); }

void enqueue(Use how, const Comm& world, const Stream& stream, const Array<int>& in, std::span<int> out) {
  const auto target = world.on(stream.get());
  if (how == Use::call) tutti::all_reduce(target, in, out);
  if (how == Use::asynchronous) tutti::all_reduce(target.async(), in, out).wait();
  if (how == Use::copy) tutti::copy(target, in, out);
  if (how != Use::group) return;
  tutti::Group group{target};
  tutti::all_reduce(group, in, out);
}

}  // namespace

TEST_CASE("two requests for one name are refused on two streams at once") {
  const Use how = GENERATE(Use::call, Use::group, Use::asynchronous, Use::copy);
  const bool requests_both_first = GENERATE(false, true);
  CAPTURE(how, requests_both_first);
  const Gate released;
  const Gate checked;
  const Gate released_again;
  on_world(2, [&](Comm& world) {
    const Stream streams[2];
    const auto ones = upload(world, Ints(4, 1));
    const auto fives = upload(world, Ints(4, 5));
    connect(world);
    const auto first = request();
    auto second = requests_both_first ? request() : first;
    const int factor = how == Use::copy ? 1 : 2;
    const auto wait = [](void* gate) { static_cast<const Gate*>(gate)->await(2); };
    REQUIRE(cudaLaunchHostFunc(streams[0].get(), wait, const_cast<Gate*>(&released)) == cudaSuccess);
    enqueue(how, world, streams[0], ones, {first.data(), 4});
    if (!requests_both_first) second = request();
    check_throws<tutti::ArgumentError>([&] { enqueue(how, world, streams[1], fives, {second.data(), 4}); },
                                       {"\"scratch\"", "another stream", "get(comm.on(stream)"});
    released.arrive();
    world.synchronize();
    check_same(download(world, first), Ints(4, factor));

    hold_until(released_again, streams[1].get());
    enqueue(how, world, streams[1], fives, {second.data(), 4});
    check_throws<tutti::ArgumentError>([&] { enqueue(how, world, streams[0], ones, {first.data(), 4}); },
                                       {"another stream"});
    checked.meet(2);
    released_again.arrive();
    world.synchronize();
    check_same(download(world, second), Ints(4, 5 * factor));
  });
}

TEST_CASE("one stream reuses a name at once, and one request may pass between streams") {
  const Use how = GENERATE(Use::call, Use::group, Use::asynchronous, Use::copy);
  CAPTURE(how);
  const Gate released;
  on_world(2, [&](Comm& world) {
    const Stream streams[2];
    const auto ones = upload(world, Ints(4, 1));
    connect(world);
    const std::span first{request().data(), 4};
    const auto wait = [](void* gate) { static_cast<const Gate*>(gate)->await(2); };
    REQUIRE(cudaLaunchHostFunc(streams[0].get(), wait, const_cast<Gate*>(&released)) == cudaSuccess);
    enqueue(how, world, streams[0], ones, first);
    const auto second = request();
    CHECK(second.data() == first.data());
    enqueue(how, world, streams[0], ones, {second.data(), 4});

    const auto event = tutti::detail::nccl::make_event();
    tutti::detail::nccl::order_streams(streams[0].get(), event, streams[1].get());
    tutti::all_reduce(world.on(streams[1].get()), second);
    released.arrive();
    world.synchronize();
    check_same(download(world, second), Ints(4, how == Use::copy ? 2 : 4));
  });
}

TEST_CASE("the null stream and the default stream are one stream to the pool") {
  const Gate released;
  on_world(1, [&](Comm& world) {
    const auto ones = upload(world, Ints(4, 1));
    hold_until(released, cudaStreamLegacy);
    tutti::all_reduce(world, ones, request());
    tutti::all_reduce(world.on(nullptr), ones, request());
    released.arrive();
    check_same(download(world, request()), Ints(4, 1));
  });
}
