// The row kernels on Host in a file that nvcc compiles, which takes them for device code too.
#undef TUTTI_WARN_OF_HOST_CALLS

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include <tutti/layers.hpp>
#include <tutti/training.hpp>
#include <tutti/tutti.hpp>

namespace {

using Values = std::vector<tutti::bfloat16>;
using World = tutti::Communicator<tutti::Host>;
constexpr std::size_t columns = 70;

template <std::ranges::range Range>
void expect_all(const std::string& what, const Range& values, double expected) {
  for (const auto value : values) {
    if (!(std::abs(static_cast<float>(value) - expected) < 0.01))
      throw std::runtime_error{what + " is wrong"};
  }
}

void check_norm(const World& world) {
  Values x(columns), residual(columns, 1.0F), weight(columns, 2.0F);
  tutti::fill(world, x, tutti::bfloat16{1.5F});
  tutti::scale(world, x, 2);
  tutti::all_reduce_rms_norm(world, x, residual, weight, x);
  expect_all("the residual", residual, 7);
  expect_all("the norm", x, 2);
}

void check_vocabulary(const World& world) {
  const tutti::Slice words = tutti::shard_vocabulary(2 * columns, world.rank(), world.size());
  Values logits(columns, -3.0F), table(columns * 3, static_cast<float>(world.rank() + 1)), embedded(3);
  if (world.rank() == 1) logits[9] = -1.0F;
  std::vector<int> ids(1);
  std::vector<float> losses(1);
  const auto row = tutti::view(logits, {1, columns});
  tutti::vocab_argmax(world, row, words, ids);
  expect_all("the arg-max", ids, columns + 9);
  tutti::vocab_cross_entropy(world, row, words, ids, losses, row);
  expect_all("the loss", losses, std::log(1 + (2 * columns - 1) * std::exp(-2.0)));
  tutti::vocab_embedding(world, tutti::view(table, {columns, 3}), words, ids, embedded);
  expect_all("the embedding", embedded, 2);
}

void check_experts(const World& world) {
  const std::vector<int> ids{1 - world.rank()};
  const auto routing = tutti::route(world, tutti::view(ids, {1, 1}), 2);
  Values x(columns, static_cast<float>(world.rank() + 1)), rows(columns), gates(1, 0.5F);
  tutti::dispatch(world, routing, tutti::view(x, {1, columns}), rows);
  expect_all("dispatch", rows, 2 - world.rank());
  tutti::combine(world, routing, rows, gates, tutti::view(x, {1, columns}));
  expect_all("combine", x, 0.5 * (world.rank() + 1));
}

}  // namespace

/// Only compiled.
double clip(tutti::Parameters<tutti::Host>& parameters) { return tutti::clip_gradients(parameters, 1.0); }

int main() {
  return tutti::spawn(2, [] {
    const World world = tutti::init<tutti::Host>();
    check_norm(world);
    check_vocabulary(world);
    check_experts(world);
  });
}
