#pragma once

#include <atomic>
#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "arguments.hpp"
#include "collectives.hpp"
#include "group.hpp"

namespace tutti_torch {

template <class Options>
concept CallOptions = requires(const Options& options) {
  { options.timeout } -> std::convertible_to<Milliseconds>;
  { options.asyncOp } -> std::convertible_to<bool>;
};

/// The back end of one process group. Each call checks its arguments, and goes to one of the Group's queues.
class Backend final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Lists = std::vector<Tensors>;
  using OpType = c10d::OpType;

  Backend(const std::shared_ptr<Communicator>& comm, Milliseconds timeout)
      : c10d::Backend{comm->info().rank, comm->info().size}, group_{Group::open(comm)}, timeout_{timeout} {}

  ~Backend() override {
    SignalPoll signals;
    group_->close(exit_grace, signals);
  }

  const std::string getBackendName() const override { return "tutti"; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
  }
  void setTimeout(Milliseconds timeout) override {
    TORCH_CHECK(timeout.count() > 0, "the timeout must be at least 1 ms");
    timeout_ = timeout;
  }
  /// The count starts at 0 on all ranks.
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return collectives_made_; }

  void abort() override { group_->abort("its process group was aborted"); }

  void shutdown() override {
    SignalPoll signals;
    group_->close(std::nullopt, signals);
    signals.rethrow();
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const Arguments check{"broadcast", size_};
    const at::Tensor& tensor = check.only(tensors);
    check.dense(tensor);
    return submit({OpType::BROADCAST, "tutti:broadcast", tensors, tensors}, options,
                  [tensor, root = check.rank(options.rootRank)](Communicator& comm) {
                    tutti_torch::broadcast(comm, tensor, root);
                  });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const Arguments check{"all_reduce", size_};
    const at::Tensor& tensor = check.only(tensors);
    if (tensor.layout() == at::kSparse) return allreduce_sparse(tensors, options);
    check.dense(tensor);
    return submit({OpType::ALLREDUCE, "tutti:all_reduce", tensors, tensors}, options,
                  [tensor, plan = check.plan(options.reduceOp, tensor.scalar_type())](Communicator& comm) {
                    all_reduce(comm, tensor, plan);
                  });
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const Arguments check{"all_reduce", size_};
    const at::Tensor& tensor = check.only(tensors);
    check.on_cpu(tensor);
    TORCH_CHECK(tensor.layout() == at::kSparse && options.reduceOp.op_ == c10d::ReduceOp::SUM,
                "all_reduce: a sparse tensor needs the COO layout and ReduceOp.SUM");
    return submit({OpType::_ALLREDUCE_SPARSE, "tutti:sparse_all_reduce", tensors, tensors}, options,
                  [tensor](Communicator& comm) { all_reduce_sparse(comm, tensor); });
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    const Arguments check{"all_reduce_coalesced", size_};
    std::vector<ReductionPlan> plans;
    for (const at::Tensor& tensor : tensors) {
      check.dense(tensor);
      plans.push_back(check.plan(options.reduceOp, tensor.scalar_type()));
    }
    return submit({OpType::ALLREDUCE_COALESCED, "tutti:all_reduce", tensors, tensors}, options,
                  [tensors, plans](Communicator& comm) {
                    for (std::size_t i = 0; i < tensors.size(); ++i) all_reduce(comm, tensors[i], plans[i]);
                  });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const Arguments check{"reduce", size_};
    const at::Tensor& tensor = check.only(tensors);
    check.dense(tensor);
    const ReductionPlan plan = check.plan(options.reduceOp, tensor.scalar_type());
    return submit({OpType::REDUCE, "tutti:reduce", tensors, tensors}, options,
                  [tensor, plan, root = check.rank(options.rootRank)](Communicator& comm) {
                    tutti_torch::reduce(comm, tensor, root, plan);
                  });
  }

  WorkPtr allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    const Arguments check{"all_gather", size_};
    const at::Tensor& input = check.only(inputs);
    const Tensors& list = check.only(outputs);
    check.for_each_rank(list, input, 0);
    check.like(list[own_index()], input, 1);
    return submit({OpType::ALLGATHER, "tutti:all_gather", inputs, list}, options,
                  [input, list](Communicator& comm) { all_gather(comm, input, list); });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return all_gather_each(OpType::_ALLGATHER_BASE, {output}, {input}, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return all_gather_each(OpType::COALESCED, outputs, inputs, options);
  }

  /// `outputs[r][i]` gets `inputs[i]` of rank r.
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    const Arguments check{"all_gather_coalesced", size_};
    Lists lists(inputs.size());
    Tensors all;
    for (const Tensors& of_rank : outputs) {
      check.same_length(of_rank.size(), inputs.size());
      for (std::size_t i = 0; i < inputs.size(); ++i) lists[i].push_back(all.emplace_back(of_rank[i]));
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) check.for_each_rank(lists[i], inputs[i], 1);
    return submit({OpType::ALLGATHER_COALESCED, "tutti:all_gather", inputs, all}, options,
                  [inputs, lists](Communicator& comm) {
                    for (std::size_t i = 0; i < inputs.size(); ++i) all_gather(comm, inputs[i], lists[i]);
                  });
  }

  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const Arguments check{"gather", size_};
    const at::Tensor& input = check.only(inputs);
    const int root = check.rank(options.rootRank);
    const Tensors list = list_of_root(check, outputs, input, root);
    return submit({OpType::GATHER, "tutti:gather", inputs, list}, options,
                  [input, list, root](Communicator& comm) { tutti_torch::gather(comm, input, list, root); });
  }

  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    const Arguments check{"scatter", size_};
    const at::Tensor& output = check.only(outputs);
    const int root = check.rank(options.rootRank);
    const Tensors list = list_of_root(check, inputs, output, root);
    return submit(
        {OpType::SCATTER, "tutti:scatter", list, outputs}, options,
        [output, list, root](Communicator& comm) { tutti_torch::scatter(comm, list, output, root); });
  }

  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    const Arguments check{"reduce_scatter", size_};
    const at::Tensor& output = check.only(outputs);
    const Tensors& list = check.only(inputs);
    check.for_each_rank(list, output, 0);
    check.like(list[own_index()], output, 1);
    return submit({OpType::REDUCE_SCATTER, "tutti:reduce_scatter", list, outputs}, options,
                  [output, list, plan = check.plan(options.reduceOp, output.scalar_type())](
                      Communicator& comm) { tutti_torch::reduce_scatter(comm, list, output, plan); });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_each(OpType::_REDUCE_SCATTER_BASE, {output}, {input}, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_each(OpType::REDUCE_SCATTER_TENSOR_COALESCED, outputs, inputs, options);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_rows,
                        std::vector<std::int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override {
    const Arguments check{"all_to_all_single", size_};
    const bool is_even = output_rows.empty() && input_rows.empty();
    check.like(output, input, is_even ? 1 : 0);
    std::vector in_counts = check.split(input, input_rows);
    std::vector<std::int64_t> out_counts;
    if (is_even) {
      in_counts.clear();
    } else {
      out_counts = check.split(output, output_rows);
    }
    return submit({OpType::ALLTOALL_BASE, "tutti:all_to_all", {input}, {output}}, options,
                  [=](Communicator& comm) { all_to_all(comm, input, output, in_counts, out_counts); });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    const Arguments check{"all_to_all", size_};
    TORCH_CHECK(!inputs.empty(), "all_to_all: the list of inputs is empty");
    check.for_each_rank(inputs, inputs[0], 0);
    check.for_each_rank(outputs, inputs[0], 0);
    check.like(outputs[own_index()], inputs[own_index()], 1);
    return submit({OpType::ALLTOALL, "tutti:all_to_all", inputs, outputs}, options,
                  [inputs, outputs](Communicator& comm) { all_to_all(comm, inputs, outputs); });
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return submit({OpType::BARRIER, "tutti:barrier", {}, {}}, options, &Communicator::barrier);
  }

  /// Every barrier names all ranks that are late.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    c10d::BarrierOptions blocking = options;
    blocking.asyncOp = false;
    barrier(blocking)->wait();
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return post({"send", size_}, {OpType::SEND, "tutti:send", tensors, tensors}, peer, tag);
  }

  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    return post({"recv", size_}, {OpType::RECV, "tutti:recv", tensors, tensors}, peer, tag);
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    TORCH_CHECK(size_ > 1, "recv: the process group has no other rank");
    return post({"recv", size_}, {OpType::RECVANYSOURCE, "tutti:recvAnySource", tensors, tensors},
                MessageQueue::any_source, tag);
  }

 private:
  /// From this size, waking a worker costs little beside the call.
  static constexpr std::size_t urgent_bytes = std::size_t{256} << 10;

  [[nodiscard]] std::size_t own_index() const { return static_cast<std::size_t>(rank_); }

  template <CallOptions Given>
  WorkPtr submit(CallInfo call, const Given& options, CollectiveQueue::Calls calls) {
    const std::shared_ptr<CollectiveQueue>& queue = group_->collectives();
    std::size_t bytes = 0;
    for (const at::Tensor& output : call.outputs)
      bytes += output.is_sparse() ? urgent_bytes : output.nbytes();
    const Milliseconds timeout = options.timeout == c10d::kUnsetTimeout ? timeout_.load() : options.timeout;
    auto work =
        c10::make_intrusive<CollectiveQueue::Collective>(queue, std::move(call), timeout, std::move(calls));
    ++collectives_made_;
    options.asyncOp ? queue->start(work, bytes >= urgent_bytes) : queue->run(work);
    return work;
  }

  WorkPtr post(const Arguments& check, const CallInfo& call, int peer, int tag) {
    check.dense(check.only(call.inputs));
    TORCH_CHECK(call.type == OpType::RECVANYSOURCE || check.rank(peer) != rank_, "rank ", rank_,
                " cannot send to itself, or receive from itself");
    auto work =
        c10::make_intrusive<MessageQueue::Transfer>(group_->messages(), call, peer, tag, timeout_.load());
    group_->messages()->post(work);
    return work;
  }

  /// The list of a gather or a scatter, which only `root` has.
  [[nodiscard]] Tensors list_of_root(const Arguments& check, const Lists& lists, const at::Tensor& part,
                                     int root) const {
    check.dense(part);
    if (root != rank_) return {};
    check.for_each_rank(check.only(lists), part, 1);
    return lists[0];
  }

  WorkPtr all_gather_each(OpType type, const Tensors& outputs, const Tensors& inputs,
                          const c10d::AllgatherOptions& options) {
    const Arguments check{"all_gather_into_tensor", size_};
    check.same_length(outputs.size(), inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) check.like(outputs[i], inputs[i], size_);
    return submit({type, "tutti:all_gather", inputs, outputs}, options,
                  [inputs, outputs](Communicator& comm) {
                    for (std::size_t i = 0; i < inputs.size(); ++i) all_gather(comm, inputs[i], outputs[i]);
                  });
  }

  WorkPtr reduce_scatter_each(OpType type, const Tensors& outputs, const Tensors& inputs,
                              const c10d::ReduceScatterOptions& options) {
    const Arguments check{"reduce_scatter_tensor", size_};
    check.same_length(outputs.size(), inputs.size());
    std::vector<ReductionPlan> plans;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      check.like(inputs[i], outputs[i], size_);
      plans.push_back(check.plan(options.reduceOp, inputs[i].scalar_type()));
    }
    return submit({type, "tutti:reduce_scatter", inputs, outputs}, options,
                  [inputs, outputs, plans](Communicator& comm) {
                    for (std::size_t i = 0; i < inputs.size(); ++i)
                      tutti_torch::reduce_scatter(comm, inputs[i], outputs[i], plans[i]);
                  });
  }

  std::shared_ptr<Group> group_;
  std::atomic<Milliseconds> timeout_;
  std::atomic<std::uint64_t> collectives_made_{0};
};

}  // namespace tutti_torch
