#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "arguments.hpp"
#include "communicator.hpp"
#include "tensors.hpp"

// PyTorch's collectives on tensors that have been checked.
namespace tutti_torch {

/// Where this rank's part starts in a whole of equal parts.
inline std::ptrdiff_t own_offset(const Communicator& comm, Buffer part) {
  return comm.info().rank * static_cast<std::ptrdiff_t>(part.bytes);
}

inline void broadcast(Communicator& comm, const at::Tensor& tensor, int root) {
  const bool is_root = root == comm.info().rank;
  const Staged staged = is_root ? Staged::input(tensor) : Staged::output(tensor);
  comm.broadcast(staged.buffer(), root);
  if (!is_root) staged.write_back();
}

inline void all_reduce(Communicator& comm, const at::Tensor& tensor, ReductionPlan plan) {
  const Staged staged = Staged::input(tensor, plan.dtype);
  comm.all_reduce(staged.buffer(), plan.reduction);
  staged.write_back();
}

inline void reduce(Communicator& comm, const at::Tensor& tensor, int root, ReductionPlan plan) {
  const Staged staged = Staged::input(tensor, plan.dtype);
  comm.reduce(staged.buffer(), root, plan.reduction);
  if (root == comm.info().rank) staged.write_back();
}

inline void all_gather(Communicator& comm, const at::Tensor& input, const at::Tensor& output) {
  Staged in = Staged::input(input);
  const Staged out = Staged::output(output);
  in.separate_from(out.buffer(), own_offset(comm, in.buffer()));
  comm.all_gather(in.buffer(), out.buffer());
  out.write_back();
}

inline void all_gather(Communicator& comm, const at::Tensor& input, const std::vector<at::Tensor>& outputs) {
  const Staged in = Staged::input(input);
  const Packed out{outputs, input.scalar_type()};
  out.is_even() ? comm.all_gather(in.buffer(), out.buffer())
                : comm.all_gather_v(in.buffer(), out.buffer(), out.counts());
  out.unpack();
}

/// `outputs` is empty except on `root`.
inline void gather(Communicator& comm, const at::Tensor& input, const std::vector<at::Tensor>& outputs,
                   int root) {
  const Staged in = Staged::input(input);
  const Packed out{outputs, input.scalar_type()};
  comm.gather(in.buffer(), out.buffer(), root);
  out.unpack();
}

/// `inputs` is empty except on `root`.
inline void scatter(Communicator& comm, const std::vector<at::Tensor>& inputs, const at::Tensor& output,
                    int root) {
  const Packed in{inputs, output.scalar_type()};
  const Staged out = Staged::output(output);
  in.pack();
  comm.scatter(in.buffer(), out.buffer(), root);
  out.write_back();
}

inline void reduce_scatter(Communicator& comm, const at::Tensor& input, const at::Tensor& output,
                           ReductionPlan plan) {
  Staged in = Staged::input(input, plan.dtype);
  const Staged out = Staged::output(output, plan.dtype);
  in.separate_from(out.buffer(), -own_offset(comm, out.buffer()));
  comm.reduce_scatter(in.buffer(), out.buffer(), plan.reduction);
  out.write_back();
}

inline void reduce_scatter(Communicator& comm, const std::vector<at::Tensor>& inputs,
                           const at::Tensor& output, ReductionPlan plan) {
  const Packed in{inputs, plan.dtype};
  const Staged out = Staged::output(output, plan.dtype);
  in.pack();
  in.is_even() ? comm.reduce_scatter(in.buffer(), out.buffer(), plan.reduction)
               : comm.reduce_scatter_v(in.buffer(), out.buffer(), in.counts(), plan.reduction);
  out.write_back();
}

/// Without counts, the parts are equal.
inline void all_to_all(Communicator& comm, const at::Tensor& input, const at::Tensor& output,
                       Communicator::Counts in_counts, Communicator::Counts out_counts) {
  Staged in = Staged::input(input);
  const Staged out = Staged::output(output);
  in.separate_from(out.buffer());
  in_counts.empty() ? comm.all_to_all(in.buffer(), out.buffer())
                    : comm.all_to_all_v(in.buffer(), out.buffer(), in_counts, out_counts);
  out.write_back();
}

inline void all_to_all(Communicator& comm, const std::vector<at::Tensor>& inputs,
                       const std::vector<at::Tensor>& outputs) {
  const Packed in{inputs, inputs[0].scalar_type()};
  const Packed out{outputs, inputs[0].scalar_type()};
  in.pack();
  comm.all_to_all_v(in.buffer(), out.buffer(), in.counts(), out.counts());
  out.unpack();
}

/// Joins the ranks' `part`s along dimension 0, of which rank r has `rows[r]`.
inline at::Tensor all_gather_rows(Communicator& comm, const at::Tensor& part,
                                  std::vector<std::int64_t> rows) {
  std::vector<std::int64_t> shape = part.sizes().vec();
  shape[0] = std::reduce(rows.begin(), rows.end());
  at::Tensor whole = at::empty(shape, part.scalar_type());
  for (std::int64_t& count : rows)
    count *= c10::multiply_integers(part.sizes().slice(1)) * part.element_size();
  comm.all_gather_v(Staged::input(part).buffer(), buffer_of(whole), rows);
  return whole;
}

/// The sum of sparse COO tensors: each rank gathers all entries, and adds those with one index.
inline void all_reduce_sparse(Communicator& comm, const at::Tensor& tensor) {
  comm.expect_same_call(c10::str("sparse all_reduce of ", tensor.scalar_type(), " ", tensor.sizes(), " with ",
                                 tensor.sparse_dim(), " sparse dimensions"));
  const at::Tensor own = tensor.coalesce();
  const at::Tensor entries = at::empty({comm.info().size}, at::kLong);
  all_gather(comm, at::scalar_tensor(own._nnz(), at::kLong), entries);
  const std::vector rows(entries.data_ptr<std::int64_t>(),
                         entries.data_ptr<std::int64_t>() + entries.numel());
  const at::Tensor indices = all_gather_rows(comm, own._indices().t(), rows).t().contiguous();
  const at::Tensor values = all_gather_rows(comm, own._values(), rows);
  tensor.copy_(at::_sparse_coo_tensor_unsafe(indices, values, tensor.sizes(), tensor.options()).coalesce());
}

}  // namespace tutti_torch
