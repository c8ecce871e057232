#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/training/share_buckets.hpp>

namespace tutti {

/// What an OptimizerState holds, and how it communicates. All ranks give the same.
struct OptimizerStateOptions {
  /// The arrays that it keeps beside the master weights, like `{"exp_avg", "exp_avg_sq"}`. They start as
  /// zeros.
  std::vector<std::string> names{};
  /// Which parameters are trained; by default those with a gradient. One that has none gets its gradients
  /// from `add_gradient`.
  std::function<bool(const Parameter&)> trains{};
  /// The size of each of the two buffers through which it communicates, unless the model is smaller.
  std::size_t bucket_bytes = std::size_t{25} << 20;
  /// As in GradientOptions.
  bool expert_parallel = true;
};

/// Where this rank's elements of a parameter are in the arrays of an OptimizerState.
struct ParameterRange {
  std::string name;        ///< the parameter's
  std::size_t offset = 0;  ///< of the first
  std::size_t count = 0;   ///< which may be 0
};

namespace detail {

inline constexpr const char* master_weights_name = "weights";

/// The contents of an OptimizerState. It stays in place.
template <Backend B>
class ShardedState {
 public:
  ShardedState(const ParameterSet<B>& set, const OptimizerStateOptions& options, const UserCall& user_call)
      : world_{set.world->on(set.stream)},
        bucket_bytes_{options.bucket_bytes},
        plan_{set, find_trained(set, options, user_call), options.expert_parallel, user_call} {
    const ShareCall<B> call{world_, user_call};
    shares.list = std::move(plan_.descriptions);
    shares.size = plan_.size;
    shares.gradients = add_array(call);
    shares.states.push_back({master_weights_name, add_array(call)});
    for (const std::string& name : options.names) shares.states.push_back({name, add_array(call)});

    std::map<const Communicator<B>*, std::size_t> bytes;
    for (std::size_t index = 0; const SegmentShare<B>& share : plan_.shares) {
      const Share& described = shares.list[index];
      parameters_.at(described.name).shares.push_back(index++);
      if (ranges.empty() || ranges.back().name != described.name)
        ranges.push_back({described.name, share.offset});
      ranges.back().count += static_cast<std::size_t>(share.end - share.begin);
      if (share.holders != nullptr)
        bytes[share.holders] += static_cast<std::size_t>(share.length * share.ranks()) * sizeof(float);
      call.pack(share.own(), share.weights, masters_of(share));
    }
    for (const auto& [holders, all] : bytes)
      buckets_.try_emplace(id_of(*holders), *holders, std::min(all, bucket_bytes_), call);
  }

  ShardedState(const ShardedState&) = delete;
  ShardedState& operator=(const ShardedState&) = delete;

  Shares shares{.refresh_masters = [this](const UserCall& call) { refresh({world_, call}); },
                .gather_weights = [this](const UserCall& call) { gather_all({world_, call}); }};
  std::vector<ParameterRange> ranges;

  [[nodiscard]] const CommInfo& info() const { return state_of(world_).info(); }

  void ready(std::string_view module, const UserCall& call) {
    expect_gradients_wanted(call);
    std::vector<Entry*> selected;
    if (const auto exact = parameters_.find(module); exact != parameters_.end())
      selected.push_back(&exact->second);
    const std::string prefix = module.empty() ? "" : text({module, "."});
    for (auto next = parameters_.lower_bound(prefix);
         next != parameters_.end() && next->first.starts_with(prefix); ++next)
      selected.push_back(&next->second);
    if (selected.empty()) refuse(module, call, {"no parameter or module has this name"});
    for (const Entry* entry : selected) {
      if (entry->is_trained && !entry->has_buffer())
        refuse(entry->name, call, {"it has no gradient; hand one to add_gradient"});
      if (entry->is_handed && shares.phase != Phase::idle)
        refuse(entry->name, call, {"its gradient has been taken already in this step"});
    }
    for (Entry* entry : selected) {
      if (entry->is_trained) take(*entry, entry->gradient, {world_, call});
    }
  }

  void add_gradient(std::string_view name, const UntypedBuffer& gradient, bool is_contiguous,
                    const UserCall& call) {
    expect_gradients_wanted(call);
    const auto found = parameters_.find(name);
    if (found == parameters_.end())
      refuse(name, call, {"it is not among the ", parameters_.size(), " added"});
    Entry& entry = found->second;
    if (!entry.is_trained)
      refuse(name, call, {"it is not trained; OptimizerStateOptions::trains says which are"});
    if (!is_contiguous) refuse(name, call, {strided_buffer});
    if (const std::size_t count = gradient.region.bytes / gradient.element_bytes; count != entry.count)
      refuse(name, call, {"it has ", entry.count, " elements, but the gradient has ", count});
    if (entry.count != 0 && gradient.region.data == nullptr)
      refuse(name, call, {"the gradient's pointer is null"});
    take(entry, gradient, {world_, call});
  }

