// A rank dies as it enters a call of NCCL's in which the others then wait. The double reports an abort
// beneath such a call, and the abort of a split's child before its parent, as violations.
// Also built against NCCL 2.18, whose calls cannot be interrupted.
#include <filesystem>

#include "fixtures.hpp"
#include "support/double/control.hpp"

using namespace faults;
using namespace support;

namespace {

/// A blocking handle that cannot be interrupted is abandoned, with the thread that is in its call.
void check_all_is_released(bool blocking) {
  if (blocking && !tutti::detail::nccl::can_interrupt) return;
  CHECK(eventually([] { return doubled::live() == doubled::Live{}; }));
  CHECK(eventually(
      [] { return std::ranges::distance(std::filesystem::directory_iterator{"/proc/self/task"}) == 1; }));
}

/// The last of three ranks dies in `entry_point`, which `call` reaches.
void survive(const char* entry_point, const std::function<void(Comm&)>& call) {
  const bool blocking = GENERATE(true, false);
  CAPTURE(entry_point, blocking);
  const Gate started;
  const auto body = [&] {
    setenv("NCCL_COMM_BLOCKING", blocking ? "1" : "0", 1);
    {
      Comm world = start(with_long_timeout());
      started.meet(3);
      if (world.rank() == 2) doubled::die_in(entry_point);
      const auto call_and_wait = [&] {
        call(world);
        tutti::barrier(world);
      };
      check_throws<tutti::PeerError>(call_and_wait, {"rank 2"});
      Comm survivors = world.shrink();
      check_works(survivors, {0, 1});
    }
    check_all_is_released(blocking);
  };
  tutti::on_ranks(3, body, {.casualties = {2}});
}

}  // namespace

TEST_CASE("a rank dies in split", "[faults]") {
  survive("ncclCommSplit", [](Comm& world) { static_cast<void>(world.split(0)); });
}

TEST_CASE("a rank dies in init, and the survivors keep no thread", "[faults]") {
  const bool blocking = GENERATE(true, false);
  const int victim = GENERATE(0, 2);
  CAPTURE(blocking, victim);
  const auto body = [&] {
    setenv("NCCL_COMM_BLOCKING", blocking ? "1" : "0", 1);
    if (tutti::detail::JobConfig{{}}.rank == victim) doubled::die_in("ncclCommInitRankConfig");
    check_throws<tutti::PeerError>([] { start(with_long_timeout()); }, {"rank " + std::to_string(victim)});
    check_all_is_released(blocking);
  };
  tutti::on_ranks(3, body, {.casualties = {victim}});
}

TEST_CASE("a rank dies in allocate_symmetric", "[faults]") {
  SKIP_UNLESS(NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0), "windows need NCCL 2.27");
  survive("ncclCommWindowRegister",
          [](Comm& world) { static_cast<void>(tutti::allocate_symmetric<int>(world, 8)); });
}

TEST_CASE("a rank dies at its first collective", "[faults]") {
  survive("ncclAllReduce", [](Comm& world) { static_cast<void>(tutti::all_reduce_value(world, 1)); });
}

TEST_CASE("a rank dies at its first send", "[faults]") {
  survive("ncclSend", [](Comm& world) {
    auto values = upload(world, Ints(2));
    tutti::Group group{world};
    tutti::send(group, values.subview(0, 1), (world.rank() + 1) % 3);
    tutti::recv(group, values.subview(1, 1), (world.rank() + 2) % 3);
  });
}

TEST_CASE("a rank dies at its first send to one peer", "[faults]") {
  survive("ncclSend", [](Comm& world) {
    auto values = upload(world, Ints(1));
    if (world.rank() == 2) tutti::send(world, values, 0);
    if (world.rank() == 0) tutti::recv(world, values, 2);
  });
}

TEST_CASE("a rank dies at its first collective that NCCL makes of sends", "[faults]") {
  const std::string kind = GENERATE("gather", "scatter", "all_to_all", "all_to_all_v");
  CAPTURE(kind);
  const bool is_native = kind == "all_to_all" && NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 3);
  survive(is_native ? "ncclAlltoAll" : "ncclSend", [&](Comm& world) {
    auto in = upload(world, Ints(3));
    auto out = unwritten(world, 3);
    const std::vector<std::size_t> counts(3, 1);
    if (kind == "gather") tutti::gather(world, in.subview(0, 1), out, 0);
    if (kind == "scatter") tutti::scatter(world, in, out.subview(0, 1), 2);
    if (kind == "all_to_all") tutti::all_to_all(world, in, out);
    if (kind == "all_to_all_v") tutti::all_to_all_v(world, in, out, counts, counts);
  });
}
