// A job of four ranks under a real mpirun, on Mpi and on Nccl started from an MPI_Comm. It is linked with the
// double. Its argument is the number of machines, over which the ranks are spread evenly and in order.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include <tutti/mpi.hpp>
#include <tutti/nccl.hpp>

#include "require.hpp"

namespace {

using support::require;

template <tutti::Backend B>
void check_calls(const tutti::Communicator<B>& comm) {
  constexpr std::size_t count = 300'001;
  const int ranks = comm.size();
  std::vector<tutti::bfloat16> values(count, tutti::bfloat16{static_cast<float>(comm.rank() + 1)});
  auto own = tutti::allocate<tutti::bfloat16>(comm, count);
  auto other = tutti::allocate<tutti::bfloat16>(comm, count);
  const auto holds = [&](const auto& buffer, int want) {
    tutti::copy(comm, buffer, values);
    return std::ranges::all_of(values, [&](float value) { return value == static_cast<float>(want); });
  };
  tutti::copy(comm, values, own);
  {
    tutti::Group group{comm};
    tutti::send(group, own, (comm.rank() + ranks - 1) % ranks);
    tutti::recv(group, other, (comm.rank() + 1) % ranks);
  }
  tutti::all_reduce(comm.async(), own).wait();
  require(holds(other, (comm.rank() + 1) % ranks + 1));
  require(holds(own, ranks * (ranks + 1) / 2));
}

/// On Nccl, the reason goes from store to store, at the addresses that MPI has helped to find.
template <tutti::Backend B>
void check_abort(const tutti::Communicator<B>& comm) {
  MPI_Barrier(MPI_COMM_WORLD);
  if (comm.rank() == comm.size() - 1) comm.abort("enough");
  std::string message;
  try {
    tutti::barrier(comm);
  } catch (const tutti::PeerError& error) {
    message = error.what();
  }
  require(message.find("enough") != std::string::npos);
  MPI_Barrier(MPI_COMM_WORLD);
}

void run(int machines) {
  auto cpus = tutti::init<tutti::Mpi>({});
  require(cpus.size() == 4);
  const int local_rank = cpus.rank() % (4 / machines);
  check_calls(cpus);

  auto gpus = tutti::init<tutti::Nccl>(MPI_COMM_WORLD);
  require(gpus.rank() == cpus.rank() && gpus.size() == 4 && gpus.device() == local_rank);
  check_calls(gpus);

  // Neither its order nor its members say which device is a rank's own.
  const auto pair = cpus.split(cpus.rank() % 2, -cpus.rank());
  const auto some = tutti::init<tutti::Nccl>(pair.native_handle());
  require(some.rank() == pair.rank() && some.size() == 2 && some.device() == local_rank);
  check_calls(some);
  require(tutti::init<tutti::Nccl>(MPI_COMM_SELF, {.device = 5}).device() == 5);

  check_abort(gpus);
  check_abort(cpus);
}

}  // namespace

int main(int count, char** words) try {
  run(count > 1 ? std::atoi(words[1]) : 1);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
