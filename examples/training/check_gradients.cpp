// Compares the model's gradients on one rank with central differences of its loss: for each parameter, along
// its gradient and along a random direction.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <vector>

#include "model.hpp"

int main() {
  constexpr double step = 0.01, tolerance = 0.01;  // of the gradient's norm
  train::Context ctx{tutti::init<tutti::Host>({.rank = 0, .size = 1}), {}};
  train::Model model{ctx, {}};
  train::PassArguments pass;
  pass.is_first_part = pass.is_last_part = true;
  const auto loss = [&] { return model.forward(pass, "Every rank makes the same calls. ", 1); };
  const auto dot = [](const std::vector<float>& left, const std::vector<float>& right) {
    return std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
  };
  loss();
  model.backward(pass);
  model.weight_gradient(pass);

  double worst = 0;
  bool agree = true;
  for (auto& [name, weight] : model.weights) {
    const std::vector<float> values = weight.values;
    std::vector<float> signs(values.size());
    for (std::size_t i = 0; i < signs.size(); ++i) signs[i] = tutti::philox({}, 0, i) % 2 == 0 ? 1 : -1;
    for (const std::vector<float>& direction : {weight.gradient, signs}) {
      const double length = std::sqrt(dot(direction, direction));
      double slope = 0;
      for (const double distance : {step, -step}) {
        for (std::size_t i = 0; i < values.size(); ++i)
          weight.values[i] = values[i] + static_cast<float>(distance * direction[i] / length);
        slope += loss() / (2 * distance);
      }
      const double error = std::abs(slope - dot(weight.gradient, direction) / length) /
                           std::sqrt(dot(weight.gradient, weight.gradient));
      worst = std::max(worst, error);
      if (error <= tolerance) continue;
      std::printf("The gradient of %s is off by %.2g of its norm.\n", name.c_str(), error);
      agree = false;
    }
    weight.values = values;
  }
  std::printf(
      "%zu gradients differ from finite differences by at most %.2g of their norms; the tolerance is %g.\n",
      model.weights.size(), worst, tolerance);
  return agree ? 0 : 1;
}
