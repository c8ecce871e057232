// The fused norm and the experts' exchange on Host, beside tutti's plain collectives. Start it with
// tutti-run.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include <tutti/layers.hpp>
#include <tutti/tutti.hpp>

#include "harness.hpp"

namespace {

using World = tutti::Communicator<tutti::Host>;
using Benchmark = bench::Benchmark<tutti::Host>;

constexpr std::size_t widest_row = 2048;

/// Adds `sum` to `residual`, and puts the norm of that in `sum`, in loops that the compiler vectorises.
#ifdef __x86_64__
[[gnu::target_clones("avx512f", "avx2", "default")]]
#endif
void add_and_normalise(float* __restrict sum, float* __restrict residual, const float* __restrict weight,
                       std::size_t hidden) {
  constexpr std::size_t lanes = 32;
  std::array<float, lanes> squares{};
  std::size_t done = 0;
  for (; done + lanes <= hidden; done += lanes) {
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      const float value = residual[done + lane] += sum[done + lane];
      squares[lane] += value * value;
    }
  }
  for (; done < hidden; ++done) {
    const float value = residual[done] += sum[done];
    squares[0] += value * value;
  }
  const float mean = std::reduce(squares.begin(), squares.end()) / static_cast<float>(hidden);
  const float factor = 1 / std::sqrt(mean + 1e-5F);
  for (std::size_t index = 0; index < hidden; ++index) sum[index] = residual[index] * factor * weight[index];
}

template <tutti::Reducible T>
tutti::ArrayOn<T, tutti::Host> filled(const World& world, const tutti::Shape& shape, float value) {
  auto array = tutti::allocate<T>(world, shape);
  tutti::fill(world, array, T{value});
  return array;
}

template <tutti::Buffer Array>
bool is_all(const Array& array, float value) {
  return std::ranges::all_of(array,
                             [&](auto got) { return std::abs(static_cast<float>(got) - value) < 0.01F; });
}

template <tutti::Reducible T>
void race_norm(Benchmark& benchmark, const World& world, std::size_t wanted) {
  namespace detail = tutti::detail;
  const std::size_t hidden = std::clamp<std::size_t>(wanted / sizeof(T), 1, widest_row);
  const std::size_t tokens = std::max<std::size_t>(wanted / sizeof(T) / hidden, 1);
  auto x = filled<T>(world, {tokens, hidden}, 0), residual = filled<T>(world, {tokens, hidden}, 0);
  const auto weight = filled<T>(world, hidden, 2);
  const std::size_t bytes = x.size() * sizeof(T);
  const auto race_against = [&](const char* rival, const std::invocable auto& norm) {
    const auto runner = [&](const std::invocable auto& call) {
      return bench::runner(
          bytes, [&] { tutti::fill(world, x, T{1.0F}); }, call, [&] { return is_all(x, 2); });
    };
    benchmark.run({"rms_norm", name_of(tutti::dtype_v<T>), bytes,
                   bench::bus_factor("all_reduce", world.size()),
                   runner([&] { tutti::all_reduce_rms_norm(world, x, residual, weight, x); }), rival,
                   runner([&] { tutti::all_reduce(world, x), norm(); })});
    tutti::fill(world, residual, T{});
  };

  const detail::RmsNorm<T, T, T, T> kernel{
      static_cast<std::int64_t>(tokens),
      {x.data()},
      {static_cast<std::int64_t>(hidden), residual.data(), weight.data(), x.data(), 1e-5F}};
  const auto width = detail::cpu::widest_vectors();
  race_against("all_reduce + its kernel", [&] {
    detail::cpu::RowKernelRunner<std::remove_const_t<decltype(kernel)>>::run(width, kernel);
  });
  if constexpr (std::same_as<T, float>) {
    race_against("all_reduce + plain loops", [&] {
      for (std::size_t first = 0; first < x.size(); first += hidden)
        add_and_normalise(x.data() + first, residual.data() + first, weight.data(), hidden);
    });
  }
}

/// Each token chooses `k` experts at random. `wanted` is the bytes of the rows that a rank sends.
template <tutti::Reducible T>
void race_experts(Benchmark& benchmark, const World& world, std::size_t wanted, std::size_t k) {
  constexpr int experts_per_rank = 8;
  const std::size_t hidden = std::clamp<std::size_t>(wanted / sizeof(T) / k, 1, widest_row);
  const std::size_t tokens = std::max<std::size_t>(wanted / sizeof(T) / k / hidden, 1);
  std::minstd_rand random{static_cast<unsigned>(world.rank()) + 1};
  std::vector<int> ids(tokens * k);
  std::vector<std::size_t> sent(static_cast<std::size_t>(world.size())), received = sent;
  for (int& id : ids) {
    id = std::uniform_int_distribution{0, experts_per_rank * world.size() - 1}(random);
    sent[static_cast<std::size_t>(id / experts_per_rank)] += hidden;
  }
  tutti::all_to_all(world, sent, received);
  const auto routing = tutti::route(world, tutti::view(ids, {tokens, k}), experts_per_rank * world.size());

  auto x = filled<T>(world, {tokens, hidden}, 0), rows = filled<T>(world, {routing.rows(), hidden}, 0);
  auto sorted = filled<T>(world, tokens * k * hidden, 0);
  const auto gates = filled<T>(world, {tokens, k}, 1 / static_cast<float>(k));
  const std::size_t bytes = sorted.size() * sizeof(T);
  float value = 0;  // changes, so that a stale result shows
  const auto runner = [&](tutti::Buffer auto& in, tutti::Buffer auto& out, const std::invocable auto& call) {
    return bench::runner(
        bytes, [&] { tutti::fill(world, in, T{value = value < 100 ? value + 1 : 1}); }, call,
        [&] { return is_all(out, value); });
  };
  const auto race = [&](const std::string& name, const bench::Runner& ours, const bench::Runner& plain) {
    benchmark.run({name + " top-" + std::to_string(k), name_of(tutti::dtype_v<T>), bytes,
                   bench::bus_factor("all_to_all", world.size()), ours, "all_to_all_v", plain});
  };
  race("dispatch", runner(x, rows, [&] { tutti::dispatch(world, routing, x, rows); }),
       runner(sorted, rows, [&] { tutti::all_to_all_v(world, sorted, rows, sent, received); }));
  race("combine", runner(rows, x, [&] { tutti::combine(world, routing, rows, gates, x); }),
       runner(rows, sorted, [&] { tutti::all_to_all_v(world, rows, sorted, received, sent); }));
}

}  // namespace

int main(int argc, char** argv) try {
  const bench::Choices choices{argc, argv, {"rms_norm", "experts"}};
  const World world = tutti::init<tutti::Host>();
  Benchmark benchmark{world, choices};
  for (const std::string& name : choices.collectives) {
    for (const std::string& dtype : choices.dtypes) {
      bench::with_dtype(dtype, [&]<tutti::Reducible T>() {
        for (const std::size_t bytes : choices.sizes) {
          if (name == "rms_norm") race_norm<T>(benchmark, world, bytes);
          if (name != "experts") continue;
          for (const std::size_t k : {1U, 4U}) race_experts<T>(benchmark, world, bytes, k);
        }
      });
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
