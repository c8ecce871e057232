#include "registrations.hpp"

namespace doubled {
namespace {

std::size_t window_bytes(std::size_t bytes) {
  constexpr std::size_t granularity = std::size_t{2} << 20;
  return (bytes + granularity - 1) / granularity * granularity;
}

}  // namespace

void* Registrations::add(const Region& region, Placement::In what) {
  static std::uintptr_t last_handle = 0;
  auto* const handle = reinterpret_cast<void*>(last_handle += alignof(std::max_align_t));
  const std::size_t offset = what == Placement::In::window ? first_fit(window_bytes(region.size)) : 0;
  entries_.emplace(handle, Entry{region, {what, offset}});
  ++region.allocation->registrations;
  return handle;
}

bool Registrations::remove(const void* handle) {
  const auto removed = entries_.extract(handle);
  if (removed) --removed.mapped().region.allocation->registrations;
  return !removed.empty();
}

std::size_t Registrations::clear() {
  std::size_t windows = 0;
  while (!entries_.empty()) {
    windows += entries_.begin()->second.placement.in == Placement::In::window ? 1U : 0U;
    remove(entries_.begin()->first);
  }
  return windows;
}

Placement Registrations::placement_of(const Region& buffer) const {
  Placement found;
  for (const auto& [handle, entry] : entries_) {
    if (entry.region.allocation != buffer.allocation || entry.placement.in <= found.in) continue;
    const auto offset = static_cast<std::size_t>(buffer.storage - entry.region.storage);
    if (offset < entry.region.size) found = {entry.placement.in, entry.placement.offset + offset};
  }
  return found;
}

std::size_t Registrations::first_fit(std::size_t bytes) const {
  std::map<std::size_t, std::size_t> taken;
  for (const auto& [handle, entry] : entries_) {
    if (entry.placement.in == Placement::In::window)
      taken[entry.placement.offset] = window_bytes(entry.region.size);
  }
  std::size_t offset = 0;
  for (const auto& [start, size] : taken) {
    if (offset + bytes <= start) break;
    offset = start + size;
  }
  return offset;
}

}  // namespace doubled
