// Whatever bytes arrive, the readers of objects and dictionaries either refuse them, or yield what would have
// been written as those very bytes.
#include <cstdint>
#include <cstdlib>

#include <tutti/objects/manifest_codec.hpp>

namespace {

using namespace tutti::detail;

void require(bool condition) {
  if (!condition) std::abort();
}

template <tutti::Serializable T>
void read_as(std::string_view bytes) {
  T value{};
  if (decode(bytes, value)) require(encode<T>(value) == bytes && encoded_size<T>(value) == bytes.size());
}

void read_as_manifest(std::string_view bytes) {
  std::vector<ManifestEntry> entries;
  if (!read_manifest(bytes, entries)) return;
  std::string written;
  ObjectWriter writer{&written};
  writer.put_length(entries.size());
  for (const ManifestEntry& entry : entries) {
    write_entry(writer, entry);
    require(entry.tensor_bytes() == tutti::element_count(entry.shape) * entry.element_bytes);
    require(entry.tensor_bytes() <= tutti::max_dict_tensor_bytes);
  }
  require(written == bytes);
}

/// Mutation seldom finds six consistent fields, so the input also serves as the last three of a tensor.
void read_as_one_tensor(std::string_view bytes) {
  if (bytes.size() < 9) return;
  std::string manifest;
  ObjectWriter writer{&manifest};
  for (const std::uint64_t length : {1U, 0U, 0U, 0U}) writer.put_length(length);
  writer.put(bytes.data(), 9);
  bytes.remove_prefix(9);
  writer.put_length(bytes.size() / 8);
  writer.put(bytes.data(), bytes.size() / 8 * 8);
  read_as_manifest(manifest);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes{reinterpret_cast<const char*>(data), size};
  read_as<std::string>(bytes);
  read_as<std::vector<bool>>(bytes);
  read_as<std::vector<std::vector<std::int32_t>>>(bytes);
  read_as<std::vector<std::pair<std::string, double>>>(bytes);
  read_as<std::tuple<bool, std::int64_t, std::vector<std::string>>>(bytes);
  read_as_manifest(bytes);
  read_as_one_tensor(bytes);
  return 0;
}
