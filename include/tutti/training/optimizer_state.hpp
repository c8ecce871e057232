#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include <tutti/parameters/parameters.hpp>
#include <tutti/training/sharded_state.hpp>

namespace tutti {

/// An optimizer's state, sharded over dp (ZeRO): flat float32 arrays with this rank's share of the master
/// weights, of their gradients, and of whatever else the update keeps. The update is yours. In each step,
/// hand it the gradients, call `reduce_gradients`, update `weights()`, and call `gather_weights`.
///
/// While it lives, `gradient_norm`, `clip_gradients` and checkpoints of its parameters use it. Their buffers,
/// context and groups must outlive it, and they must not be added to or marked. Its calls go on their stream.
template <Backend B>
class OptimizerState {
 public:
  /// One of its arrays. All have the same elements in the same order, and none has padding.
  using Elements = View<float, B::memory>;

  /// Collective over the world, and blocks the host. Trained parameters and their gradients are float32,
  /// bfloat16 or float16.
  explicit OptimizerState(Parameters<B>& parameters, const OptimizerStateOptions& options = {},
                          Site site = Site::current()) {
    using namespace detail;
    const UserCall call{origin, site};
    ParameterSet<B>& set = set_of(parameters);
    state_ = step_on(set, call, [&] { return std::make_shared<ShardedState<B>>(set, options, call); });
    set.shares = std::shared_ptr<Shares>{state_, &state_->shares};
  }
  OptimizerState(OptimizerState&&) noexcept = default;
  OptimizerState& operator=(OptimizerState&&) noexcept = default;

  /// The number of elements in each array.
  [[nodiscard]] std::size_t size() const { return state_->shares.size; }
  /// Where each trained parameter is in them, in name order.
  [[nodiscard]] const std::vector<ParameterRange>& ranges() const { return state_->ranges; }

  /// The master weights. `reduce_gradients` first takes over any weight that something else has changed.
  [[nodiscard]] Elements weights() const { return {state_->shares.states[0].data, size()}; }
  /// After `reduce_gradients`, the gradients of the mean loss, as `tutti::reduce_gradients` would give them.
  [[nodiscard]] Elements gradients() const { return {state_->shares.gradients, size()}; }
  /// The array with one of the options' names. Any other name is an ArgumentError.
  [[nodiscard]] Elements at(std::string_view name, Site site = Site::current()) const {
    for (const detail::Shares::State& state : state_->shares.states) {
      if (state.name == name) return {state.data, size()};
    }
    state_->info().refuse("OptimizerState::at", site,
                          {"the options name no array ", detail::in_quotes(name)});
  }

  /// The work now on the stream completes the gradient of a parameter, or of all of a module, for this step.
  /// Its reduce-scatter then runs beside the rest of the backward pass. The ranks along dp hand over the same
  /// gradients in the same order. Leave the gradient alone until `reduce_gradients`, and zero it before the
  /// next backward pass.
  void ready(std::string_view module, Site site = Site::current()) { state_->ready(module, {origin, site}); }

  /// The same for a gradient in any buffer, which later work on the stream may overwrite. It adds up all that
  /// it gets for a parameter in one step, so no rank needs to keep whole gradients (ZeRO stage 2).
  template <FloatsOn<Communicator<B>> Values>
  void add_gradient(std::string_view name, Values&& gradient, Site site = Site::current()) {
    using T = ElementOf<Values>;
    state_->add_gradient(name, {detail::region_of(gradient), dtype_v<T>, sizeof(T)},
                         detail::is_contiguous(gradient), {origin, site});
  }

  /// Collective over the world. Takes the gradient of each parameter that it has been handed none for, and
  /// completes `gradients()` over all groups, in float32.
  void reduce_gradients(Site site = Site::current()) { state_->reduce({origin, site}); }

  /// Collective over dp, after the update. Rounds the master weights into every rank's parameters, and ends
  /// the step.
  void gather_weights(Site site = Site::current()) { state_->gather({origin, site}); }

  /// Collective over dp. Ends a step with no update, such as one whose gradients are not finite.
  void discard_gradients(Site site = Site::current()) { state_->discard({origin, site}); }

 private:
  static constexpr detail::Origin origin = detail::origin_named<"OptimizerState">();

  std::shared_ptr<detail::ShardedState<B>> state_;
};

}  // namespace tutti
