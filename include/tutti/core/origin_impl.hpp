#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include <tutti/core/origin.hpp>

namespace tutti::detail {

struct OriginTable {
  std::mutex mutex;
  std::map<std::uint32_t, std::string> names;  // copies, since a shared library may be unloaded
};

/// One in the process, across shared libraries too. It is never destroyed, since calls may fail after `main`.
[[gnu::visibility("default")]] inline OriginTable& origin_table() {
  static OriginTable& table = *new OriginTable;
  return table;
}

TUTTI_INLINE bool add_origin(Origin origin) {
  const std::lock_guard lock{origin_table().mutex};
  origin_table().names.emplace(origin.id, origin.name);
  return true;
}

TUTTI_INLINE std::string origin_name(std::uint32_t id) {
  const std::lock_guard lock{origin_table().mutex};
  const auto found = origin_table().names.find(id);
  return found != origin_table().names.end() ? found->second : "a function that this program does not call";
}

}  // namespace tutti::detail
