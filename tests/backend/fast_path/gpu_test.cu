// The fast path on real GPUs: first its kernel, in single launches that play all ranks, then FastPath itself
// on processes and on threads. It needs one GPU, and uses up to eight.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <tutti/nccl.cuh>

#include "cases.hpp"
#include "scenarios.hpp"

namespace {

namespace fast_path = tutti::detail::fast_path;
using kernel_cases::Bytes;
using kernel_cases::CaseMemory;
using namespace scenarios;

__global__ void __launch_bounds__(fast_path::threads_per_block, 1)
    play_all_ranks(const fast_path::KernelArgs* all_args) {
  using Block = tutti::detail::nccl::CudaThreadBlock;
  const Block block;
  fast_path::KernelBody<Block>{block, all_args[blockIdx.y]}.run();
}

tutti::detail::Allocation on_device(const void* data, std::size_t bytes) {
  auto memory = tutti::Nccl::Engine::allocate(bytes, 0);
  expect(cudaMemcpy(memory.get(), data, bytes, cudaMemcpyHostToDevice));
  return memory;
}

void test_kernel(std::uint32_t ranks, std::size_t two_shot_bytes) {
  constexpr std::size_t most = 20'000;
  cudaDeviceProp gpu{};
  expect(cudaGetDeviceProperties(&gpu, 0));
  const std::uint32_t channels =
      std::clamp(static_cast<std::uint32_t>(gpu.multiProcessorCount) / ranks, 1U, 4U);
  const fast_path::KernelConfig config{ranks, channels, fast_path::threads_per_block,
                                       most * ranks * sizeof(float), two_shot_bytes};
  const Bytes zeros(config.memory_bytes());
  const auto status = on_device(zeros.data(), sizeof(fast_path::KernelStatus));
  fast_path::DeviceComm comm{{},
                             reinterpret_cast<fast_path::KernelStatus*>(status.get()),
                             5'000'000'000,
                             0,
                             ranks,
                             config.staging_packs()};
  std::vector<tutti::detail::Allocation> shared;
  for (std::uint32_t rank = 0; rank < ranks; ++rank) {
    shared.push_back(on_device(zeros.data(), zeros.size()));
    comm.memory[rank] = reinterpret_cast<fast_path::BarrierFlagTable*>(shared.back().get());
  }

  for (unsigned seed = 0; const auto& call : kernel_cases::cases_up_to(most, ranks)) {
    const CaseMemory layout{call, ranks, ++seed};
    std::vector<tutti::detail::Allocation> memory;
    std::vector<fast_path::KernelArgs> all_args;
    for (comm.rank = 0; comm.rank < ranks; ++comm.rank) {
      memory.push_back(on_device(layout.before[comm.rank].data(), layout.before[0].size()));
      all_args.push_back({comm, fast_path::make_plan(layout.ops(comm.rank, memory.back().get()), config)});
    }
    const auto table = on_device(all_args.data(), all_args.size() * sizeof(fast_path::KernelArgs));
    play_all_ranks<<<dim3{all_args[0].plan.blocks, ranks}, fast_path::threads_per_block>>>(
        reinterpret_cast<const fast_path::KernelArgs*>(table.get()));
    expect(cudaGetLastError());
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      Bytes result(layout.after[rank].size());
      expect(cudaMemcpy(result.data(), memory[rank].get(), result.size(), cudaMemcpyDeviceToHost));
      check(result == layout.after[rank], layout.name());
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  // CUDA does not survive a fork, so this process never starts it, and has to be told.
  const int gpus = argc == 2 ? std::atoi(argv[1]) : 0;
  if (gpus < 1) {
    std::fputs("usage: fast_path_test NUMBER_OF_GPUS\n", stderr);
    return 2;
  }
  int failures = 0;
  const auto step = [&](const char* name, int ranks, void (*body)()) {
    const bool passed = tutti::spawn(ranks, body) == 0;
    std::printf("%s: %s\n", name, passed ? "passed" : "FAILED");
    std::fflush(stdout);
    failures += passed ? 0 : 1;
  };
  step("one launch for all ranks", 1, [] {
    for (const std::uint32_t ranks : {2U, 3U, 8U}) {
      for (const std::size_t two_shot_bytes : {std::size_t{0}, SIZE_MAX}) test_kernel(ranks, two_shot_bytes);
    }
  });
  step("ranks as processes", std::clamp(gpus, 2, 8), test_processes);
  step("failures", std::clamp(gpus, 2, 8), test_failures);
  if (gpus >= 2) step("ranks as threads", 1, test_threads);
  return failures;
}
