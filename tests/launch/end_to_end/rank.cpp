// The one program that every launcher starts. Each argument is a job to take part in, in turn: "host",
// "nccl", or "loss", in which the last rank dies and the others go on without it. With FILE_STORE set to a
// folder, the ranks of Nccl meet through that.
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string_view>

#include <tutti/nccl.hpp>
#include <tutti/tutti.hpp>

#include "../file_store.hpp"

namespace {

template <tutti::Backend B>
void sum_and_print(const char* job, tutti::Communicator<B> world, int device) {
  const int sum = tutti::all_reduce_value(world, world.rank() + 1);
  std::printf("%s: rank %d of %d on device %d has %d\n", job, world.rank(), world.size(), device, sum);
  std::fflush(stdout);
}

tutti::Communicator<tutti::Nccl> survivors_of(tutti::Communicator<tutti::Nccl>& world) {
  try {
    tutti::barrier(world);
    if (world.rank() == world.size() - 1) std::raise(SIGKILL);
    tutti::barrier(world);
  } catch (const tutti::PeerError& error) {
    std::puts(error.what());
  }
  return world.shrink();
}

}  // namespace

int main(int argc, char** argv) try {
  for (const std::string_view job : std::span{argv + 1, argv + argc}) {
    if (job == "host") {
      sum_and_print("host", tutti::init<tutti::Host>(), 0);
      continue;
    }
    const char* folder = std::getenv("FILE_STORE");
    auto world =
        folder != nullptr ? tutti::init<tutti::Nccl>(support::FileStore{folder}) : tutti::init<tutti::Nccl>();
    int device = -1;
    cudaGetDevice(&device);
    sum_and_print("nccl", job == "loss" ? survivors_of(world) : std::move(world), device);
  }
} catch (const tutti::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
