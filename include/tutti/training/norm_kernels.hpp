#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>

#include <tutti/training/strided_box.hpp>

// The kernels of the gradients' norm. Each takes a list of gradients in its arguments, so that many tensors
// need few launches. Doubles are volatile where a compiler might otherwise reorder or fuse their arithmetic.
namespace tutti::detail {
TUTTI_BEGIN_ROW_KERNELS

/// By its bits, since under -ffast-math every value counts as finite.
TUTTI_HOST_DEVICE bool is_finite(double value) {
  return (with_bits_of<std::uint64_t>(value) >> 52 & 0x7FF) != 0x7FF;
}

/// The sum of the threads' values.
template <ThreadGroup G>
TUTTI_HOST_DEVICE double add_up(const G& group, double own) {
  return with_bits_of<double>(
      group.reduce(with_bits_of<std::uint64_t>(own), [](std::uint64_t left, std::uint64_t right) {
        return with_bits_of<std::uint64_t>(with_bits_of<double>(left) + with_bits_of<double>(right));
      }));
}

struct GradientBox {
  StridedBox box;
  void* data;  ///< of the tensor
  DType dtype;
  double weight;  ///< of its squares
};

/// Boxes whose elements, end to end, are divided evenly among a kernel's rows.
struct GradientList {
  static constexpr int capacity = 20;  // CUDA takes 4 KiB of arguments
  static constexpr std::int64_t max_rows = 1024;

  [[nodiscard]] std::int64_t rows() const { return least_of(runs_in(count), max_rows); }

  /// Calls `visit(box, values, length)` for each run of a row, with `values` of the box's type.
  template <std::copy_constructible Visit>
  TUTTI_HOST_DEVICE void for_each_run(std::int64_t row, std::int64_t of_rows, const Visit& visit) const {
    const std::int64_t per_row = ((count - 1) / (of_rows * elements_per_run) + 1) * elements_per_run;
    std::int64_t begin = row * per_row;
    for (int next = 0; next < size && begin + per_row > 0; begin -= boxes[next++].box.count) {
      const GradientBox& entry = boxes[next];
      entry.box.for_each_run(
          begin < 0 ? 0 : begin, least_of(begin + per_row, entry.box.count),
          [&](std::int64_t /*index*/, std::int64_t position, std::int64_t length) TUTTI_VECTORISED {
            switch (entry.dtype) {
              case DType::float16: return visit(entry, static_cast<float16*>(entry.data) + position, length);
              case DType::bfloat16:
                return visit(entry, static_cast<bfloat16*>(entry.data) + position, length);
              case DType::float32: return visit(entry, static_cast<float*>(entry.data) + position, length);
              default: return visit(entry, static_cast<double*>(entry.data) + position, length);
            }
          });
    }
  }

  GradientBox boxes[capacity];
  int size = 0;
  std::int64_t count = 0;  ///< of all their elements
};

/// Adds to each row's sum: the weighted squares, or else only what is not finite.
struct AddSquares {
  std::int64_t rows;
  GradientList list;
  bool counts_finite;
  double* sums;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    volatile double total = 0;
    list.for_each_run(row, rows,
                      [&](const GradientBox& entry, const Object auto* values, std::int64_t length)
                          TUTTI_VECTORISED {
                            const volatile double weighted = squares_of(group, values, length) * entry.weight;
                            if (counts_finite || !is_finite(weighted)) total = total + weighted;
                          });
    if (group.thread() == 0) sums[row] += total;
  }

  /// A run whose squares leave the range of float32 is taken again, scaled by a power of two.
  template <ThreadGroup G, KernelFloat T>
  TUTTI_HOST_DEVICE double squares_of(const G& group, const T* values, std::int64_t length) const {
    for (float scale = 1;;) {
      const double sum =
          with_bits_of<float>(group.bits_of(group.sum(length, [&](const Columns auto& at) TUTTI_VECTORISED {
            const auto value = at.load(values) * scale;
            return value * value;
          })));
      if (scale != 1) return sum * (scale < 1 ? 0x1p160 : 0x1p-160);
      if (is_finite(sum) && sum >= 0x1p-60) return sum;
      scale = is_finite(sum) ? 0x1p80F : 0x1p-80F;
    }
  }

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE double squares_of(const G& group, const double* values, std::int64_t length) const {
    volatile double own = 0;
    for_each_index(group, length, [&](std::int64_t index) {
      const volatile double square = values[index] * values[index];
      if (counts_finite || !is_finite(values[index])) own = own + square;
    });
    return add_up(group, own);
  }
};

/// Leaves the sum of all rows' sums in `total`.
struct AddRows {
  std::int64_t rows, count;
  const double* sums;
  double* total;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t /*row*/) const {
    volatile double own = 0;
    for_each_index(group, count, [&](std::int64_t index) { own = own + sums[index]; });
    const double all = add_up(group, own);
    if (group.thread() == 0) *total = all;
  }
};

/// Writes what the model's sum of squares says, to whichever is not null.
struct WriteNorm {
  std::int64_t rows;
  const double* squares;
  float* norm;
  Integers is_finite_flag;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t /*row*/) const {
    if (group.thread() != 0) return;
    if (norm != nullptr) *norm = static_cast<float>(::sqrt(*squares));
    if (is_finite_flag.data != nullptr) is_finite_flag.set(0, is_finite(*squares) ? 1 : 0);
  }
};

struct ClipGradients {
  std::int64_t rows;
  GradientList list;
  const double* squares;
  double limit;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    const double divisor = ::sqrt(*squares) + 1e-6;
    if (!is_finite(*squares) || divisor <= limit) return;
    const double factor = limit / divisor;
    list.for_each_run(row, rows,
                      [&]<Object T>(const GradientBox& /*entry*/, T* values, std::int64_t length)
                          TUTTI_VECTORISED { scale_run(group, values, length, factor); });
  }

  template <ThreadGroup G, KernelFloat T>
  static TUTTI_HOST_DEVICE void scale_run(const G& group, T* values, std::int64_t length, double factor) {
    const auto narrow = static_cast<float>(factor);
    group.for_each(
        length, [&](const Columns auto& at) TUTTI_VECTORISED { at.store(values, at.load(values) * narrow); });
  }

  template <ThreadGroup G>
  static TUTTI_HOST_DEVICE void scale_run(const G& group, double* values, std::int64_t length,
                                          double factor) {
    for_each_index(group, length, [&](std::int64_t index) { values[index] *= factor; });
  }
};

TUTTI_END_ROW_KERNELS
}  // namespace tutti::detail
