// Freeing device memory waits for the device, so it must not outlast a communicator's failure or timeout.
#include <memory>

#include "fixtures.hpp"

using namespace faults;
using namespace support;

namespace {

/// Collective. Each makes something whose destructor waits for the device.
const std::function<std::shared_ptr<void>(const Comm&, Array<int>&)> resources[] = {
    [](const Comm& comm, Array<int>& /*spare*/) {
      return std::make_shared<Array<int>>(tutti::allocate<int>(comm, 8));
    },
    [](const Comm& comm, Array<int>& /*spare*/) {
      return std::make_shared<Array<int>>(tutti::allocate_symmetric<int>(comm, 8));
    },
    [](const Comm& comm, Array<int>& spare) {
      return std::make_shared<tutti::Registration>(tutti::register_buffer(comm, spare));
    },
};

}  // namespace

TEST_CASE("memory that is freed behind a mismatch comes back", "[faults]") {
  const int which = GENERATE(0, 1, 2);
  const Gate ready;
  const Gate freed;
  on_network(which == 1 ? Network::sockets : Network::shared_memory, 2, [&](Comm& world) {
    auto values = upload(world, Ints(8, 1));
    auto spare = upload(world, Ints(8, 1));
    connect(world);
    std::shared_ptr<void> resource = resources[which](world, spare);
    ready.meet(2);
    const auto disagree = [&] {
      world.rank() == 0 ? tutti::all_reduce(world, values) : tutti::broadcast(world, values, 0);
      resource = nullptr;
      world.synchronize();
    };
    check_throws<tutti::MismatchError>(disagree, {"all_reduce sum", "broadcast of"});
    freed.meet(2);
  });
}

TEST_CASE("memory that is freed behind a peer that stopped after its call comes back", "[faults]") {
  const auto free_behind = [](int which, bool on_own_stream) {
    const Gate ready;
    const Gate launched;
    const Gate freed;
    const auto body = [&](Comm& world) {
      const Stream own;
      cudaStream_t stream = on_own_stream ? own.get() : cudaStreamLegacy;
      auto values = upload(world, Ints(8, 1));
      auto spare = upload(world, Ints(8, 1));
      connect(world);
      std::shared_ptr<void> resource = resources[which](world, spare);
      ready.meet(2);
      if (world.rank() == 1) {
        hold_until(freed, stream);
        tutti::all_reduce(world.on(stream), values);
        launched.arrive();
        return freed.await(1);
      }
      launched.await(1);
      tutti::all_reduce(world.on(stream), values);
      resource = nullptr;
      check_throws<tutti::TimeoutError>([&] { world.check(); }, {within_short_timeout()});
      freed.arrive();
    };
    on_world(2, body, with_short_timeout());
  };
  concurrently({[&] { free_behind(0, false); }, [&] { free_behind(0, true); }, [&] { free_behind(1, false); },
                [&] { free_behind(2, true); }});
}
