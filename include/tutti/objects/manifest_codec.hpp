#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/objects/codec.hpp>
#include <tutti/objects/manifest.hpp>

// An encoded manifest is the number of entries, and then each entry's fields, in the order of their names.
namespace tutti::detail {

inline void write_entry(ObjectWriter& writer, const ManifestEntry& entry) {
  for (const std::string* field : {&entry.name, &entry.value_type, &entry.value})
    Codec<std::string>::write(writer, *field);
  writer.put(&entry.dtype, sizeof entry.dtype);
  writer.put(&entry.element_bytes, sizeof entry.element_bytes);
  writer.put_length(entry.shape.size());
  writer.put(entry.shape.begin(), entry.shape.size() * sizeof(std::int64_t));
}

[[nodiscard]] inline bool read_shape(ObjectReader& reader, Shape& shape) {
  std::uint64_t dimensions = 0;
  if (!reader.take_length(dimensions, sizeof(std::int64_t)) || dimensions > max_dimensions) return false;
  shape = Shape{};
  shape.count = dimensions;
  return reader.take(shape.begin(), dimensions * sizeof(std::int64_t));
}

[[nodiscard]] inline bool read_entry(ObjectReader& reader, ManifestEntry& entry) {
  for (std::string* field : {&entry.name, &entry.value_type, &entry.value}) {
    if (!Codec<std::string>::read(reader, *field)) return false;
  }
  if (!reader.take(&entry.dtype, sizeof entry.dtype) ||
      !reader.take(&entry.element_bytes, sizeof entry.element_bytes) || !read_shape(reader, entry.shape))
    return false;
  return entry.dtype <= DType::opaque && entry.element_bytes != 0 &&
         entry.element_bytes % size_of(entry.dtype) == 0 && entry.tensor_bytes() <= max_dict_tensor_bytes &&
         (entry.is_tensor() ? entry.value.empty() : entry.tensor_bytes() == 0);
}

/// False unless `bytes` are one manifest within the limits.
[[nodiscard]] inline bool read_manifest(std::string_view bytes, std::vector<ManifestEntry>& entries) {
  constexpr std::size_t min_entry_bytes = 5 * sizeof(std::uint64_t) + sizeof(DType);
  ObjectReader reader{bytes};
  std::uint64_t count = 0;
  if (!reader.take_length(count, min_entry_bytes) || count > max_dict_entries) return false;
  entries = std::vector<ManifestEntry>(count);
  std::size_t total = 0;
  const ManifestEntry* previous = nullptr;
  for (ManifestEntry& entry : entries) {
    if (!read_entry(reader, entry) || (previous != nullptr && previous->name >= entry.name)) return false;
    total += entry.tensor_bytes();
    previous = &entry;
  }
  return total <= max_dict_tensor_bytes && reader.rest.empty();
}

}  // namespace tutti::detail
