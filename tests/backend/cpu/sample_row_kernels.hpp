#pragma once

#include <cstdint>

#include <tutti/backend/cpu/row_kernels.hpp>

#include "kernel_call.hpp"

namespace kernel_checks {

/// Uses every operation, and each dtype.
struct Softmax {
  std::int64_t rows, columns;
  const float* in;
  float* exponentials;
  tutti::bfloat16* brains;
  tutti::float16* halves;
  float* logarithms;

  template <tutti::detail::ThreadGroup G>
  void operator()(const G& group, std::int64_t row) const {
    using tutti::detail::Columns, tutti::detail::value_of;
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

/// Rounds one row to each narrow dtype, and widens it again.
struct RoundTrip {
  std::int64_t rows, columns;
  const float* in;
  tutti::bfloat16* brains;
  tutti::float16* halves;
  float* from_brains;
  float* from_halves;

  template <tutti::detail::ThreadGroup G>
  void operator()(const G& group, std::int64_t /*row*/) const {
    group.for_each(columns, [&](const tutti::detail::Columns auto& at) {
      at.store(brains, at.load(in));
      at.store(from_brains, at.load(brains));
      at.store(from_halves, at.store(halves, at.load(in)));
    });
  }
};

struct RowKernels {
  void (*softmax)(cpu::VectorWidth, const Softmax&);
  void (*round_trip)(cpu::VectorWidth, const RoundTrip&);
};

/// Compiled with the flags of the file that calls this.
inline RowKernels row_kernels() {
  return {cpu::RowKernelRunner<Softmax>::run, cpu::RowKernelRunner<RoundTrip>::run};
}

}  // namespace kernel_checks
