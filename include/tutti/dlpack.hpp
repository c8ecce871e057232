#pragma once

// Makes DLPack's tensors, and pointers to them, buffers. Include it beside a back end's header. It needs
// DLPack 0.6 or later, and takes a copy that has been included before it, such as PyTorch's <ATen/dlpack.h>.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <span>
#include <type_traits>

#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

#include <tutti/memory/any_view.hpp>

namespace tutti {
namespace detail {
namespace dlpack {

// The numbers are DLPack's. Its older headers lack names for many of them, yet can be handed a newer tensor.
inline constexpr const char* families[] = {"int",
                                           "uint",
                                           "float",
                                           "handle",
                                           "bfloat",
                                           "complex",
                                           "bool",
                                           "float8_e3m4",
                                           "float8_e4m3 (with infinities)",
                                           "float8_e4m3b11fnuz",
                                           "float8_e4m3fn",
                                           "float8_e4m3fnuz",
                                           "float8_e5m2",
                                           "float8_e5m2fnuz",
                                           "float8_e8m0fnu",
                                           "float6_e2m3fn",
                                           "float6_e3m2fn",
                                           "float4_e2m1fn"};
inline constexpr std::uint8_t e4m3fn = 10;
inline constexpr std::uint8_t e5m2 = 12;
inline constexpr std::uint64_t read_only = 1;
inline constexpr std::uint64_t padded_to_bytes = 4;

constexpr DType dtype_of(DLDataType type) {
  struct Known {
    std::uint8_t code;
    DType dtype;
  };
  using enum DType;
  constexpr Known table[] = {{kDLInt, int8},        {kDLInt, int32},       {kDLInt, int64},
                             {kDLUInt, uint8},      {kDLUInt, uint32},     {kDLUInt, uint64},
                             {kDLFloat, float16},   {kDLFloat, float32},   {kDLFloat, float64},
                             {kDLBfloat, bfloat16}, {e4m3fn, float8_e4m3}, {e5m2, float8_e5m2}};
  for (const Known& known : table) {
    if (known.code == type.code && size_of(known.dtype) * 8 == type.bits) return known.dtype;
  }
  return opaque;
}

inline ElementFormat read_format(DLDataType type, std::uint64_t flags, const TensorArgument& argument) {
  if (type.code >= std::size(families)) argument.refuse({"has the unknown DLPack type code ", type.code});
  if (type.code == kDLOpaqueHandle) argument.refuse({"holds handles, which mean nothing to another rank"});
  const bool padded = (flags & padded_to_bytes) != 0 && type.bits < 8;
  const std::size_t bits =
      padded && type.lanes == 1 && type.bits != 0 ? 8 : std::size_t{type.bits} * type.lanes;
  if (bits == 0 || bits % 8 != 0 || (padded && type.lanes != 1)) {
    argument.refuse({"has elements of ", type.lanes, " x ", type.bits,
                     " bits, but an element must be a whole number of bytes"});
  }
  return {dtype_of(type), bits / 8, families[type.code], padded ? 8U : type.bits};
}

inline Memory read_memory(const DLDevice& device, const TensorArgument& argument) {
  // As a number, since an older header's enumeration cannot hold all that a newer producer writes.
  std::int32_t type = 0;
  std::memcpy(&type, &device.device_type, sizeof type);
  if (type == kDLCPU || type == kDLCUDAHost || type == kDLROCMHost) return Memory::host;
  if (type == kDLCUDA) return Memory::device;
  if (type != kDLCUDAManaged)
    argument.refuse({"is on DLPack's device type ", type, ", which is neither the host nor CUDA"});
  return Memory::unknown;
}

/// Reads the shape into `found`, whose format is known.
inline void read_shape(const DLTensor& tensor, UntypedTensor& found, const TensorArgument& argument) {
  if (tensor.ndim < 0 || tensor.ndim > static_cast<int>(max_dimensions))
    argument.refuse({"has ", tensor.ndim, " dimensions, but must have 0 to ", max_dimensions});
  if (tensor.ndim != 0 && tensor.shape == nullptr)
    argument.refuse({"has ", tensor.ndim, " dimensions, but its shape is null"});
  const auto dimensions = static_cast<std::size_t>(tensor.ndim);
  found.shape = Shape{std::span{tensor.shape, dimensions}};
  auto room = static_cast<std::int64_t>(PTRDIFF_MAX / found.format.bytes);
  for (const std::int64_t extent : found.shape) {
    if (extent < 0 || extent > room)
      argument.refuse({"has the shape ", to_string(found.shape),
                       extent < 0 ? ", with a negative extent" : ", which is too large"});
    if (extent != 0) room /= extent;
  }
  found.count = element_count(found.shape);
  if (tensor.strides == nullptr) return;
  if (const Shape strides{std::span{tensor.strides, dimensions}}; !is_row_major(found.shape, strides)) {
    argument.refuse({"is strided or transposed, with the shape ", to_string(found.shape), " and the strides ",
                     to_string(strides), "; copy it into contiguous memory first"});
  }
}

inline UntypedTensor read(const DLTensor& tensor, std::uint64_t flags, const TensorArgument& argument) {
  UntypedTensor found{.format = read_format(tensor.dtype, flags, argument),
                      .memory = read_memory(tensor.device, argument),
                      .device = tensor.device.device_id,
                      .writable = (flags & read_only) == 0};
  read_shape(tensor, found, argument);
  if (found.count == 0) return found;
  if (tensor.data == nullptr) argument.refuse({"has elements, but its pointer is null"});
  const auto start = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (const std::uintptr_t room = UINTPTR_MAX - start;
      tensor.byte_offset > room || found.region().bytes > room - tensor.byte_offset)
    argument.refuse({"has the byte offset ", tensor.byte_offset, ", which puts it past the end of memory"});
  found.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  if (found.region().first() % size_of(found.format.dtype) != 0)
    argument.refuse({"is not aligned to the ", size_of(found.format.dtype), " bytes of its ",
                     name_of(found.format.dtype)});
  return found;
}

template <class T>
concept Tensor = OneOf<std::remove_cv_t<T>, DLTensor, DLManagedTensor
#ifdef DLPACK_MAJOR_VERSION
                       ,
                       DLManagedTensorVersioned
#endif
                       >;

}  // namespace dlpack

inline UntypedTensor read_tensor(const DLTensor& tensor, const TensorArgument& argument) {
  return dlpack::read(tensor, 0, argument);
}

inline UntypedTensor read_tensor(const DLManagedTensor& tensor, const TensorArgument& argument) {
  return dlpack::read(tensor.dl_tensor, 0, argument);
}

#ifdef DLPACK_MAJOR_VERSION
inline UntypedTensor read_tensor(const DLManagedTensorVersioned& tensor, const TensorArgument& argument) {
  // Another major version may have another layout, so nothing else can be read.
  if (tensor.version.major != 1)
    argument.refuse({"is of DLPack ", tensor.version.major, ".", tensor.version.minor,
                     ", but tutti reads major version 1"});
  return dlpack::read(tensor.dl_tensor, tensor.flags, argument);
}
#endif

template <dlpack::Tensor T>
UntypedTensor read_tensor(T* tensor, const TensorArgument& argument) {
  if (tensor == nullptr) argument.refuse({"is a null pointer"});
  return read_tensor(*tensor, argument);
}

}  // namespace detail

/// A `DLTensor`, `DLManagedTensor` or `DLManagedTensorVersioned`, or a pointer to one, is a buffer. A call
/// reads it at once, so only its elements must outlive the call. tutti never calls its deleter.
template <detail::Object T>
  requires detail::dlpack::Tensor<std::remove_pointer_t<T>>
struct buffer_traits<T> : detail::UntypedTensorTraits<T> {};

}  // namespace tutti
