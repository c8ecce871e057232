#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include <tutti/objects/codec.hpp>
#include <tutti/parameters/parameter_sync.hpp>
#include <tutti/parameters/ready_gradients.hpp>
#include <tutti/parameters/replica_check.hpp>
#include <tutti/parameters/replica_launch.hpp>

namespace tutti {
namespace detail {

constexpr bool is_floating(DType dtype) { return DType::float16 <= dtype && dtype <= DType::float8_e5m2; }

/// Multiplies the gradients that the sums and averages alone would make too large, in one launch.
template <Backend B>
void scale_gradients(const ParameterSet<B>& set, Layout<B>& layout, GradientOptions options,
                     const UserCall& call) {
  if (layout.plan().scaled_gradients().empty()) return;
  ReplicaLaunch<B> launch{set, layout.own_group(), call};
  for (auto& [replica, scaling] : layout.plan().scaled_gradients()) {
    const ParameterState<B>& parameter = *replica.parameter;
    scaling.factor = replica.placement->gradient_scale(options.data_parallel, options.expert_parallel);
    if (scaling.factor == 1) continue;
    const char* obstacle = !is_scalable(parameter.gradient_dtype) ? "which needs floats of 16 bits or more"
                           : parameter.tie && parameter.tie->gradient == Reduction::prod
                               ? "but its tie multiplies"
                               : nullptr;
    if (obstacle != nullptr) {
      Layout<B>::refuse_alone(
          set,
          parameter_error(parameter, {"its ", name_of(parameter.gradient_dtype),
                                      " gradient must be scaled to that of the mean loss, ", obstacle}),
          call);
    }
    launch.add(replica, parameter.gradient, Reduction::sum, &scaling);
  }
  launch.run();
}

constexpr bool covers(GradientOptions options, ReplicaKind kind) {
  if (kind == ReplicaKind::dp || kind == ReplicaKind::cp) return options.data_parallel;
  return kind != ReplicaKind::ep || options.expert_parallel;
}

/// Refuses to change a gradient that a GradientBuckets has been handed and has not finished.
template <Backend B>
void expect_none_in_buckets(const ParameterSet<B>& set, ReplicaPlan<B>& plan, GradientOptions options,
                            const UserCall& call) {
  if (!ReadyGradients::any()) return;
  const auto expect_free = [&](const ParameterState<B>& parameter) {
    if (!ReadyGradients::any_touches(parameter.gradient.region)) return;
    Layout<B>::refuse_alone(set,
                            parameter_error(parameter, {"rank ", set.world->rank(),
                                                        " has handed its gradient to GradientBuckets::ready; "
                                                        "call finish() before reduce_gradients"}),
                            call);
  };
  for (const auto& [replica, scaling] : plan.scaled_gradients()) {
    if (replica.placement->gradient_scale(options.data_parallel, options.expert_parallel) != 1)
      expect_free(*replica.parameter);
  }
  for (const auto& [key, group] : plan.groups()) {
    if (!covers(options, group.kind)) continue;
    for (const Replica<B>& replica : group.replicas) {
      if (replica.gradient) expect_free(*replica.parameter);
    }
  }
}

}  // namespace detail

template <Backend B>
void initial_sync(Parameters<B>& parameters, Sync how, Site site) {
  using namespace detail;
  const UserCall call{origin_named<"initial_sync">(), site};
  const ParameterSet<B>& set = set_of(parameters);
  step_on(set, call, [&] {
    Layout<B>& layout = Layout<B>::of(set);
    layout.expect_proved_on_all_ranks(set, call);
    for (const auto& [key, group] : layout.plan().groups()) {
      ReplicaLaunch<B> launch{set, *group.comm, call};
      for (const Replica<B>& replica : group.replicas) {
        const bool averages = how == Sync::average && is_floating(replica.parameter->dtype);
        launch.add(replica, replica.parameter->values,
                   averages ? std::optional{Reduction::avg} : std::nullopt);
      }
      launch.run();
    }
  });
}

template <Backend B>
void reduce_gradients(Parameters<B>& parameters, GradientOptions options, Site site) {
  using namespace detail;
  const UserCall call{origin_named<"reduce_gradients">(), site};
  const ParameterSet<B>& set = set_of(parameters);
  if (!set.shares.expired()) {
    state_at(*set.world, site)
        .info()
        .refuse(
            call.name(), site,
            {"the gradients of these parameters are sharded; call reduce_gradients on their OptimizerState"});
  }
  step_on(set, call, [&] {
    Layout<B>& layout = Layout<B>::of(set);
    layout.expect_proved(set, call);
    expect_none_in_buckets(set, layout.plan(), options, call);
    scale_gradients(set, layout, options, call);
    for (const auto& [key, group] : layout.plan().groups()) {
      if (!covers(options, group.kind)) continue;
      ReplicaLaunch<B> launch{set, *group.comm, call};
      for (const Replica<B>& replica : group.replicas) {
        if (replica.gradient && replica.parameter->has_gradient())
          launch.add(replica, replica.parameter->gradient, replica.gradient);
      }
      launch.run();
    }
  });
}

template <Backend B>
std::vector<std::string> unequal_parameters(Parameters<B>& parameters, Site site) {
  using namespace detail;
  using Names = std::vector<std::string>;
  const UserCall call{origin_named<"check_in_sync">(), site};
  const ParameterSet<B>& set = set_of(parameters);
  return step_on(set, call, [&] {
    Layout<B>& layout = Layout<B>::of(set);
    layout.expect_proved_on_all_ranks(set, call);
    Names own;
    for (const ReplicaDifference& difference : find_differences(set, layout, call))
      own.push_back(difference.name);
    std::set<std::string> names;
    for (const std::string& encoded : gather_texts(*set.world, encode<Names>(own), call)) {
      Names list;
      if (!decode(encoded, list))
        state_at(*set.world, site).fail_for_mismatch(call.name(), site, {"a rank's names arrived malformed"});
      names.insert(list.begin(), list.end());
    }
    return Names{names.begin(), names.end()};
  });
}

template <Backend B>
void check_in_sync(Parameters<B>& parameters, Site site) {
  using namespace detail;
  const UserCall call{origin_named<"check_in_sync">(), site};
  if (const std::string error = replica_error(parameters, call); !error.empty())
    state_at(*set_of(parameters).world, site).fail_for_mismatch(call.name(), site, {error});
}

}  // namespace tutti
