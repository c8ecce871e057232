#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "tensors.hpp"

namespace tutti_torch {

/// How tutti computes a `c10d::ReduceOp` of some dtype.
struct ReductionPlan {
  Reduction reduction;
  at::ScalarType dtype;  ///< wider than the tensors' if tutti lacks theirs
};

/// Checks one call's arguments before it is queued, so that an error leaves the group usable.
class Arguments {
 public:
  Arguments(const char* call, int ranks) : call_{call}, ranks_{ranks} {}

  void on_cpu(const at::Tensor& tensor) const {
    TORCH_CHECK(tensor.is_cpu(), call_, ": the tensor is on ", tensor.device(),
                ", but the tutti back end takes CPU tensors; for CUDA tensors use the back end \"nccl\", or "
                "\"cpu:tutti,cuda:nccl\" for both");
  }

  void dense(const at::Tensor& tensor) const {
    on_cpu(tensor);
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(), call_,
                ": the tensor must be dense and not quantized; only all_reduce takes sparse COO tensors");
  }

  /// PyTorch passes some arguments as lists of one.
  template <std::copyable Item>
  const Item& only(const std::vector<Item>& list) const {
    TORCH_CHECK(list.size() == 1, call_, ": requires a single-element list, but it has ", list.size());
    return list[0];
  }

  /// `tensor` has the dtype of `model`, and `parts` times its elements unless that is 0.
  void like(const at::Tensor& tensor, const at::Tensor& model, std::int64_t parts) const {
    dense(model);
    dense(tensor);
    TORCH_CHECK(tensor.scalar_type() == model.scalar_type(), call_,
                ": invalid tensor type: ", tensor.scalar_type(), " does not match ", model.scalar_type());
    TORCH_CHECK(parts == 0 || tensor.numel() == parts * model.numel(), call_,
                ": invalid tensor size: ", tensor.sizes(), " must have ", parts * model.numel(),
                " elements, to go with ", model.sizes());
  }

  /// `list` has a tensor for each rank, each `like` the model.
  void for_each_rank(const std::vector<at::Tensor>& list, const at::Tensor& model, std::int64_t parts) const {
    TORCH_CHECK(std::ssize(list) == ranks_, call_, ": the list has ", list.size(), " tensors for ", ranks_,
                " ranks");
    for (const at::Tensor& tensor : list) like(tensor, model, parts);
  }

  void same_length(std::size_t outputs, std::size_t inputs) const {
    TORCH_CHECK(outputs == inputs, call_, ": there are ", outputs, " outputs for ", inputs, " inputs");
  }

  [[nodiscard]] int rank(std::int64_t rank) const {
    TORCH_CHECK(rank >= 0 && rank < ranks_, call_, ": invalid rank: there is no rank ", rank, " among ",
                ranks_);
    return static_cast<int>(rank);
  }

  /// The bytes for each rank, from rows of dimension 0. No `rows` stand for equal parts.
  [[nodiscard]] std::vector<std::int64_t> split(const at::Tensor& tensor,
                                                std::vector<std::int64_t> rows) const {
    TORCH_CHECK(tensor.dim() > 0, call_, ": a tensor without dimensions cannot be split");
    const std::int64_t all = tensor.size(0);
    if (rows.empty()) {
      TORCH_CHECK(all % ranks_ == 0, call_, ": ", all, " rows do not divide equally among ", ranks_,
                  " ranks");
      rows.assign(static_cast<std::size_t>(ranks_), all / ranks_);
    }
    TORCH_CHECK(std::ssize(rows) == ranks_ && std::ranges::min(rows) >= 0 && std::ranges::max(rows) <= all &&
                    std::reduce(rows.begin(), rows.end()) == all,
                call_, ": the split sizes ", c10::IntArrayRef{rows}, " do not divide ", all, " rows among ",
                ranks_, " ranks");
    for (std::int64_t& count : rows) count *= all == 0 ? 0 : static_cast<std::int64_t>(tensor.nbytes()) / all;
    return rows;
  }

  [[nodiscard]] ReductionPlan plan(const c10d::ReduceOp& op, at::ScalarType dtype) const {
    TORCH_CHECK(op.op_ <= c10d::ReduceOp::BXOR, call_,
                ": PREMUL_SUM is NCCL's; multiply the tensor, and use SUM");
    const auto reduction = static_cast<Reduction>(op.op_);
    if (reduction >= Reduction::bit_and) {
      TORCH_CHECK(c10::isIntegralType(dtype, true), call_,
                  ": Cannot use ReduceOp.BAND, BOR or BXOR with the non-integral dtype ", dtype);
      return {reduction, dtype};
    }
    if (dtype == at::kBool) {
      TORCH_CHECK(reduction != Reduction::avg, call_, ": bool has no average");
      const bool is_any = reduction == Reduction::sum || reduction == Reduction::max;
      return {is_any ? Reduction::max : Reduction::min, dtype};
    }
    TORCH_CHECK(!c10::isComplexType(dtype) || reduction <= Reduction::avg, call_,
                ": complex tensors can only be reduced with SUM and AVG");
    if (dtype_of(dtype) != DType::opaque) return {reduction, dtype};
    if (dtype == at::kShort || dtype == at::kUInt16) return {reduction, at::kInt};
    TORCH_CHECK(c10::isFloat8Type(dtype), call_, ": the dtype ", dtype, " cannot be reduced");
    return {reduction, at::kFloat};
  }

 private:
  const char* call_;
  int ranks_;
};

}  // namespace tutti_torch
