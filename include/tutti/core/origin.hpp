#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include <tutti/core/hash.hpp>

namespace tutti::detail {

/// The public function that an Op is a part of, such as `save_checkpoint`. It is empty where the Op's kind
/// names the function. Ranks compare its id, which is a hash of the name.
struct Origin {
  static constexpr int id_bits = 20;

  const char* name = nullptr;
  std::uint32_t id = 0;

  friend constexpr bool operator==(Origin left, Origin right) { return left.id == right.id; }
};

/// The names of this program's origins, by id, to describe a peer's call.
class [[gnu::visibility("default")]] OriginNames {
 public:
  static bool add(Origin origin) {
    const std::lock_guard lock{instance().mutex_};
    return instance().names_.emplace(origin.id, origin.name).second;
  }

  static std::string find(std::uint32_t id) {
    const std::lock_guard lock{instance().mutex_};
    const auto found = instance().names_.find(id);
    return found != instance().names_.end() ? found->second : "a function that this program does not call";
  }

 private:
  /// Never destroyed, since calls may fail after `main`.
  static OriginNames& instance() {
    static OriginNames& names = *new OriginNames;
    return names;
  }

  std::mutex mutex_;
  std::map<std::uint32_t, std::string> names_;
};

/// A string literal as a template argument.
template <std::size_t size>
struct OriginLiteral {
  constexpr OriginLiteral(const char (&literal)[size]) {
    std::uint64_t hash = 0;
    for (std::size_t index = 0; index < size; ++index) {
      name[index] = literal[index];
      hash = mix(hash, static_cast<unsigned char>(literal[index]));
    }
    id = 1 + static_cast<std::uint32_t>(hash % ((1U << Origin::id_bits) - 1));
  }

  char name[size]{};
  std::uint32_t id = 0;
};

template <OriginLiteral literal>
inline const bool is_origin_added = OriginNames::add({literal.name, literal.id});

/// The Origin with this name. OriginNames has it from the start of the program.
template <OriginLiteral literal>
constexpr Origin origin_named() {
  static_cast<void>(&is_origin_added<literal>);
  return {literal.name, literal.id};
}

}  // namespace tutti::detail
