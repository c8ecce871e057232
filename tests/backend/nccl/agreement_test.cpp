// The comparison of calls at its limits: a full log, and a tree of several levels.
#include <cstdlib>

#include "faults/faults.hpp"

using namespace faults;
using namespace support;
using tutti::MismatchError;

namespace {

constexpr std::size_t log_capacity = 4096;

/// Runs `body` on ranks that compare their calls over the tree, or through shared memory.
void on_world_with(bool tree, int ranks, const std::function<void(Comm&)>& body) {
  tutti::on_ranks(ranks,
                  [&] {
                    if (tree) setenv("TUTTI_SHM_DISABLE", "1", 1);
                    Comm world = start(with_long_timeout());
                    body(world);
                  },
                  {.deadline = 5min});
}

}  // namespace

TEST_CASE("a mismatch is found after more calls than the log holds", "[faults]") {
  on_world_with(GENERATE(false, true), 2, [](Comm& world) {
    // NCCL drops these calls, so nothing but the log holds a rank back.
    const auto none = tutti::allocate<float>(world, 0);
    auto empty = tutti::allocate<float>(world, 0);
    if (world.rank() == 1) std::this_thread::sleep_for(200ms);
    check_throws<MismatchError>(
        [&] {
          for (std::size_t call = 1; call <= 10 * log_capacity; ++call)
            tutti::all_reduce(world, none, empty,
                              call == 12'345 && world.rank() == 1 ? tutti::max : tutti::sum);
          FAIL("the ranks ran a whole log past the mismatch");
        },
        {"call 12345", "rank 0: all_reduce sum of 0", "rank 1: all_reduce max of 0"});
  });
}

TEST_CASE("a group may have more collectives than the log holds") {
  on_world_with(GENERATE(false, true), 2, [](Comm& world) {
    auto values = upload(world, std::vector(log_capacity + 100, world.rank() + 1));
    {
      tutti::Group group{world};
      for (std::size_t at = 0; at < values.size(); ++at) tutti::all_reduce(group, values.subview(at, 1));
    }
    CHECK(download(world, values) == std::vector(values.size(), 3));
  });
}

TEST_CASE("a group of too many sends is refused, and harms nothing") {
  on_world_with(false, 2, [](Comm& world) {
    const auto value = upload(world, std::vector{1});
    check_throws<tutti::ArgumentError>(
        [&] {
          tutti::Group group{world};
          for (int sends = 0; sends <= 32'768; ++sends) tutti::send(group, value, 1 - world.rank());
        },
        {"at most 32768 sends and receives"});
    check_works(world, {0, 1});
  });
}

TEST_CASE("a pending call of one communicator holds up no wait on another") {
  const Gate done;
  on_world_with(GENERATE(false, true), 2, [&](Comm& world) {
    Comm other = world.split(0);
    auto values = upload(world, std::vector(4, 1));
    tutti::all_reduce(other, values);
    other.synchronize();
    tutti::Work pending;
    if (world.rank() == 0) pending = tutti::all_reduce(other.async(), values);
    CHECK(tutti::all_reduce_value(world, 1) == 2);
    done.meet(2);
    if (world.rank() == 1) pending = tutti::all_reduce(other.async(), values);
    pending.wait();
    CHECK(download(world, values) == std::vector(4, 4));
  });
}
