#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include <tutti/parameters/linear.hpp>
#include <tutti/parameters/parameter.hpp>

namespace tutti::detail {

/// Tells the biases of column-parallel layers from other vectors, like the gain of a fused norm. A vector is
/// beside a matrix if both are in one module, or if the matrix has the name of the vector's module.
class LinearBiases {
 public:
  /// A matrix that is cut among `ranks`.
  void add_matrix(const Parameter& matrix, WeightLayout layout, int ranks) {
    const std::string_view name = matrix.name;
    uncut_sizes_.insert({matrix.shape[split_axis(Linear::row, layout)],
                         matrix.shape[split_axis(Linear::column, layout)] * ranks});
    for (const std::string& module : {std::string{module_of(name)}, text({name, "."})}) {
      outputs_.insert(key_of(module, matrix.shape[split_axis(Linear::column, layout)]));
      inputs_.insert(key_of(module, matrix.shape[split_axis(Linear::row, layout)]));
    }
    const std::string_view module = module_of(name);
    const std::string_view leaf = name.substr(module.size());
    if (const std::size_t at = leaf.find("weight"); at != std::string_view::npos) {
      bias_names_.insert(text({module, leaf.substr(0, at), "bias", leaf.substr(at + 6)}));
    } else if (leaf.starts_with('w') || leaf.starts_with('W')) {
      bias_names_.insert(text({module, "b", leaf.substr(1)}));
    }
  }

  /// Whether it has the size of the output of a matrix beside it.
  [[nodiscard]] bool fits_an_output(const Parameter& vector) const {
    return outputs_.contains(key_of(vector));
  }

  /// Whether it has the size of an input too, and is not named as a bias is: "bias" or "b", "fc1_bias" beside
  /// "fc1_weight", or "b_0" beside "w_0".
  [[nodiscard]] bool is_ambiguous(const Parameter& vector) const {
    const std::string_view leaf = std::string_view{vector.name}.substr(module_of(vector.name).size());
    return inputs_.contains(key_of(vector)) && leaf != "bias" && leaf != "b" &&
           !bias_names_.contains(vector.name);
  }

  /// Whether a vector that fits no output may be cut all the same, as "q_bias" beside "qkv.weight" is: it is
  /// named as a bias, not as a norm's, and has the size of no input and no whole output.
  [[nodiscard]] bool may_be_cut(const Parameter& vector) const {
    const auto is_named = [&](std::string_view part) { return vector.name.find(part) != std::string::npos; };
    return is_named("bias") && !is_named("norm") && !is_named("Norm") &&
           !uncut_sizes_.contains(vector.shape[0]);
  }

 private:
  /// With its last dot; empty if the name has none.
  static std::string_view module_of(std::string_view name) { return name.substr(0, name.rfind('.') + 1); }
  static std::string key_of(std::string_view module, std::int64_t size) { return text({module, size}); }
  static std::string key_of(const Parameter& vector) {
    return key_of(module_of(vector.name), vector.shape[0]);
  }

  std::set<std::string> outputs_;
  std::set<std::string> inputs_;
  std::set<std::string> bias_names_;
  std::set<std::int64_t> uncut_sizes_;
};

}  // namespace tutti::detail
