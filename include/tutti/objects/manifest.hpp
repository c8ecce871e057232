#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <tutti/core/shape.hpp>
#include <tutti/objects/codec.hpp>

namespace tutti {

/// The most entries of a dictionary that is broadcast.
inline constexpr std::size_t max_dict_entries = 65'536;
/// The most bytes in all of its tensors.
inline constexpr std::size_t max_dict_tensor_bytes = std::size_t{1} << 40;

namespace detail {

/// What travels ahead of a dictionary's tensors about one entry: a value whole, or a tensor's form.
struct ManifestEntry {
  std::string name{};
  std::string value_type{};  ///< empty for a tensor
  std::string value{};
  DType dtype = DType::opaque;
  std::uint64_t element_bytes = 1;
  Shape shape{0};

  [[nodiscard]] bool is_tensor() const { return value_type.empty(); }

  /// The bytes of its tensor, or more than `max_dict_tensor_bytes` if the shape is too large or no shape.
  [[nodiscard]] std::size_t tensor_bytes() const {
    constexpr std::size_t too_many = max_dict_tensor_bytes + 1;
    std::size_t bytes = element_bytes;
    bool empty = false;
    for (const std::int64_t extent : shape) {
      empty = empty || extent == 0;
      if (extent < 0 || (extent > 0 && bytes > max_dict_tensor_bytes / static_cast<std::size_t>(extent)))
        return too_many;
      if (extent > 0) bytes *= static_cast<std::size_t>(extent);
    }
    return empty ? 0 : bytes;
  }
};

/// A manifest is the number of entries, and then these for each, in the order of their names.
using ManifestFields =
    TupleCodec<std::string, std::string, std::string, DType, std::uint64_t, std::vector<std::int64_t>>;

template <std::same_as<ManifestEntry> Entry>
void write_entry(ObjectWriter& writer, const Entry& entry) {
  const std::vector<std::int64_t> extents(entry.shape.begin(), entry.shape.end());
  ManifestFields::write(
      writer, std::tie(entry.name, entry.value_type, entry.value, entry.dtype, entry.element_bytes, extents));
}

template <std::same_as<ManifestEntry> Entry>
[[nodiscard]] bool read_entry(ObjectReader& reader, Entry& entry) {
  std::vector<std::int64_t> extents;
  auto fields =
      std::tie(entry.name, entry.value_type, entry.value, entry.dtype, entry.element_bytes, extents);
  if (!ManifestFields::read(reader, fields) || extents.size() > max_dimensions) return false;
  entry.shape = Shape{extents};
  return entry.dtype <= DType::opaque && entry.element_bytes != 0 &&
         entry.element_bytes % size_of(entry.dtype) == 0 && entry.tensor_bytes() <= max_dict_tensor_bytes &&
         (entry.is_tensor() ? entry.value.empty() : entry.tensor_bytes() == 0);
}

/// False unless `bytes` are one manifest within the limits.
template <std::same_as<ManifestEntry> Entry>
[[nodiscard]] bool read_manifest(std::string_view bytes, std::vector<Entry>& entries) {
  ObjectReader reader{bytes};
  std::uint64_t count = 0;
  if (!reader.take_length(count, ManifestFields::least_bytes) || count > max_dict_entries) return false;
  std::size_t total = 0;
  for (entries.clear(); entries.size() < count;) {
    Entry entry;
    if (!read_entry(reader, entry) || (!entries.empty() && entries.back().name >= entry.name)) return false;
    total += entry.tensor_bytes();
    entries.push_back(std::move(entry));
  }
  return total <= max_dict_tensor_bytes && reader.rest.empty();
}

}  // namespace detail
}  // namespace tutti
