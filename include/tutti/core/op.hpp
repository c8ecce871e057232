#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <tutti/core/dtype.hpp>
#include <tutti/core/error.hpp>
#include <tutti/core/origin.hpp>
#include <tutti/core/reduction.hpp>
#include <tutti/core/region.hpp>

namespace tutti::detail {

enum class Kind : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  all_gather,
  gather,
  scatter,
  all_to_all,
  barrier,
  send,
  recv,
};

inline constexpr const char* kind_names[] = {
    "all_reduce", "reduce",     "reduce_scatter", "broadcast", "all_gather", "gather",
    "scatter",    "all_to_all", "barrier",        "send",      "recv"};

constexpr const char* name_of(Kind kind) { return kind_names[static_cast<std::size_t>(kind)]; }

constexpr bool reduces(Kind kind) { return kind <= Kind::reduce_scatter; }
constexpr bool is_transfer(Kind kind) { return kind >= Kind::send; }
constexpr bool has_root(Kind kind) {
  return kind == Kind::reduce || kind == Kind::broadcast || kind == Kind::gather || kind == Kind::scatter;
}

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
struct Combiner {
  constexpr Combiner(Kernel kernel = nullptr) : plain{kernel} {}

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
  Combiner kernel{};  ///< set by the typed call, so that a program compiles only those that it uses
  Site site{};
};

/// The function that the user called.
constexpr const char* name_of(const Op& op) {
  return op.origin.name == nullptr ? name_of(op.kind) : op.origin.name;
}

/// The size that all ranks must agree on: of one rank's part if the call has parts, else of the buffer.
constexpr std::size_t part_bytes(const Op& op, int ranks) {
  switch (op.kind) {
    case Kind::reduce_scatter:
    case Kind::broadcast:
    case Kind::scatter:
    case Kind::recv: return op.out.bytes;
    case Kind::all_to_all: return op.in.bytes / static_cast<std::size_t>(ranks);
    default: return op.in.bytes;
  }
}

}  // namespace tutti::detail
