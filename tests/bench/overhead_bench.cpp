// The host time that tutti adds to a call of NCCL's. The linker sends ncclAllReduce to a stub, and everything
// else to the double or the simulator, so this needs no GPU. Start it on two ranks with tutti-run.
#include <cstdlib>
#include <new>
#include <stdexcept>

#include <tutti/nccl.hpp>

#include "all_reduce_stub.hpp"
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

namespace {

/// Returns whether tutti allocated nothing.
bool compare_with_empty_call(const tutti::Communicator<tutti::Nccl>& world) {
  constexpr int calls = 100'000;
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
  return made == 0;
}

void compare_with_real_call(const tutti::Communicator<tutti::Nccl>& world) {
  constexpr int calls = 500;
  constexpr int rounds = 201;
  auto values = tutti::allocate<float>(world, 1024);
  auto gathered = tutti::allocate<float>(world, values.size() * static_cast<std::size_t>(world.size()));
  ncclComm_t raw = world.native_handle();
  const auto through_tutti = [&] { tutti::all_reduce(world.on(cudaStreamLegacy), values); };
  const auto directly = [&] {
    if (ncclAllReduce(values.data(), values.data(), 1024, ncclFloat32, ncclSum, raw, cudaStreamLegacy) !=
        ncclSuccess)
      throw std::runtime_error{"ncclAllReduce has failed"};
  };
  const auto seconds_per_call = [](const auto& call) {
    const auto repeat = [&] {
      for (int i = 0; i < calls; ++i) call();
    };
    return bench::seconds_for(repeat) / calls;
  };

  through_tutti();  // the first call connects the ranks
  std::vector<double> ratios, raw_seconds;
  for (int round = 0; round < rounds; ++round) {
    // The all-reduces run no kernels, so this keeps the ranks in step. A rank that waited in synchronize()
    // alone would read the other's log all the time, which it does on a GPU only once both have launched.
    tutti::all_gather(world, values, gathered);
    world.synchronize();
    const bool tutti_is_first = round % 2 == 0;
    const double first = tutti_is_first ? seconds_per_call(through_tutti) : seconds_per_call(directly);
    const double second = tutti_is_first ? seconds_per_call(directly) : seconds_per_call(through_tutti);
    ratios.push_back(tutti_is_first ? first / second : second / first);
    raw_seconds.push_back(tutti_is_first ? second : first);
  }
  if (world.rank() == 0) {
    std::printf("Over real NCCL's host code, a call takes %.3f times the raw call's %.2f us.\n",
                bench::median(ratios), bench::median(raw_seconds) * 1e6);
  }
}

}  // namespace

int main() {
  const auto world = tutti::init<tutti::Nccl>();
  if (!bench::stub_calls_real_nccl) return compare_with_empty_call(world) ? 0 : 1;
  compare_with_real_call(world);
}
