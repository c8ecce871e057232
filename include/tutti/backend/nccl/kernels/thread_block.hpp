#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>

#include <tutti/core/dtype.hpp>
#include <tutti/core/host_device.hpp>
#include <tutti/core/row_kernel.hpp>

namespace tutti::detail::nccl {

/// One thread's view of its block, and the instructions that differ between a GPU and the host.
/// The atomic ones reach the whole system.
template <class B>
concept ThreadBlock = requires(const B& block, std::uint64_t* word, std::uint64_t value, float number) {
  { block.index() } -> std::same_as<std::uint32_t>;
  { block.thread() } -> std::same_as<std::uint32_t>;
  { block.threads() } -> std::same_as<std::uint32_t>;
  block.sync();
  { block.shared_words() } -> std::same_as<std::uint64_t*>;   // one for each thread
  { block.all(true) } -> std::same_as<bool>;                  // a barrier, and a vote
  { block.broadcast(value) } -> std::same_as<std::uint64_t>;  // a barrier, and thread 0's value; once only

  { block.load(word) } -> std::same_as<std::uint64_t>;
  { block.acquire(word) } -> std::same_as<std::uint64_t>;
  block.store(word, value);
  block.release(word, value);
  { block.fetch_or(word, value) } -> std::same_as<std::uint64_t>;
  { block.nanoseconds() } -> std::same_as<std::uint64_t>;
  block.pause();

  // These round to nearest and keep subnormal numbers, under --use_fast_math too.
  { block.add(number, number) } -> std::same_as<float>;
  { block.multiply(number, number) } -> std::same_as<float>;
  { block.divide(number, number) } -> std::same_as<float>;
  { block.from_float16(std::uint16_t{}) } -> std::same_as<float>;
  { block.to_float16(number) } -> std::same_as<std::uint16_t>;
};

/// The first or the second value in a word.
template <DType dtype, ThreadBlock Block>
TUTTI_HOST_DEVICE float value_in(const Block& block, std::uint32_t word, std::uint32_t which) {
  const std::uint32_t half = which == 0 ? word & 0xFFFF : word >> 16;
  if constexpr (dtype == DType::float16) {
    return block.from_float16(static_cast<std::uint16_t>(half));
  } else {
    return with_bits_of<float>(dtype == DType::float32 ? word : half << 16);
  }
}

/// Rounds to nearest, ties to even.
template <DType dtype, ThreadBlock Block>
TUTTI_HOST_DEVICE std::uint32_t bits_of(const Block& block, float value) {
  if constexpr (dtype == DType::float16) {
    return block.to_float16(value);
  } else {
    const auto bits = with_bits_of<std::uint32_t>(value);
    const bool is_nan = (bits & 0x7FFF'FFFF) > 0x7F80'0000;
    return dtype == DType::float32 ? bits : is_nan ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
}

}  // namespace tutti::detail::nccl
