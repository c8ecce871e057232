#pragma once

// The library with the Nccl back end. A host compiler is enough; link libnccl and libcudart.

#if __cplusplus < 202002L
#error "tutti needs C++20: compile with -std=c++20 or later"
#elif !__has_include(<cuda_runtime_api.h>)
#error "<tutti/nccl.hpp> needs CUDA: add -I<toolkit>/include. For CPUs alone, include <tutti/tutti.hpp>"
#elif !__has_include(<nccl.h>)
#error "<tutti/nccl.hpp> needs NCCL: install libnccl-dev, conda's nccl or NVIDIA's wheel; add its -I"
#endif

#include <tutti/backend/nccl/task.hpp>
#include <tutti/library.hpp>

#if TUTTI_DEFINITIONS
#include <tutti/backend/nccl/borrow.hpp>
#include <tutti/backend/nccl/device_failures.hpp>
#include <tutti/backend/nccl/launch.hpp>
#include <tutti/backend/nccl/lifetime.hpp>
#include <tutti/backend/nccl/registered_memory.hpp>
#include <tutti/backend/nccl/waits.hpp>
#include <tutti/backend/nccl/watchdog_thread.hpp>
#endif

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
TUTTI_INSTANTIATE(Nccl);

/// Collective. A communicator over an existing NCCL one, which must outlive it and which tutti never aborts
/// or destroys.
[[nodiscard]] inline Communicator<Nccl> borrow(ncclComm_t comm, const Options& options = {},
                                               Site site = Site::current()) {
  detail::expect_valid(options, "borrow", site);
  return Communicator<Nccl>{Nccl::Engine::borrow(comm, true, options, site)};
}

/// `borrow` for one rank alone, whose peers may make raw calls or be driven by the same thread. It has no way
/// to reach them, so it compares no calls and names no missing rank: a mismatch gives what it gives in raw
/// NCCL.
[[nodiscard]] inline Communicator<Nccl> borrow_unchecked(ncclComm_t comm, const Options& options = {},
                                                         Site site = Site::current()) {
  detail::expect_valid(options, "borrow_unchecked", site);
  return Communicator<Nccl>{Nccl::Engine::borrow(comm, false, options, site)};
}

}  // namespace tutti
