#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/parameters/parameter_set.hpp>
#include <tutti/sharding/boxes.hpp>

namespace tutti::detail {

/// Whether two of this rank's groups have another rank in common.
template <Backend B>
bool share_a_peer(const Communicator<B>& left, const Communicator<B>& right) {
  const std::vector<int>& others = right.global_ranks();
  const int own = left.global_rank(left.rank());
  for (const int member : left.global_ranks()) {
    if (member != own && std::find(others.begin(), others.end(), member) != others.end()) return true;
  }
  return false;
}

template <Backend B>
ParameterState<B> unmarked(std::string_view name, const Shape& shape, const UntypedBuffer& values,
                           const UntypedBuffer& gradient) {
  return {{{.name = std::string{name},
            .shape = shape,
            .dtype = values.dtype,
            .bytes = {values.region.data, values.region.bytes},
            .gradient_dtype = gradient.dtype,
            .gradient_bytes = {gradient.region.data, gradient.region.bytes}},
           values,
           gradient}};
}

/// One `mark_` call. It edits copies of the parameters that it selects, and the set changes only in `commit`.
template <Backend B>
class MarkTransaction {
 public:
  MarkTransaction(ParameterSet<B>& set, const char* call, const Site& site)
      : set_{set}, call_{call}, site_{site} {}

  ParameterState<B>& select(std::string_view name) {
    return selected_.emplace_back(set_.at(name, call_, site_));
  }

  /// Selects the parameter named `module`, and all whose names continue it after a dot.
  std::vector<ParameterState<B>>& select_module(std::string_view module) {
    for (auto next = set_.parameters.lower_bound(module);
         next != set_.parameters.end() && next->name.starts_with(module); ++next) {
      if (module.empty() || next->name.size() == module.size() || next->name[module.size()] == '.')
        selected_.push_back(*next);
    }
    if (selected_.empty()) refuse(module, {"no parameter or module has this name"});
    return selected_;
  }

  /// Without `whole`, the shape of the whole tensor follows from that of the shard.
  void shard(ParameterState<B>& parameter, const Communicator<B>& group, const SplitConfig& config,
             const Shape* whole = nullptr) const {
    ShardedInfo info;
    try {
      info = whole != nullptr ? shard_of(config, *whole, group.rank(), group.size(), site_)
                              : sharded_info(config, parameter.shape, group.rank(), group.size(), site_);
    } catch (const ArgumentError& error) {
      const std::string_view reason = reason_of(error);
      const bool needs_whole = whole == nullptr && config.contiguous_chunks.empty() &&
                               (config.replicate || config.remainder != Remainder::refuse);
      refuse(parameter.name,
             {needs_whole ? "a padded, uneven or replicated split needs mark_sharded with the unsharded shape"
                          : reason.substr(0, reason.find('\n'))});
    }
    shard(parameter, group, info, config.replicate);
  }

  void shard(ParameterState<B>& parameter, const Communicator<B>& group, const ShardedInfo& info,
             bool may_share_boxes) const {
    const Shape& shape = parameter.shape;
    if (parameter.sharding) refuse(parameter.name, {"it is sharded already; mark_replicated takes that off"});
    if (shape.size() > 1 ? shape != info.local_shape
                         : element_count(shape) != element_count(info.local_shape, site_)) {
      refuse(parameter.name,
             {"it is ", to_string(shape), ", but the shard of ", to_string(info.unsharded_shape), " on rank ",
              group.rank(), " of ", group.size(), " is ", to_string(info.local_shape)});
    }
    element_count(info.unsharded_shape, site_);
    if (const std::string reason = slices_error(info); !reason.empty()) refuse(parameter.name, {reason});
    parameter.shape = info.local_shape;
    parameter.sharding = Sharding{info, group.global_ranks()};
    parameter.shard_group = &group;
    parameter.may_share_boxes = may_share_boxes;
    for (const Axis axis : all_axes)
      parameter.sharded_along[axis_index(axis)] = share_a_peer(group, set_.along(axis));
  }

  void commit() {
    for (const ParameterState<B>& parameter : selected_) expect_compatible_marks(parameter);
    ++set_.revision;
    // The name, which orders the set, stays as it is.
    for (ParameterState<B>& parameter : selected_)
      const_cast<ParameterState<B>&>(*set_.parameters.find(parameter.name)) = std::move(parameter);
  }

  [[noreturn]] void refuse(std::string_view name, TextParts reason) const {
    set_.refuse(name, call_, site_, reason);
  }

 private:
  void expect_compatible_marks(const ParameterState<B>& parameter) const {
    if (parameter.sharding && parameter.tie && share_a_peer(*parameter.shard_group, *parameter.tie_group))
      refuse(parameter.name, {"it would be tied to a rank that holds another shard of it"});
    if (!parameter.sequence_parallel) return;
    if (parameter.is_sharded_along(Axis::tp) || parameter.is_distinct_along(Axis::tp))
      refuse(parameter.name, {"it would differ along tp, but a sequence-parallel parameter is equal there"});
    if (parameter.tie && parameter.tie->gradient && share_a_peer(*parameter.tie_group, set_.along(Axis::tp)))
      refuse(parameter.name,
             {"its gradient would be reduced along tp twice: as tied and as sequence-parallel"});
  }

  ParameterSet<B>& set_;
  const char* call_;
  Site site_;
  std::vector<ParameterState<B>> selected_;
};

}  // namespace tutti::detail
