// Averages 16-bit gradients in a program that already uses MPI: mpirun -n 4 ./with_mpi
#include <cstdio>
#include <vector>

#include <tutti/mpi.hpp>

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
  auto world = tutti::borrow(MPI_COMM_WORLD);

  std::vector<tutti::bfloat16> gradients(1'000'000, static_cast<float>(world.rank()));
  tutti::all_reduce(world, gradients, tutti::avg);
  if (world.rank() == 0)
    std::printf("the average of %d ranks is %g\n", world.size(), double{gradients.back()});

  MPI_Finalize();
}
