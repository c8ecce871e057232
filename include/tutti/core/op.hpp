#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <tutti/core/dtype.hpp>
#include <tutti/core/error.hpp>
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

/// The public function that an Op is a part of, where that is not the one that its kind names.
enum class Origin : std::uint8_t {
  itself,
  all_reduce_value,
  split,
  parallel_context,
  mapping,
  initial_sync,
  check_in_sync,
  reduce_gradients,
  gather_parameter,
  scatter_parameter,
  reshard,
  save_checkpoint,
  save_safetensors,
  synchronize,
  allocate_symmetric,
  register_buffer,
  fast_path,
  all_gather_v,
  reduce_scatter_v,
  all_to_all_v,
  all_reduce_coalesced,
  all_gather_coalesced,
  reduce_scatter_coalesced,
  scatter,
  gradient_buckets,
  broadcast_objects,
  broadcast_tensor_dict,
  broadcast_object,
};

constexpr const char* name_of(Origin origin) {
  switch (origin) {
    case Origin::itself: break;
    case Origin::all_reduce_value: return "all_reduce_value";
    case Origin::split: return "split or new_group";
    case Origin::parallel_context: return "ParallelContext";
    case Origin::mapping: return "a mapping";
    case Origin::initial_sync: return "initial_sync";
    case Origin::check_in_sync: return "check_in_sync";
    case Origin::reduce_gradients: return "reduce_gradients";
    case Origin::gather_parameter: return "gather_parameter";
    case Origin::scatter_parameter: return "scatter_parameter";
    case Origin::reshard: return "reshard";
    case Origin::save_checkpoint: return "save_checkpoint";
    case Origin::save_safetensors: return "save_safetensors";
    case Origin::synchronize: return "synchronize";
    case Origin::allocate_symmetric: return "allocate_symmetric";
    case Origin::register_buffer: return "register_buffer";
    case Origin::fast_path: return "FastPath";
    case Origin::all_gather_v: return "all_gather_v";
    case Origin::reduce_scatter_v: return "reduce_scatter_v";
    case Origin::all_to_all_v: return "all_to_all_v";
    case Origin::all_reduce_coalesced: return "all_reduce_coalesced";
    case Origin::all_gather_coalesced: return "all_gather_coalesced";
    case Origin::reduce_scatter_coalesced: return "reduce_scatter_coalesced";
    case Origin::scatter: return "scatter";
    case Origin::gradient_buckets: return "GradientBuckets";
    case Origin::broadcast_objects: return "broadcast_objects";
    case Origin::broadcast_tensor_dict: return "broadcast_tensor_dict";
    case Origin::broadcast_object: return "broadcast_object";
  }
  return "";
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
  Origin origin = Origin::itself;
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
  return op.origin == Origin::itself ? name_of(op.kind) : name_of(op.origin);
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
