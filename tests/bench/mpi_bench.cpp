// Races the Mpi back end against the MPI beneath it, or with `--rival Host` against Host. On one machine,
// TUTTI_SHM_DISABLE=1 makes Mpi send messages.
#include <cstdio>
#include <exception>
#include <optional>
#include <vector>

#include <tutti/mpi.hpp>
#include <tutti/tutti.hpp>

#include "harness.hpp"

int main(int argc, char** argv) try {
  const auto world = tutti::init<tutti::Mpi>();
  const bench::Choices choices{argc, argv, {"all_reduce"}};
  std::optional<tutti::Communicator<tutti::Host>> host;
  if (choices.rival == "Host") host = tutti::init<tutti::Host>();
  bench::Benchmark<tutti::Mpi> benchmark{world, choices};
  for (const std::size_t bytes : choices.sizes) {
    const std::vector<float> in(bytes / sizeof(float), 1);
    const auto count = static_cast<int>(in.size());
    std::vector<float> out(in.size());
    const auto repeated = [](auto call) -> bench::Runner {
      return [call](int calls) {
        return bench::seconds_for([&] {
          for (int made = 0; made < calls; ++made) call();
        });
      };
    };
    const auto on_mpi = [&] {
      MPI_Allreduce(in.data(), out.data(), count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    };
    benchmark.run({"all_reduce", "float32", bytes, bench::bus_factor("all_reduce", world.size()),
                   repeated([&] { tutti::all_reduce(world, in, out); }), host ? "Host" : "MPI_Allreduce",
                   host ? repeated([&] { tutti::all_reduce(*host, in, out); }) : repeated(on_mpi)});
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
