// What a call does to CUDA and NCCL, which only the double can tell.
#include <cstdlib>

#include "faults/faults.hpp"
#include "support/double/control.hpp"

using namespace support;

TEST_CASE("a call on a stream neither allocates nor waits, and a group is one launch") {
  on_world(2, [](Comm& world) {
    const Stream stream;
    const auto on_stream = world.on(stream.get());
    auto values = upload(world, std::vector(64, 1));
    auto out = tutti::allocate<int>(world, 128);
    const auto step = [&] {
      tutti::all_reduce(on_stream, values);
      tutti::all_gather(on_stream, tutti::view(values, {8, 8}), out, tutti::Dim{1});
      tutti::barrier(on_stream);
      tutti::all_reduce(on_stream.async(), values).wait();
      static_cast<void>(tutti::MemoryBuffer<Backend>::instance().get("scratch", {100}));
    };
    step();

    doubled::Hold hold{stream.get()};  // a call that waited for its stream would never return
    const doubled::Counters before = doubled::counters();
    const doubled::Live live = doubled::live();
    step();
    CHECK(doubled::counters().allocations == before.allocations);
    CHECK(doubled::counters().host_syncs == before.host_syncs);
    CHECK(doubled::live() == live);

    const std::size_t launches = doubled::counters().group_launches;
    {
      tutti::Group group{on_stream};
      for (std::size_t at = 0; at < 64; at += 2) tutti::all_reduce(group, values.subview(at, 2));
      CHECK(doubled::counters().group_launches == launches);
    }
    CHECK(doubled::counters().group_launches == launches + 1);
    hold.release();
    stream.synchronize();
    CHECK(download(world, values) == std::vector(64, 32));
  });
}

TEST_CASE("options reach NCCL and CUDA, and everything is given back") {
  tutti::on_ranks(2, [] {
    {
      const Comm world =
          start({.device = 5 - std::atoi(std::getenv("RANK")), .stream_priority = -2, .max_ctas = 4});
      CHECK(world.device() == 5 - world.rank());
      CHECK((doubled::last_config()->maxCTAs == 4 && doubled::stream_priorities().back() == -2));
      const Comm child = world.split(0, 0, {.max_ctas = 8});
      CHECK((doubled::last_config()->maxCTAs == 8 && doubled::stream_priorities().back() == -2));
      auto values = tutti::allocate_symmetric<int>(child, 10);
      tutti::all_reduce(child.async(), values).wait();
    }
    CHECK(faults::eventually([] { return doubled::live() == doubled::Live{}; }));
  });
}

TEST_CASE("the pool is keyed by device") {
  on_world(1, [](Comm& /*world*/) {
    auto& pool = tutti::MemoryBuffer<Backend>::instance();
    const auto on_first = pool.get("scratch", {10});
    REQUIRE(cudaSetDevice(3) == cudaSuccess);
    const auto on_other = pool.get("scratch", {10});
    cudaPointerAttributes where{};
    REQUIRE(cudaPointerGetAttributes(&where, on_other.data()) == cudaSuccess);
    CHECK((where.device == 3 && on_other.data() != on_first.data()));
  });
}

TEST_CASE("ranks that give different max_ctas all use the least") {
  tutti::on_ranks(3, [] {
    const std::size_t rank = tutti::detail::to_size(tutti::detail::JobConfig{{}}.rank);
    const std::optional<int> for_world[] = {8, 4, std::nullopt};
    const std::optional<int> for_child[] = {std::nullopt, 3, 2};
    Comm world = start({.max_ctas = for_world[rank]});
    CHECK(doubled::last_config()->maxCTAs == 4);
    Comm child = world.split(0, 0, {.max_ctas = for_child[rank]});
    CHECK(doubled::last_config()->maxCTAs == 2);
    faults::check_works(child, {0, 1, 2});
  });
}

TEST_CASE("what the machine cannot do is a clear error") {
  const auto with = [](const char* variable, const char* value, const std::function<void()>& body) {
    tutti::on_ranks(1, [&] {
      setenv(variable, value, 1);
      body();
    });
  };
  with("TUTTI_DOUBLE_SM", "80", [] {
    const Comm world = start();
    auto values = tutti::allocate<tutti::float8_e4m3>(world, 4);
    check_throws<tutti::ArgumentError>([&] { tutti::all_reduce(world, values); },
                                       {"float8_e4m3", "capability 8"});
    tutti::broadcast(world, values, 0);
    check_throws<tutti::BackendError>(
        [&] { static_cast<void>(tutti::allocate<char>(world, 1LL << 60)); },
        {"1152921504606846976 bytes", "cudaErrorMemoryAllocation", "in allocate at costs_test.cpp:"});
  });
  with("TUTTI_DOUBLE_NCCL_VERSION", "21705",
       [] { check_throws<tutti::BackendError>([] { start(); }, {"has loaded 2.17.5"}); });
  with("TUTTI_DOUBLE_DEVICES", "2", [] {
    check_throws<tutti::ArgumentError>([] { start({.device = 2}); },
                                       {"Options::device is 2", "2 CUDA devices"});
  });
}

TEST_CASE("a pooled block stays held when only another stream has waited for its call") {
  on_world(1, [](Comm& world) {
    const Stream other;
    const auto scratch = [] { return tutti::MemoryBuffer<Backend>::instance().get<int>("grads", {4}); };
    const auto first = scratch();
    const tutti::Work work = tutti::all_reduce(world.async(), first);
    work.wait(other.get());
    CHECK(scratch().data() != first.data());
    work.wait();
    CHECK(scratch().data() == first.data());
  });
}
