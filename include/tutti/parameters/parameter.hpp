#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <tutti/core/op.hpp>
#include <tutti/parallel/mesh.hpp>
#include <tutti/sharding/split_config.hpp>

namespace tutti {

/// What this rank holds of a sharded parameter, and the world ranks among which it is cut.
struct Sharding : ShardedInfo {
  std::vector<int> global_ranks{};  ///< in the order of the group
};

/// Reads like a `const std::optional<Sharding>`. A Sharding takes kilobytes, so equal ones are stored once.
class OptionalSharding {
 public:
  /// Empty.
  OptionalSharding() = default;
  explicit OptionalSharding(std::shared_ptr<const Sharding> sharding) : sharding_{std::move(sharding)} {}

  /// Whether there is one.
  [[nodiscard]] bool has_value() const { return sharding_ != nullptr; }
  /// The same.
  explicit operator bool() const { return has_value(); }
  /// Whether there is none.
  bool operator==(std::nullopt_t /*none*/) const { return !has_value(); }

  /// The Sharding. If there is none, it throws `std::bad_optional_access`.
  [[nodiscard]] const Sharding& value() const {
    return has_value() ? **this : throw std::bad_optional_access{};
  }
  /// The Sharding, which must be there.
  const Sharding& operator*() const { return *sharding_; }
  /// Its members.
  const Sharding* operator->() const { return sharding_.get(); }

 private:
  std::shared_ptr<const Sharding> sharding_;
};

/// How the copies of a tied parameter belong together.
struct TieOptions {
  /// What all of its ranks call it, where their names for it differ. The parameter's name by default.
  std::string key{};
  /// How the gradients of the copies that see the same data are combined; `std::nullopt` if they are equal
  /// already. Over ranks with other data the result is averaged once, whether or not the tie spans them.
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
  OptionalSharding sharding{};
  /// Empty unless it is marked as tied.
  std::optional<Tie> tie{};
  /// Whether each tp rank applies it to a part of the sequence.
  bool sequence_parallel = false;

  /// The shape of the whole tensor.
  [[nodiscard]] const Shape& unsharded_shape() const { return sharding ? sharding->unsharded_shape : shape; }
};

namespace detail {

/// A parameter's values or its gradient, without the type.
struct UntypedBuffer {
  Region region{};
  DType dtype = DType::opaque;
  std::size_t element_bytes = 1;
  Kernel kernel = nullptr;
  ScaledKernel scaled_kernel = nullptr;
  std::shared_ptr<void> block{};  ///< keeps pooled memory alive
  StoredAs stored{};
};

/// All that is known of a parameter, apart from what depends on the back end.
struct ParameterInfo : Parameter {
  UntypedBuffer values{};
  UntypedBuffer gradient{};
  bool sharded_along[axis_count]{};   ///< another rank along this axis holds another shard
  bool distinct_along[axis_count]{};  ///< as `mark_distinct` says

  [[nodiscard]] bool has_gradient() const { return gradient_dtype != DType::opaque; }
  [[nodiscard]] bool is_sharded_along(Axis axis) const { return sharded_along[axis_index(axis)]; }
  [[nodiscard]] bool is_distinct_along(Axis axis) const { return distinct_along[axis_index(axis)]; }
};

}  // namespace detail
}  // namespace tutti
