// FastPath on the double, whose streams run the kernel on host threads.
#include <cstdlib>

#include "faults/faults.hpp"
#include "scenarios.hpp"
#include "support/double/control.hpp"

TEST_CASE("a FastPath runs calls on processes, and gives everything back") {
  const bool one_gpu = GENERATE(true, false);
  tutti::on_ranks(one_gpu ? 2 : 3, [&] {
    if (one_gpu) setenv("TUTTI_DOUBLE_DEVICES", "1", 1);
    scenarios::test_processes();
    CHECK(faults::eventually([] { return doubled::live() == doubled::Live{}; }));
  });
}

TEST_CASE("a FastPath runs calls on threads") { tutti::on_ranks(1, scenarios::test_threads); }

TEST_CASE("a FastPath reports mismatches and missing ranks") { tutti::on_ranks(2, scenarios::test_failures); }

TEST_CASE("a FastPath on a failed communicator gives its memory back", "[faults]") {
  const bool peer_dies = GENERATE(false, true);
  const faults::Gate ready;
  const auto body = [&] {
    {
      const support::Comm world = support::start(faults::with_long_timeout());
      const tutti::FastPath fast{world};
      REQUIRE(fast.enabled());
      auto values = support::upload(world, std::vector(4, 1.F));
      tutti::all_reduce(fast, values);
      world.synchronize();
      ready.meet(3);
      if (world.rank() == 2 && peer_dies) std::raise(SIGKILL);
      if (world.rank() == 2) world.abort("enough");
      support::check_throws<tutti::PeerError>([&] {
        tutti::all_reduce(fast, values);
        world.synchronize();
      });
    }
    CHECK(faults::eventually([] { return doubled::live() == doubled::Live{}; }));
  };
  tutti::on_ranks(3, body, {.casualties = peer_dies ? std::vector{2} : std::vector<int>{}});
}

TEST_CASE("a FastPath's call waits for the last one, on another stream too") {
  support::on_world(2, [](support::Comm& world) {
    const tutti::FastPath fast{world};
    REQUIRE(fast.enabled());
    auto values = support::upload(world, std::vector(4, 1.F));
    auto sums = support::upload(world, std::vector(4, 0.F));
    const support::Stream first;
    const support::Stream second;
    first.delay();
    tutti::all_reduce(fast.on(first.get()), values);
    tutti::all_reduce(fast.on(second.get()), values, sums);
    world.synchronize();
    CHECK(support::download(world, sums) == std::vector(4, 4.F));
  });
}

TEST_CASE("a FastPath runs its kernel for the calls that suit it, and NCCL for the others") {
  support::on_world(2, [](support::Comm& world) {
    const tutti::FastPath fast{world};
    REQUIRE(fast.enabled());
    auto part = support::upload(world, std::vector(4, 1.F));
    auto whole = support::upload(world, std::vector(8, 1.F));
    const std::vector list{tutti::view(part), tutti::view(whole)};

    const std::size_t before = doubled::counters().nccl_calls;
    tutti::all_reduce(fast, part);
    tutti::all_gather(fast, part, whole);
    tutti::reduce_scatter(fast, whole, part);
    tutti::all_reduce_coalesced(fast, list);
    CHECK(doubled::counters().nccl_calls == before);

    tutti::all_reduce(fast, part, tutti::max);
    tutti::all_reduce_coalesced(fast, list, tutti::max);
    tutti::broadcast(fast, part, 0);
    {
      tutti::Group group{fast};
      tutti::all_reduce(group, part);
    }
    CHECK(doubled::counters().nccl_calls == before + 5);
    CHECK(support::download(world, part) == std::vector(4, 16.F));
    CHECK(support::download(world, whole) == std::vector(8, 4.F));
  });
}

TEST_CASE("a FastPath that one rank cannot use sends all ranks' calls to NCCL") {
  const auto with = [](const char* variable, const char* value, const std::string& reason) {
    tutti::on_ranks(3, [&] {
      if (std::atoi(std::getenv("RANK")) == 0) setenv(variable, value, 1);
      const support::Comm world = tutti::init<tutti::Nccl>();
      const tutti::FastPath fast{world};
      CHECK(fast.why_disabled() == reason);
      auto values = support::upload(world, std::vector(4, 1.F));
      tutti::all_reduce(fast, values);
      CHECK(support::download(world, values) == std::vector(4, 3.F));
    });
  };
  with("TUTTI_DOUBLE_DEVICES", "1", "ranks 0 and 1 are not known to be joined by NVLink");
  with("NCCL_P2P_DISABLE", "1", "ranks 0 and 1 are kept from each other's memory by NCCL_P2P_DISABLE");
}
