#pragma once

#include <initializer_list>
#include <string>

#include <tutti/checkpoint/compare.hpp>

// A quantized weight means nothing without its scale, which is a tensor beside it. Only the model's
// configuration says how the scale applies, so a load does not apply it, and must not convert the weight.
namespace tutti::detail {

/// The name of the scale of an 8-bit float tensor; empty if it has none, or one of only ones.
inline std::string scale_of(const Catalog& catalog, const std::string& name) {
  // After the weight's whole name, as in "weight_scale_inv".
  for (const char* separator : {"_", ".", "._"}) {
    for (const char* word : {"scale", "inv_scale", "global_scale"}) {
      const std::string start = text({name, separator, word});
      for (auto next = catalog.lower_bound(start); next != catalog.end() && next->first.starts_with(start);
           ++next) {
        if (!is_all_ones(next->second)) return next->first;
      }
    }
  }
  // In the module whose weight it is, as in "scale_weight".
  const std::string module = name.substr(0, name.rfind('.') + 1);
  for (const char* weight : {"weight", "qweight", "kernel", "_data", "_weight_qdata"}) {
    if (name != module + weight) continue;
    for (const char* word : {"scale", "scales", "scale_inv", "scale_weight", "_scale", "_weight_scale",
                             "weight_scale", "weight_scale_inv", "weights_scaling_factor"}) {
      const auto found = catalog.find(module + word);
      if (found != catalog.end() && !is_all_ones(found->second)) return found->first;
    }
  }
  return {};
}

}  // namespace tutti::detail
