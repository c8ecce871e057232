// Threads and forked children that call init read their process's environment, and must not take its place.
#include <future>
#include <thread>

#include <sys/wait.h>

#include "by_hand.hpp"

using namespace support;
using namespace std::chrono_literals;
using tutti::detail::text;

namespace {

/// Joins a world, and returns whether all its ranks have this `mark`, or the error.
std::string outcome_of(const tutti::Options& options, int mark) try {
  const Comm world = start(options);
  return tutti::all_reduce_value(world, mark) == mark * world.size() ? "alike" : "mixed";
} catch (const tutti::Error& error) {
  return error.what();
}

std::future<std::string> on_thread(const tutti::Options& options, int mark) {
  return std::async(std::launch::async, outcome_of, options, mark);
}

/// The child's exit status.
int in_forked_child(const std::function<bool()>& body) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(body() ? 0 : 1);
  int status = -1;
  ::waitpid(child, &status, 0);
  return status;
}

}  // namespace

TEST_CASE("under a launcher, the threads of each process have a world of their own", "[launch]") {
  const ReservedPort port;
  const bool has_port = GENERATE(false, true);
  tutti::on_ranks(2, [&] {
    if (has_port) ::setenv("MASTER_PORT", port.number().c_str(), 1);
    const int process = std::atoi(std::getenv("RANK"));
    // Each process begins with the rank that the launcher gave it.
    std::promise<void> go;
    auto other = std::async(std::launch::async, [&] {
      go.get_future().wait();
      std::this_thread::sleep_for(20ms);
      return outcome_of({.rank = 1 - process, .size = 2}, process);
    });
    go.set_value();
    CHECK(outcome_of({.rank = process, .size = 2}, process) == "alike");
    CHECK(other.get() == "alike");
  });
}

TEST_CASE("a thread can be its process's rank, and one that comes too late for a world of threads is told",
          "[launch]") {
  tutti::on_ranks(2, [] {
    const int process = std::atoi(std::getenv("RANK"));
    CHECK(on_thread({.rank = process, .size = 2}, process).get() == "mixed");
    check_mentions(on_thread({.rank = 1 - process, .size = 2}, process).get(),
                   {"ArgumentError", "tutti::init_all"});
  });
}

TEST_CASE("threads that come one at a time do not take the ranks of other processes", "[launch]") {
  tutti::on_ranks(2, [] {
    const int process = std::atoi(std::getenv("RANK"));
    check_mentions(on_thread({.rank = 1 - process, .size = 2}, process).get(),
                   {"ArgumentError", "gave to another process", "tutti::init_all"});
    check_mentions(outcome_of({.rank = process, .size = 2}, process), {"ArgumentError", "tutti::init_all"});
    // A process may still choose its rank.
    CHECK(outcome_of({.name = "reversed", .rank = 1 - process, .size = 2}, process) == "mixed");
  });
}

TEST_CASE("sets of threads with different names stay apart", "[launch]") {
  const ReservedPort port;
  on_bare_processes(1, [&](int) {
    std::vector<std::future<std::string>> threads;
    for (const auto& [rank, set] : {std::pair{0, 0}, {1, 1}, {1, 0}, {0, 1}}) {
      threads.push_back(on_thread({.name = text({set}), .rank = rank, .size = 2}, set));
      std::this_thread::sleep_for(20ms);
    }
    for (auto& thread : threads) CHECK(thread.get() == "alike");

    auto first = on_thread({.name = "a", .rank = 0, .size = 2, .port = port.at.port}, 0);
    check_mentions(outcome_of({.name = "b", .rank = 1, .size = 2, .port = port.at.port}, 1),
                   {R"(rank 1 of "b" has found rank 0 of "a")", "tutti::init_all"});
    CHECK(outcome_of({.name = "a", .rank = 1, .size = 2, .port = port.at.port}, 0) == "alike");
    CHECK(first.get() == "alike");
  });
}

TEST_CASE("the threads of several processes are told the option that makes them one world", "[launch]") {
  const ReservedPort port;
  tutti::on_ranks(2, [&] {
    const int first = 2 * std::atoi(std::getenv("RANK"));
    auto other = on_thread({.timeout = 200ms, .rank = first + 1, .size = 4}, 1);
    check_mentions(outcome_of({.timeout = 200ms, .rank = first, .size = 4}, 1),
                   {"TimeoutError", "set Options::port"});
    check_mentions(other.get(), {"Error"});
    other = on_thread({.rank = first + 1, .size = 4, .port = port.at.port}, 1);
    CHECK(outcome_of({.rank = first, .size = 4, .port = port.at.port}, 1) == "alike");
    CHECK(other.get() == "alike");
  });
}

TEST_CASE("a forked child cannot take its parent's rank", "[launch]") {
  const ReservedPort port;
  tutti::on_ranks(2, [&] {
    const int rank = std::atoi(std::getenv("RANK"));
    const auto child_gets = [](const tutti::Options& options, const char* outcome) {
      return in_forked_child([&] { return outcome_of(options, 2).find(outcome) != std::string::npos; }) == 0;
    };
    CHECK(outcome_of({}, 1) == "alike");
    if (rank == 1) CHECK(child_gets({.timeout = 200ms}, "rank 0 did not answer"));
    CHECK(outcome_of({}, 1) == "alike");
    CHECK(child_gets({}, "alike"));

    CHECK(outcome_of({.port = port.at.port}, 1) == "alike");
    CHECK(child_gets({.port = port.at.port}, "was forked from rank"));
  });
}
