#pragma once

#include <tutti/backend/cpu/engine.hpp>
#include <tutti/backend/shm/wait_scope.hpp>
#include <tutti/core/config.hpp>

namespace tutti::detail::shm {

class ShmTransport;

struct ShmTraits {
  using TransportType = ShmTransport;
  using NativeHandle = void;
  static constexpr bool can_probe = true;
  static constexpr bool can_shrink = true;
  static constexpr bool has_rendezvous = true;
  static constexpr bool has_symmetric_memory = true;
};

}  // namespace tutti::detail::shm

#if TUTTI_DEFINITIONS
#include <tutti/backend/cpu/engine_impl.hpp>
#include <tutti/backend/shm/transport.hpp>
#endif

#ifdef TUTTI_IMPLEMENTATION
template class tutti::detail::cpu::Engine<tutti::detail::shm::ShmTraits>;
#endif
