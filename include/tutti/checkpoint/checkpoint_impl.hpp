#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/checkpoint/catalog.hpp>
#include <tutti/checkpoint/checkpoint.hpp>
#include <tutti/checkpoint/loader.hpp>
#include <tutti/checkpoint/nearest_name.hpp>

namespace tutti {
namespace detail {

/// Checks the arguments of a load against the stored tensor.
struct LoadValidation {
  std::string_view name;
  const StoredTensor& tensor;
  const char* call;
  Site site;

  [[nodiscard]] LoadRequest request(const ShardedInfo* info, const LoadBuffer& buffer) const {
    if (!buffer.is_contiguous) refuse({strided_buffer});
    const StoredType& type = type_for(buffer);
    if (info != nullptr) expect_shard(*info);
    if (type.bytes() == 0 &&
        (info != nullptr || tensor.shards.size() != 1 || tensor.shards[0].shape != tensor.shape))
      refuse({"values of less than a byte cannot be sliced or joined"});

    const Shape& shape = info != nullptr ? info->local_shape : tensor.shape;
    const std::size_t bytes = element_count(shape) * type.bits / 8;
    const bool has_comparable_shape = buffer.shape.size() > 1 && buffer.element_bytes == type.bytes();
    if (buffer.region.bytes != bytes || (has_comparable_shape && buffer.shape != shape)) {
      refuse({"the buffer's shape is ", to_string(buffer.shape), " where ",
              info != nullptr ? "the shard" : "it", " needs ", to_string(shape), ", which is ",
              bytes / buffer.element_bytes, " elements"});
    }
    if (buffer.region.bytes != 0 && buffer.region.data == nullptr) refuse({"the buffer's pointer is null"});
    return {name, &tensor, info, buffer.region.data, &type};
  }

  /// The dtype in which the buffer is filled.
  [[nodiscard]] const StoredType& type_for(const LoadBuffer& buffer) const {
    const StoredType& stored = *tensor.type;
    const StoredType* wanted =
        buffer.stored_name.empty() ? stored_type(buffer.dtype) : stored_type(buffer.stored_name);
    const bool same_size =
        wanted == nullptr && stored.dtype == DType::opaque && stored.bytes() == buffer.element_bytes;
    if (buffer.is_raw || wanted == &stored || same_size) return stored;
    if (wanted != nullptr && stored.to_float != nullptr && wanted->from_float != nullptr) return *wanted;
    refuse(
        {"the buffer holds ", wanted != nullptr ? wanted->name : "a type without a dtype",
         "; only floating-point dtypes of 8 bits or more convert, and std::byte takes any as it is stored"});
  }

  void expect_shard(const ShardedInfo& info) const {
    if (info.unsharded_shape != tensor.shape)
      refuse({"the slices are those of a tensor of shape ", to_string(info.unsharded_shape)});
    if (!has_countable_bits(info.local_shape)) refuse({"the shard's shape is too large"});
    element_count(info.local_shape, site);
    if (const std::string reason = slices_error(info); !reason.empty()) refuse({reason});
  }

  [[noreturn]] void refuse(TextParts reason) const {
    detail::refuse(call, site,
                   {in_quotes(tensor.shards[0].file->path), ": tensor ", excerpt(name), " is ",
                    to_string(tensor.shape), " of ", tensor.type->name, ", but ", text(reason)});
  }
};

}  // namespace detail

TUTTI_INLINE Checkpoint::Checkpoint(std::filesystem::path path, CheckpointOptions options, Site site)
    : path_{std::move(path)}, options_{std::move(options)} {
  detail::rethrow_as_error("Checkpoint", site, [&] {
    if (path_.empty()) detail::reject_file(path_, {"the path is empty"});
    catalog_ = detail::read_catalog(std::filesystem::absolute(path_));
  });
}

TUTTI_INLINE std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> all;
  all.reserve(catalog_.size());
  for (const auto& [name, tensor] : catalog_) all.push_back(name);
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
  const auto found = catalog_.find(name);
  if (found != catalog_.end()) return found->second;
  detail::refuse(caller, site,
                 {detail::in_quotes(path_.native()), ": it has no tensor ", detail::excerpt(name),
                  catalog_.empty() ? ", nor any other" : "; the nearest is ",
                  catalog_.empty() ? "" : detail::excerpt(detail::nearest_name(catalog_, name))});
}

TUTTI_INLINE ShardedInfo Checkpoint::shard_for(std::string_view name, const SplitConfig& config, int rank,
                                               int size, const Site& site) const {
  const detail::LoadValidation validation{name, find(name, call, site), call, site};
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
  return detail::LoadValidation{name, find(name, call, site), call, site}.request(info, buffer);
}

TUTTI_INLINE detail::LoadRequest Checkpoint::request_for(const detail::ParameterInfo& parameter,
                                                         const Site& site) const {
  const bool by_key = parameter.tie && !contains(parameter.name) && contains(parameter.tie->key);
  return request_for(
      by_key ? parameter.tie->key : parameter.name, parameter.sharding ? &*parameter.sharding : nullptr,
      {parameter.values.region, parameter.shape, parameter.values.element_bytes, parameter.dtype}, site);
}

TUTTI_INLINE void Checkpoint::run(std::span<const detail::LoadRequest> requests,
                                  detail::BackendCopy backend_copy, const Site& site) const {
  std::uint64_t total = 0;
  for (const detail::LoadRequest& request : requests) total += stored_bytes(request);
  detail::Loader loader{std::move(backend_copy), options_.progress, total};
  detail::rethrow_as_error(call, site, [&] {
    for (const detail::LoadRequest& request : requests) loader.load(request);
  });
}

}  // namespace tutti
