// The pool in a process that has several ranks.
#include <array>
#include <atomic>
#include <barrier>
#include <string>
#include <thread>

#include "support/suite.hpp"

namespace {

using HostPool = tutti::MemoryBuffer<tutti::Host>;

}  // namespace

TEST_CASE("threads that are ranks get pooled memory of their own") {
  tutti::on_ranks(1, [] {
    const auto ranks = tutti::init_all<tutti::Host>(2);
    for (const bool with_target : {false, true}) {
      std::barrier filled{2};
      float sums[2]{};
      const auto body = [&](std::size_t rank) {
        HostPool& pool = HostPool::instance();
        const std::span logits{
            (with_target ? pool.get<float>(ranks[rank], "logits", 4) : pool.get<float>("logits", 4)).data(),
            4};
        std::ranges::fill(logits, static_cast<float>(rank + 1));
        filled.arrive_and_wait();
        tutti::all_reduce(ranks[rank], logits);
        sums[rank] = logits[3];
      };
      std::thread other{body, 1};
      body(0);
      other.join();
      CHECK((sums[0] == 3 && sums[1] == 3));
    }

    // A thread reuses the blocks of one that has ended, unless that one's result is still alive.
    HostPool::instance().release();
    tutti::Scratch<float, tutti::Memory::host> results[2];
    for (std::size_t turn = 0; turn < 20; ++turn)
      std::thread{[&] { results[turn % 2] = HostPool::instance().get<float>("logits", 4); }}.join();
    CHECK(results[0].data() != results[1].data());
    CHECK(HostPool::instance().entries().size() < 20);
  });
}

TEST_CASE("a block that two threads got before they became ranks is refused") {
  tutti::on_ranks(1, [] {
    tutti::Scratch<float, tutti::Memory::host> logits[2];
    for (auto& own : logits) std::thread{[&] { own = HostPool::instance().get<float>("logits", 4); }}.join();
    const auto lent = HostPool::instance().get<float>("lent", 4);
    std::ranges::fill(lent, 1.0F);
    std::ranges::fill(logits[0], 1.0F);
    const auto ranks = tutti::init_all<tutti::Host>(2);
    std::string errors[2];
    std::atomic<int> refusals = 0;
    std::array<float, 4> sums[2]{};
    std::barrier summed{2};
    const auto body = [&](std::size_t rank) {
      tutti::all_reduce(ranks[rank], lent, sums[rank]);  // one thread's request, which both may read
      summed.arrive_and_wait();
      try {
        tutti::all_reduce(ranks[rank], logits[rank]);
      } catch (const tutti::Error& error) {
        errors[rank] = error.what();
        refusals += dynamic_cast<const tutti::ArgumentError*>(&error) != nullptr ? 1 : 0;
      }
    };
    std::thread other{body, 1};
    body(0);
    other.join();
    CHECK((sums[0][3] == 2 && sums[1][3] == 2 && refusals == 1));
    for (const std::string& error : errors) support::check_mentions(error, {"get(comm, name, shape)"});
  });
}

TEST_CASE("the threads of one rank share a name, which keeps its block when ranks are added") {
  support::on_world(1, [](support::Comm& world) {
    const support::Comm child = world.split(0);
    const auto own = HostPool::instance().get<float>("table", 4);
    const float* other = nullptr;
    std::thread{[&] { other = HostPool::instance().get<float>("table", 4).data(); }}.join();
    CHECK(other == own.data());
    std::ranges::fill(own, 1.0F);
    tutti::all_reduce(world, own);
    std::thread{[&] { tutti::all_reduce(child, own); }}.join();

    CHECK(HostPool::instance().get<float>("table", 4).data() == own.data());
    const auto more_ranks = tutti::init_all<tutti::Host>(1);
    CHECK(HostPool::instance().get<float>("table", 4).data() == own.data());
  });
}

TEST_CASE("each rank of each world has its own pooled memory, which goes after the world") {
  tutti::on_ranks(1, [] {
    HostPool& pool = HostPool::instance();
    const auto first = tutti::init_all<tutti::Host>(2);
    const auto address = [&](const auto& comm) { return pool.get<float>(comm, "logits", 4).data(); };
    CHECK(address(first[0]) != address(first[1]));
    for (int round = 0; round < 3; ++round) {
      const auto second = tutti::init_all<tutti::Host>(1);
      CHECK(address(second[0]) != address(first[0]));
      CHECK(address(second[0]) == address(second[0].shrink()));
    }
    CHECK(pool.bytes() == 3 * 16);
  });
}
