// Sends between symmetric buffers on Host, of which the sender writes a share.
#include <algorithm>
#include <csignal>
#include <numeric>

#include <sys/mman.h>

#include <tutti/os/shared_memory.hpp>

#include "faults/faults.hpp"

using namespace faults;
using namespace support;

namespace {

constexpr std::size_t sent_count = 200'003;

/// Calls a function when this process first touches the page of an element.
class PageTrap {
 public:
  PageTrap(int& element, std::function<void()> on_touch) : on_touch_{std::move(on_touch)} {
    page_ = reinterpret_cast<std::byte*>(&element) -
            reinterpret_cast<std::uintptr_t>(&element) % tutti::detail::page_size();
    current = this;
    previous_ = std::signal(SIGSEGV, [](int) {
      current->on_touch_();
      ::mprotect(current->page_, 1, PROT_READ | PROT_WRITE);
    });
    REQUIRE(::mprotect(page_, 1, PROT_NONE) == 0);
  }
  PageTrap(const PageTrap&) = delete;
  PageTrap& operator=(const PageTrap&) = delete;
  ~PageTrap() { std::signal(SIGSEGV, previous_); }

 private:
  static inline PageTrap* current = nullptr;

  std::function<void()> on_touch_;
  std::byte* page_;
  void (*previous_)(int);
};

}  // namespace

TEST_CASE("a symmetric send writes only its output, also if a rank has freed the other's window") {
  const int freeing = GENERATE(0, 1);
  on_world(2, [&](Comm& world) {
    const auto check_in = [&](std::span<int> memory) {
      for (std::size_t pass = 0; pass < 10; ++pass) {
        const std::size_t offset = (world.rank() == 0 ? 7 : 128) * pass;
        std::vector<int> expected(memory.size(), -1);
        std::iota(&expected[offset], &expected[offset + sent_count], static_cast<int>(pass));
        std::ranges::fill(memory, -1);
        if (world.rank() == 0) std::ranges::copy(expected, memory.begin());
        const std::span<int> message = memory.subspan(offset, sent_count);
        world.rank() == 0 ? tutti::send(world, message, 1) : tutti::recv(world, message, 0);
        CHECK(std::ranges::equal(memory, expected));
      }
    };
    auto first = tutti::allocate_symmetric<int>(world, sent_count + 1500);
    auto second = tutti::allocate_symmetric<int>(world, first.size());
    check_in(first);
    const std::span<int> in_either = world.rank() == freeing ? first : second;
    check_in(in_either);
    if (world.rank() == freeing) static_cast<void>(decltype(second){std::move(second)});
    check_in(in_either);
  });
}

TEST_CASE("a recv waits for a share that the sender has claimed, or throws and is not written later",
          "[faults]") {
  const bool aborts = GENERATE(false, true);
  const Gate gate;
  const auto body = [&](Comm& world) {
    auto array = tutti::allocate_symmetric<int>(world, sent_count);
    std::ranges::fill(array, world.rank());
    int& in_senders_share = array[sent_count * 3 / 4];
    if (world.rank() == 1) {
      const PageTrap held_up{in_senders_share, [&] { gate.meet(2); }};
      try {
        tutti::send(world, array, 0);
      } catch (const tutti::PeerError&) {
        CHECK(aborts);
      }
      return gate.meet(4);
    }
    const PageTrap lets_sender_claim{array[0], [&] { gate.await(1); }};
    const std::jthread supervisor{[&] {
      eventually([&] { return std::atomic_ref{array[sent_count / 2 - 1]}.load() == 1; });
      aborts ? world.abort("out of patience") : gate.arrive();
    }};
    if (aborts) {
      check_throws<tutti::PeerError>([&] { tutti::recv(world, array, 1); }, {"out of patience"});
      CHECK(in_senders_share == 0);
      std::ranges::fill(array, 7);
      gate.arrive();
    } else {
      tutti::recv(world, array, 1);
      CHECK(in_senders_share == 1);
    }
    gate.meet(4);
    CHECK(static_cast<std::size_t>(std::ranges::count(array, aborts ? 7 : 1)) == array.size());
  };
  on_world(2, body, with_long_timeout(false));
}