  void reduce(const UserCall& user_call) {
    expect_gradients_wanted(user_call);
    const ShareCall<B> call{world_, user_call};
    step_on(state_of(world_), user_call, [&] {
      begin_step(call);
      for (auto& [name, entry] : parameters_) {
        if (entry.is_trained && entry.has_buffer() && !entry.is_handed) take(entry, entry.gradient, call);
      }
      for (auto& [id, buckets] : buckets_) buckets.launch(call);
      refresh(call);
      drain(call);
      for (const auto& combination : plan_.combinations)
        combination.is_crossed ? combine_crossed(combination, call) : combine(combination, call);
    });
    shares.phase = Phase::updating;
  }

  void gather(const UserCall& call) {
    expect_usable(call);
    if (shares.phase != Phase::updating)
      info().refuse(call.name(), call.site, {"it must follow reduce_gradients and the update"});
    gather_all({world_, call});
    shares.phase = Phase::idle;
  }

  void discard(const UserCall& user_call) {
    expect_usable(user_call);
    step_on(state_of(world_), user_call, [&] { drain({world_, user_call}); });
    shares.phase = Phase::idle;
  }

 private:
  using Phase = Shares::Phase;
  using Combination = typename SharePlan<B>::Combination;

  /// One parameter, trained or not.
  struct Entry {
    std::string name;
    std::size_t count;
    UntypedBuffer gradient;
    bool is_trained;
    bool is_handed = false;  ///< in this step
    std::vector<std::size_t> shares{};

    [[nodiscard]] bool has_buffer() const { return gradient.dtype != DType::opaque; }
  };

  /// Collective. Proves the layout and checks the options, with the same error on all ranks.
  std::set<const ParameterState<B>*> find_trained(const ParameterSet<B>& set,
                                                  const OptimizerStateOptions& options,
                                                  const UserCall& call) {
    Layout<B>::of(set).expect_proved_on_all_ranks(set, call);
    std::string error = set.shares.expired() ? "" : "the parameters have an OptimizerState already";
    std::string settings = text({"buckets of ", options.bucket_bytes, " bytes",
                                 options.expert_parallel ? "" : ", not over ep", "\n"});
    for (std::set<std::string> names{master_weights_name}; const std::string& name : options.names) {
      append(settings, {"the array ", in_quotes(name), "\n"});
      if (name.empty() || name.find('/') != std::string::npos || !names.insert(name).second)
        error =
            text({"an array cannot be named ", in_quotes(name), ", which is empty, has a slash or is taken"});
    }
    expect_same_lines(*set.world, settings, "the optimizer's state", call);

    std::set<const ParameterState<B>*> trained;
    for (const ParameterState<B>& parameter : set.parameters) {
      const bool is_trained = options.trains ? options.trains(parameter) : parameter.has_gradient();
      parameters_.emplace(parameter.name, Entry{parameter.name, element_count(parameter.shape),
                                                parameter.gradient, is_trained});
      if (!is_trained) continue;
      trained.insert(&parameter);
      const UntypedBuffer& gradient = parameter.has_gradient() ? parameter.gradient : parameter.values;
      if (!is_kernel_float(parameter.dtype, parameter.values.element_bytes) ||
          !is_kernel_float(gradient.dtype, gradient.element_bytes))
        error = parameter_error(parameter, {"it and its gradient must be float32, bfloat16 or float16"});
      if (parameter.tie && parameter.tie->gradient == Reduction::prod)
        error = parameter_error(parameter, {"its tie multiplies the gradients"});
    }
    if (error = first_text(*set.world, error, call); !error.empty())
      throw Failure{ErrorKind::argument, error};
    if (std::ranges::max(gather_numbers(*set.world, trained.size(), call)) == 0)
      throw Failure{ErrorKind::argument,
                    "no parameter is trained; add them with their gradients, or give `trains`"};
    return trained;
  }

  [[noreturn]] void refuse(std::string_view name, const UserCall& call, TextParts reason) const {
    info().refuse(call.name(), call.site, {"parameter ", in_quotes(name), ": ", text(reason)});
  }

  void expect_usable(const UserCall& call) const {
    shares.expect_current(info(), call.name(), call.site);
    state_of(world_).check(call.name(), call.site);
  }

  float* add_array(const ShareCall<B>& call) {
    float* const data = arrays_.emplace_back(allocate<float>(world_, shares.size, call.call.site)).data();
    call.copy(nullptr, data, static_cast<std::int64_t>(shares.size));
    return data;
  }

