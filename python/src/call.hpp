#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>

#include <tutti/core/dtype.hpp>

// The terms of a call, which need neither tutti's back end nor PyTorch's headers.
namespace tutti_torch {

using tutti::DType;
using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

/// The order is that of `c10d::ReduceOp`.
enum class Reduction : std::uint8_t { sum, avg, product, min, max, bit_and, bit_or, bit_xor };

/// Contiguous elements, borrowed.
struct Buffer {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  DType dtype = DType::opaque;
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
