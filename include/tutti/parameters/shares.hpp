#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <tutti/parallel/host_gather.hpp>
#include <tutti/sharding/slice.hpp>

// Sharded optimizer state, as the calls on its parameters see it. The ranks along dp that hold a segment of a
// parameter divide its elements, in row-major order. A rank's range of them is its *share*, and it keeps all
// its shares end to end in float32 arrays: one for the gradients, and one for each kind of state.
namespace tutti::detail {

struct Share {
  std::string name;  ///< of its parameter
  std::string key;   ///< the name in a checkpoint, which for a tied parameter is the tie's
  Shape unsharded_shape;
  Slices box;               ///< the segment within the whole tensor, with explicit stops
  std::int64_t begin, end;  ///< among the segment's elements; it may be empty
  std::size_t offset;       ///< in the arrays
  int copies;               ///< the ranks that hold this very share
  bool is_first_copy;       ///< true on one of them
};

struct Shares {
  enum class Phase {
    idle,          ///< between steps
    accumulating,  ///< it has been handed a gradient
    updating,      ///< the gradients are reduced, and the master weights may be ahead of the parameters
  };

  struct State {
    std::string name;
    float* data;
  };

  std::vector<Share> list{};
  std::vector<State> states{};  ///< the master weights come first
  float* gradients = nullptr;
  std::size_t size = 0;  ///< of each array
  Phase phase = Phase::idle;
  bool is_outdated = false;  ///< the parameters have changed since

  /// These two make the master weights and the parameters agree. The second is collective.
  std::function<void(const UserCall&)> refresh_masters{}, gather_weights{};

  void expect_step_ended(const CommInfo& world, const UserCall& call) const {
    if (phase == Phase::idle) return;
    world.refuse(
        call.name(), call.site,
        {"the OptimizerState is within a step; gather_weights ends one, and discard_gradients skips it"});
  }

  void expect_current(const CommInfo& world, const char* call, const Site& site) const {
    if (is_outdated)
      world.refuse(call, site, {"a parameter has been added or marked since the OptimizerState was made"});
  }
};

}  // namespace tutti::detail