  [[nodiscard]] float* masters_of(const SegmentShare<B>& share) const {
    return shares.states[0].data + share.offset;
  }
  [[nodiscard]] float* gradients_of(const SegmentShare<B>& share) const {
    return shares.gradients + share.offset;
  }
  ShareBuckets<B>& buckets_of(const SegmentShare<B>& share) { return buckets_.at(id_of(*share.holders)); }

  void expect_gradients_wanted(const UserCall& call) const {
    expect_usable(call);
    if (shares.phase == Phase::updating) shares.expect_step_ended(info(), call);
  }

  void begin_step(const ShareCall<B>& call) {
    if (std::exchange(shares.phase, Phase::accumulating) != Phase::idle) return;
    for (auto& [name, entry] : parameters_) entry.is_handed = false;
    call.copy(nullptr, shares.gradients, static_cast<std::int64_t>(shares.size));
  }

  void drain(const ShareCall<B>& call) {
    for (auto& [id, buckets] : buckets_) buckets.launch(call);
    for (auto& [id, buckets] : buckets_) buckets.finish(call);
  }

  void refresh(const ShareCall<B>& call) const {
    for (const SegmentShare<B>& share : plan_.shares) call.refresh(share, masters_of(share));
  }

  void gather_all(const ShareCall<B>& call) {
    step_on(state_of(world_), call.call, [&] {
      for (const SegmentShare<B>& share : plan_.shares) {
        if (share.holders != nullptr) {
          buckets_of(share).gather(share, masters_of(share), call);
          continue;
        }
        visit_floats(share.weights.dtype, share.weights.region.data, [&](KernelFloat auto* weights) {
          call.unpack(share.own(), masters_of(share), weights, share.weights.region);
        });
      }
      drain(call);
    });
  }

  /// The parameter's own gradient is taken only as the first of a step, and stays as it is until that is
  /// reduced.
  void take(Entry& entry, const UntypedBuffer& gradient, const ShareCall<B>& call) {
    const bool is_own = &gradient == &entry.gradient;
    step_on(state_of(world_), call.call, [&] {
      begin_step(call);
      entry.is_handed = true;
      for (const std::size_t index : entry.shares) {
        const SegmentShare<B>& share = plan_.shares[index];
        float* const own = gradients_of(share);
        if (share.holders == nullptr) {
          call.pack(share.own(), gradient, own, share.gradient_scale, true);
        } else if (!is_own || !buckets_of(share).try_reduce_directly(share, gradient, own, call)) {
          buckets_of(share).reduce(share, gradient, own, call);
        }
      }
    });
  }

  void combine(const Combination& combination, const ShareCall<B>& call) const {
    Group group{combination.comm->on(world_.stream()), call.call.site};
    for (const auto& [index, reduction] : combination.shares) {
      const SegmentShare<B>& share = plan_.shares[index];
      const Region own = call.region_at(gradients_of(share), share.end - share.begin);
      submit(group, call.op(Kind::all_reduce, share, DType::float32, own, own, reduction));
    }
  }

  /// Gathers the shares over dp, a chunk at a time, combines them whole, and keeps this rank's.
  void combine_crossed(const Combination& combination, const ShareCall<B>& call) const {
    const auto [index, reduction] = combination.shares[0];
    const SegmentShare<B>& share = plan_.shares[index];
    const auto fitting = static_cast<std::int64_t>(bucket_bytes_ / sizeof(float) / to_size(share.ranks()));
    const std::int64_t most = std::clamp<std::int64_t>(fitting, 1, share.length);
    const auto scratch = MemoryBuffer<B>::instance().template get<float>(
        world_, "tutti.shares", {share.ranks(), most}, call.call.site);
    for (std::int64_t first = 0; first < share.length; first += most) {
      const std::int64_t length = std::min(most, share.length - first);
      const std::int64_t count = share.own_length(first, length);
      float* const own = gradients_of(share) + std::min(first, share.end - share.begin);
      float* const part = scratch.data() + share.rank() * length;
      const Region all = call.region_at(scratch.data(), share.ranks() * length);
      call.copy(own, part, count);
      call.copy(nullptr, part + count, length - count);
      submit(share.holders->on(world_.stream()),
             call.op(Kind::all_gather, share, DType::float32, call.region_at(part, length), all));
      submit(combination.comm->on(world_.stream()),
             call.op(Kind::all_reduce, share, DType::float32, all, all, reduction));
      call.copy(part, own, count);
    }
  }

  OnStream<B> world_;
  std::size_t bucket_bytes_;
  std::map<std::string, Entry, std::less<>> parameters_;
  SharePlan<B> plan_;
  std::vector<ArrayOn<float, B>> arrays_;
  std::map<std::uint64_t, ShareBuckets<B>>
      buckets_;  // by the communicator's id, an order that all ranks share
};

}  // namespace detail
}  // namespace tutti
