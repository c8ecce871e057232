#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <tutti/core/config.hpp>
#include <tutti/core/dtype.hpp>
#include <tutti/core/error.hpp>
#include <tutti/core/kind.hpp>
#include <tutti/core/origin.hpp>
#include <tutti/core/reduction.hpp>
#include <tutti/core/region.hpp>

namespace tutti::detail {

/// Combines `bytes` bytes of every source, in order, into `out` and, unless it is null, into `copy`.
/// Either may be one of the sources.
using Kernel = void (*)(Reduction, std::span<const std::byte* const> sources, std::byte* out, std::byte* copy,
                        std::size_t bytes);

/// A Kernel that sums, and first multiplies every value by `factor`.
using ScaledKernel = void (*)(double factor, std::span<const std::byte* const> sources, std::byte* out,
                              std::byte* copy, std::size_t bytes);

/// Makes an all-reduce of floats multiply before it sums. The factor is the same on all ranks.
struct Scaling {
  double factor = 1;
  ScaledKernel kernel = nullptr;
};

/// An Op's arithmetic: its Kernel, unless it has a Scaling, which must outlive the call.
struct Reducer {
  constexpr Reducer(Kernel kernel = nullptr) : plain{kernel} {}

  void operator()(Reduction reduction, std::span<const std::byte* const> sources, std::byte* out,
                  std::byte* copy, std::size_t bytes) const {
    if (scaling != nullptr) [[unlikely]]
      return scaling->kernel(scaling->factor, sources, out, copy, bytes);
    plain(reduction, sources, out, copy, bytes);
  }

  Kernel plain;
  const Scaling* scaling = nullptr;
};

/// One call, without its types. Once it is validated, a region that this rank does not use is empty.
struct Op {
  Kind kind = Kind::barrier;
  Origin origin{};
  Reduction reduction = Reduction::sum;
  DType dtype = DType::opaque;
  int root = 0;  ///< or the peer of a send or a recv
  std::size_t element_bytes = 1;
  Region in{};
  Region out{};
  Reducer kernel{};  ///< set by the typed call, so that a program compiles only those that it uses
  Site site{};
  std::uint64_t shape = 0;  ///< in a call along a dimension, the word of its PackedShape
};

/// The function that the user called.
TUTTI_FORCE_INLINE constexpr const char* name_of(const Op& op) {
  return op.origin.name == nullptr ? name_of(op.kind) : op.origin.name;
}

/// The size that all ranks must agree on: of one rank's part if the call has parts, else of the buffer.
TUTTI_FORCE_INLINE constexpr std::size_t part_bytes(const Op& op, int ranks) {
  constexpr KindSet sized_by_output{[](const KindTraits& row) {
    return row.splits_in || (row.in != UsedBy::all && row.out == UsedBy::all);
  }};
  if (op.kind == Kind::all_to_all) return op.in.bytes / static_cast<std::size_t>(ranks);
  return sized_by_output.contains(op.kind) ? op.out.bytes : op.in.bytes;
}

}  // namespace tutti::detail
