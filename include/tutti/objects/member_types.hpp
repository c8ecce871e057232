#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include <tutti/core/dtype.hpp>
#include <tutti/core/text.hpp>

// The types of a struct's first members, which tell two structs of one size apart. A struct's own name would
// not do, as it differs between compilers and between the programs of one job. The members are found by
// initialising them: braces may be left out, so nested structs and arrays count as their elements.
namespace tutti::detail {

/// Initialises any number or enumeration, and appends its dtype to `names`.
struct MemberRecorder {
  std::string* names;

  template <Object Member>
    requires std::is_arithmetic_v<Member> || std::is_enum_v<Member>
  operator Member() const {
    append(*names, {names->empty() ? "" : ", ",
                    Reducible<Member> ? name_of(dtype_v<Member>) : text({"int", 8 * sizeof(Member)})});
    return Member{};
  }
};

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

/// Reads like "float64, int32". It ends after 32 members, or before one of a class with constructors.
template <Object T, std::size_t... index>
std::string member_types(std::index_sequence<index...> /*found*/ = {}) {
  std::string names;
  const MemberRecorder recorder{&names};
  // A constructor that takes anything might not compile for a recorder.
  if constexpr (
      sizeof...(index) < 32 && requires { T{(static_cast<void>(index), recorder)..., recorder}; } &&
      !requires { T{(static_cast<void>(index), recorder)..., RawBytes<1>{}}; }) {
    return member_types<T>(std::make_index_sequence<sizeof...(index) + 1>{});
  } else {
    // On the heap, since it may be larger than the stack.
    const std::unique_ptr<T> initialised{new T{(static_cast<void>(index), recorder)...}};
    return names;
  }
}

#pragma GCC diagnostic pop

}  // namespace tutti::detail
