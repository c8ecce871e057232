#pragma once

// What a rank does with a FastPath, on GPUs and on the double alike. A scenario throws if it fails.

#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <tutti/nccl.cuh>

#include "support/shared_gpu.hpp"

namespace scenarios {

using World = tutti::Communicator<tutti::Nccl>;
using namespace std::chrono_literals;

inline void check(bool holds, const std::string& claim) {
  if (!holds) throw std::runtime_error{"failed: " + claim};
}

inline void expect(cudaError_t result) { check(result == cudaSuccess, cudaGetErrorString(result)); }

template <std::derived_from<tutti::Error> Expected, std::invocable Action>
void check_throws(Action action, std::string_view words) {
  try {
    action();
  } catch (const Expected& error) {
    return check(std::string_view{error.what()}.find(words) != std::string_view::npos, error.what());
  }
  check(false, "an error about " + std::string{words});
}

using Floats = tutti::ArrayOn<float, tutti::Nccl>;

/// `count` values, of which the one at `index` is `(index % 100) * factor + offset`.
inline std::vector<float> ramp(std::size_t count, int factor, int offset = 0) {
  std::vector<float> values(count);
  for (std::size_t index = 0; index < count; ++index)
    values[index] = static_cast<float>(static_cast<int>(index % 100) * factor + offset);
  return values;
}

inline Floats upload(const World& world, const std::vector<float>& values) {
  Floats array = tutti::allocate<float>(world, values.size());
  tutti::copy(world, values, array);
  return array;
}

inline std::vector<float> download(const World& world, const Floats& array) {
  std::vector<float> values(array.size());
  world.synchronize();
  tutti::copy(world, array, values);
  return values;
}

inline void test_calls(const World& world, const tutti::FastPath& fast) {
  const int ranks = world.size();
  const int total = ranks * (ranks + 1) / 2;
  // One-shot, two-shot, and NCCL.
  for (const std::size_t count : {1U, 1001U, 100'003U, 300'000U}) {
    Floats values = upload(world, ramp(count, world.rank() + 1));
    tutti::all_reduce(fast, values);
    check(download(world, values) == ramp(count, total), "a sum of " + std::to_string(count));
  }

  std::vector<Floats> list;
  for (const std::size_t count : {5U, 0U, 4096U})
    list.push_back(upload(world, ramp(count, 1, 2 * world.rank())));
  tutti::all_reduce_coalesced(fast, list, tutti::avg);
  for (const Floats& values : list)
    check(download(world, values) == ramp(values.size(), 1, ranks - 1), "an average of a list");
  const std::vector overlapping{list[2].subview(0, 8), list[2].subview(4, 8)};
  check_throws<tutti::ArgumentError>([&] { tutti::all_reduce_coalesced(fast, overlapping); }, "overlaps");
  check_throws<tutti::ArgumentError>([&] { tutti::all_reduce(fast, list[0], list[2]); }, "must be equal");

  Floats part = upload(world, ramp(21, 1, world.rank()));
  Floats whole = tutti::allocate<float>(world, {7, 3 * ranks});
  tutti::all_gather(fast, tutti::view(part, {7, 3}), whole, tutti::Dim{-1});
  check(download(world, whole) ==
            download(world, tutti::all_gather(world, tutti::view(part, {7, 3}), tutti::Dim{1})),
        "a gather along the last dimension");
  tutti::reduce_scatter(fast, whole, part, tutti::Dim{-1});
  check(download(world, part) == ramp(21, ranks, ranks * world.rank()), "a reduce-scatter along it");
  tutti::all_reduce(fast, part, tutti::max);
  check(download(world, part) == ramp(21, ranks, ranks * (ranks - 1)), "a maximum, which NCCL takes");
}

static_assert(tutti::OrderedTarget<tutti::FastPath> && tutti::OrderedTarget<tutti::FastPath::OnStream>);

/// Calls that the kernel does not run, and the forms that allocate their result.
inline void test_as_target(const World& world, const tutti::FastPath& fast) {
  const int ranks = fast.size();
  const int rank = fast.rank();
  check(ranks == world.size() && rank == world.rank(), "the communicator's rank and size");
  Floats values = upload(world, ramp(12, 1, rank));
  check(download(world, tutti::all_gather(fast, values)) == download(world, tutti::all_gather(world, values)),
        "a gather into a new array");
  tutti::reduce(fast, values, 0);
  tutti::broadcast(fast, values, 0);
  tutti::barrier(fast);
  check(download(world, values) == ramp(12, ranks, ranks * (ranks - 1) / 2), "a reduce and a broadcast");

  Floats received = upload(world, ramp(12, 0));
  values = upload(world, ramp(12, 1, rank));
  {
    tutti::Group group{fast};
    tutti::send(group, values, (rank + 1) % ranks);
    tutti::recv(group, received, (rank + ranks - 1) % ranks);
  }
  check(download(world, received) == ramp(12, 1, (rank + ranks - 1) % ranks), "a ring in a Group");
  tutti::all_reduce(fast.on(cudaStreamLegacy).async(), values, tutti::min).wait();
  check(download(world, values) == ramp(12, 1), "an asynchronous call");
}

inline void test_streams_and_graphs(const World& world, const tutti::FastPath& fast) {
  Floats activations = upload(world, ramp(4096, 1));
  const auto first = tutti::detail::nccl::make_stream({});
  const auto second = tutti::detail::nccl::make_stream({});
  cudaStream_t stream = second.get();
  tutti::all_reduce(fast.on(first.get()), activations);
  tutti::all_reduce(fast.on(stream), activations);

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  expect(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  const auto event = tutti::detail::nccl::make_event();
  tutti::detail::nccl::order_streams(stream, event, first.get());
  tutti::all_reduce(fast.on(first.get()), activations);
  // Only the FastPath joins the first stream to the capture's end.
  tutti::all_reduce(fast.on(stream), activations, tutti::avg);
  expect(cudaStreamEndCapture(stream, &graph));
  expect(cudaGraphInstantiateWithFlags(&replay, graph, 0));
  int factor = world.size() * world.size();
  for (int repeat = 0; repeat < 3; ++repeat, factor *= world.size()) expect(cudaGraphLaunch(replay, stream));
  check(download(world, activations) == ramp(4096, factor), "calls on two streams, and replays");
  expect(cudaGraphExecDestroy(replay));
  expect(cudaGraphDestroy(graph));
}

inline void test_fast_path(const World& world) {
  const tutti::FastPath fast{world, {.max_bytes = 1 << 20, .two_pass_bytes = 64 << 10, .any_topology = true}};
  check(fast.enabled(), "the fast path is enabled: " + fast.why_disabled());
  test_calls(world, fast);
  test_as_target(world, fast);
  test_streams_and_graphs(world, fast);
}

inline void test_usual_options(const World& world) {
  Floats activations = upload(world, ramp(100, 1));
  cudaStream_t stream = cudaStreamLegacy;

  const tutti::FastPath fast{world};  // collective
  if (!fast.enabled()) std::printf("NCCL runs all calls: %s\n", fast.why_disabled().c_str());
  tutti::all_reduce(fast.on(stream), activations);

  check(download(world, activations) == ramp(100, world.size()), "a sum with the usual options");
}

/// Only the kernel can tell, because the missing rank skips a replay, which the host never sees.
inline void test_missing_rank(const World& world) {
  const World short_timeout = world.split(0, 0, {.timeout = 3s});
  const tutti::FastPath fast{short_timeout, {.any_topology = true}};
  Floats values = upload(world, ramp(8, 1));
  const auto stream = tutti::detail::nccl::make_stream({});
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  expect(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
  tutti::all_reduce(fast.on(stream.get()), values);
  expect(cudaStreamEndCapture(stream.get(), &graph));
  expect(cudaGraphInstantiateWithFlags(&replay, graph, 0));
  if (world.rank() == 0) {
    expect(cudaGraphLaunch(replay, stream.get()));
    expect(cudaStreamSynchronize(stream.get()));
    check_throws<tutti::TimeoutError>([&] { short_timeout.check(); }, "did not arrive within 3 s");
  }
  // The failure spreads to the device's other communicators.
  check_throws<tutti::TimeoutError>([&] { tutti::barrier(world); }, "did not arrive within 3 s");
  expect(cudaGraphExecDestroy(replay));
  expect(cudaGraphDestroy(graph));
}

inline void test_replay_order(const World& world) {
  const tutti::FastPath fast{world, {.any_topology = true}};
  const auto stream = tutti::detail::nccl::make_stream({});
  Floats values[] = {upload(world, ramp(8, 1)), upload(world, ramp(8, 2))};
  cudaGraphExec_t replays[2]{};
  for (const int index : {0, 1}) {
    cudaGraph_t graph = nullptr;
    expect(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
    tutti::all_reduce(fast.on(stream.get()), values[index]);
    expect(cudaStreamEndCapture(stream.get(), &graph));
    expect(cudaGraphInstantiateWithFlags(&replays[index], graph, 0));
    expect(cudaGraphDestroy(graph));
  }
  expect(cudaGraphLaunch(replays[world.rank() % 2], stream.get()));
  expect(cudaStreamSynchronize(stream.get()));
  check_throws<tutti::MismatchError>([&] { world.check(); }, "replay their graphs in different orders");
  for (const cudaGraphExec_t replay : replays) expect(cudaGraphExecDestroy(replay));
}

/// The error shows the calls, whether or not the kernel takes rank 0's.
inline void test_mismatch(const World& world, std::size_t count_on_rank_0) {
  const tutti::FastPath fast{world, {.max_bytes = 64, .any_topology = true}};
  Floats values = upload(world, ramp(100, 1));
  check_throws<tutti::MismatchError>(
      [&] {
        tutti::all_reduce(fast, values.subview(0, world.rank() == 0 ? count_on_rank_0 : 8));
        world.synchronize();
      },
      "rank 0: all_reduce sum of " + std::to_string(count_on_rank_0) + " float32");
}

inline void test_processes() {
  const World world = tutti::init<tutti::Nccl>(support::share_gpus_if_few({.timeout = 60s}));
  test_fast_path(world);
  test_usual_options(world);
}

inline void test_failures() {
  World world = tutti::init<tutti::Nccl>(support::share_gpus_if_few({.timeout = 60s}));
  for (const std::size_t count : {9U, 100U}) {
    test_mismatch(world, count);
    world = world.shrink();
  }
  test_replay_order(world);
  world = world.shrink();
  test_missing_rank(world);
}

/// As the one rank of a launch, which gives the threads a place to meet.
inline void test_threads() {
  const auto run = [](int rank) {
    test_fast_path(tutti::init<tutti::Nccl>({.timeout = 60s, .rank = rank, .size = 2, .device = rank}));
  };
  std::exception_ptr failure;
  {
    const std::jthread other{[&] {
      try {
        run(1);
      } catch (...) {
        failure = std::current_exception();
      }
    }};
    run(0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace scenarios
