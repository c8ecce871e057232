#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>

// The terms of a call, which need neither tutti's headers nor PyTorch's.
namespace tutti_torch {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

/// tutti's dtypes. Any other element travels as `byte`s.
enum class Element : std::uint8_t {
  int8,
  uint8,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  float32,
  float64,
  bfloat16,
  float8_e4m3,
  float8_e5m2,
  byte,
};

/// The order is that of `c10d::ReduceOp`.
enum class Reduction : std::uint8_t { sum, avg, product, min, max, bit_and, bit_or, bit_xor };

/// Contiguous elements, borrowed.
struct Buffer {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  Element element = Element::byte;
};

/// How a call waits for other ranks.
struct WaitOptions {
  Milliseconds timeout;
  std::function<void()> poll;  ///< called about every `poll_period`; it may abort the group
};

inline constexpr Milliseconds poll_period{100};

/// An error of the group, in words for a user of PyTorch.
class GroupError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tutti_torch
