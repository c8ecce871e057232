#pragma once

#include <cmath>
#include <cstdint>

#include <tutti/backend/nccl/kernels/thread_block.hpp>
#include <tutti/core/row_kernel.hpp>

namespace tutti::detail::nccl {

/// The Columns of a GPU's thread: one.
template <ThreadBlock Block>
struct ThreadColumn {
  template <KernelFloat T>
  TUTTI_HOST_DEVICE float load(const T* row) const {
    if constexpr (std::same_as<T, float>) {
      return row[index];
    } else {
      return value_in<dtype_v<T>>(block, row[index].bits, 0);
    }
  }

  template <KernelFloat T>
  TUTTI_HOST_DEVICE float store(T* row, float value) const {
    if constexpr (std::same_as<T, float>) {
      row[index] = value;
    } else {
      row[index].bits = static_cast<std::uint16_t>(bits_of<dtype_v<T>>(block, value));
    }
    return load(row);
  }

  TUTTI_HOST_DEVICE void prefetch(const void* /*row*/) const {}

  const Block& block;
  std::int64_t index;
};

/// The ThreadGroup of a GPU: a block whose number of threads is a power of two. Reductions go through a tree
/// in shared memory, so all ranks and runs get the same bits.
template <ThreadBlock Block>
class BlockGroup {
 public:
  using Float = float;
  using Column = ThreadColumn<Block>;

  TUTTI_HOST_DEVICE explicit BlockGroup(const Block& block) : block_{block} {}

  [[nodiscard]] TUTTI_HOST_DEVICE std::int64_t thread() const { return block_.thread(); }
  [[nodiscard]] TUTTI_HOST_DEVICE std::int64_t threads() const { return block_.threads(); }
  TUTTI_HOST_DEVICE void sync() const { block_.sync(); }
  TUTTI_HOST_DEVICE void publish(std::uint64_t* word, std::uint64_t value) const {
    block_.release(word, value);
  }
  [[nodiscard]] TUTTI_HOST_DEVICE Column column(std::int64_t index) const { return {block_, index}; }

  template <std::invocable<std::uint64_t, std::uint64_t> Combine>
  TUTTI_HOST_DEVICE std::uint64_t reduce(std::uint64_t word, Combine combine) const {
    std::uint64_t* const words = block_.shared_words();
    const std::uint32_t own = block_.thread();
    words[own] = word;
    for (std::uint32_t half = block_.threads() / 2; half != 0; half /= 2) {
      sync();
      if (own < half) words[own] = combine(words[own], words[own + half]);
    }
    sync();
    word = words[0];
    sync();  // before the next reduction overwrites it
    return word;
  }

  template <std::invocable<Column> Function>
  TUTTI_HOST_DEVICE void for_each(std::int64_t count, const Function& function) const {
    for (std::int64_t index = thread(); index < count; index += threads()) function(column(index));
  }

  template <std::invocable<Column> Function>
  TUTTI_HOST_DEVICE float sum(std::int64_t count, const Function& function) const {
    float own = 0;
    for_each(count, [&](const Column& at) { own += function(at); });
    return float_in(reduce(word_of(own), [](std::uint64_t left, std::uint64_t right) {
      return word_of(float_in(left) + float_in(right));
    }));
  }

  template <std::invocable<Column> Function>
  TUTTI_HOST_DEVICE std::int32_t greatest(std::int64_t count, const Function& function) const {
    const std::uint64_t above_least = greatest_word(*this, count, [&](std::int64_t index) {
      return static_cast<std::uint64_t>(std::int64_t{order_of(*this, function(column(index)))} - INT32_MIN);
    });
    return static_cast<std::int32_t>(static_cast<std::int64_t>(above_least) + INT32_MIN);
  }

  static TUTTI_HOST_DEVICE std::int32_t bits_of(float value) { return with_bits_of<std::int32_t>(value); }
  static TUTTI_HOST_DEVICE float from_bits(std::int32_t bits) { return with_bits_of<float>(bits); }
  static TUTTI_HOST_DEVICE float sqrt(float value) { return ::sqrtf(value); }
  static TUTTI_HOST_DEVICE float log(float value) { return ::logf(value); }
  static TUTTI_HOST_DEVICE float exp(float value) { return ::expf(value); }

 private:
  static TUTTI_HOST_DEVICE std::uint64_t word_of(float value) { return with_bits_of<std::uint32_t>(value); }
  static TUTTI_HOST_DEVICE float float_in(std::uint64_t word) {
    return with_bits_of<float>(static_cast<std::uint32_t>(word));
  }

  const Block& block_;
};

/// One of `blocks` blocks' share of a kernel's rows.
template <ThreadBlock Block, RowKernel Kernel>
TUTTI_HOST_DEVICE void run_rows_of(const Block& block, std::uint32_t blocks, const Kernel& kernel) {
  for (std::int64_t row = block.index(); row < kernel.rows; row += blocks)
    kernel(BlockGroup<Block>{block}, row);
}

}  // namespace tutti::detail::nccl
