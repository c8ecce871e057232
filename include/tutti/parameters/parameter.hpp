#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/comm/communicator.hpp>
#include <tutti/parallel/mesh.hpp>
#include <tutti/sharding/split_config.hpp>

namespace tutti {

/// What this rank holds of a sharded parameter, and the world ranks among which it is cut.
struct Sharding : ShardedInfo {
  std::vector<int> global_ranks{};  ///< in the order of the group
};

/// How the copies of a tied parameter belong together.
struct TieOptions {
  /// What all of its ranks call it, where their names for it differ. The parameter's name by default.
  std::string key{};
  /// How the copies' gradients are combined; `std::nullopt` if they are equal already.
  std::optional<Reduction> gradient = Reduction::sum;
};

/// A tie, and the world ranks that hold a copy.
struct Tie : TieOptions {
  std::vector<int> global_ranks{};  ///< in the order of the group
};

/// One entry of Parameters. Its bytes are the user's, in the back end's memory.
struct Parameter {
  /// As given to `add`.
  std::string name{};
  /// The shape on this rank.
  Shape shape{};
  /// The dtype of its values.
  DType dtype = DType::opaque;
  /// Its values.
  std::span<std::byte> bytes{};
  /// `opaque` if it has no gradient.
  DType gradient_dtype = DType::opaque;
  /// Its gradient; empty if it has none.
  std::span<std::byte> gradient_bytes{};
  /// Empty unless it is marked as sharded.
  std::optional<Sharding> sharding{};
  /// Empty unless it is marked as tied.
  std::optional<Tie> tie{};
  /// Whether each tp rank applies it to a part of the sequence.
  bool sequence_parallel = false;

  /// The shape of the whole tensor.
  [[nodiscard]] const Shape& unsharded_shape() const { return sharding ? sharding->unsharded_shape : shape; }
};

namespace detail {

/// A parameter's values or its gradient, without the type.
struct Elements {
  Region region{};
  DType dtype = DType::opaque;
  std::size_t element_bytes = 1;
  Kernel kernel = nullptr;
};

/// A box of a shard that other ranks of its group hold too, like a replicated key/value head.
template <Backend B>
struct SharedBox {
  const Communicator<B>* holders;
  SlicesPair pair;
  Allocation packed;  ///< null if the box is contiguous
};

/// A Parameter, and what it takes to communicate it.
template <Backend B>
struct Entry : Parameter {
  Elements values{};
  Elements gradient{};
  const Communicator<B>* shard_group = nullptr;
  const Communicator<B>* tie_group = nullptr;
  bool distinct_along[axis_count]{};
  bool may_share_boxes = false;
  /// Found by the first collective call that needs them.
  mutable std::optional<std::vector<SharedBox<B>>> shared_boxes{};

  [[nodiscard]] bool has_gradient() const { return gradient_dtype != DType::opaque; }
};

struct ByName {
  using is_transparent = void;
  bool operator()(const Parameter& left, const Parameter& right) const { return left.name < right.name; }
  bool operator()(const Parameter& left, std::string_view right) const { return left.name < right; }
  bool operator()(std::string_view left, const Parameter& right) const { return left < right.name; }
};

/// Whether two of this rank's groups have another rank in common.
template <Backend B>
bool share_a_peer(const Communicator<B>* left, const Communicator<B>* right) {
  if (left == nullptr || right == nullptr) return false;
  const std::vector<int>& others = right->global_ranks();
  const int own = left->global_rank(left->rank());
  for (const int member : left->global_ranks()) {
    if (member != own && std::find(others.begin(), others.end(), member) != others.end()) return true;
  }
  return false;
}

}  // namespace detail
}  // namespace tutti
