// The sets of addresses behind groups and unwaited calls, against plain loops and at large sizes.
#include <array>
#include <optional>
#include <random>
#include <string>
#include <utility>

#include "support/suite.hpp"

using namespace support;
using tutti::detail::Region;

namespace {

struct ListedLaunch final : tutti::detail::UnwaitedLaunch {
  using UnwaitedLaunch::list;
  using UnwaitedLaunch::unlist;
  void precede(const tutti::detail::Waiter& /*waiter*/, bool reads_result) override {
    is_awaited = true;
    is_read = is_read || reads_result;
  }
  void on_last_release() noexcept override {}

  std::optional<Region> read, written;  // what the table should have
  bool is_awaited = false, is_read = false;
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
    tutti::detail::await_unwaited({read, written}, "a call", {});
    for (ListedLaunch& other : launches) {
      const bool is_read = meets(other.written, read);
      const bool is_awaited = is_read || meets(other.written, written) || meets(other.read, written);
      if (std::exchange(other.is_read, false) != is_read ||
          std::exchange(other.is_awaited, false) != is_awaited)
        FAIL("step " << step);
      for (std::optional<Region>* own : {&other.read, &other.written}) {
        if (*own && written.contains(**own)) own->reset();  // the new launch stands for it
      }
    }
    next.list({read, written}, &next);
    next.written = written;
    if (!written.contains(read)) next.read = read;
  }
  for (ListedLaunch& launch : launches) launch.unlist();
  CHECK(!UnwaitedLaunch::any());
}

TEST_CASE("a copy of rows does not wait for a launch that writes between them") {
  std::array<std::byte, 40> memory{};
  std::array<std::byte, 12> packed{};
  const auto is_in_row = [](std::size_t at) { return at >= 4 && at < 28 && (at - 4) % 10 < 4; };
  for (const tutti::detail::Copy& copy : {tutti::detail::Copy{packed.data(), &memory[4], 4, 3, 4, 10},
                                          tutti::detail::Copy{&memory[4], packed.data(), 4, 3, 10, 4}}) {
    for (std::size_t first = 0; first < 32; ++first) {
      bool meets = false;
      for (std::size_t bytes = 1; bytes <= 8; ++bytes) {
        meets = meets || is_in_row(first + bytes - 1);
        ListedLaunch launch;
        launch.list({.written = {&memory[first], bytes}}, &launch);
        tutti::detail::await_unwaited(footprint_of(copy), "copy", {});
        launch.unlist();
        if (launch.is_awaited != meets) FAIL(bytes << " bytes at " << first);
      }
    }
  }
}

// At these sizes, a step that looks at all earlier items takes minutes, which the harness does not allow.
TEST_CASE("groups, unwaited calls and the pool take very many items") {
  on_world(1, [](Comm& world) {
    constexpr std::size_t count = 128'000;
    auto& pool = tutti::MemoryBuffer<Backend>::instance();
    std::vector<int> values = counting(2 * count, 0);
    const auto at = [&](std::size_t index) { return std::span{&values[index], 1}; };
    std::vector<std::byte> memory(5 * count);
    tutti::detail::RegionSet set;
    for (std::size_t index = memory.size(); index-- != 0;) set.add({&memory[index], 1});
    CHECK(set.touches({memory.data(), 1}));

    tutti::Group group{world};
    for (std::size_t index = count / 8; index-- != 0;) tutti::all_reduce(group, at(index));
    group.launch();

    for (std::size_t index = 0; index < count; ++index) tutti::send(group, at(index), 0);
    for (std::size_t index = 0; index < count; ++index) tutti::recv(group, at(count + index), 0);
    group.launch();
    CHECK(std::ranges::equal(std::span{values}.subspan(count, count), counting(count, 0)));

    for (std::size_t index = 0; index < count / 3; ++index)
      tutti::broadcast(group, pool.get<int>("held", 1), 0);
    CHECK(pool.bytes() == count / 3 * sizeof(int));
    group.launch();
    pool.release("held");

    for (std::size_t name = 0; name < count / 3; ++name)
      static_cast<void>(pool.get<int>(std::to_string(name), 1));
    for (std::size_t name = 0; name < count / 3; ++name) pool.release(std::to_string(name));
    CHECK(pool.bytes() == 0);

    std::vector<tutti::Work> works(count / 8);
    for (std::size_t index = 0; index < works.size(); ++index)
      works[index] = tutti::all_reduce(world.async(), at(index % 2 * index));
  });
}
