#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/collectives/send_recv.hpp>
#include <tutti/comm/group.hpp>
#include <tutti/comm/trace.hpp>
#include <tutti/memory/memory_buffer.hpp>
#include <tutti/training/pipeline_plan.hpp>

namespace tutti {

/// What a pass is called with: its step, and its buffers. The model's first part has no input, and its last
/// no output, so there those and their gradients are empty. A buffer is the pass's only during that pass,
/// unless it says otherwise.
template <Transferable T, Memory memory>
struct PassArguments : PipelineStep {
  int part = 0;                     ///< of the model: `chunk * stages + stage`
  bool is_first_part = false;       ///< whether it takes the data
  bool is_last_part = false;        ///< whether it computes the loss
  bool is_last_microbatch = false;  ///< whether it is the batch's last pass of its kind through this chunk

  View<const T, memory> input{};            ///< the same in all passes of the microbatch
  View<T, memory> output{};                 ///< for a forward pass to fill
  View<const T, memory> output_gradient{};  ///< in the other two passes
  View<T, memory> input_gradient{};         ///< for a backward pass to fill
};

/// A stage's passes. They enqueue their work on the pipeline's stream, and make no call on its communicator.
template <Transferable T, Memory memory>
struct Passes {
  /// One of them.
  using Function = std::function<void(const PassArguments<T, memory>&)>;

  Function forward{};   ///< fills `output`
  Function backward{};  ///< fills `input_gradient`, and without the next, adds to the weights' gradients
  /// Adds to the weights' gradients. `zero_bubble` needs it; other schedules call it after each `backward`.
  Function weight_gradient{};
};

/// The shape of a part's output for a microbatch. Two stages that give it different sizes get a
/// MismatchError.
using OutputShape = std::function<Shape(int microbatch, int part)>;

/// Runs one stage's passes in the order of a schedule, and does all sends and receives, beside the passes and
/// from pooled buffers. The communicator must outlive it.
template <Backend B>
class Pipeline {
 public:
  /// Collective, and blocks the host. Each rank of `pp` is a stage, and its passes use the stream of `pp`.
  /// Stages that differ in their options get a MismatchError.
  template <OrderedTarget To>
    requires std::same_as<BackendOf<To>, B>
  Pipeline(const To& pp, const PipelineOptions& options, Site site = Site::current())
      : route_{detail::Access::route(pp, site)}, options_{options} {
    using namespace detail;
    if (options.stages != route_.size())
      info().refuse(origin.name, site,
                    {"the options have ", options.stages, " stages, but there are ", route_.size()});
    expect_schedule(origin.name, options, route_.rank(), site);
    const Settings own{static_cast<int>(options.schedule), options.microbatches, options.chunks};
    const std::vector<Settings> all = gather_values(state_of(route_), own, origin, site);
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      if (all[rank] == all[0]) continue;
      state_of(route_).fail_for_disagreement(origin.name, site, "the pipeline", all[0].describe(), rank,
                                             all[rank].describe());
    }
    CommInfo track = info();
    track.id = mix(track.id, origin.id);
    track.name += " passes";
    trace_ = process_owned(std::shared_ptr{Trace::open(track)});
  }

  /// The options that it was made with.
  [[nodiscard]] const PipelineOptions& options() const { return options_; }

  /// Collective. Takes a batch through all passes, with activations of `T` and of this shape between the
  /// parts. If a pass throws, the other stages get a PeerError.
  template <Transferable T>
  void run(const Shape& shape, const Passes<T, B::memory>& passes, Site site = Site::current()) {
    run<T>([&shape](int /*microbatch*/, int /*part*/) { return shape; }, passes, site);
  }

  /// The same with a shape for each microbatch and part.
  template <Transferable T, std::convertible_to<OutputShape> ShapeOf>
  void run(ShapeOf shape_of, const Passes<T, B::memory>& passes, Site site = Site::current()) {
    if (!passes.backward)
      info().refuse(origin.name, site, {"there is no backward pass; run_forward needs none"});
    if (options_.schedule == Schedule::zero_bubble && !passes.weight_gradient)
      info().refuse(origin.name, site, {"zero_bubble needs a weight_gradient pass"});
    run_batch<T>(false, std::move(shape_of), passes, site);
  }

  /// Collective. The forward passes alone, as for evaluation. An input lasts only for its pass.
  template <Transferable T>
  void run_forward(const Shape& shape, const typename Passes<T, B::memory>::Function& forward,
                   Site site = Site::current()) {
    run_forward<T>([&shape](int /*microbatch*/, int /*part*/) { return shape; }, forward, site);
  }

  /// The same with a shape for each microbatch and part.
  template <Transferable T, std::convertible_to<OutputShape> ShapeOf>
  void run_forward(ShapeOf shape_of, const typename Passes<T, B::memory>::Function& forward,
                   Site site = Site::current()) {
    run_batch<T>(true, std::move(shape_of), {.forward = forward}, site);
  }

 private:
  using Plan = detail::PipelinePlan;

  static constexpr detail::Origin origin = detail::origin_named<"Pipeline">();

  /// The buffers of one batch, each with room for the largest activation.
  template <Transferable T>
  struct Buffers {
    OutputShape shape_of;
    Scratch<T, B::memory> memory{};
    std::size_t stride = 0;

