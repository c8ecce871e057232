#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tutti/training/strided_box.hpp>

// The kernels that move elements between a segment of a tensor and flat memory.
namespace tutti::detail {
TUTTI_BEGIN_ROW_KERNELS

/// The same stretch of `parts` shares of a segment. In flat memory they lie end to end, each of `length`
/// elements, of which those past the segment's end are left out.
struct ShareChunk {
  StridedBox box;
  std::int64_t first;  ///< the index in the box of the first share's stretch
  std::int64_t length;
  std::int64_t parts = 1;
  std::int64_t share_length = 0;  ///< from one share to the next

  [[nodiscard]] std::int64_t rows() const { return parts * runs_in(length); }

  /// Calls `visit(position, flat_position, length)` for each run of one of those rows.
  template <std::invocable<std::int64_t, std::int64_t, std::int64_t> Visit>
  TUTTI_HOST_DEVICE void for_each_run(std::int64_t row, const Visit& visit) const {
    const std::int64_t part = row % parts;
    const std::int64_t start = first + part * share_length;
    const std::int64_t begin = start + row / parts * elements_per_run;
    box.for_each_run(begin, least_of(least_of(begin + elements_per_run, start + length), box.count),
                     [&](std::int64_t index, std::int64_t position, std::int64_t count)
                         TUTTI_VECTORISED { visit(position, part * length + index - start, count); });
  }
};

/// Writes the tensor's elements times a factor to flat memory, or adds them to it.
template <KernelFloat T>
struct Pack {
  std::int64_t rows;
  ShareChunk chunk;
  const T* tensor;
  float* flat;
  float factor = 1;
  bool adds = false;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    chunk.for_each_run(row, [&](std::int64_t from, std::int64_t to, std::int64_t length) TUTTI_VECTORISED {
      group.for_each(length, [&](const Columns auto& at) TUTTI_VECTORISED {
        const auto value = at.load(tensor + from) * factor;
        at.store(flat + to, adds ? at.load(flat + to) + value : value);
      });
    });
  }
};

template <KernelFloat Flat, KernelFloat T>
struct Unpack {
  std::int64_t rows;
  ShareChunk chunk;
  const Flat* flat;
  T* tensor;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    chunk.for_each_run(row, [&](std::int64_t to, std::int64_t from, std::int64_t length) TUTTI_VECTORISED {
      group.for_each(length, [&](const Columns auto& at)
                                 TUTTI_VECTORISED { at.store(tensor + to, at.load(flat + from)); });
    });
  }
};

/// Replaces each master weight that does not round to its narrow weight, which something else has then
/// written.
template <KernelFloat T>
struct RefreshMasters {
  std::int64_t rows;
  ShareChunk chunk;
  const T* weights;
  float* masters;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    chunk.for_each_run(row, [&](std::int64_t from, std::int64_t to, std::int64_t length) TUTTI_VECTORISED {
      // Zero where they are equal. The factor keeps the square of any other difference from underflowing.
      const auto distance = [&](const Columns auto& at) TUTTI_VECTORISED {
        T rounded[max_columns];
        auto at_start = at;
        at_start.index = 0;
        const auto difference =
            (at_start.store(rounded, at.load(masters + to)) - at.load(weights + from)) * 0x1p64F;
        return difference * difference;
      };
      if (group.bits_of(group.sum(length, distance)) == 0) return;
      for_each_index(group, length, [&](std::int64_t index) {
        const auto at = group.column(index);
        if (group.bits_of(distance(at)) != 0) at.store(masters + to, at.load(weights + from));
      });
    });
  }
};

/// Calls `visit` with `data` as a pointer to the KernelFloat of this dtype.
template <std::invocable<float*> Visit>
void visit_floats(DType dtype, std::byte* data, const Visit& visit) {
  if (dtype == DType::float32) return visit(reinterpret_cast<float*>(data));
  dtype == DType::bfloat16 ? visit(reinterpret_cast<bfloat16*>(data))
                           : visit(reinterpret_cast<float16*>(data));
}

constexpr bool is_kernel_float(DType dtype, std::size_t element_bytes) {
  return (dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16) &&
         element_bytes == size_of(dtype);
}

TUTTI_END_ROW_KERNELS
}  // namespace tutti::detail
