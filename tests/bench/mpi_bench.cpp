// Races the Mpi back end against the MPI beneath it, or with `--rival Host` against Host. On one machine,
// TUTTI_SHM_DISABLE=1 makes Mpi send messages.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <tutti/mpi.hpp>
#include <tutti/tutti.hpp>

#include "harness.hpp"

namespace {

using Call = std::function<void()>;

struct Buffers {
  std::span<const float> in;
  std::span<float> out;
};

template <tutti::Backend B>
Call on_tutti(const tutti::Communicator<B>& comm, const std::string& collective, Buffers buffers) {
  if (collective == "all_reduce") return [=, &comm] { tutti::all_reduce(comm, buffers.in, buffers.out); };
  if (collective == "all_gather") return [=, &comm] { tutti::all_gather(comm, buffers.in, buffers.out); };
  return [=, &comm] { tutti::broadcast(comm, buffers.out, 0); };
}

Call on_mpi(const std::string& collective, Buffers buffers) {
  const float* const in = buffers.in.data();
  float* const out = buffers.out.data();
  const auto count = static_cast<int>(buffers.in.size());
  if (collective == "all_reduce")
    return [=] { MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); };
  if (collective == "all_gather")
    return [=] { MPI_Allgather(in, count, MPI_FLOAT, out, count, MPI_FLOAT, MPI_COMM_WORLD); };
  return [=] { MPI_Bcast(out, count, MPI_FLOAT, 0, MPI_COMM_WORLD); };
}

bench::Runner repeated(const Call& call) {
  return [call](int calls) {
    return bench::seconds_for([&] {
      for (int made = 0; made < calls; ++made) call();
    });
  };
}

}  // namespace

int main(int argc, char** argv) try {
  const auto world = tutti::init<tutti::Mpi>();
  const bench::Choices choices{argc, argv, {"all_reduce", "all_gather", "broadcast"}};
  std::optional<tutti::Communicator<tutti::Host>> host;
  if (choices.rival == "Host") host = tutti::init<tutti::Host>();
  bench::Benchmark<tutti::Mpi> benchmark{world, choices};
  for (const std::string& collective : choices.collectives) {
    const auto parts = static_cast<std::size_t>(collective == "all_gather" ? world.size() : 1);
    for (const std::size_t bytes : choices.sizes) {
      const std::vector<float> in(std::max<std::size_t>(bytes / sizeof(float) / parts, 1), 1);
      std::vector<float> out(in.size() * parts);
      benchmark.run(
          {collective, "float32", out.size() * sizeof(float), bench::bus_factor(collective, world.size()),
           repeated(on_tutti(world, collective, {in, out})), host ? "Host" : "MPI",
           repeated(host ? on_tutti(*host, collective, {in, out}) : on_mpi(collective, {in, out}))});
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
