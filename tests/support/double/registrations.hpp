#pragma once

#include <map>

#include "call.hpp"

namespace doubled {

/// The buffers and windows that one rank has registered with one communicator. Their memory must not be
/// freed.
class Registrations {
 public:
  Registrations() = default;
  Registrations(const Registrations&) = delete;
  Registrations& operator=(const Registrations&) = delete;

  /// Returns a handle. A window gets the lowest free offset in this rank's address space.
  void* add(const Region& region, Placement::In what);

  /// Returns whether there was such a registration.
  bool remove(const void* handle);

  /// Removes all, and returns how many were windows.
  std::size_t clear();

  std::size_t size() const { return entries_.size(); }
  Placement placement_of(const Region& buffer) const;

 private:
  struct Entry {
    Region region;
    Placement placement;
  };

  std::size_t first_fit(std::size_t bytes) const;

  std::map<const void*, Entry> entries_;
};

}  // namespace doubled
