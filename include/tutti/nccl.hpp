#pragma once

// The library with the Nccl back end. A host compiler is enough; link libnccl and libcudart.

#include <tutti/backend/nccl/launch.hpp>
#include <tutti/backend/nccl/lifetime.hpp>
#include <tutti/library.hpp>

namespace tutti {

/// The back end for CUDA devices, on any number of machines. A call is enqueued on a stream, and the host
/// goes on.
struct [[gnu::visibility("default")]] Nccl {  // so that shared libraries agree on its pool
  /// What `comm.on` takes.
  using Stream = cudaStream_t;
  /// What runs the calls. Its members are not for users.
  using Engine = detail::nccl::Engine;
  /// Where a call's buffers must be.
  static constexpr Memory memory = Memory::device;
  /// The legacy default stream, whatever the compiler's flags.
  static Stream default_stream() { return cudaStreamLegacy; }
};

static_assert(Backend<Nccl>);

/// A communicator over an existing NCCL one, which must outlive it and which tutti never aborts or destroys.
[[nodiscard]] inline Communicator<Nccl> borrow(ncclComm_t comm, const Options& options = {},
                                               Site site = Site::current()) {
  detail::expect_valid(options, "borrow", site);
  return Communicator<Nccl>{Nccl::Engine::borrow(comm, options, site)};
}

}  // namespace tutti
