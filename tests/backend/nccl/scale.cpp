// What the comparison of calls costs a rank as the job grows, with each rank a machine of its own. The linker
// sends `send` and `connect` here, where they are counted; the double's own traffic is in shared memory.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include <sys/mman.h>
#include <sys/socket.h>

#include <tutti/nccl.hpp>

namespace {

std::atomic<long> bytes_sent, largest_send, connections_made;

/// The most of any rank.
struct Cost {
  long sockets;
  long connections;  ///< made after the first steps
  long message_bytes;
  long bytes_per_event;  ///< for each step, and each tick of the watchdog
};

long open_sockets() {
  const std::filesystem::directory_iterator descriptors{"/proc/self/fd"};
  return std::count_if(begin(descriptors), end(descriptors), [](const auto& entry) {
    std::error_code gone;
    return entry.is_socket(gone);
  });
}

tutti::Communicator<tutti::Nccl> start() {
  setenv("NCCL_HOSTID", std::getenv("RANK"), 1);
  return tutti::init<tutti::Nccl>({.device = 0});
}

/// Steps of a training loop, with a pipeline's sends and an exchange with all ranks.
void measure(Cost& most) {
  constexpr int steps = 4;
  const auto world = start();
  const std::vector<int> ones(static_cast<std::size_t>(world.size()), 1);
  auto in = tutti::allocate<int>(world, ones.size());
  auto out = tutti::allocate<int>(world, ones.size());
  const auto step = [&] {
    for (int layer = 0; layer < 4; ++layer) tutti::all_reduce(world, in, tutti::max);
    {
      tutti::Group group{world};
      tutti::send(group, in, (world.rank() + 1) % world.size());
      tutti::recv(group, out, (world.rank() + world.size() - 1) % world.size());
    }
    world.synchronize();
  };
  step();
  step();
  largest_send = 0;
  const long bytes = bytes_sent;
  const long connections = connections_made;
  const auto began = std::chrono::steady_clock::now();
  tutti::all_to_all_v(world, in, out, ones, ones);
  for (int made = 0; made < steps; ++made) step();
  const long ticks = (std::chrono::steady_clock::now() - began) / std::chrono::milliseconds{50};
  const long bytes_per_event = (bytes_sent - bytes) / (steps + ticks);
  std::this_thread::sleep_for(std::chrono::milliseconds{250});  // the longest message is that of a tick
  const Cost own{open_sockets(), connections_made - connections, largest_send, bytes_per_event};
  for (long Cost::* const figure :
       {&Cost::sockets, &Cost::connections, &Cost::message_bytes, &Cost::bytes_per_event})
    most.*figure = tutti::all_reduce_value(world, own.*figure, tutti::max);
}

/// A rank at the bottom of the tree disagrees, and all must learn how.
int find_mismatch() {
  const auto world = start();
  const int odd = world.size() - 3;
  auto values = tutti::allocate<int>(world, 4);
  try {
    tutti::all_reduce(world, values, world.rank() == odd ? tutti::max : tutti::sum);
    world.synchronize();
  } catch (const tutti::MismatchError& error) {
    if (std::string{error.what()}.find("rank " + std::to_string(odd) + ": all_reduce max") !=
        std::string::npos)
      return 0;
    throw;
  }
  return 1;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names
extern "C" {
ssize_t __real_send(int, const void*, std::size_t, int);
int __real_connect(int, const sockaddr*, socklen_t);

ssize_t __wrap_send(int socket, const void* data, std::size_t bytes, int flags) {
  bytes_sent += static_cast<long>(bytes);
  if (static_cast<long>(bytes) > largest_send) largest_send = static_cast<long>(bytes);
  return __real_send(socket, data, bytes, flags);
}

int __wrap_connect(int socket, const sockaddr* address, socklen_t length) {
  connections_made += address->sa_family == AF_UNIX ? 0 : 1;
  return __real_connect(socket, address, length);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

int main() {
  auto& cost = *static_cast<Cost*>(
      mmap(nullptr, sizeof(Cost), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  std::vector<Cost> costs;
  for (const int ranks : {16, 256}) {
    if (tutti::spawn(ranks, [&] { measure(cost); }) != 0) return 1;
    std::printf(
        "%3d ranks: %ld sockets, %ld new connections, messages of %ld bytes, %ld bytes for each step or "
        "tick\n",
        ranks, cost.sockets, cost.connections, cost.message_bytes, cost.bytes_per_event);
    costs.push_back(cost);
  }
  // The logarithm of 256 is twice that of 16. A connection is made anew only after 2 s of silence.
  const Cost& small = costs[0];
  const bool is_logarithmic = cost.sockets <= 2 * small.sockets && cost.connections <= small.sockets &&
                              cost.message_bytes <= 2 * small.message_bytes &&
                              cost.bytes_per_event <= 2 * small.bytes_per_event;
  return is_logarithmic && tutti::spawn(256, find_mismatch) == 0 ? 0 : 1;
}
