#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <tutti/core/dtype.hpp>
#include <tutti/core/host_device.hpp>

// A row kernel is arithmetic that is written once for the CPU and the GPU. It is a struct of pointers and
// numbers with a member `rows`, and `kernel(group, row)` does one row. Rows run in any order, or at once.
//
// A thread group is the threads that do one row together: a thread block on a GPU, and one thread on a CPU.
// It hands a row's columns to a function of the kernel: one to each thread on a GPU, and a batch of SIMD
// lanes on a CPU. Values are loaded as float32, have `+`, `-` and `*`, and are rounded when they are stored.
namespace tutti::detail {
TUTTI_BEGIN_ROW_KERNELS

/// The elements that row kernels compute with.
template <class T>
concept KernelFloat = OneOf<std::remove_const_t<T>, float, bfloat16, float16>;

/// The most columns that a thread has in hand.
inline constexpr std::size_t max_columns = 32;

/// The columns that a thread has in hand, from `index` on. `store` returns what a later load would.
template <class At>
concept Columns = requires(const At& at, float* row) {
  { at.index } -> std::convertible_to<std::int64_t>;
  at.store(row, at.load(row));
  at.prefetch(row);  // for memory that another core has written
};

/// All of a group's threads call `sync`, `reduce`, `sum` and `greatest` together, and get the same result.
/// `Float` is one value, and also has `/`. The members that take a function of Columns are
///   `for_each(count, function)`;
///   `sum(count, function)`, the Float that its values add up to;
///   `greatest(count, function)`, the greatest `order_of` its values, or INT32_MIN.
template <class G>
concept ThreadGroup = requires(const G& group, typename G::Float value, std::uint64_t word,
                               std::uint64_t (*combine)(std::uint64_t, std::uint64_t)) {
  { group.thread() } -> std::same_as<std::int64_t>;
  { group.threads() } -> std::same_as<std::int64_t>;
  group.sync();
  { group.reduce(word, combine) } -> std::same_as<std::uint64_t>;
  group.publish(&word, word);  // a store that the host sees after this thread's earlier ones
  { group.column(0) } -> Columns;

  { group.bits_of(value) } -> std::same_as<std::int32_t>;
  { group.from_bits(0) } -> std::same_as<typename G::Float>;
  group.sqrt(value);
  group.log(value);
  group.exp(value);  // of a value that is not positive, or of the values of Columns
};

template <class K>
concept RowKernel = std::is_trivially_copyable_v<K> && std::same_as<decltype(K::rows), std::int64_t>;

/// `std::bit_cast`, which a GPU lacks.
template <Object To, Object From>
TUTTI_HOST_DEVICE To with_bits_of(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// Turns the bits of floats into integers that compare as the floats do. Both zeros are equal, and a NaN is
/// the greatest.
TUTTI_HOST_DEVICE void to_order(std::int32_t& bits) {
  const std::int32_t sign = bits >> 31;
  const std::int32_t magnitude = bits & 0x7FFF'FFFF;
  const std::int32_t is_nan = (0x7F80'0000 - magnitude) >> 31;
  bits = (((magnitude ^ sign) - sign) & ~is_nan) | (0x7FC0'0000 & is_nan);
}

template <ThreadGroup G>
TUTTI_HOST_DEVICE std::int32_t order_of(const G& group, const typename G::Float& value) {
  std::int32_t bits = group.bits_of(value);
  to_order(bits);
  return bits;
}

template <ThreadGroup G>
TUTTI_HOST_DEVICE typename G::Float value_of(const G& group, std::int32_t order) {
  const std::uint32_t negated = 0U - static_cast<std::uint32_t>(order);  // INT32_MIN is an order too
  return group.from_bits(order < 0 ? static_cast<std::int32_t>(negated) | INT32_MIN : order);
}

/// Divides the indices below `count` among the threads.
template <ThreadGroup G, std::invocable<std::int64_t> Function>
TUTTI_HOST_DEVICE void for_each_index(const G& group, std::int64_t count, Function function) {
  for (std::int64_t index = group.thread(); index < count; index += group.threads()) function(index);
}

/// The greatest word that `function` gives for an index below `count`, or 0.
template <ThreadGroup G, std::invocable<std::int64_t> Function>
TUTTI_HOST_DEVICE std::uint64_t greatest_word(const G& group, std::int64_t count, Function function) {
  const auto greater = [](std::uint64_t left, std::uint64_t right) { return left < right ? right : left; };
  std::uint64_t own = 0;
  for_each_index(group, count, [&](std::int64_t index) { own = greater(own, function(index)); });
  return group.reduce(own, greater);
}

/// The first index that meets a condition, or `count`.
template <ThreadGroup G, std::predicate<std::int64_t> Condition>
TUTTI_HOST_DEVICE std::int64_t first_index(const G& group, std::int64_t count, Condition condition) {
  return count - static_cast<std::int64_t>(greatest_word(group, count, [&](std::int64_t index) {
           return static_cast<std::uint64_t>(condition(index) ? count - index : 0);
         }));
}

TUTTI_HOST_DEVICE std::int64_t least_of(std::int64_t left, std::int64_t right) {
  return right < left ? right : left;
}

/// Integers of 32 or 64 bits. Their type is a value, so that it does not multiply the kernels.
struct Integers {
  void* data = nullptr;
  std::int64_t count = 0;
  DType dtype = DType::int64;

  TUTTI_HOST_DEVICE std::int64_t operator[](std::int64_t index) const {
    if (dtype == DType::int32) return static_cast<const std::int32_t*>(data)[index];
    if (dtype == DType::uint32) return static_cast<const std::uint32_t*>(data)[index];
    return static_cast<const std::int64_t*>(data)[index];
  }

  TUTTI_HOST_DEVICE void set(std::int64_t index, std::int64_t value) const {
    if (dtype == DType::int32 || dtype == DType::uint32) {
      static_cast<std::int32_t*>(data)[index] = static_cast<std::int32_t>(value);
    } else {
      static_cast<std::int64_t*>(data)[index] = value;
    }
  }
};

TUTTI_END_ROW_KERNELS
}  // namespace tutti::detail
