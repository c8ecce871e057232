#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/parameters/linear_biases.hpp>
#include <tutti/parameters/marks.hpp>
#include <tutti/parameters/parameters.hpp>
#include <tutti/parameters/replica_check.hpp>

namespace tutti {

template <Backend B>
void Parameters<B>::insert(std::string_view name, const Shape& shape, const detail::UntypedBuffer& values,
                           const detail::UntypedBuffer& gradient, const Site& site) {
  using namespace detail;
  const auto refuse = [&](TextParts reason) { set_.refuse(name, "Parameters::add", site, reason); };
  const auto expect_usable = [&](const char* role, const UntypedBuffer& buffer) {
    const Region& region = buffer.region;
    if (const std::size_t count = region.bytes / buffer.element_bytes; count != element_count(shape, site))
      refuse({"its shape is ", to_string(shape), ", but the ", role, " has ", count, " elements"});
    if (region.bytes != 0 && region.data == nullptr) refuse({"the ", role, "'s pointer is null"});
    const auto next = owners_by_end_.upper_bound(region.first());
    if (next == owners_by_end_.end()) return;
    const ParameterInfo& other = *next->second;
    if (other.values.region.overlaps(region) || other.gradient.region.overlaps(region)) {
      refuse({"the ", role, " overlaps memory of ", in_quotes(other.name),
              "; a weight that layers share is added once"});
    }
  };

  if (name.empty()) refuse({"its name is empty"});
  if (contains(name)) refuse({"it has been added already"});
  expect_usable("buffer", values);
  if (gradient.dtype != DType::opaque) expect_usable("gradient", gradient);
  if (values.region.overlaps(gradient.region)) refuse({"the buffer and its gradient overlap"});
  const ParameterInfo& added = *set_.parameters.insert(unmarked<B>(name, shape, values, gradient)).first;
  for (const Region& region : {values.region, gradient.region}) {
    if (region.bytes != 0) owners_by_end_[region.last()] = &added;
  }
  set_.note_change(name);
}

template <Backend B>
void Parameters<B>::insert_fused(const Communicator<B>& group, const std::vector<FusedPart>& parts,
                                 const Shape& shape, const detail::UntypedBuffer& values,
                                 const detail::UntypedBuffer& gradient, const Site& site) {
  constexpr const char* call = "Parameters::add_fused";
  const auto offsets =
      detail::fused_offsets(call, parts, shape, values.region.bytes / values.element_bytes, site);
  const bool has_gradient = gradient.dtype != DType::opaque;
  if (const std::size_t count = gradient.region.bytes / gradient.element_bytes;
      has_gradient && count != offsets.back())
    set_.refuse(parts[0].name, call, site,
                {"the buffer has ", offsets.back(), " elements, but the gradient ", count});

  std::size_t added = 0;
  const auto next_of = [&](detail::UntypedBuffer buffer) {
    buffer.region = {buffer.region.data + offsets[added] * buffer.element_bytes,
                     (offsets[added + 1] - offsets[added]) * buffer.element_bytes};
    return buffer;
  };
  try {
    for (const auto& [name, info] : parts) {
      insert(name, info.local_shape, next_of(values), has_gradient ? next_of(gradient) : gradient, site);
      ++added;
      detail::MarkTransaction<B> marks{set_, call, site};
      marks.shard(marks.select(name), group, info);
      marks.commit();
    }
  } catch (...) {
    while (added != 0) erase(parts[--added].name);
    throw;
  }
}

template <Backend B>
void Parameters<B>::erase(std::string_view name) {
  const auto found = set_.parameters.find(name);
  for (const detail::Region& region : std::array{found->values.region, found->gradient.region}) {
    if (region.bytes != 0) owners_by_end_.erase(region.last());
  }
  set_.parameters.erase(found);
}

template <Backend B>
void Parameters<B>::mark_sharded(std::string_view name, const Communicator<B>& group,
                                 const SplitConfig& config, Site site) {
  detail::MarkTransaction<B> marks{set_, "mark_sharded", site};
  marks.shard(marks.select(name), group, config);
  marks.commit();
}

template <Backend B>
void Parameters<B>::mark_sharded(std::string_view name, const Communicator<B>& group,
                                 const SplitConfig& config, const Shape& unsharded_shape, Site site) {
  detail::MarkTransaction<B> marks{set_, "mark_sharded", site};
  marks.shard(marks.select(name), group, config, &unsharded_shape);
  marks.commit();
}

template <Backend B>
void Parameters<B>::mark_sharded(std::string_view name, const Communicator<B>& group, const ShardedInfo& info,
                                 Site site) {
  detail::MarkTransaction<B> marks{set_, "mark_sharded", site};
  marks.shard(marks.select(name), group, info);
  marks.commit();
}

template <Backend B>
void Parameters<B>::mark_all_sharded(std::string_view module, const Communicator<B>& group,
                                     SplitConfig config, Site site) {
  detail::MarkTransaction<B> marks{set_, "mark_all_sharded", site};
  auto& selected = marks.select_module(module);
  const Parameter& deepest = *std::max_element(
      selected.begin(), selected.end(),
      [](const Parameter& left, const Parameter& right) { return left.shape.size() < right.shape.size(); });
  if (!detail::has_dimension(deepest.shape, config.split_dim))
    marks.refuse(deepest.name, {to_string(deepest.shape), " has no dimension ", config.split_dim});
  config.split_dim = static_cast<int>(detail::axis_of(deepest.shape, config.split_dim));
  std::set<std::int64_t> cut_extents;
  std::set<std::int64_t> other_extents;
  for (const Parameter& parameter : selected) {
    for (std::size_t axis = 0; parameter.shape.size() > 1 && axis < parameter.shape.size(); ++axis)
      (axis == detail::to_size(config.split_dim) ? cut_extents : other_extents).insert(parameter.shape[axis]);
  }
  for (auto& parameter : selected) {
    const Shape& shape = parameter.shape;
    const bool is_along_another =
        shape.size() == 1 && other_extents.contains(shape[0]) && !cut_extents.contains(shape[0]);
    if (detail::has_dimension(shape, config.split_dim) && !is_along_another)
      marks.shard(parameter, group, config);
  }
  marks.commit();
}

template <Backend B>
void Parameters<B>::mark_linear(std::string_view module, const Communicator<B>& group, Linear mode,
                                WeightLayout layout, Site site) {
  detail::MarkTransaction<B> marks{set_, "mark_linear", site};
  auto& selected = marks.select_module(module);
  const auto is_matrix = [](const Parameter& parameter) { return parameter.shape.size() == 2; };
  if (std::none_of(selected.begin(), selected.end(), is_matrix))
    marks.refuse(module, {"it has no matrix; tutti::view gives a buffer a shape"});
  detail::LinearBiases biases;
  for (auto& parameter : selected) {
    if (parameter.shape.size() == 1) continue;
    if (!is_matrix(parameter))
      marks.refuse(parameter.name, {to_string(parameter.shape), " is neither a matrix nor a bias"});
    biases.add_matrix(parameter, layout, group.size());
    marks.shard(parameter, group, SplitConfig{.split_dim = split_axis(mode, layout)});
  }
  for (auto& parameter : selected) {
    if (mode == Linear::row || is_matrix(parameter)) continue;
    if (!biases.fits_an_output(parameter)) {
      if (group.size() == 1 || !biases.may_be_cut(parameter)) continue;
      marks.refuse(parameter.name,
                   {to_string(parameter.shape),
                    " is named as a bias, but no matrix beside it has an output of that size; "
                    "mark the matrices by their names, and it with mark_sharded if it is cut"});
    }
    if (group.size() > 1 && biases.is_ambiguous(parameter)) {
      marks.refuse(parameter.name,
                   {to_string(parameter.shape),
                    " fits both the output and the input of a matrix, so it may be a bias or a "
                    "norm's; mark the matrix and its bias with mark_sharded"});
    }
    marks.shard(parameter, group, SplitConfig{});
  }
  marks.commit();
}

template <Backend B>
void Parameters<B>::mark_tied(std::string_view name, const Communicator<B>& group, TieOptions options,
                              Site site) {
  detail::MarkTransaction<B> marks{set_, "mark_tied", site};
  auto& parameter = marks.select(name);
  if (parameter.tie)
    marks.refuse(name, {"it is tied already; tie it once, across all ranks that hold a copy"});
  if (options.key.empty()) options.key = name;
  if (const auto other = set_.names_by_tie_key.find(options.key); other != set_.names_by_tie_key.end()) {
    marks.refuse(name, {detail::in_quotes(other->second), " has the key ", detail::in_quotes(options.key),
                        " too; layers of one rank share one buffer, which is added once"});
  }
  parameter.tie_members = &marks.members_of(group, name);
  parameter.tie = Tie{std::move(options), group.global_ranks()};
  parameter.tie_group = &group;
  marks.commit();
}

template <Backend B>
void Parameters<B>::mark_sequence_parallel(std::string_view module, Site site) {
  detail::MarkTransaction<B> marks{set_, "mark_sequence_parallel", site};
  for (auto& parameter : marks.select_module(module)) parameter.sequence_parallel = true;
  marks.commit();
}

template <Backend B>
void Parameters<B>::mark_distinct(std::string_view module, Axis axis, Site site) {
  detail::MarkTransaction<B> marks{set_, "mark_distinct", site};
  const std::size_t index = detail::axis_index(axis);
  if (index >= detail::axis_count) marks.refuse(module, {"there is no axis number ", index});
  for (auto& parameter : marks.select_module(module)) parameter.distinct_along[index] = true;
  marks.commit();
}

template <Backend B>
void Parameters<B>::mark_replicated(std::string_view module, Site site) {
  detail::MarkTransaction<B> marks{set_, "mark_replicated", site};
  for (auto& parameter : marks.select_module(module))
    parameter = detail::unmarked<B>(parameter.name, parameter.shape, parameter.values, parameter.gradient);
  marks.commit();
}

template <Backend B>
std::string Parameters<B>::find_replica_error(const detail::UserCall& call) const {
  return detail::step_on(set_, call, [&] {
    detail::Layout<B>& layout = detail::Layout<B>::of(set_);
    const std::string error = layout.prove_on_all_ranks(set_, call);
    return error.empty() ? detail::describe_differences(set_, layout, call) : error;
  });
}

}  // namespace tutti
