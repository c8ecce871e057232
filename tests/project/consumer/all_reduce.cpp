// A user's program, for the back end that ON_NCCL or ON_MPI chooses.
#include <cstdio>
#include <vector>

#if defined(ON_NCCL)
#include <tutti/nccl.hpp>
#elif defined(ON_MPI)
#include <tutti/mpi.hpp>
#else
#include <tutti/tutti.hpp>
#endif

int main() {
#if defined(ON_NCCL)
  auto world = tutti::init<tutti::Nccl>();
  std::printf("nccl.h is from %s\n", NCCL_PLACE);
#elif defined(ON_MPI)
  auto world = tutti::init<tutti::Mpi>();
#else
  auto world = tutti::init<tutti::Host>();
#endif
  std::vector<int> values(1000, world.rank() + 1);
  auto buffer = tutti::allocate<int>(world, values.size());
  tutti::copy(world, values, buffer);
  tutti::all_reduce(world, buffer);
  tutti::copy(world, buffer, values);
  std::printf("rank %d of %d has %d\n", world.rank(), world.size(), values.back());
}
