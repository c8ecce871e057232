// Nccl beside the same raw NCCL calls, on one communicator and stream, with and without CUDA graphs.
// Compiled by nvcc, it races the FastPath too. Start it with tutti-run.
#include <algorithm>
#include <memory>

#ifdef __CUDACC__
#include <tutti/nccl.cuh>
#else
#include <tutti/nccl.hpp>
#endif

#include "harness.hpp"
#include "support/shared_gpu.hpp"

namespace {

using World = tutti::Communicator<tutti::Nccl>;

void expect(int result) {
  if (result != 0) throw std::runtime_error{"CUDA or NCCL returned error " + std::to_string(result)};
}

/// Times calls until their stream is idle. In a graph, the capture is not timed.
bench::Runner runner(cudaStream_t stream, bool in_graph, const std::function<void()>& call) {
  return [=](int calls) {
    const auto enqueue = [&] {
      for (int i = 0; i < calls; ++i) call();
    };
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    if (in_graph) {
      expect(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
      enqueue();
      expect(cudaStreamEndCapture(stream, &graph));
      expect(cudaGraphInstantiateWithFlags(&replay, graph, 0));
      expect(cudaGraphLaunch(replay, stream));
      expect(cudaStreamSynchronize(stream));
    }
    const double seconds = bench::seconds_for([&] {
      in_graph ? expect(cudaGraphLaunch(replay, stream)) : enqueue();
      expect(cudaStreamSynchronize(stream));
    });
    if (in_graph) expect(cudaGraphExecDestroy(replay) + cudaGraphDestroy(graph));
    return seconds;
  };
}

/// Where the races are run.
struct Venue {
  const World& world;
  cudaStream_t stream;
#ifdef __CUDACC__
  tutti::FastPath fast{world};
#endif
};

template <tutti::Reducible T>
void race(bench::Benchmark<tutti::Nccl>& benchmark, const Venue& venue, const std::string& name,
          std::size_t bytes) {
  const World& world = venue.world;
  cudaStream_t stream = venue.stream;
  const auto ranks = static_cast<std::size_t>(world.size());
  const std::size_t part = std::max<std::size_t>(bytes / sizeof(T) / ranks, 1);
  const std::size_t count = part * ranks;
  const auto make = [&] {
    return name == "symmetric" ? tutti::allocate_symmetric<T>(world, count)
                               : tutti::allocate<T>(world, count);
  };
  auto in = make();
  auto out = make();
  tutti::copy(world, std::vector<T>(count, static_cast<T>(world.rank() + 1)), in);

  const auto on = world.on(stream);
  ncclComm_t raw = world.native_handle();
  constexpr ncclDataType_t dtype = tutti::nccl_dtype_v<T>;
  const auto in_part = in.subview(0, part);
  const auto out_part = out.subview(0, part);
  std::function<void()> ours = [&] { tutti::all_reduce(on, in, out); };
  std::function<void()> theirs = [&] {
    expect(ncclAllReduce(in.data(), out.data(), count, dtype, ncclSum, raw, stream));
  };
  int first = world.size() * (world.size() + 1) / 2;
  if (name == "reduce_scatter") {
    ours = [&] { tutti::reduce_scatter(on, in, out_part); };
    theirs = [&] { expect(ncclReduceScatter(in.data(), out.data(), part, dtype, ncclSum, raw, stream)); };
  } else if (name == "broadcast") {
    ours = [&] { tutti::broadcast(on, in, out, 0); };
    theirs = [&] { expect(ncclBroadcast(in.data(), out.data(), count, dtype, 0, raw, stream)); };
    first = 1;
  } else if (name == "all_gather") {
    ours = [&] { tutti::all_gather(on, in_part, out); };
    theirs = [&] { expect(ncclAllGather(in.data(), out.data(), part, dtype, raw, stream)); };
    first = 1;
  }

  std::function<void()> fast;
#ifdef __CUDACC__
  // Only where it uses its kernel, so that no row shows NCCL under its name.
  const auto on_fast = venue.fast.on(stream);
  if (venue.fast.enabled() && count * sizeof(T) <= tutti::FastPathOptions{}.max_bytes) {
    if (name == "all_reduce") fast = [&] { tutti::all_reduce(on_fast, in, out); };
    if (name == "reduce_scatter") fast = [&] { tutti::reduce_scatter(on_fast, in, out_part); };
    if (name == "all_gather") fast = [&] { tutti::all_gather(on_fast, in_part, out); };
  }
#endif

  for (const auto& call : {ours, fast, theirs}) {
    if (!call) continue;
    std::vector<T> result(part, T{});
    tutti::copy(world, result, out_part);
    runner(stream, false, call)(1);
    tutti::copy(world, out_part, result);
    for (const float value : result) {
      if (value != static_cast<float>(first)) throw std::runtime_error{"a result is wrong"};
    }
  }
  for (const bool in_graph : {false, true}) {
    benchmark.run({name + (in_graph ? " graph" : ""), name_of(tutti::dtype_v<T>), count * sizeof(T),
                   bench::bus_factor(name == "symmetric" ? "all_reduce" : name, world.size()),
                   runner(stream, in_graph, ours), "raw NCCL", runner(stream, in_graph, theirs),
                   fast ? runner(stream, in_graph, fast) : nullptr});
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const bench::Choices choices{
        argc, argv, {"all_reduce", "symmetric", "reduce_scatter", "broadcast", "all_gather"}};
    const World world = tutti::init<tutti::Nccl>(support::share_gpus_if_few({}));
    cudaStream_t stream = nullptr;
    expect(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    const Venue venue{world, stream};
#ifdef __CUDACC__
    if (world.rank() == 0 && !venue.fast.enabled())
      std::printf("The fast path is not raced: %s.\n", venue.fast.why_disabled().c_str());
#endif
    bench::Benchmark benchmark{world, choices};
    for (const std::string& name : choices.collectives) {
      for (const std::string& dtype : choices.dtypes) {
        for (const std::size_t bytes : choices.sizes) {
          bench::with_dtype(dtype, [&]<tutti::Reducible T>() { race<T>(benchmark, venue, name, bytes); });
        }
      }
    }
    return cudaStreamDestroy(stream);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
