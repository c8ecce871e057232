// Threads that each use a communicator of their own.
#include <future>

#include "fixtures.hpp"

using namespace faults;
using namespace support;

TEST_CASE("two threads make blocking calls on two communicators in opposite orders") {
  const std::function<int(const Comm&)> calls[] = {
      [](const Comm& comm) { return tutti::all_reduce_value(comm, 1); },
      [](const Comm& comm) { return comm.split(0).size(); },
      [](const Comm& comm) {
        tutti::barrier(comm);
        return comm.size();
      },
  };
  on_network(GENERATE(Network::shared_memory, Network::sockets), 2, [&](Comm& world) {
    const Comm comms[] = {world.split(0), world.split(0)};
    for (const Comm& comm : comms) connect(comm);
    for (const auto& call : calls) {
      tutti::barrier(world);
      auto first = std::async(std::launch::async, call, std::cref(comms[world.rank()]));
      std::this_thread::sleep_for(200ms);
      const int second = call(comms[1 - world.rank()]);
      CHECK((first.get() == 2 && second == 2));
    }
  });
}
