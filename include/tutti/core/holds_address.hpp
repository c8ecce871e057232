#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <type_traits>
#include <utility>

// Whether a trivially copyable type holds an address, which would mean nothing in another process. C++ cannot
// list a class's members, so this knows the standard's wrappers and views by their interfaces, and finds a
// struct's members by trying to initialise them. Of any other class it can see only the constructors.
namespace tutti::detail {

template <class T>
concept Object = std::is_object_v<T>;

/// A container that does not own its elements: a span or a string view, but not a `std::array`.
template <class T>
concept NonOwning = std::is_trivially_destructible_v<T> && requires(T& object, const T& constant) {
  { object.data() } -> std::same_as<decltype(constant.data())>;
  object.size();
};

template <std::size_t size>
struct RawBytes {
  unsigned char bytes[size];
};

template <Object T>
constexpr bool make_from_bytes() {
  const RawBytes<sizeof(T)> zeros{};
  [[maybe_unused]] const T made = std::bit_cast<T>(zeros);
  return true;
}

/// A constant expression cannot make a pointer from bytes, so this clears a string that is stored in place.
template <class T>
concept MadeFromBytes =
    std::is_trivially_copyable_v<T> && requires { typename std::bool_constant<make_from_bytes<T>()>; };

/// A view, an iterator, or one of the standard's classes that refer to something.
template <class T>
concept RefersElsewhere = (NonOwning<T> && !MadeFromBytes<T>) || requires(T& mdspan) {
  mdspan.data_handle();
} || requires(T& list) {  // an initializer_list, a subrange
  { *list.begin() } -> std::same_as<decltype(*std::as_const(list).begin())>;
  requires std::is_reference_v<decltype(*list.begin())> && !MadeFromBytes<T>;
} || requires(T& iterator) {
  ++iterator;
  requires std::is_reference_v<decltype(*iterator)>;
} || requires(const T& reference_wrapper) {
  { reference_wrapper.get() } -> std::same_as<typename T::type&>;
} || requires(T& error_code) { error_code.category().name(); } || requires(T& source_location) {
  *source_location.file_name() + source_location.column();
};

struct PointerProbe {
  template <class Pointer>
    requires std::is_pointer_v<Pointer>
  operator Pointer() const;
};

/// A class that is made from a pointer, though not from just anything, and that may have stored it. A union
/// or a bit-field also keeps a class from being made from bytes, so that alone would prove nothing.
template <class T>
concept KeepsPointer =
    (std::is_constructible_v<T, PointerProbe> || std::is_constructible_v<T, PointerProbe, int>) &&
    !std::is_constructible_v<T, RawBytes<1>> && !MadeFromBytes<T>;

template <Object T>
consteval bool holds_address();

template <Object T>
inline constexpr bool holds_address_v = holds_address<std::remove_cv_t<T>>();

/// Initialises only a type for which `holds_address` gives `wanted`. For other types it has an unusable
/// conversion, which keeps brace elision from offering it to their first member.
template <bool wanted>
struct MemberProbe {
  template <Object T>
    requires(holds_address_v<T> == wanted)
  operator T() const;

#if defined(__clang__) && !defined(__NVCC__)
 private:  // clang elides braces past a deleted conversion, and nvcc past a private one
  template <Object T>
    requires(holds_address_v<T> != wanted)
  operator T() const;  // NOLINT(modernize-use-equals-delete)
#else
  template <Object T>
    requires(holds_address_v<T> != wanted)
  operator T() const = delete;
#endif
};

// The arguments are one `{},` for each earlier member. No pack expands to that, and unlike an expression it
// initialises a whole array. A member whose constructor takes anything accepts both probes.
#define TUTTI_PROBE_1(...) \
  (requires { T{__VA_ARGS__ MemberProbe<true>{}}; } && !requires { T{__VA_ARGS__ MemberProbe<false>{}}; })
#define TUTTI_PROBE_4(...)                                                                              \
  TUTTI_PROBE_1(__VA_ARGS__) || TUTTI_PROBE_1(__VA_ARGS__{}, ) || TUTTI_PROBE_1(__VA_ARGS__{}, {}, ) || \
      TUTTI_PROBE_1(__VA_ARGS__{}, {}, {}, )
#define TUTTI_FOUR {}, {}, {}, {},
#define TUTTI_PROBE_16(...)                                              \
  TUTTI_PROBE_4(__VA_ARGS__) || TUTTI_PROBE_4(__VA_ARGS__ TUTTI_FOUR) || \
      TUTTI_PROBE_4(__VA_ARGS__ TUTTI_FOUR TUTTI_FOUR) ||                \
      TUTTI_PROBE_4(__VA_ARGS__ TUTTI_FOUR TUTTI_FOUR TUTTI_FOUR)
#define TUTTI_SIXTEEN TUTTI_FOUR TUTTI_FOUR TUTTI_FOUR TUTTI_FOUR

/// One of an aggregate's first 64 members holds an address.
template <class T>
concept HasAddressMember =
    TUTTI_PROBE_16() || TUTTI_PROBE_16(TUTTI_SIXTEEN) || TUTTI_PROBE_16(TUTTI_SIXTEEN TUTTI_SIXTEEN) ||
    TUTTI_PROBE_16(TUTTI_SIXTEEN TUTTI_SIXTEEN TUTTI_SIXTEEN);

#undef TUTTI_SIXTEEN
#undef TUTTI_PROBE_16
#undef TUTTI_FOUR
#undef TUTTI_PROBE_4
#undef TUTTI_PROBE_1

/// For a variant, a pair or a tuple.
template <template <class...> class Wrapper, Object... Items>
consteval bool any_holds_address(const Wrapper<Items...>* /*wrapper*/) {
  return (holds_address_v<Items> || ...);
}

template <class T>
concept WrapsItsArguments = (requires(T& variant) { variant.valueless_by_exception(); } ||
                             requires { std::tuple_size<T>::value; }) &&
                            requires(T* wrapper) { detail::any_holds_address(wrapper); };

template <class T>
concept OptionalLike = requires(T& optional) {
  optional.has_value();
  requires Object<typename T::value_type>;
};

template <Object T>
consteval bool holds_address() {
  if constexpr (std::is_array_v<T>) {
    return holds_address_v<std::remove_all_extents_t<T>>;
  } else if constexpr (!std::is_class_v<T> && !std::is_union_v<T>) {
    return std::is_pointer_v<T> || std::is_member_pointer_v<T>;
  } else if constexpr (!requires { requires sizeof(T) >= sizeof(void*); }) {
    return false;
  } else if constexpr (OptionalLike<T>) {
    return holds_address_v<typename T::value_type>;
  } else if constexpr (WrapsItsArguments<T>) {
    return any_holds_address(static_cast<T*>(nullptr));
  } else if constexpr (std::is_aggregate_v<T>) {
    return HasAddressMember<T>;
  } else {
    return RefersElsewhere<T> || KeepsPointer<T>;
  }
}

}  // namespace tutti::detail
