#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/checkpoint/safetensors.hpp>
#include <tutti/checkpoint/scales.hpp>
#include <tutti/parameters/parameter.hpp>

namespace tutti::detail {

/// Checks the arguments of a load against the stored tensor.
struct LoadValidation {
  const Catalog& catalog;
  std::string_view name;
  const StoredTensor& tensor;
  const char* call;
  Site site;

  [[nodiscard]] LoadRequest request(const ShardedInfo* info, const LoadBuffer& buffer) const {
    if (!buffer.is_contiguous) refuse({strided_buffer});
    const StoredType& type = type_for(buffer);
    if (info != nullptr) expect_shard(*info);
    if (type.bytes() == 0 && !is_whole_bytes(tensor, info != nullptr ? *info : whole_as_shard(tensor.shape)))
      refuse({"its values take less than a byte, and the slices start or end within one"});

    const Shape& shape = info != nullptr ? info->local_shape : tensor.shape;
    const std::size_t bytes = element_count(shape) * type.bits / 8;
    const bool has_comparable_shape = buffer.shape.size() > 1 && buffer.element_bytes == type.bytes();
    if (buffer.region.bytes != bytes || (has_comparable_shape && buffer.shape != shape)) {
      refuse({"the buffer's shape is ", to_string(buffer.shape), " where ",
              info != nullptr ? "the shard" : "it", " needs ", to_string(shape), ", which is ",
              bytes / buffer.element_bytes, " elements"});
    }
    if (buffer.region.bytes != 0 && buffer.region.data == nullptr) refuse({"the buffer's pointer is null"});
    if (&type != tensor.type && tensor.type->bits == 8) expect_no_scale(type);
    return {name, &tensor, info, buffer.region, &type};
  }

  /// A parameter's shape and slices count its elements, which may not be the stored values.
  [[nodiscard]] LoadRequest request(const ParameterInfo& parameter) const {
    const UntypedBuffer& values = parameter.values;
    const LoadBuffer buffer{values.region, parameter.shape, values.element_bytes, parameter.dtype,
                            values.stored};
    const ShardedInfo* info = parameter.sharding ? &*parameter.sharding : nullptr;
    const StoredType& type = type_for(buffer);
    if (parameter.dtype != DType::opaque || type.bits == 8 * values.element_bytes)
      return request(info, buffer);

    const std::optional<ShardedInfo> shard =
        in_values(info != nullptr ? *info : whole_as_shard(parameter.shape), values.element_bytes, type);
    if (!shard || (parameter.shape.size() > 1 && shard->unsharded_shape != tensor.shape)) {
      refuse({"the parameter is ", to_string(parameter.unsharded_shape()), " of ", values.element_bytes,
              "-byte elements, whose rows and slices must hold whole values and make up its rows"});
    }
    auto owned = info != nullptr ? std::make_unique<const ShardedInfo>(*shard) : nullptr;
    LoadRequest result = request(owned.get(), buffer);
    result.owned_info = std::move(owned);
    return result;
  }

  /// The dtype in which the buffer is filled.
  [[nodiscard]] const StoredType& type_for(const LoadBuffer& buffer) const {
    const StoredType& stored = *tensor.type;
    const StoredType* wanted =
        buffer.stored.declared != nullptr ? stored_type(buffer.stored.declared) : stored_type(buffer.dtype);
    const bool same_size =
        wanted == nullptr && stored.dtype == DType::opaque && stored.bytes() == buffer.element_bytes;
    if (buffer.stored.is_byte || wanted == &stored || same_size) return stored;
    if (wanted != nullptr && stored.is_float() && wanted->can_be_converted_to()) return *wanted;
    refuse(
        {"the buffer holds ", wanted != nullptr ? wanted->name : "a type without a dtype",
         "; only floating-point dtypes of 8 bits or more convert, and std::byte takes any as it is stored"});
  }

  void expect_no_scale(const StoredType& wanted) const {
    const std::string scale = scale_of(catalog, tensor.is_twin() ? tensor.kept_name : std::string{name});
    if (scale.empty()) return;
    refuse({"it has the scale ", excerpt(scale), ", which a conversion to ", wanted.name,
            " would leave out; load both as they are stored, and apply the scale"});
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

}  // namespace tutti::detail
