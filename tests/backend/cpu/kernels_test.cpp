// Each vector width against a plain loop, bit for bit, on values that do round. This file is optimised.
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include <tutti/backend/cpu/reduce.hpp>

#include "support/suite.hpp"

namespace cpu = tutti::detail::cpu;
using tutti::Reduction;

namespace {

template <tutti::Reducible T>
T plain_loop(Reduction op, const std::vector<std::vector<T>>& inputs, std::size_t index) {
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  using Wraps = std::conditional_t<std::is_integral_v<T>, std::uint64_t, Wide>;
  Wide total = inputs[0][index];
  for (std::size_t rank = 1; rank < inputs.size(); ++rank) {
    const Wide next = inputs[rank][index];
    if (op == tutti::sum || op == tutti::avg)
      total = static_cast<Wide>(static_cast<Wraps>(total) + static_cast<Wraps>(next));
    if (op == tutti::prod) total = static_cast<Wide>(static_cast<Wraps>(total) * static_cast<Wraps>(next));
    if ((op == tutti::min && next < total) || (op == tutti::max && next > total)) total = next;
    if ((op == tutti::min || op == tutti::max) && std::isnan(total)) total = next;
  }
  return op == tutti::avg ? static_cast<T>(total / static_cast<Wide>(inputs.size())) : static_cast<T>(total);
}

template <tutti::Reducible T>
int count_wrong_elements(cpu::VectorWidth width, std::size_t ranks, std::size_t count) {
  std::mt19937_64 random{1};
  std::vector<std::vector<T>> inputs(ranks, std::vector<T>(count));
  std::vector<const std::byte*> sources;
  for (std::vector<T>& input : inputs) {
    // Random bits hold infinities, NaNs and subnormal numbers too.
    for (std::byte& byte : std::as_writable_bytes(std::span{input})) byte = static_cast<std::byte>(random());
    sources.push_back(reinterpret_cast<const std::byte*>(input.data()));
  }

  int wrong = 0;
  for (const Reduction op : {tutti::sum, tutti::prod, tutti::min, tutti::max, tutti::avg}) {
    std::vector<T> out(count);
    std::vector<T> copy(count);
    cpu::ReduceKernel<tutti::dtype_v<T>>::run(width, op, sources, reinterpret_cast<std::byte*>(out.data()),
                                              reinterpret_cast<std::byte*>(copy.data()), count * sizeof(T));
    for (std::size_t index = 0; index < count; ++index) {
      const T expected = plain_loop(op, inputs, index);
      const auto is_right = [&](T got) {
        return got == expected || (std::isnan(+got) && std::isnan(+expected));
      };
      wrong += is_right(out[index]) && is_right(copy[index]) ? 0 : 1;
    }
  }
  return wrong;
}

/// The sum of two ranks has loops of its own, one of them for a few elements.
template <tutti::Reducible T>
int count_wrong_elements(cpu::VectorWidth width) {
  return count_wrong_elements<T>(width, 3, 4096 + 37) + count_wrong_elements<T>(width, 2, 4096 + 57) +
         count_wrong_elements<T>(width, 2, 3);
}

}  // namespace

TEST_CASE("every vector width equals a plain loop") {
  const auto width = GENERATE(cpu::VectorWidth::portable, cpu::VectorWidth::avx2, cpu::VectorWidth::avx512);
  CAPTURE(width);
  SKIP_UNLESS(width <= cpu::widest_vectors(), "this processor lacks vectors of that width");
  CHECK(count_wrong_elements<std::int8_t>(width) == 0);
  CHECK(count_wrong_elements<std::uint32_t>(width) == 0);
  CHECK(count_wrong_elements<std::int64_t>(width) == 0);
  CHECK(count_wrong_elements<float>(width) == 0);
  CHECK(count_wrong_elements<double>(width) == 0);
  CHECK(count_wrong_elements<tutti::bfloat16>(width) == 0);
  CHECK(count_wrong_elements<tutti::float16>(width) == 0);
  CHECK(count_wrong_elements<tutti::float8_e4m3>(width) == 0);
}
