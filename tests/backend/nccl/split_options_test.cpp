// Options that only some ranks give.
#include "fixtures.hpp"

using namespace faults;
using namespace support;

TEST_CASE("the check that one rank asks for in a split holds on all", "[faults]") {
  const int asking = GENERATE(0, 1);
  const Gate ready;
  const Gate launched;
  const Gate refused;
  on_network(Network::shared_memory, 2, [&](Comm& world) {
    Comm child = world.split(0, 0, world.rank() == asking ? tutti::Options{.check = true} : tutti::Options{});
    auto values = upload(world, Ints(8, 1));
    Ints on_the_host(8);
    check_throws<tutti::ArgumentError>([&] { tutti::all_reduce(child, std::span{on_the_host}); },
                                       {"host memory"});
    check_works(child, {0, 1});
    connect(child);
    ready.meet(2);
    // Only the check compares before the launch, so only with it does the later call itself throw.
    if (world.rank() == asking) {
      tutti::all_reduce(child, values, tutti::max);
      launched.arrive();
    } else {
      launched.await(1);
      check_throws<tutti::MismatchError>([&] { tutti::all_reduce(child, values); });
    }
    refused.meet(2);
  });
}
