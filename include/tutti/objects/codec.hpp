#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <tutti/core/dtype.hpp>
#include <tutti/core/region.hpp>
#include <tutti/core/text.hpp>
#include <tutti/objects/member_types.hpp>

// Serialization of host objects. A plain value is its bytes, a list is its length in 8 bytes and then its
// items, and a tuple is its items. The bytes name no type, so the receiver's type alone decides what is
// built. A length is checked against the bytes that remain before anything is allocated.
namespace tutti {
namespace detail {

/// Counts the bytes written, and appends them to `out` unless that is null.
struct ObjectWriter {
  std::string* out = nullptr;
  std::size_t bytes = 0;
  std::vector<Region>* sources = nullptr;  ///< if not null, gets the memory that is put

  void put(const void* data, std::size_t size) {
    if (sources != nullptr) sources->push_back({static_cast<std::byte*>(const_cast<void*>(data)), size});
    bytes += size;
    if (out != nullptr && size != 0) out->append(static_cast<const char*>(data), size);
  }
  void put_length(std::uint64_t length) { put(&length, sizeof length); }
};

/// Reads bytes from another rank. Each call returns false if too few remain.
struct ObjectReader {
  std::string_view rest;

  [[nodiscard]] bool take(void* data, std::size_t size) {
    if (size > rest.size()) return false;
    if (size != 0) std::memcpy(data, rest.data(), size);
    rest.remove_prefix(size);
    return true;
  }

  /// The length of a list whose items each take at least `item_bytes`.
  [[nodiscard]] bool take_length(std::uint64_t& length, std::size_t item_bytes) {
    return take(&length, sizeof length) && length <= rest.size() / item_bytes;
  }
};

/// A type's `name()`, the `min_bytes` that a value takes, and how to `write` and `read` one.
template <Object T>
struct Codec {};

}  // namespace detail

/// What `broadcast_object` carries: a plain value or struct that holds no pointer, a `std::string`, or a
/// `std::vector`, `std::pair` or `std::tuple` of these.
template <class T>
concept Serializable = requires { detail::Codec<T>::min_bytes; };

namespace detail {

template <class T>
concept PlainObject = Transferable<T> && std::semiregular<T> && !std::same_as<T, bool>;

template <Object T>
  requires PlainObject<T>
struct Codec<T> {
  static constexpr std::size_t min_bytes = sizeof(T);
  static std::string name() {
    if (sizeof(T) == size_of(dtype_v<T>) && Reducible<T>) return name_of(dtype_v<T>);
    if constexpr (std::is_aggregate_v<T>) {
      static const std::string members = member_types<T>();
      return text({sizeof(T), " plain bytes {", members, "}"});
    } else {
      return text({sizeof(T), " plain bytes"});
    }
  }
  static void write(ObjectWriter& writer, const T& value) { writer.put(&value, sizeof value); }
  static bool read(ObjectReader& reader, T& value) { return reader.take(&value, sizeof value); }
};

/// Only the bytes 0 and 1 are valid bools, so reading checks for them.
template <Object T>
  requires std::same_as<T, bool>
struct Codec<T> {
  static constexpr std::size_t min_bytes = 1;
  static std::string name() { return "bool"; }
  static void write(ObjectWriter& writer, bool value) { writer.put(&value, 1); }
  static bool read(ObjectReader& reader, bool& value) {
    std::uint8_t byte = 0;
    if (!reader.take(&byte, 1)) return false;
    value = byte == 1;
    return byte <= 1;
  }
};

template <Object List, Serializable Item>
struct ListCodec {
  static constexpr std::size_t min_bytes = sizeof(std::uint64_t);

  static void write(ObjectWriter& writer, const List& list) {
    writer.put_length(list.size());
    if constexpr (PlainObject<Item>) {
      writer.put(list.data(), list.size() * sizeof(Item));
    } else {
      for (const Item& item : list) Codec<Item>::write(writer, item);
    }
  }

  static bool read(ObjectReader& reader, List& list) {
    std::uint64_t length = 0;
    if (!reader.take_length(length, Codec<Item>::min_bytes)) return false;
    if constexpr (PlainObject<Item>) {
      list.resize(length);
      return reader.take(list.data(), length * sizeof(Item));
    } else {
      for (list.clear(); list.size() < length;) {
        if constexpr (std::same_as<Item, bool>) {
          bool item = false;
          if (!Codec<Item>::read(reader, item)) return false;
          list.push_back(item);
        } else if (!Codec<Item>::read(reader, list.emplace_back())) {  // it may be larger than the stack
          return false;
        }
      }
      return true;
    }
  }
};

template <Object T>
  requires std::same_as<T, std::string>
struct Codec<T> : ListCodec<T, char> {
  static std::string name() { return "string"; }
};

template <Serializable Item>
struct Codec<std::vector<Item>> : ListCodec<std::vector<Item>, Item> {
  static std::string name() { return text({"vector<", Codec<Item>::name(), ">"}); }
};

/// A tuple of references has the same encoding as one of values.
template <Serializable... Items>
struct TupleCodec {
  static constexpr std::size_t min_bytes = (Codec<Items>::min_bytes + ...);

  static std::string name() {
    std::string names;
    (append(names, {names.empty() ? "" : ", ", Codec<Items>::name()}), ...);
    return text({"(", names, ")"});
  }
  static void write(ObjectWriter& writer, const Object auto& tuple) {
    std::apply([&](const Items&... items) { (Codec<Items>::write(writer, items), ...); }, tuple);
  }
  static bool read(ObjectReader& reader, Object auto& tuple) {
    return std::apply([&](Items&... items) { return (Codec<Items>::read(reader, items) && ...); }, tuple);
  }
};

template <Serializable First, Serializable... Rest>
  requires(!PlainObject<std::tuple<First, Rest...>>)
struct Codec<std::tuple<First, Rest...>> : TupleCodec<First, Rest...> {};

template <Serializable First, Serializable Second>
  requires(!PlainObject<std::pair<First, Second>>)
struct Codec<std::pair<First, Second>> : TupleCodec<First, Second> {};

/// How many bytes `encode` would return. `Source` is `T`, or a tuple of references to its items.
template <Serializable T, Object Source>
std::size_t encoded_size(const Source& value) {
  ObjectWriter counter;
  Codec<T>::write(counter, value);
  return counter.bytes;
}

/// The memory that `encode` would read.
template <Serializable T, Object Source>
std::vector<Region> regions_of(const Source& value) {
  std::vector<Region> regions;
  ObjectWriter lister{.sources = &regions};
  Codec<T>::write(lister, value);
  return regions;
}

template <Serializable T, Object Source>
std::string encode(const Source& value) {
  std::string bytes;
  ObjectWriter writer{&bytes};
  Codec<T>::write(writer, value);
  return bytes;
}

/// False unless `bytes` are one `T` and no more.
template <Serializable T>
[[nodiscard]] bool decode(std::string_view bytes, T& value) {
  ObjectReader reader{bytes};
  return Codec<T>::read(reader, value) && reader.rest.empty();
}

}  // namespace detail
}  // namespace tutti
