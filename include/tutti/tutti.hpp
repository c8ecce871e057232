#pragma once

// The library with the Host back end. It needs no other library.

#if __cplusplus < 202002L
#error "tutti needs C++20: compile with -std=c++20 or later"
#endif

#include <tutti/backend/shm/engine.hpp>
#include <tutti/library.hpp>

namespace tutti {

/// The back end for the processes or threads of one machine, which talk through shared memory.
/// A call returns with its result.
struct [[gnu::visibility("default")]] Host {  // so that shared libraries agree on its pool
  /// A placeholder, so that generic code compiles: the host's one stream is the calling thread.
  using Stream = detail::cpu::Stream;
  /// What runs the calls. Its members are not for users.
  using Engine = detail::cpu::Engine<detail::shm::ShmTraits>;
  /// Where a call's buffers must be.
  static constexpr Memory memory = Memory::host;
  /// The one stream.
  static Stream default_stream() { return {}; }
};

static_assert(Backend<Host>);
TUTTI_INSTANTIATE(Host);

}  // namespace tutti
