#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include <tutti/sharding/heads.hpp>

// A pipeline cuts a model into `stages * chunks` consecutive *parts*, and a batch into microbatches. Chunk
// `c` of stage `s` is part `c * stages + s`. Every schedule begins with some forward passes, the *warm-up*,
// and then alternates forward and backward passes until only backward ones are left.
namespace tutti {

/// The most that a pipeline's stages, chunks and microbatches may multiply to.
inline constexpr std::int64_t max_pipeline_passes = std::int64_t{1} << 22;

/// The order of a stage's passes.
enum class Schedule : std::uint8_t {
  gpipe,        ///< all forward passes, then all backward ones
  one_f_one_b,  ///< as fast, with at most `stages` microbatches in flight; with chunks it is interleaved
  zero_bubble,  ///< ZB-H1: 1F1B's peak memory and a third of its bubble, by putting off the weight gradients
};

/// What a step of a schedule computes.
enum class Pass : std::uint8_t {
  forward,          ///< the output
  backward,         ///< the gradients; under `zero_bubble`, only the input's
  weight_gradient,  ///< under `zero_bubble`, those of the weights
};

/// The schedule's name, as it is spelled in code.
constexpr const char* name_of(Schedule schedule) {
  constexpr const char* names[] = {"gpipe", "one_f_one_b", "zero_bubble"};
  return names[static_cast<std::size_t>(schedule)];
}

/// The pass's name, as traces show it.
constexpr const char* name_of(Pass pass) {
  constexpr const char* names[] = {"forward", "backward", "weight_gradient"};
  return names[static_cast<std::size_t>(pass)];
}

/// A schedule and its sizes. All stages give the same.
struct PipelineOptions {
  Schedule schedule = Schedule::one_f_one_b;  ///< the order of the passes
  int stages = 1;                             ///< the ranks of the pipeline
  int microbatches = 1;                       ///< of one batch; there may be fewer than stages
  int chunks = 1;                             ///< of each stage; above 1 only for `one_f_one_b`
};

/// One pass of one microbatch through one of a stage's chunks.
struct PipelineStep {
  Pass pass = Pass::forward;  ///< what it computes
  int microbatch = 0;         ///< from 0; each pass of a chunk takes them in order
  int chunk = 0;              ///< from 0

  friend constexpr bool operator==(const PipelineStep&, const PipelineStep&) = default;
};

namespace detail {

constexpr void expect_schedule(const char* call, const PipelineOptions& options, int stage,
                               const Site& site) {
  const auto [schedule, stages, microbatches, chunks] = options;
  if (schedule > Schedule::zero_bubble)
    refuse(call, site, {"there is no schedule number ", static_cast<int>(schedule)});
  if (std::min({stages, microbatches, chunks}) < 1 ||
      std::int64_t{stages} * microbatches > max_pipeline_passes / chunks) {
    refuse(call, site,
           {"there are ", stages, " stages, ", microbatches, " microbatches and ", chunks,
            " chunks, but each must be at least 1, and their product at most ", max_pipeline_passes});
  }
  if (chunks > 1 && schedule != Schedule::one_f_one_b)
    refuse(call, site, {name_of(schedule), " cannot have ", chunks, " chunks; only one_f_one_b interleaves"});
  if (stage < 0 || stage >= stages) refuse(call, site, {"there is no stage ", stage, " among ", stages});
}

/// An interleaved stage takes a group of microbatches through one chunk before it turns to the next. A group
/// of fewer than `stages` would leave it idle until the first comes round again, so a remainder is spread.
constexpr int microbatch_groups(const PipelineOptions& options) {
  return std::max(options.microbatches / options.stages, 1);
}

/// Every stage's forward passes, in order. The backward ones take the chunks from the last.
inline std::vector<PipelineStep> forward_steps(const PipelineOptions& options) {
  std::vector<PipelineStep> steps;
  for (int group = 0; group < microbatch_groups(options); ++group) {
    const Slice members = uneven_share(options.microbatches, group, microbatch_groups(options));
    for (int chunk = 0; chunk < options.chunks; ++chunk) {
      for (std::int64_t microbatch = members.start; microbatch < members.stop; ++microbatch)
        steps.push_back({Pass::forward, static_cast<int>(microbatch), chunk});
    }
  }
  return steps;
}

/// The forward passes before the alternation begins. It may be more than there are.
constexpr std::int64_t warm_up_length(const PipelineOptions& options, int stage) {
  const int later_stages = options.stages - stage - 1;
  if (options.schedule == Schedule::gpipe) return options.microbatches;
  if (options.chunks == 1) return later_stages;
  const std::int64_t largest_group = uneven_share(options.microbatches, 0, microbatch_groups(options)).stop;
  return 2 * later_stages + (options.chunks - 1) * largest_group;
}

}  // namespace detail

/// One stage's steps for a batch, in order. A schedule that cannot exist is an ArgumentError.
[[nodiscard]] inline std::vector<PipelineStep> pipeline_steps(const PipelineOptions& options, int stage,
                                                              Site site = Site::current()) {
  detail::expect_schedule("pipeline_steps", options, stage, site);
  const std::vector<PipelineStep> order = detail::forward_steps(options);
  std::vector<PipelineStep> steps;
  const auto add = [&](Pass pass, std::int64_t index) {
    if (index < 0 || index >= std::ssize(order)) return;
    const PipelineStep& step = order[static_cast<std::size_t>(index)];
    steps.push_back(
        {pass, step.microbatch, pass == Pass::forward ? step.chunk : options.chunks - 1 - step.chunk});
  };
  const std::int64_t warm_up = detail::warm_up_length(options, stage);
  for (std::int64_t index = -warm_up; index < std::ssize(order) + stage; ++index) {
    add(Pass::forward, index + warm_up);
    add(Pass::backward, index);
    // A later stage has fewer microbatches in flight, so it has the memory to put off more.
    if (options.schedule == Schedule::zero_bubble) add(Pass::weight_gradient, index - stage);
  }
  return steps;
}

/// The layers of one of a stage's chunks. They are dealt to the parts in order, the first getting one more.
/// Fewer layers than parts are an ArgumentError.
constexpr Slice shard_layers(std::int64_t layers, const PipelineOptions& options, int stage, int chunk = 0,
                             Site site = Site::current()) {
  constexpr const char* call = "shard_layers";
  detail::expect_schedule(call, options, stage, site);
  if (chunk < 0 || chunk >= options.chunks)
    detail::refuse(call, site, {"there is no chunk ", chunk, " among ", options.chunks});
  const int parts = options.stages * options.chunks;
  if (layers < parts) {
    detail::refuse(
        call, site,
        {layers, " layers are too few for ", options.stages, " stages of ", options.chunks, " chunks"});
  }
  return detail::uneven_share(layers, chunk * options.stages + stage, parts);
}

}  // namespace tutti
