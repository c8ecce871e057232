// The host time that tutti adds to a call of NCCL's. The linker sends ncclAllReduce to a function that does
// nothing, and everything else to the double, so this needs no GPU. Start it on two ranks with tutti-run.
#include <cstdlib>
#include <new>

#include <tutti/nccl.hpp>

#include "harness.hpp"

namespace {
thread_local std::size_t allocations = 0;
}

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc{};
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): the linker's name for it
extern "C" ncclResult_t __wrap_ncclAllReduce(const void*, void*, std::size_t, ncclDataType_t, ncclRedOp_t,
                                             ncclComm_t, cudaStream_t) {
  return ncclSuccess;
}

int main() {
  constexpr int calls = 100'000;
  const auto world = tutti::init<tutti::Nccl>();
  auto values = tutti::allocate<float>(world, 1024);
  ncclComm_t raw = world.native_handle();
  std::vector<double> ours(31), theirs(ours.size());
  const std::size_t before = allocations;
  for (std::size_t round = 0; round < ours.size(); ++round) {
    ours[round] = bench::seconds_for([&] {
      for (int i = 0; i < calls; ++i) tutti::all_reduce(world.on(cudaStreamLegacy), values);
    });
    theirs[round] = bench::seconds_for([&] {
      for (int i = 0; i < calls; ++i)
        ncclAllReduce(values.data(), values.data(), 1024, ncclFloat32, ncclSum, raw, cudaStreamLegacy);
    });
  }
  const std::size_t made = allocations - before;

  // No kernel runs, so this is the comparison with the other rank, and the double's queries of two streams.
  constexpr int waits = 10'000;
  std::vector<double> waiting(ours.size());
  for (double& seconds : waiting) {
    seconds = bench::seconds_for([&] {
      for (int i = 0; i < waits; ++i) {
        tutti::all_reduce(world, values);
        world.synchronize();
      }
    });
  }
  if (world.rank() == 0) {
    std::printf(
        "On Nccl, tutti adds %.1f ns of host time to a call, and made %zu allocations in %zu calls.\n",
        (bench::median(ours) - bench::median(theirs)) / calls * 1e9, made, ours.size() * calls);
    std::printf("A call and its synchronize() take %.2f us.\n", bench::median(waiting) / waits * 1e6);
  }
  return made == 0 ? 0 : 1;
}
