#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <ATen/ATen.h>

#include "call.hpp"

// Tensors as the contiguous Buffers that tutti takes.
namespace tutti_torch {

/// A complex number is two elements.
inline DType dtype_of(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kChar: return DType::int8;
    case at::kBool:
    case at::kByte: return DType::uint8;
    case at::kInt: return DType::int32;
    case at::kUInt32: return DType::uint32;
    case at::kLong: return DType::int64;
    case at::kUInt64: return DType::uint64;
    case at::kHalf: return DType::float16;
    case at::kFloat: return DType::float32;
    case at::kDouble: return DType::float64;
    case at::kBFloat16: return DType::bfloat16;
    case at::kFloat8_e4m3fn: return DType::float8_e4m3;
    case at::kFloat8_e5m2: return DType::float8_e5m2;
    default: return DType::opaque;
  }
}

/// Whether its memory holds its values, in order.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

inline Buffer buffer_of(const at::Tensor& plain) {
  return {static_cast<std::byte*>(plain.data_ptr()), plain.nbytes(), dtype_of(plain.scalar_type())};
}

/// A tensor's own memory if that is plain and has `dtype`, or else a copy.
class Staged {
 public:
  static Staged input(const at::Tensor& tensor, at::ScalarType dtype) {
    Staged staged{tensor, dtype};
    if (staged.is_copy()) staged.plain_.copy_(tensor);
    return staged;
  }
  static Staged input(const at::Tensor& tensor) { return input(tensor, tensor.scalar_type()); }
  static Staged output(const at::Tensor& tensor, at::ScalarType dtype) { return {tensor, dtype}; }
  static Staged output(const at::Tensor& tensor) { return {tensor, tensor.scalar_type()}; }

  [[nodiscard]] Buffer buffer() const { return buffer_of(plain_); }

  /// Makes an input a copy if it overlaps `out`, unless it starts `in_place` bytes after `out`.
  void separate_from(Buffer out, std::optional<std::ptrdiff_t> in_place = {}) {
    const Buffer in = buffer();
    const bool overlaps = in.data < out.data + out.bytes && out.data < in.data + in.bytes;
    if (overlaps && in.data - out.data != in_place) plain_ = plain_.clone();
  }

  void write_back() const {
    if (is_copy()) tensor_.copy_(plain_);
  }

 private:
  Staged(const at::Tensor& tensor, at::ScalarType dtype)
      : tensor_{tensor},
        plain_{is_plain(tensor) && tensor.scalar_type() == dtype ? tensor
                                                                 : at::empty(tensor.sizes(), dtype)} {}

  [[nodiscard]] bool is_copy() const { return !plain_.is_same(tensor_); }

  at::Tensor tensor_;
  at::Tensor plain_;
};

/// Room for a list of tensors, one after another.
class Packed {
 public:
  Packed(std::vector<at::Tensor> tensors, at::ScalarType dtype) : tensors_{std::move(tensors)} {
    std::int64_t total = 0;
    for (const at::Tensor& tensor : tensors_) {
      total += tensor.numel();
      counts_.push_back(tensor.numel() * static_cast<std::int64_t>(c10::elementSize(dtype)));
    }
    flat_ = at::empty({total}, dtype);
  }

  [[nodiscard]] Buffer buffer() const { return buffer_of(flat_); }
  /// The bytes of each tensor.
  [[nodiscard]] const std::vector<std::int64_t>& counts() const { return counts_; }
  [[nodiscard]] bool is_even() const {
    return std::ranges::count(counts_, counts_[0]) == std::ssize(counts_);
  }

  void pack() const { copy(true); }
  void unpack() const { copy(false); }

 private:
  void copy(bool packs) const {
    std::int64_t start = 0;
    for (const at::Tensor& tensor : tensors_) {
      const at::Tensor part = flat_.narrow(0, start, tensor.numel()).view(tensor.sizes());
      packs ? part.copy_(tensor) : tensor.copy_(part);
      start += tensor.numel();
    }
  }

  std::vector<at::Tensor> tensors_;
  std::vector<std::int64_t> counts_;
  at::Tensor flat_;
};

}  // namespace tutti_torch
