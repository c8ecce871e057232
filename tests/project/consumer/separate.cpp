// A user's program with separate compilation. It uses Host, checkpoints, and with ALL_BACK_ENDS Nccl and Mpi.
#include <cstdio>

#include <tutti/checkpoint.hpp>
#include <tutti/tutti.hpp>
#ifdef ALL_BACK_ENDS
#include <tutti/mpi.hpp>
#include <tutti/nccl.hpp>
#endif

template <tutti::Backend B>
void report(const char* name, const tutti::Communicator<B>& world) {
  const int sum = tutti::all_reduce_value(world, world.rank() + 1);
  std::printf("%s: rank %d of %d has %d\n", name, world.rank(), world.size(), sum);
}

int main(int /*argc*/, char** argv) {
  report("Host", tutti::init<tutti::Host>());
#ifdef ALL_BACK_ENDS
  report("Mpi", tutti::init<tutti::Mpi>());
  report("Nccl", tutti::init<tutti::Nccl>(MPI_COMM_WORLD));
#endif
  for (const auto& name : tutti::Checkpoint{argv[1]}.names()) std::printf("it holds %s\n", name.c_str());
  std::printf("this file compiled %s\n", TUTTI_DEFINITIONS ? "the library" : "only its own code");
}
