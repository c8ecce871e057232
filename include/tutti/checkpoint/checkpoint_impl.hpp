#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/checkpoint/catalog.hpp>
#include <tutti/checkpoint/checkpoint.hpp>
#include <tutti/checkpoint/load_validation.hpp>
#include <tutti/checkpoint/loader.hpp>
#include <tutti/checkpoint/nearest_name.hpp>
#include <tutti/comm/unwaited.hpp>

namespace tutti {

TUTTI_INLINE Checkpoint::Checkpoint(std::filesystem::path path, CheckpointOptions options, Site site)
    : path_{std::move(path)}, options_{std::move(options)} {
  detail::run_as("Checkpoint", site, [&] {
    if (path_.empty()) detail::reject_file(path_, {"the path is empty"});
    contents_ = detail::read_contents(std::filesystem::absolute(path_));
  });
}

TUTTI_INLINE std::vector<std::string> Checkpoint::names(Site site) const {
  std::vector<std::string> all;
  detail::run_as("Checkpoint::names", site, [&] {
    for (const auto& [name, tensor] : contents_.catalog) {
      if (!tensor.is_twin()) all.push_back(name);
    }
  });
  return all;
}

TUTTI_INLINE Shape Checkpoint::shape(std::string_view name, Site site) const {
  return find(name, "Checkpoint::shape", site).shape;
}

TUTTI_INLINE DType Checkpoint::dtype(std::string_view name, Site site) const {
  return find(name, "Checkpoint::dtype", site).type->dtype;
}

TUTTI_INLINE std::string_view Checkpoint::stored_dtype(std::string_view name, Site site) const {
  return find(name, "Checkpoint::stored_dtype", site).type->name;
}

TUTTI_INLINE const detail::StoredTensor& Checkpoint::find(std::string_view name, const char* caller,
                                                          const Site& site) const {
  const auto found = contents_.catalog.find(name);
  if (found != contents_.catalog.end()) return found->second;
  detail::refuse(caller, site,
                 {detail::in_quotes(path_.native()), ": it has no tensor ", detail::excerpt(name),
                  detail::hint_for_missing(contents_.catalog, name)});
}

TUTTI_INLINE ShardedInfo Checkpoint::shard_for(std::string_view name, const SplitConfig& config, int rank,
                                               int size, const Site& site) const {
  const detail::LoadValidation validation{contents_.catalog, name, find(name, call, site), call, site};
  try {
    return shard_of(config, validation.tensor.shape, rank, size, site);
  } catch (const ArgumentError& error) {
    const std::string_view reason = detail::reason_of(error);
    validation.refuse({"tutti ", reason.substr(0, reason.find('\n'))});
  }
}

TUTTI_INLINE detail::LoadRequest Checkpoint::request_for(std::string_view name, const ShardedInfo* info,
                                                         const detail::LoadBuffer& buffer,
                                                         const Site& site) const {
  detail::LoadRequest request{};
  detail::run_as(call, site, [&] {
    request = detail::LoadValidation{contents_.catalog, name, find(name, call, site), call, site}.request(
        info, buffer);
  });
  return request;
}

TUTTI_INLINE std::vector<detail::LoadRequest> Checkpoint::requests_for(const std::vector<FusedPart>& parts,
                                                                       const detail::LoadBuffer& fused,
                                                                       const Site& site) const {
  constexpr const char* what = "Checkpoint::load_fused";
  std::vector<detail::LoadRequest> requests;
  detail::run_as(what, site, [&] {
    const std::size_t each = fused.element_bytes;
    const auto offsets = detail::fused_offsets(what, parts, fused.shape, fused.region.bytes / each, site);
    for (std::size_t index = 0; const auto& [name, info] : parts) {
      detail::LoadBuffer buffer = fused;
      buffer.shape = info.local_shape;
      buffer.region = {fused.region.data + offsets[index] * each,
                       (offsets[index + 1] - offsets[index]) * each};
      requests.push_back(
          detail::LoadValidation{contents_.catalog, name, find(name, what, site), what, site}.request(
              &info, buffer));
      ++index;
    }
  });
  return requests;
}

TUTTI_INLINE std::string_view Checkpoint::stored_name_of(const Parameter& parameter, const Site& site) const {
  const std::string& name = parameter.name;
  if (!parameter.tie || parameter.tie->key == name || !contains(parameter.tie->key)) return name;
  const std::string& key = parameter.tie->key;
  if (!contains(name)) return key;
  if (have_same_values(find(name, call, site), find(key, call, site))) return name;
  detail::reject_file(path_, {"its tensors ", detail::excerpt(name), " and ", detail::excerpt(key),
                              " differ, but the parameter is tied as both; the model may not be a tied one"});
}

TUTTI_INLINE std::vector<detail::LoadRequest> Checkpoint::requests_for(
    std::span<const detail::ParameterInfo* const> parameters, const char* caller, const Site& site) const {
  std::vector<detail::LoadRequest> requests;
  detail::run_as(caller, site, [&] {
    for (const detail::ParameterInfo* parameter : parameters) {
      const std::string_view name = stored_name_of(*parameter, site);
      requests.push_back(
          detail::LoadValidation{contents_.catalog, name, find(name, caller, site), caller, site}.request(
              *parameter));
    }
  });
  return requests;
}

TUTTI_INLINE void Checkpoint::load_all(std::span<const detail::ParameterInfo* const> parameters,
                                       detail::BackendCopy backend_copy, const Site& site) const {
  const std::vector<detail::LoadRequest> requests = requests_for(parameters, call, site);
  run(requests, std::move(backend_copy), site);
  for (std::size_t index = 0; index < requests.size(); ++index)
    parameters[index]->values.stored.loaded = requests[index].type->name;
}

TUTTI_INLINE void Checkpoint::run(std::span<const detail::LoadRequest> requests,
                                  detail::BackendCopy backend_copy, const Site& site) const {
  detail::run_as(call, site, [&] {
    std::uint64_t total = 0;
    for (const detail::LoadRequest& request : requests) {
      detail::await_unwaited({.written = request.region}, call, site);
      total += stored_bytes(request);
    }
    detail::Loader loader{std::move(backend_copy), options_.progress, total};
    for (const detail::LoadRequest& request : requests) loader.check(request);
    for (const detail::LoadRequest& request : requests) loader.load(request);
  });
}

}  // namespace tutti
