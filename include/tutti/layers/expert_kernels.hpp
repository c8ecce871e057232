#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tutti/core/row_kernel.hpp>

namespace tutti::detail {
TUTTI_BEGIN_ROW_KERNELS

/// Gives the row of a slot, or null if it has none.
template <class Table>
concept RowTable = requires(const Table& table, std::int64_t slot) {
  { table[slot] } -> std::convertible_to<const void*>;
};

template <KernelFloat T>
struct RowsByPosition {
  T* first;
  std::int64_t columns;
  const std::int64_t* positions;  ///< -1 for none

  TUTTI_HOST_DEVICE T* operator[](std::int64_t slot) const {
    return positions[slot] < 0 ? nullptr : first + positions[slot] * columns;
  }
};

template <KernelFloat T>
struct RowsByAddress {
  const std::byte* const* addresses;

  TUTTI_HOST_DEVICE const T* operator[](std::int64_t slot) const {
    return reinterpret_cast<const T*>(addresses[slot]);
  }
};

/// Copies each row of `in` to the rows of its `k` slots.
template <KernelFloat T>
struct CopyToSlots {
  std::int64_t rows, k;
  const T* in;
  RowsByPosition<T> out;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    for (std::int64_t slot = row * k; slot < (row + 1) * k; ++slot) {
      if (T* const to = out[slot])
        for_each_index(group, out.columns,
                       [&](std::int64_t column) { to[column] = in[row * out.columns + column]; });
    }
  }
};

/// The reverse for one slot a row, with zeros where that has none.
template <KernelFloat T>
struct CopyFromSlots {
  std::int64_t rows;
  RowsByPosition<const T> in;
  T* out;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    const T* const from = in[row];
    for_each_index(group, in.columns, [&](std::int64_t column) {
      out[row * in.columns + column] = from != nullptr ? from[column] : T{};
    });
  }
};

/// Each row of `out` is the sum of its `k` slots' rows, in order, each times its gate.
template <RowTable Table, KernelFloat Gate, KernelFloat Out>
struct SumSlots {
  std::int64_t rows, columns, k;
  Table in;
  const Gate* gates;  ///< null if all are 1
  Out* out;
  std::int64_t out_pitch;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    using Float = typename G::Float;
    Out* const to = out + row * out_pitch;
    const auto gate_of = [&](std::int64_t slot) TUTTI_VECTORISED {
      return gates != nullptr ? group.column(slot).load(gates) : Float{1.0F};
    };
    const auto term = [](const Columns auto& at, const KernelFloat auto* from, const Float& gate)
                          TUTTI_VECTORISED {
                            at.prefetch(from);
                            return at.load(from) * gate;
                          };
    // The first slot is looked up once, and not for each column.
    const std::int64_t end = (row + 1) * k;
    std::int64_t first = row * k;
    while (first < end && in[first] == nullptr) ++first;
    if (first == end)
      return group.for_each(columns, [&](const Columns auto& at) TUTTI_VECTORISED { at.store(to, 0.0F); });
    const auto* const first_row = in[first];
    const Float first_gate = gate_of(first);
    group.for_each(columns, [&](const Columns auto& at) TUTTI_VECTORISED {
      auto total = term(at, first_row, first_gate);
      for (std::int64_t slot = first + 1; slot < end; ++slot) {
        if (const auto* const from = in[slot]) total = total + term(at, from, gate_of(slot));
      }
      at.store(to, total);
    });
  }
};

/// `gradients` starts as those of each row's token. It ends as those of the row, and `products` as those of
/// the row's gate.
template <KernelFloat T, KernelFloat Gate>
struct ApplyGates {
  std::int64_t rows, columns;
  const T* values;
  const Gate* gates;
  T* gradients;
  float* products;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    const typename G::Float gate = group.column(row).load(gates);
    const typename G::Float product = group.sum(columns, [&](const Columns auto& at) TUTTI_VECTORISED {
      const auto gradient = at.load(gradients + row * columns);
      at.store(gradients + row * columns, gradient * gate);
      return gradient * at.load(values + row * columns);
    });
    if (group.thread() == 0) group.column(row).store(products, product);
  }
};

TUTTI_END_ROW_KERNELS
}  // namespace tutti::detail
