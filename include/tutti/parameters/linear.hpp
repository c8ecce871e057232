#pragma once

#include <cstdint>

namespace tutti {

/// What tensor parallelism cuts in a linear layer: `column` its output features, `row` its input features.
enum class Linear : std::uint8_t { column, row };

/// The order of a weight's dimensions: `out_in` as in PyTorch and Transformer Engine, `in_out` as in Paddle.
enum class WeightLayout : std::uint8_t { out_in, in_out };

/// The dimension of the weight that is cut.
constexpr int split_axis(Linear mode, WeightLayout layout = WeightLayout::out_in) {
  return (mode == Linear::column) == (layout == WeightLayout::out_in) ? 0 : 1;
}

}  // namespace tutti
