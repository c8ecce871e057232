#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/core/config.hpp>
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

/// Adds to the process's table of origins, and returns true.
TUTTI_INLINE bool add_origin(Origin origin);

/// The name of the origin that a peer has sent the id of.
TUTTI_INLINE std::string origin_name(std::uint32_t id);

/// A string literal as a template argument. nvcc cannot pass one on to the host compiler if it has a second
/// member.
template <std::size_t size>
struct OriginLiteral {
  constexpr OriginLiteral(const char (&literal)[size]) {
    for (std::size_t index = 0; index < size; ++index) name[index] = literal[index];
  }

  /// Never 0, which is the empty Origin's.
  [[nodiscard]] constexpr std::uint32_t id() const {
    std::uint64_t hash = 0;
    for (const char letter : name) hash = mix(hash, static_cast<unsigned char>(letter));
    return 1 + static_cast<std::uint32_t>(hash % ((1U << Origin::id_bits) - 1));
  }

  char name[size]{};
};

template <OriginLiteral literal>
inline const bool is_origin_added = add_origin({literal.name, literal.id()});

/// The Origin with this name. The table has it before `main`, so that a rank can name a function that only
/// its peer has called.
template <OriginLiteral literal>
constexpr Origin origin_named() {
  static_cast<void>(&is_origin_added<literal>);
  constexpr std::uint32_t id = literal.id();
  return {literal.name, id};
}

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/core/origin_impl.hpp>
#endif
