#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include <tutti/backend/cpu/cache.hpp>
#include <tutti/backend/cpu/float_conversions.hpp>
#include <tutti/core/row_kernel.hpp>

namespace tutti::detail::cpu {

template <Object Words>
[[gnu::always_inline]] inline void keep_greater(Words& kept, const Words& next) {
  kept = next > kept ? next : kept;
}

template <Object Part>
[[gnu::always_inline]] inline void fill_lanes(Part& part, const float& value) {
  part = value - Part{};  // changes no value, not even a negative zero
}

#if defined(__x86_64__)
// g++ 12 would do these an element at a time.
[[gnu::target("avx2,f16c")]] inline void fill_lanes(Vector<float, 32>& part, const float& value) {
  asm("vbroadcastss {%1, %0|%0, %1}" : "=x"(part) : "x"(value));
}

[[gnu::target("avx512f,avx512bw,avx512dq,f16c")]] inline void fill_lanes(Vector<float, 64>& part,
                                                                         const float& value) {
  asm("vbroadcastss {%1, %0|%0, %1}" : "=v"(part) : "x"(value));
}

[[gnu::target("avx512f,avx512bw,avx512dq,f16c")]] inline void keep_greater(
    Vector<std::int32_t, 64>& kept, const Vector<std::int32_t, 64>& next) {
  asm("vpmaxsd {%1, %0, %0|%0, %0, %1}" : "+v"(kept) : "v"(next));
}
#endif

/// A batch, or one value for all of its lanes. The callee converts it, since nvcc's warning of a host
/// constructor in a row kernel cannot be suppressed.
template <class T, class Batch>
concept Operand = std::convertible_to<const T&, Batch>;

/// The values of a row kernel, with the arithmetic of strict_float.hpp: one float, or several vectors of
/// `width` bytes. `part` numbers those, so that every loop over them is unrolled.
template <std::size_t width, std::size_t... part>
struct FloatBatch {
  using Part = std::conditional_t<width == sizeof(float), float, Vector<float, width>>;
  using Words = Like<std::int32_t, Part>;
  static constexpr std::size_t part_lanes = width / sizeof(float);
  static constexpr std::int64_t lanes = part_lanes * sizeof...(part);

  FloatBatch() = default;
  TUTTI_HOST_DEVICE FloatBatch(const float& value)
    requires(lanes == 1)
      : parts{value} {}
  /// In every lane.
  [[gnu::always_inline]] FloatBatch(const float& value)
    requires(lanes > 1)
  {
    (fill_lanes(parts[part], value), ...);
  }
  [[gnu::always_inline]] FloatBatch(const std::same_as<FloatBatch<sizeof(float), 0>> auto& one)
    requires(lanes > 1)
      : FloatBatch{one.parts[0]} {}

  template <Operand<FloatBatch> Right>
  [[gnu::always_inline]] FloatBatch operator+(const Right& operand) const {
    FloatBatch result = *this;
    const FloatBatch& right = operand;
    (add(result.parts[part], right.parts[part]), ...);
    return result;
  }

  template <Operand<FloatBatch> Right>
  [[gnu::always_inline]] FloatBatch operator-(const Right& operand) const {
    FloatBatch result = *this;
    const FloatBatch& right = operand;
    (subtract(result.parts[part], right.parts[part]), ...);
    return result;
  }

  template <Operand<FloatBatch> Right>
  [[gnu::always_inline]] FloatBatch operator*(const Right& operand) const {
    FloatBatch result = *this;
    const FloatBatch& right = operand;
    (multiply(result.parts[part], right.parts[part]), ...);
    return result;
  }

  template <Operand<FloatBatch> Right>
  [[gnu::always_inline]] FloatBatch operator/(const Right& operand) const {
    FloatBatch result = *this;
    const FloatBatch& right = operand;
    (divide<float>(result.parts[part], right.parts[part]), ...);
    return result;
  }

