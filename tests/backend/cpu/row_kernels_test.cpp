// The arithmetic of row kernels at each vector width, compiled with optimisation.
#include <cmath>
#include <random>
#include <vector>

#include <tutti/backend/cpu/row_kernels.hpp>

#include "support/suite.hpp"

namespace {

using namespace tutti::detail;

/// Uses every operation, and each dtype.
struct Softmax {
  std::int64_t rows, columns;
  const float* in;
  float* exponentials;
  tutti::bfloat16* brains;
  tutti::float16* halves;
  float* logarithms;

  template <ThreadGroup G>
  void operator()(const G& group, std::int64_t row) const {
    const std::int64_t first = row * columns;
    const auto greatest =
        value_of(group, group.greatest(columns, [&](const Columns auto& at) { return at.load(in + first); }));
    const auto sum = group.sum(columns, [&](const Columns auto& at) {
      const auto values = at.store(exponentials + first, group.exp(at.load(in + first) - greatest));
      at.store(brains + first, values);
      at.store(halves + first, values);
      return at.load(brains + first) * 3.0F + at.load(halves + first);
    });
    group.column(row).store(logarithms, group.log(sum) / group.sqrt(sum));
  }
};

}  // namespace

TEST_CASE("row kernels give the same bits at every vector width, and exp is within two units") {
  constexpr std::size_t rows = 500, columns = 109;
  std::minstd_rand random{1};
  std::vector<float> in(rows * columns);
  for (float& value : in) value = std::uniform_real_distribution{-86.0F, 0.0F}(random);
  for (std::size_t row = 0; row < rows; ++row) in[row * columns + row % columns] = 0;

  std::vector<float> first;
  for (const auto width : {cpu::VectorWidth::portable, cpu::VectorWidth::avx2, cpu::VectorWidth::avx512}) {
    if (width > cpu::widest_vectors()) continue;
    std::vector<float> out(in.size() + rows);
    std::vector<tutti::bfloat16> brains(in.size());
    std::vector<tutti::float16> halves(in.size());
    cpu::RowKernelRunner<Softmax>::run(
        width, {rows, columns, in.data(), out.data(), brains.data(), halves.data(), out.data() + in.size()});
    for (std::size_t index = 0; index < in.size(); ++index) {
      if (std::abs(out[index] / std::exp(double{in[index]}) - 1) > 0x1p-22 ||
          brains[index].bits != tutti::bfloat16{out[index]}.bits ||
          halves[index].bits != tutti::float16{out[index]}.bits)
        FAIL("exp(" << in[index] << ") at a width of " << static_cast<int>(width));
    }
    if (first.empty()) first = out;
    CHECK((out == first));
  }
}
