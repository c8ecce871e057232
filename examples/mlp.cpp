// A transformer's gated MLP block, tensor-parallel, checked against the unsharded computation.
// Compiled by nvcc it runs on GPUs, by `./run simulate` on simulated GPUs, and by a host compiler on Host.
// Start it with tutti-run.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#ifdef __CUDACC__
#include <thrust/execution_policy.h>
#include <thrust/tabulate.h>
#define ANYWHERE __host__ __device__
#else
#define ANYWHERE
#endif

#if defined(__CUDACC__) || defined(TUTTI_SIMULATE)
#include <tutti/nccl.hpp>
using Backend = tutti::Nccl;
#else
#include <tutti/tutti.hpp>
using Backend = tutti::Host;
#endif

namespace mlp {

using World = tutti::Communicator<Backend>;
using Tensor = tutti::ArrayOn<float, Backend>;

constexpr int tokens = 64;
constexpr int hidden = 512;
constexpr int inner = 1680;

// The gate and the up projection are one fused weight, so each is cut on its own.
constexpr tutti::SplitConfig gate_up_split{
    .split_dim = 0, .contiguous_chunks = {inner, inner}, .remainder = tutti::Remainder::uneven};
constexpr tutti::SplitConfig down_split{.split_dim = 1, .remainder = tutti::Remainder::uneven};

ANYWHERE inline float dot(const float* left, const float* right, int length) {
  float total = 0;
  for (int i = 0; i < length; ++i) total += left[i] * right[i];
  return total;
}

/// An element of silu(x gate^T) * (x up^T), which is [tokens, width].
struct Gated {
  const float *x, *gate_up;
  int width;
  ANYWHERE float operator()(int index) const {
    const float* token = x + index / width * hidden;
    const float gate = dot(token, gate_up + index % width * hidden, hidden);
    return gate / (1 + expf(-gate)) * dot(token, gate_up + (width + index % width) * hidden, hidden);
  }
};

/// An element of gated down^T, which is [tokens, hidden].
struct Down {
  const float *gated, *down;
  int width;
  ANYWHERE float operator()(int index) const {
    return dot(gated + index / hidden * width, down + index % hidden * width, width);
  }
};

Tensor upload(const World& world, const std::vector<float>& values) {
  Tensor tensor = tutti::allocate<float>(world, values.size());
  tutti::copy(world, values, tensor);
  return tensor;
}

std::vector<float> download(const World& world, const tutti::Buffer auto& tensor) {
  std::vector<float> values(tensor.size());
  tutti::copy(world, tensor, values);
  return values;
}

/// Sets each element of `out` to what an `Element` of the two inputs gives for its index.
template <std::invocable<int> Element>
void compute([[maybe_unused]] const World& world, tutti::View<float, Backend::memory> out,
             const tutti::Buffer auto& left, const Tensor& right, int width) {
#ifdef __CUDACC__
  thrust::tabulate(thrust::device, out.begin(), out.end(), Element{left.data(), right.data(), width});
#elif defined(TUTTI_SIMULATE)
  // A simulated GPU runs no kernels, and the host cannot touch its memory.
  const std::vector<float> left_values = download(world, left), right_values = download(world, right);
  const Element element{left_values.data(), right_values.data(), width};
  std::vector<float> values(out.size());
  for (int index = 0; float& value : values) value = element(index++);
  tutti::copy(world, values, out);
#else
  const Element element{left.data(), right.data(), width};
  for (int index = 0; float& value : out) value = element(index++);
#endif
}

/// The block with `width` of the inner features. With all of them it is the whole block; with fewer, one term
/// of a sum.
void forward(const World& world, const Tensor& x, const Tensor& gate_up, const Tensor& down, int width,
             Tensor& y) {
  const auto gated = tutti::MemoryBuffer<Backend>::instance().get<float>("gated", {tokens, width});
  compute<Gated>(world, gated, x, gate_up, width);
  compute<Down>(world, tutti::view(y), gated, down, width);
}

std::vector<float> random_values(std::size_t count, float deviation, unsigned seed) {
  std::mt19937 generator{seed};
  std::normal_distribution<float> normal{0, deviation};
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

Tensor shard(const World& world, const tutti::ShardedInfo& info, const std::vector<float>& whole) {
  Tensor part = tutti::allocate<float>(world, info.local_shape);
  tutti::extract_shard(world, info, whole, part);
  return part;
}

/// The slowest rank's milliseconds for a step.
template <std::invocable Step>
double time(const World& world, Step step) {
  tutti::barrier(world);
  const auto start = std::chrono::steady_clock::now();
  step();
  world.synchronize();
  return tutti::all_reduce_value(
      world, std::chrono::duration<double, std::milli>{std::chrono::steady_clock::now() - start}.count(),
      tutti::max);
}

int run() {
  const auto world = tutti::init<Backend>();
  const Tensor x = upload(world, random_values(tokens * hidden, 1, 1));
  const std::vector<float> gate_up = random_values(2 * inner * hidden, 0.05F, 2);
  const std::vector<float> down = random_values(hidden * inner, 0.05F, 3);

  const auto down_info = tutti::shard_of(down_split, {hidden, inner}, world.rank(), world.size());
  const auto width = static_cast<int>(down_info.local_shape[1]);
  const Tensor own_gate_up =
      shard(world, tutti::shard_of(gate_up_split, {2 * inner, hidden}, world.rank(), world.size()), gate_up);
  const Tensor own_down = shard(world, down_info, down);

  Tensor y = upload(world, std::vector<float>(tokens * hidden));
  tutti::all_reduce(world, y);  // the first call connects the ranks
  const double compute_ms = time(world, [&] { forward(world, x, own_gate_up, own_down, width, y); });
  const double reduce_ms = time(world, [&] { tutti::all_reduce(world, y); });

  // Statistics of the shards, as a trainer would log them, in one launch.
  const std::vector<float> own_width{static_cast<float>(width)};
  Tensor features = upload(world, own_width), narrowest = upload(world, own_width),
         widest = upload(world, own_width);
  const double group_ms = time(world, [&] {
    tutti::Group group{world};
    tutti::all_reduce(group, features);
    tutti::all_reduce(group, narrowest, tutti::min);
    tutti::all_reduce(group, widest, tutti::max);
  });

  Tensor unsharded = tutti::allocate<float>(world, y.size());
  const Tensor whole_gate_up = upload(world, gate_up);
  const Tensor whole_down = upload(world, down);
  const double unsharded_ms = time(world, [&] {
    if (world.rank() == 0) forward(world, x, whole_gate_up, whole_down, inner, unsharded);
  });
  tutti::broadcast(world, unsharded, 0);
  const std::vector<float> got = download(world, y);
  const std::vector<float> expected = download(world, unsharded);
  float error = 0;
  for (std::size_t i = 0; i < got.size(); ++i)
    error = std::isnan(got[i]) ? INFINITY : std::max(error, std::abs(got[i] - expected[i]));
  error = tutti::all_reduce_value(world, error, tutti::max);

  const float total = download(world, features)[0], least = download(world, narrowest)[0],
              most = download(world, widest)[0];
  const bool right = error < 1e-3F && total == inner;
  if (world.rank() == 0) {
    std::printf("MLP block of %d tokens, %d -> %g -> %d, on %d ranks of %s, with %g to %g features each\n",
                tokens, hidden, total, hidden, world.size(),
                Backend::memory == tutti::Memory::host ? "Host" : "Nccl", least, most);
    std::printf("  unsharded        %9.3f ms\n  each shard       %9.3f ms\n", unsharded_ms, compute_ms);
    std::printf("  all_reduce       %9.3f ms\n  group of 3       %9.3f ms\n", reduce_ms, group_ms);
    std::printf("  largest error    %9.1e    %s\n", error, right ? "matches the unsharded block" : "WRONG");
  }
  return right ? 0 : 1;
}

}  // namespace mlp

int main() {
  try {
    return mlp::run();
  } catch (const tutti::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
