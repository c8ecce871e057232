#pragma once

#include <nccl.h>

#include "memory.hpp"

namespace doubled {

enum class Kind {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  all_gather,
  gather,
  scatter,
  all_to_all,
  send,
  recv,
  // Between hosts, not on streams:
  init,
  split,
  connect,
  register_window,
};

/// Stands for any operator from ncclRedOpCreatePreMulSum, as ranks need not agree on its handle or scalar.
inline constexpr ncclRedOp_t pre_mul_sum = ncclNumOps;

/// One value of any data type.
struct Scalar {
  ncclDataType_t type = ncclInt8;
  alignas(8) std::byte value[8]{};
};

/// Where a buffer is among its communicator's registrations.
struct Placement {
  enum class In { nothing, buffer, window };

  In in = In::nothing;
  std::size_t offset = 0;  ///< into the registered buffer, or into the address space of all windows

  bool operator==(const Placement&) const = default;
};

/// What the ranks must agree on.
struct Signature {
  Kind kind;
  std::size_t count = 0;
  ncclDataType_t type = ncclInt8;
  ncclRedOp_t op = ncclSum;
  int root = 0;  ///< or the peer of a send or a receive
  Placement in_placement{};
  Placement out_placement{};
  std::size_t launch_size = 1;  ///< how many collectives its launch has

  bool reduces() const {
    return kind == Kind::all_reduce || kind == Kind::reduce || kind == Kind::reduce_scatter;
  }
  bool point_to_point() const { return kind == Kind::send || kind == Kind::recv; }
  /// Whether NCCL turns it into sends and receives.
  bool made_of_transfers() const {
    return kind == Kind::gather || kind == Kind::scatter || kind == Kind::all_to_all;
  }
  bool on_windows() const {
    return in_placement.in == Placement::In::window && out_placement.in == Placement::In::window;
  }
  bool operator==(const Signature&) const = default;
};

/// A validated call. A buffer that this rank does not use is empty.
struct Call : Signature {
  Region in;
  Region out;
  Scalar factor{};  ///< for `pre_mul_sum`
};

}  // namespace doubled
