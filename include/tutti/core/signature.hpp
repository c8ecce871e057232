#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/core/op.hpp>
#include <tutti/core/packed_shape.hpp>

namespace tutti::detail {

/// All that ranks must agree on about a call, in three words that compare quickly.
struct Signature {
  /// A byte each for the kind, the reduction and the dtype, then 20 bits each for the origin and the root.
  std::uint64_t call = 0;
  std::uint64_t bytes = 0;
  std::uint64_t shape = 0;  ///< `Op::shape`, from which the regions' rows follow

  Signature() = default;
  Signature(std::uint64_t call_word, std::uint64_t bytes_word, std::uint64_t shape_word)
      : call{call_word}, bytes{bytes_word}, shape{shape_word} {}
  [[gnu::always_inline]] Signature(const Op& op, int ranks)
      : call{static_cast<std::uint64_t>(op.kind) | reduction_or_size(op) << 8 |
             static_cast<std::uint64_t>(op.dtype) << 16 | std::uint64_t{op.origin.id} << origin_shift |
             static_cast<std::uint64_t>(op.root) << root_shift},
        bytes{part_bytes(op, ranks)},
        shape{op.shape} {}

  [[nodiscard]] Kind kind() const { return static_cast<Kind>(call & 0xFF & ~followed_bit); }
  [[nodiscard]] std::uint32_t origin_id() const {
    return static_cast<std::uint32_t>((call & below_root) >> origin_shift);
  }
  [[nodiscard]] Reduction reduction() const { return static_cast<Reduction>(call >> 8 & 0xFF); }
  [[nodiscard]] DType dtype() const { return static_cast<DType>(call >> 16 & 0xFF); }
  [[nodiscard]] int root() const { return static_cast<int>(call >> root_shift); }

  /// Whether the launch has a later collective on this communicator. NCCL needs all ranks to group alike.
  [[nodiscard]] bool is_followed() const { return (call & followed_bit) != 0; }
  [[nodiscard]] Signature followed(bool by_more) const {
    return {by_more ? call | followed_bit : call & ~followed_bit, bytes, shape};
  }

  /// What a send and its recv have in common.
  [[nodiscard]] Signature payload() const { return {call & below_root & ~std::uint64_t{0xFF}, bytes, 0}; }

  /// The size of an element that has no dtype, up to 255.
  [[nodiscard]] std::uint64_t opaque_bytes() const { return dtype() == DType::opaque ? call >> 8 & 0xFF : 0; }

  friend bool operator==(const Signature&, const Signature&) = default;

 private:
  static constexpr std::uint64_t followed_bit = 0x80;  // in the kind's byte
  static constexpr int origin_shift = 24;
  static constexpr int root_shift = origin_shift + Origin::id_bits;
  static constexpr std::uint64_t below_root = (std::uint64_t{1} << root_shift) - 1;

  /// Only what has a dtype is reduced, so the reduction and the size of anything else share a byte.
  TUTTI_FORCE_INLINE static std::uint64_t reduction_or_size(const Op& op) {
    return op.dtype == DType::opaque ? std::min<std::uint64_t>(op.element_bytes, 255)
                                     : static_cast<std::uint64_t>(op.reduction);
  }
};

/// Reads like "reduce sum of 4096 float32 with root 1".
[[gnu::cold]] inline std::string describe(const Signature& signature) {
  const Kind kind = signature.kind();
  std::string out = name_of(kind);
  if (reduces(kind)) append(out, {" ", name_of(signature.reduction())});
  if (kind != Kind::barrier) {
    append(out, {" of ", signature.bytes / size_of(signature.dtype()), " ", name_of(signature.dtype())});
  }
  if (signature.opaque_bytes() > 1) append(out, {" in elements of ", signature.opaque_bytes()});
  if (traits_of(kind).splits_in || traits_of(kind).joins_out) out += " per rank";
  if (const PackedShape shape{signature.shape}; shape.tag() != 0) {
    append(out, {" with tag ", shape.tag()});
  } else if (signature.shape != 0) {
    append(out, {", from shape ", shape.describe()});
    if (traits_of(kind).splits_in) append(out, {", cut along dimension ", shape.cut()});
    if (traits_of(kind).joins_out) append(out, {", joined along dimension ", shape.joined()});
  }
  if (has_root(kind)) append(out, {" with root ", signature.root()});
  if (is_transfer(kind)) append(out, {kind == Kind::send ? " to rank " : " from rank ", signature.root()});
  if (signature.origin_id() != 0) append(out, {" (for ", origin_name(signature.origin_id()), ")"});
  if (signature.is_followed()) out += ", followed by more calls in its Group";
  return out;
}

}  // namespace tutti::detail
