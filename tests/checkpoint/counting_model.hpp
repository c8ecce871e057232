#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "fixtures.hpp"

namespace support {

/// Parameters whose elements count up from `first`.
struct CountingModel {
  CountingModel(const Comm& world, const tutti::Mesh& mesh, float first = 1)
      : ctx{world, mesh}, first{first} {}

  void add(const std::string& name, const tutti::Shape& shape) {
    parameters.add(name,
                   tutti::view(buffers.emplace_back(counting(tutti::element_count(shape), first)), shape));
  }

  void add(const std::string& name, const tutti::Shape& shape, const Comm& group,
           const tutti::SplitConfig& config) {
    const auto info = tutti::shard_of(config, shape, group.rank(), group.size());
    parameters.add(name, tutti::view(buffers.emplace_back(numbered_shard(info, first)), info.local_shape));
    parameters.mark_sharded(name, group, config, shape);
  }

  void save(const fs::path& path) const {
    path.has_extension() ? tutti::save_safetensors(parameters, path)
                         : tutti::save_checkpoint(parameters, path);
  }

  tutti::ParallelContext<Backend> ctx;
  float first;
  tutti::Parameters<Backend> parameters{ctx};
  std::deque<std::vector<float>> buffers;
};

inline void check_counts_from(const fs::path& path, std::size_t tensors, float first) {
  const tutti::Checkpoint checkpoint{path};
  CHECK(checkpoint.names().size() == tensors);
  for (const std::string& name : checkpoint.names())
    CHECK(bool{whole_of(checkpoint, name) == counting(tutti::element_count(checkpoint.shape(name)), first)});
}

inline std::set<std::string> files_under(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::recursive_directory_iterator{folder}) {
    if (!entry.is_directory()) names.insert(entry.path().lexically_relative(folder));
  }
  return names;
}

}  // namespace support
