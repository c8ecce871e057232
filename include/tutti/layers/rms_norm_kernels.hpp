#pragma once

#include <cstddef>
#include <cstdint>

#include <tutti/core/row_kernel.hpp>

namespace tutti::detail {
TUTTI_BEGIN_ROW_KERNELS

/// The ranks' parts of a sum, which are added in order. After an all-reduce there is one.
template <KernelFloat T>
struct Addends {
  const T* first = nullptr;
  const std::byte* const* others = nullptr;
  std::int64_t other_count = 0;

  template <Columns At>
  TUTTI_HOST_DEVICE auto load(const At& at, std::int64_t offset) const {
    at.prefetch(first + offset);
    auto total = at.load(first + offset);
    for (std::int64_t other = 0; other < other_count; ++other) {
      const T* const next = reinterpret_cast<const T*>(others[other]) + offset;
      at.prefetch(next);
      total = total + at.load(next);
    }
    return total;
  }
};

/// The parts of two CPU ranks. The peer's is in a buffer that this rank sends next, so each cache line gets a
/// line of the next chunk as soon as it has been read.
template <KernelFloat T>
struct PairOfAddends {
  const T *first, *second;  ///< in rank order
  const T* theirs;          ///< one of those
  const T* next;            ///< this rank's next chunk
  std::int64_t next_count;
  T* send_buffer;

  template <Columns At>
  TUTTI_HOST_DEVICE auto load(const At& at, std::int64_t offset) const {
    at.prefetch(theirs + offset);
    const auto total = at.load(first + offset) + at.load(second + offset);
    if (offset < next_count) at.copy(send_buffer + offset, next + offset);
    return total;
  }
};

/// One row, which is the sum of the addends, and with `accumulates` of its own values too.
template <KernelFloat T, KernelFloat Out>
struct AddUp {
  std::int64_t rows, columns;
  Addends<T> addends;
  Out* out;
  bool accumulates;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t /*row*/) const {
    group.for_each(columns, [&](const Columns auto& at) TUTTI_VECTORISED {
      const auto sum = addends.load(at, 0);
      accumulates ? at.store(out, sum + at.load(out)) : at.store(out, sum);
    });
  }
};

/// The buffers of a norm.
template <KernelFloat Residual, KernelFloat Weight, KernelFloat Out>
struct NormOperands {
  std::int64_t columns;
  Residual* residual;
  const Weight* weight;
  Out* out;
  float epsilon;

  [[nodiscard]] NormOperands from_row(std::int64_t row) const {
    return {columns, residual + row * columns, weight, out + row * columns, epsilon};
  }
};

/// Adds the addends, if there are any, to the residual, and normalises that as it is stored.
template <KernelFloat T, KernelFloat Residual, KernelFloat Weight, KernelFloat Out,
          OneOf<Addends<T>, PairOfAddends<T>> Sum = Addends<T>>
struct RmsNorm {
  std::int64_t rows;
  Sum addends;
  NormOperands<Residual, Weight, Out> operands;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    using Float = typename G::Float;
    const std::int64_t columns = operands.columns;
    Residual* const residual = operands.residual + row * columns;
    Out* const out = operands.out + row * columns;
    const Float squares = group.sum(columns, [&](const Columns auto& at) TUTTI_VECTORISED {
      auto values = at.load(residual);
      if (addends.first != nullptr) values = at.store(residual, addends.load(at, row * columns) + values);
      return values * values;
    });
    const Float factor = Float{1.0F} / group.sqrt(squares / static_cast<float>(columns) + operands.epsilon);
    group.for_each(columns, [&](const Columns auto& at) TUTTI_VECTORISED {
      at.store(out, at.load(residual) * factor * at.load(operands.weight));
    });
  }
};

TUTTI_END_ROW_KERNELS
}  // namespace tutti::detail
