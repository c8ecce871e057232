#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <tutti/checkpoint/output_file.hpp>
#include <tutti/checkpoint/set_access.hpp>
#include <tutti/checkpoint/training_files.hpp>
#include <tutti/core/serialization.hpp>

// What a rank writes of the optimizer's state, the random states and the metadata.
namespace tutti::detail::training {

/// Empty if the rank has no first copy of any share.
inline std::optional<OutputFile> optimizer_output(const Shares& shares, std::size_t rank) {
  SafetensorsHeader header;
  std::map<std::string, Region> regions;  // in the header's order
  for (const Share& share : shares.list) {
    for (const auto& [box, offset, count] : share.is_first_copy ? boxes_of(share) : std::vector<FlatBox>{}) {
      header.metadata[share.key] = to_string(share.unsharded_shape);
      for (const auto& [state, data] : shares.states) {
        const std::string name = tensor_name(state, share.key, box);
        header.tensors[name] = {stored_type(DType::float32), extents_of(box, share.unsharded_shape)};
        regions[name] = {reinterpret_cast<std::byte*>(data + offset), count * sizeof(float)};
      }
    }
  }
  if (regions.empty()) return std::nullopt;
  OutputFile file{path_of(optimizer_file(rank)), {}};
  file.prefix = serialize_header(file.relative_path, header);
  for (const auto& [name, region] : regions) file.data.push_back(region);
  return file;
}

/// `states` has each rank's as text.
inline OutputFile random_output(const std::vector<std::string>& states, const Mesh& mesh) {
  SafetensorsHeader header{.metadata = {{mesh_key, to_string(mesh)}}};
  for (std::size_t rank = 0; rank < states.size(); ++rank) {
    if (states[rank].empty())
      throw Failure{ErrorKind::argument,
                    text({"rank ", rank, " gives no random states, but another rank does"})};
    header.tensors[random_tensor(rank)] = {stored_type(DType::uint8), Shape{states[rank].size()}};
  }
  OutputFile file{path_of(random_file), {}};
  file.prefix = serialize_header(file.relative_path, header);
  for (const auto& [name, tensor] : header.tensors)
    file.prefix += states[std::stoul(name.substr(name.find('-') + 1))];
  return file;
}

/// Collective. The metadata of rank 0, encoded, and that of the ranks which give another.
inline std::vector<std::string> gather_metadata(const SetAccess& set, const Metadata& metadata) {
  std::string own;
  for (const auto& [key, value] : metadata) {
    put_string(own, key);
    put_string(own, value);
  }
  const std::vector<std::string> digests = set.all_gather(text({digest_of(own)}));
  if (std::count(digests.begin(), digests.end(), digests[0]) == set.world.size) return {own};
  return set.all_gather(set.rank() == 0 || digests[set.rank()] != digests[0] ? own : "");
}

/// Empty if no rank has any.
inline std::optional<OutputFile> metadata_output(const std::vector<std::string>& encoded) {
  SafetensorsHeader header;
  for (std::size_t rank = 0; rank < encoded.size(); ++rank) {
    for (ByteReader reader{encoded[rank]}; reader.ok() && !reader.rest().empty();) {
      const std::string key{reader.take_string(SIZE_MAX)}, value{reader.take_string(SIZE_MAX)};
      const auto reject = [&](TextParts reason) {
        throw Failure{ErrorKind::argument,
                      text({"the metadata ", excerpt(key), " of rank ", rank, text(reason)})};
      };
      if (!Json::accept(in_quotes(key)) || !Json::accept(in_quotes(value))) reject({" is not UTF-8"});
      if (const std::string& first = header.metadata.try_emplace(key, value).first->second; first != value)
        reject({" is ", excerpt(value), ", but an earlier rank's is ", excerpt(first)});
    }
  }
  if (header.metadata.empty()) return std::nullopt;
  return OutputFile{path_of(metadata_file), serialize_header(path_of(metadata_file), header)};
}

}  // namespace tutti::detail::training
