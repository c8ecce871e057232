// Eight ranks under a real mpirun, on the machines of support/two_machines.sh. Ranks of one machine must not
// talk over TCP, and a broadcast must cross the network once.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <fstream>
#include <string>
#include <vector>

#include <tutti/mpi.hpp>

#include "require.hpp"
#include "tcp_connections.hpp"

namespace {

using support::require;

std::size_t bytes_received_by_this_machine() {
  std::size_t bytes = 0;
  require(static_cast<bool>(std::ifstream{"/sys/class/net/eth0/statistics/rx_bytes"} >> bytes));
  return bytes;
}

}  // namespace

int main() try {
  const auto world = tutti::init<tutti::Mpi>();
  require(world.size() == 8);
  constexpr std::size_t count = 2'000'000;
  std::vector<int> values(count, world.rank());
  tutti::all_reduce(world, values);
  require(std::ranges::count(values, 28) == count);

  const std::size_t before = bytes_received_by_this_machine();
  tutti::barrier(world);
  std::ranges::fill(values, world.rank());
  tutti::broadcast(world, values, 3);
  require(std::ranges::count(values, 3) == count);
  tutti::barrier(world);
  require(bytes_received_by_this_machine() - before < count * sizeof(int) * 5 / 4);

  // Every pair of ranks has exchanged messages. The launcher's connection is on loopback.
  const std::vector<support::TcpConnection> connections = support::tcp_connections();
  require(std::ranges::count_if(connections, [](const auto& one) { return one.own != one.peer; }) >= 4);
  for (const auto& [own, peer] : connections) require(own != peer || own == "127.0.0.1");
  tutti::barrier(world);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