  /// Of values that are not positive, within two units in the last place. Below -87 it is 0.
  [[nodiscard, gnu::always_inline]] FloatBatch exp() const {
    // exp(x) = 2^n exp(r), with |r| <= ln(2) / 2. Adding `shift` rounds to an integer, in the lowest bits.
    constexpr float shift = 0x1.8p23F, ln2_high = 0x1.63p-1F, ln2_low = -0x1.bd0106p-13F;
    const FloatBatch shifted = *this * 0x1.715476p0F + shift;
    const FloatBatch n = shifted - shift;
    const FloatBatch r = *this - n * ln2_high - n * ln2_low;
    FloatBatch series = (r * (1.0F / 5040) + 1.0F / 720) * r + 1.0F / 120;
    series = ((((series * r + 1.0F / 24) * r + 1.0F / 6) * r + 0.5F) * r + 1.0F) * r + 1.0F;
    (finish_exp(series.parts[part], shifted.parts[part], parts[part]), ...);
    return series;
  }

  /// Raises `orders` to the greatest order in each of a part's lanes.
  [[gnu::always_inline]] void raise_orders(Words& orders) const { (raise_order(orders, parts[part]), ...); }

  Part parts[sizeof...(part)];

 private:
  [[gnu::always_inline]] static void finish_exp(Part& series, const Part& shifted, const Part& x) {
    Like<std::uint32_t, Part> power;
    read_bits(power, shifted);
    power = (power + 127U) << 23;
    Part factor;
    std::memcpy(&factor, &power, sizeof factor);
    multiply(series, factor);

    constexpr std::int32_t bits_of_87 = 0x42AE'0000;
    Words magnitude, bits;
    read_bits(magnitude, x);
    read_bits(bits, series);
    magnitude &= 0x7FFF'FFFF;
    bits &= ~(((bits_of_87 - magnitude) & (magnitude - 0x7F80'0001)) >> 31);
    std::memcpy(&series, &bits, sizeof series);
  }

  /// It repeats `to_order`, since nvcc allows no vectors in a function that a GPU could run.
  [[gnu::always_inline]] static void raise_order(Words& orders, const Part& values) {
    Words bits;
    read_bits(bits, values);
    const Words sign = bits >> 31, magnitude = bits & 0x7FFF'FFFF, is_nan = (0x7F80'0000 - magnitude) >> 31;
    bits = (((magnitude ^ sign) - sign) & ~is_nan) | (0x7FC0'0000 & is_nan);
    keep_greater(orders, bits);
  }
};

/// The Columns of a CPU: as many as a FloatBatch has lanes.
template <std::size_t width, std::size_t... part>
struct ColumnBatch {
  using Values = FloatBatch<width, part...>;
  static_assert(std::size_t{Values::lanes} <= max_columns);

  template <KernelFloat T>
  [[gnu::always_inline]] Values load(const T* row) const {
    Values values;
    (load_part(values.parts[part], row + index + part * Values::part_lanes), ...);
    return values;
  }

  template <KernelFloat T, Operand<Values> Given>
  [[gnu::always_inline]] Values store(T* row, const Given& values) const {
    Values rounded = values;
    store_parts(row + index, rounded.parts[part]...);
    return rounded;
  }

  template <KernelFloat T>
  [[gnu::always_inline]] void copy(T* to, const T* from) const {
    (copy_vector<part * width / sizeof(T)>(to + index, from + index), ...);
  }

  template <KernelFloat T>
  [[gnu::always_inline]] void prefetch(const T* row) const {
    const auto ahead = reinterpret_cast<std::uintptr_t>(row + index) + row_prefetch_distance;
    for (std::size_t line = 0; line != Values::lanes * sizeof(T) / cache_line; ++line)
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + line * cache_line));
  }

  std::int64_t index;

 private:
  /// Copies one vector from this lane on, if the batch has that lane.
  template <std::size_t lane, KernelFloat T>
  [[gnu::always_inline]] static void copy_vector(T* to, const T* from) {
    if constexpr (lane < Values::lanes) {
      std::conditional_t<Values::lanes == 1, T, Vector<std::uint8_t, width>> bits;
      std::memcpy(static_cast<void*>(&bits), from + lane, sizeof bits);
      std::memcpy(static_cast<void*>(to + lane), &bits, sizeof bits);
    }
  }
};

}  // namespace tutti::detail::cpu
