// The public harness fails when it should, and says which rank did.
#include <cstdio>
#include <stdexcept>

#include "suite.hpp"

using namespace support;

// These are meant to fail, and are hidden from an ordinary run.

TEST_CASE("failing: an assertion", "[.failing]") {
  on_world(3, [](Comm& world) {
    INFO("with some context");
    CHECK(world.rank() != 2);
    tutti::barrier(world);
  });
}

TEST_CASE("failing: an exception", "[.failing]") {
  on_world(3, [](Comm& world) {
    if (world.rank() == 1) throw std::runtime_error{"out of luck"};
    tutti::barrier(world);
  });
}

TEST_CASE("failing: a crash", "[.failing]") {
  on_world(2, [](Comm& world) { world.rank() == 1 ? std::abort() : tutti::barrier(world); });
}

TEST_CASE("failing: an early exit", "[.failing]") {
  on_world(2, [](Comm& world) {
    if (world.rank() == 0) std::_Exit(0);
  });
}

TEST_CASE("failing: a stall", "[.failing]") {
  tutti::on_ranks(1, [] { pause(); }, {.deadline = std::chrono::milliseconds{200}});
}

#ifdef SKIP
TEST_CASE("failing: beside a skip", "[.failing]") {
  on_world(2, [](Comm& world) {
    if (world.rank() == 0) SKIP("not today");
    FAIL("a skip hides no failure");
  });
}

TEST_CASE("skipping: on one rank, while the others wait for it", "[.skipping]") {
  on_world(3, [](Comm& world) {
    if (world.rank() == 1) SKIP("rank 1 has no GPU");
    tutti::barrier(world);
  });
  FAIL("the test went on");
}
#endif

namespace {

/// The report of the hidden tests with this tag, which must fail or not as `fails` says.
std::string report_of(const std::string& tag, bool fails) {
  const std::string command =
      "/proc/" + std::to_string(getpid()) + "/exe " + tag + " --reporter compact 2>&1";
  std::FILE* run = popen(command.c_str(), "r");
  REQUIRE(run != nullptr);
  std::string report(65'536, '\0');
  report.resize(std::fread(report.data(), 1, report.size(), run));
  INFO(report);
  CHECK((pclose(run) != 0) == fails);
  return report;
}

}  // namespace

#ifdef SKIP
TEST_CASE("a SKIP on any rank skips the test") {
  check_mentions(report_of("'[skipping]' --allow-running-no-tests", false), {"skipped", "rank 1 has no GPU"});
}
#endif

TEST_CASE("a failure of any kind on any rank fails the test and names the rank") {
  const std::string report = report_of("'[failing]'", true);
#ifdef SKIP
  check_mentions(report, {"a skip hides no failure"});
#endif
  check_mentions(
      report,
      {"rank 2 of 3 failed: ", "CHECK( world.rank() != 2 )", "with expansion: 2 != 2", "with some context",
       "rank 1 of 3 failed: unexpected exception: out of luck", "rank 1 of 2 was killed by signal 6",
       "rank 0 of 2 exited with status 0 before the end of the test", "rank 0 of 1 was stuck for 200 ms"});
  CHECK(report.find("PeerError") == std::string::npos);
}

TEST_CASE("the gradients are averaged") {
  tutti::on_ranks<tutti::Host>(4, [](tutti::Communicator<tutti::Host>& world) {
    std::vector<float> gradient{static_cast<float>(world.rank())};
    tutti::all_reduce(world, gradient, tutti::avg);
    CHECK(gradient[0] == 1.5F);
  });
}
