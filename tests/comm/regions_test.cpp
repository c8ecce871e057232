// The sets of addresses behind groups and unwaited calls, against plain loops, and what they cost.
#include <array>
#include <optional>
#include <random>
#include <set>
#include <string>

#include "growth.hpp"
#include "support/suite.hpp"

using namespace support;
using tutti::detail::Region;

namespace {

struct ListedLaunch final : tutti::detail::UnwaitedLaunch {
  using UnwaitedLaunch::list;
  using UnwaitedLaunch::unlist;
  void precede(const tutti::detail::Waiter& /*waiter*/, bool /*reads_result*/) override {}
  void on_last_release() noexcept override {}

  std::optional<Region> read, written;  // what the table should have
};

}  // namespace

TEST_CASE("a RegionSet has the addresses that were added, in any order") {
  std::mt19937 random{1};
  std::vector<std::byte> memory(60'000);
  tutti::detail::RegionSet set;
  for (int round = 0; round < 2; ++round, set.clear()) {
    std::vector<char> added(memory.size());
    for (int step = 0; step < 6000; ++step) {
      const std::size_t bytes = random() % (step % 200 == 0 ? 400 : 8);
      const std::size_t first = random() % (memory.size() - bytes);
      const std::span flags{added.data() + first, bytes};
      if (set.touches({&memory[first], bytes}) != (std::ranges::count(flags, 1) != 0)) FAIL("step " << step);
      set.add({&memory[first], bytes});
      std::ranges::fill(flags, 1);
    }
  }
  CHECK(!set.touches({memory.data(), memory.size()}));
}

TEST_CASE("a call conflicts with the unwaited launches that write what it uses, or read what it writes") {
  using tutti::detail::UnwaitedLaunch;
  std::mt19937 random{2};
  std::vector<std::byte> memory(4096);
  const auto any_region = [&] {
    const std::size_t bytes = 1 + random() % (1U << random() % 9);
    return Region{&memory[random() % (memory.size() - bytes)], bytes};
  };
  const auto meets = [](const std::optional<Region>& own, const Region& other) {
    return own && own->overlaps(other);
  };
  std::array<ListedLaunch, 40> launches;
  for (int step = 0; step < 3000; ++step) {
    ListedLaunch& next = launches[random() % launches.size()];
    next.unlist();
    next.read = next.written = std::nullopt;
    const Region read = any_region();
    const Region written = any_region();
    std::set<std::pair<const UnwaitedLaunch*, bool>> expected, found;
    for (ListedLaunch& other : launches) {
      if (meets(other.written, read)) expected.emplace(&other, true);
      if (meets(other.written, read) || meets(other.written, written) || meets(other.read, written))
        expected.emplace(&other, false);
      for (std::optional<Region>* own : {&other.read, &other.written}) {
        if (*own && written.contains(**own)) own->reset();  // the new launch stands for it
      }
    }
    for (const auto& [launch, reads_result] : UnwaitedLaunch::conflicts_with({read, written})) {
      found.emplace(launch.get(), false);
      found.emplace(launch.get(), reads_result);
    }
    if (found != expected) FAIL("step " << step);
    next.list({read, written}, &next);
    next.written = written;
    if (!written.contains(read)) next.read = read;
  }
  for (ListedLaunch& launch : launches) launch.unlist();
  CHECK(!UnwaitedLaunch::any());
}

TEST_CASE("groups, unwaited calls and the pool cost about the same for each item at any size") {
  on_world(1, [](Comm& world) {
    auto& pool = tutti::MemoryBuffer<Backend>::instance();
    std::vector<int> values(100'000);
    const auto at = [&](std::size_t index) { return std::span{&values[index], 1}; };
    CHECK(growth_of(100'000, [&](std::size_t count) {
            tutti::Group group{world};
            while (count != 0) tutti::all_reduce(group, at(--count));
          }) < nearly_linear);
    CHECK(growth_of(10'000, [&](std::size_t count) {
            tutti::Group group{world};
            while (count-- != 0) tutti::broadcast(group, pool.get<int>("held", 1), 0);
          }) < nearly_linear);
    CHECK(growth_of(10'000, [&](std::size_t count) {
            for (std::size_t name = 0; name < count; ++name)
              static_cast<void>(pool.get<int>(std::to_string(name), 1));
            for (std::size_t name = 0; name < count; ++name) pool.release(std::to_string(name));
          }) < nearly_linear);
    CHECK(growth_of(10'000, [&](std::size_t count) {
            std::vector<tutti::Work> works;
            while (count-- != 0) works.push_back(tutti::all_reduce(world.async(), at(count % 2 * count)));
          }) < nearly_linear);
  });
}
