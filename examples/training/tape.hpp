#pragma once

// The arithmetic of the model, in plain loops. Each operation notes its backward pass on a tape.

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <deque>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include <tutti/tutti.hpp>

namespace train {

/// A row-major matrix, and the gradient of the loss with respect to it.
struct Matrix {
  std::size_t rows = 0, columns = 0;
  std::vector<float> values = std::vector<float>(rows * columns);
  std::vector<float> gradient = values;

  auto view() { return tutti::view(values, {rows, columns}); }
  auto gradient_view() { return tutti::view(gradient, {rows, columns}); }
};

inline void add_to(std::span<float> sums, std::span<const float> terms) {
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += terms[i];
}

/// The activations of one microbatch in one part of the model. A backward pass adds to its inputs' gradients.
class Tape {
 public:
  using Step = std::function<void()>;

  Matrix& matrix(std::size_t rows, std::size_t columns) {
    return matrices_.emplace_back(Matrix{rows, columns});
  }
  void on_backward(Step step) { backward_.push_back(std::move(step)); }
  void on_weight_gradient(Step step) { weight_gradient_.push_back(std::move(step)); }

  void backward() const {
    std::for_each(backward_.rbegin(), backward_.rend(), [](const Step& step) { step(); });
  }
  void weight_gradient() const {
    for (const Step& step : weight_gradient_) step();
  }

  Matrix& add(Matrix& left, Matrix& right) {
    Matrix& sum = matrix(left.rows, left.columns);
    add_to(sum.values = left.values, right.values);
    on_backward([&] {
      add_to(left.gradient, sum.gradient);
      add_to(right.gradient, sum.gradient);
    });
    return sum;
  }

  /// x times the transpose of w. With `counts`, w is one matrix under another, each for that many rows of x.
  Matrix& linear(Matrix& x, Matrix& w, std::vector<std::size_t> counts = {}) {
    if (counts.empty()) counts = {x.rows};
    Matrix& y = matrix(x.rows, w.rows / counts.size());
    const auto for_each_term = [&x, &y, counts](
                                   const std::invocable<std::size_t, std::size_t, std::size_t> auto& visit) {
      for (std::size_t block = 0, row = 0; block < counts.size(); ++block) {
        for (const std::size_t end = row + counts[block]; row < end; ++row) {
          for (std::size_t out = 0; out < y.columns; ++out) {
            for (std::size_t in = 0; in < x.columns; ++in)
              visit(row * x.columns + in, (block * y.columns + out) * x.columns + in, row * y.columns + out);
          }
        }
      }
    };
    using I = std::size_t;
    for_each_term([&](I i, I j, I k) { y.values[k] += x.values[i] * w.values[j]; });
    on_backward([&, for_each_term] {
      for_each_term([&](I i, I j, I k) { x.gradient[i] += y.gradient[k] * w.values[j]; });
    });
    on_weight_gradient([&, for_each_term] {
      for_each_term([&](I i, I j, I k) { w.gradient[j] += y.gradient[k] * x.values[i]; });
    });
    return y;
  }

  /// The square of the positive part, whose derivative has no jump for rounding to cross.
  Matrix& squared_relu(Matrix& x) {
    Matrix& y = matrix(x.rows, x.columns);
    for (std::size_t i = 0; i < x.values.size(); ++i) y.values[i] = std::max(x.values[i], 0.0F) * x.values[i];
    on_backward([&] {
      for (std::size_t i = 0; i < x.values.size(); ++i)
        x.gradient[i] += 2 * std::max(x.values[i], 0.0F) * y.gradient[i];
    });
    return y;
  }

  /// Each row over its root mean square, times 1 + gain.
  Matrix& rms_norm(Matrix& x, Matrix& gain) {
    Matrix& y = matrix(x.rows, x.columns);
    const std::size_t width = x.columns;
    for (std::size_t start = 0; start < x.values.size(); start += width) {
      float mean = 1e-5F;
      for (std::size_t i = 0; i < width; ++i)
        mean += x.values[start + i] * x.values[start + i] / static_cast<float>(width);
      const float scale = 1 / std::sqrt(mean);
      for (std::size_t i = 0; i < width; ++i)
        y.values[start + i] = x.values[start + i] * scale * (1 + gain.values[i]);
      on_backward([&, start, width, scale] {
        float along = 0;
        for (std::size_t i = start; i < start + width; ++i)
          along += y.gradient[i] * y.values[i] / static_cast<float>(width);
        for (std::size_t i = start; i < start + width; ++i) {
          x.gradient[i] +=
              scale * (y.gradient[i] * (1 + gain.values[i - start]) - along * scale * x.values[i]);
          gain.gradient[i - start] += y.gradient[i] * x.values[i] * scale;
        }
      });
    }
    return y;
  }

  /// Causal attention over one sequence, with ALiBi for the positions. A row of `qkv` has the query, key and
  /// value of each head in turn, and its first head is number `first_head` of the model.
  Matrix& attention(Matrix& qkv, std::size_t dim, std::size_t first_head) {
    Matrix& y = matrix(qkv.rows, qkv.columns / 3);
    const float scale = 1 / std::sqrt(static_cast<float>(dim));
    for (std::size_t head = 0; head < y.columns / dim; ++head) {
      const float slope = std::exp2(-static_cast<float>(first_head + head));
      const auto query = [&qkv, head, dim](std::size_t token) {
        return token * qkv.columns + 3 * head * dim;
      };
      for (std::size_t token = 0; token < qkv.rows; ++token) {
        const std::size_t out = token * y.columns + head * dim;
        std::vector<float> weights(token + 1);
        for (std::size_t other = 0; other <= token; ++other) {
          weights[other] = -slope * static_cast<float>(token - other);
          for (std::size_t i = 0; i < dim; ++i)
            weights[other] += scale * qkv.values[query(token) + i] * qkv.values[query(other) + dim + i];
        }
        softmax(weights);
        for (std::size_t other = 0; other <= token; ++other) {
          for (std::size_t i = 0; i < dim; ++i)
            y.values[out + i] += weights[other] * qkv.values[query(other) + 2 * dim + i];
        }
        on_backward([=, &qkv, &y] {
          for (std::size_t other = 0; other <= token; ++other) {
            const std::size_t key = query(other) + dim, value = key + dim;
            float of_score = 0;
            for (std::size_t i = 0; i < dim; ++i)
              of_score += y.gradient[out + i] * (qkv.values[value + i] - y.values[out + i]);
            of_score *= weights[other] * scale;
            for (std::size_t i = 0; i < dim; ++i) {
              qkv.gradient[query(token) + i] += of_score * qkv.values[key + i];
              qkv.gradient[key + i] += of_score * qkv.values[query(token) + i];
              qkv.gradient[value + i] += weights[other] * y.gradient[out + i];
            }
          }
        });
      }
    }
    return y;
  }

 private:
  static void softmax(std::vector<float>& scores) {
    const float greatest = std::ranges::max(scores);
    float total = 0;
    for (float& score : scores) total += score = std::exp(score - greatest);
    for (float& score : scores) score /= total;
  }

  std::deque<Matrix> matrices_;
  std::vector<Step> backward_, weight_gradient_;
};

}  // namespace train