    [[nodiscard]] View<T, B::memory> at(int buffer, int microbatch, int boundary) const {
      if (buffer == Plan::no_buffer) return {};
      const Shape shape = shape_of(microbatch, boundary);
      return view(memory.subview(detail::to_size(buffer) * stride, std::min(element_count(shape), stride)),
                  shape);
    }
  };

  /// What all stages must agree on.
  struct Settings {
    int schedule, microbatches, chunks;

    bool operator==(const Settings&) const = default;
    [[nodiscard]] std::string describe() const {
      return detail::text({name_of(static_cast<Schedule>(schedule)), " with ", microbatches,
                           " microbatches and ", chunks, " chunks"});
    }
  };

  [[nodiscard]] const detail::CommInfo& info() const { return state_of(route_).info(); }

  template <Transferable T>
  void run_batch(bool is_forward_only, OutputShape shape_of, const Passes<T, B::memory>& passes,
                 const Site& site) {
    if (!passes.forward) info().refuse(origin.name, site, {"there is no forward pass"});
    state_of(route_).check(origin.name, site);
    Buffers<T> buffers{std::move(shape_of)};
    std::deque<Work> works;  // they are waited for after the handler has failed the communicator
    try {
      std::optional<Plan>& plan = plans_[is_forward_only ? 1 : 0];
      if (!plan) plan.emplace(options_, route_.rank(), is_forward_only);
      allocate(buffers, plan->buffers(), site);
      for (const Plan::Action& action : plan->actions()) {
        if (!action.launch.empty()) {
          works.push_back(launch(action.launch, buffers, site));
        } else if (action.waits) {
          works.front().wait(site);
          works.pop_front();
        } else {
          run_pass(action.step, passes, buffers, site);
        }
      }
    } catch (const std::exception& error) {
      state_of(route_).fail_for_own_error(error.what());
      throw;
    } catch (...) {
      state_of(route_).fail_for_own_error("a pass of its pipeline threw");
      throw;
    }
  }

  template <Transferable T>
  void allocate(Buffers<T>& buffers, int count, const Site& site) const {
    const int parts = options_.stages * options_.chunks;
    for (int part = route_.rank(); part < parts; part += options_.stages) {
      for (int boundary = std::max(part - 1, 0); boundary <= std::min(part, parts - 2); ++boundary) {
        for (int microbatch = 0; microbatch < options_.microbatches; ++microbatch)
          buffers.stride =
              std::max(buffers.stride, element_count(buffers.shape_of(microbatch, boundary), site));
      }
    }
    constexpr std::size_t alignment = 256;  // in elements, so in bytes too
    buffers.stride = (buffers.stride + alignment - 1) / alignment * alignment;
    buffers.memory = MemoryBuffer<B>::instance().template get<T>(route_, "tutti.pipeline." + info().name,
                                                                 {count, buffers.stride}, site);
  }

  template <Transferable T>
  Work launch(const std::vector<Plan::Transfer>& transfers, const Buffers<T>& buffers,
              const Site& site) const {
    Group group{route_.async(), site};
    for (const Plan::Transfer& transfer : transfers) {
      const View<T, B::memory> message = buffers.at(transfer.buffer, transfer.microbatch, transfer.boundary);
      transfer.is_send ? send(group, message, transfer.peer, site)
                       : recv(group, message, transfer.peer, site);
    }
    return group.launch();
  }

  template <Transferable T>
  void run_pass(const Plan::Step& step, const Passes<T, B::memory>& passes, const Buffers<T>& buffers,
                const Site& site) const {
    const auto& function = step.pass == Pass::forward    ? passes.forward
                           : step.pass == Pass::backward ? passes.backward
                                                         : passes.weight_gradient;
    if (!function) return;
    const auto to_read = [&](int buffer, int boundary) {
      const View<T, B::memory> elements = buffers.at(buffer, step.microbatch, boundary);
      return View<const T, B::memory>{elements.data(), elements.shape()};
    };
    const PassArguments<T, B::memory> arguments{
        static_cast<const PipelineStep&>(step),
        step.part,
        step.part == 0,
        step.part == options_.stages * options_.chunks - 1,
        step.microbatch == options_.microbatches - 1,
        to_read(step.input, step.part - 1),
        buffers.at(step.output, step.microbatch, step.part),
        to_read(step.output_gradient, step.part),
        buffers.at(step.input_gradient, step.microbatch, step.part - 1)};
    auto& engine = state_of(route_).engine();
    if (!trace_ || engine.stream_id(route_.stream()).capture != 0) return function(arguments);

    // The bubble shows only if a slice is the time that the device takes, and not the time to enqueue.
    engine.finish(route_.stream(), origin.name, site);
    const std::int64_t start = detail::Trace::now();
    function(arguments);
    engine.finish(route_.stream(), origin.name, site);
    trace_->add_slice(name_of(step.pass), start,
                      {R"("microbatch":)", step.microbatch, R"(,"chunk":)", step.chunk});
  }

  OnStream<B> route_;
  PipelineOptions options_;
  std::optional<Plan> plans_[2];  // with the backward passes, and without
  std::shared_ptr<detail::Trace> trace_;
};

template <OrderedTarget To>
Pipeline(const To&, const PipelineOptions&, Site = Site::current()) -> Pipeline<BackendOf<To>>;

}  // namespace tutti
