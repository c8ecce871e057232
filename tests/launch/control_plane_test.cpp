// The connections of Nccl's control plane. key_test.cpp has who may use them.
#include <atomic>
#include <csignal>
#include <set>
#include <thread>

#include <sys/wait.h>

#include <tutti/backend/nccl/watchdog/control_plane.hpp>

#include "fixtures.hpp"

using namespace support;
using namespace tutti::detail;
using Status = nccl::Reply::Status;

namespace {

constexpr nccl::RequestHeader query{7, nccl::Topic::last_calls, 0};

/// Rank 0 asks, and rank 1 answers with what it was sent, unless it is paused.
struct Planes {
  Planes() {
    for (PeerInfo& peer : peers) std::string_view{"127.0.0.1"}.copy(peer.host, sizeof peer.host - 1);
    asker.peers = peers;
    asker.attach(query.communicator, {});
    answerer->attach(query.communicator, [this](const nccl::RequestHeader&, std::string_view body) {
      for (const Deadline deadline{long_timeout}; is_paused && !deadline.passed();) std::this_thread::yield();
      ++handled;
      return std::string{body};
    });
  }

  /// Repeats the call until it is answered.
  std::string echo(std::string_view body) {
    nccl::Reply reply{Status::silent};
    for (const Deadline deadline{long_timeout}; reply.status == Status::silent && !deadline.passed();)
      reply = asker.call(1, query, body);
    return reply.bytes;
  }

  std::atomic<bool> is_paused{false};
  std::atomic<int> handled{0};
  std::vector<PeerInfo> peers{2};
  nccl::ControlPlane asker{true, peers[0]};
  std::optional<nccl::ControlPlane> answerer{std::in_place, true, peers[1]};
};

/// This process's sockets, by names that a new socket does not get again.
std::set<std::string> open_sockets() {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    if (std::error_code closed; entry.is_socket(closed))
      names.insert(std::filesystem::read_symlink(entry, closed));
  }
  return names;
}

}  // namespace

TEST_CASE("Nccl's control plane keeps a connection whose reply is late, and discards that reply",
          "[launch]") {
  Planes planes;
  CHECK(planes.echo("first") == "first");
  const std::set<std::string> sockets = open_sockets();

  planes.is_paused = true;
  CHECK(planes.asker.call(1, query, "late").status == Status::silent);
  planes.is_paused = false;
  CHECK(planes.echo("next") == "next");
  CHECK(open_sockets() == sockets);
}

TEST_CASE("Nccl's control plane connects anew after a long silence", "[launch]") {
  Planes planes;
  CHECK(planes.echo("first") == "first");
  const std::set<std::string> sockets = open_sockets();
  planes.is_paused = true;
  wait_until([&] {
    CHECK(planes.asker.call(1, query, "late").status == Status::silent);
    return open_sockets() != sockets;
  });
  planes.is_paused = false;
  CHECK(planes.echo("next") == "next");
}

TEST_CASE("Nccl's control plane delivers a single request to a rank that owes a reply", "[launch]") {
  Planes planes;
  planes.is_paused = true;
  CHECK(planes.asker.call(1, query, "late").status == Status::silent);
  CHECK(planes.asker.call_once(1, query, "single").status == Status::silent);
  planes.is_paused = false;
  wait_until([&] { return planes.handled == 2; });
  CHECK(planes.echo("next") == "next");
}

TEST_CASE("threads share one connection of Nccl's control plane, and each gets its own replies", "[launch]") {
  Planes planes;
  CHECK(planes.echo("first") == "first");
  const std::set<std::string> sockets = open_sockets();
  std::atomic<int> wrong{0};
  const auto ask = [&](const std::string& name) {
    for (int call = 0; call < 200; ++call) wrong += planes.echo(name) == name ? 0 : 1;
  };
  std::thread other{ask, "other"};
  ask("main");
  other.join();
  CHECK(wrong == 0);
  CHECK(open_sockets() == sockets);
}

TEST_CASE("a forked child does not keep its rank's connections of Nccl's control plane open", "[launch]") {
  Planes planes;
  CHECK(planes.echo("first") == "first");
  int started[2]{};
  REQUIRE(::pipe(started) == 0);
  const Descriptor read_end{started[0]}, write_end{started[1]};
  const pid_t child = ::fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    if (write_end.write("!")) std::this_thread::sleep_for(long_timeout);
    ::_exit(0);
  }
  CHECK(read_end.wait_for(POLLIN, Deadline{long_timeout}));
  planes.answerer.reset();
  CHECK(planes.asker.call(1, query, "").status == Status::gone);
  ::kill(child, SIGKILL);
  ::waitpid(child, nullptr, 0);
}

TEST_CASE("Nccl's control plane leaves a dead rank's port alone once it has refused", "[launch]") {
  std::vector<PeerInfo> peers(2);
  nccl::ControlPlane plane{true, peers[0]};
  const ReservedPort port;
  peers[1].store_port = port.at.port;
  port.at.host.copy(peers[1].host, sizeof peers[1].host - 1);
  plane.peers = peers;
  CHECK(plane.call_once(1, query, "").status == Status::gone);

  const Descriptor listener = listen_at(port.at);
  CHECK(plane.call(1, query, "").status == Status::gone);
  CHECK(!plane.post(1, query, ""));
  plane.call_all(std::vector{1}, query, "");
  CHECK(!listener.wait_for(POLLIN, Deadline{Milliseconds{20}}));
}
