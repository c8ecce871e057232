#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <tuple>
#include <utility>
#include <vector>

#include <tutti/core/ranks.hpp>
#include <tutti/training/schedule.hpp>

// What one stage launches, waits for and computes, in order, and in which of its buffers.
//
// A *message* is an activation or its gradient, on its way from one part to a neighbour. Every stage
// simulates the whole pipeline with the same nominal durations, which gives each message the time at which it
// is complete. A stage launches its sends and receives in the order of those times, and those of one time as
// one group. The earliest unfinished message is then next at both of its ends, so nothing deadlocks even if
// every send waits for its receive. A receive is launched before the step during which its message becomes
// complete.
namespace tutti::detail {

/// The nominal time at which each pass of each stage ends.
class PipelineTimes {
 public:
  PipelineTimes(const PipelineOptions& options, bool is_forward_only)
      : options_{options}, ends_(3 * to_size(parts()) * to_size(options.microbatches)) {
    std::vector<int> runnable;
    for (int stage = 0; stage < options.stages; ++stage) {
      stages_.push_back({is_forward_only ? forward_steps(options) : pipeline_steps(options, stage)});
      runnable.push_back(stage);
    }
    while (!runnable.empty()) {
      const int stage = runnable.back();
      runnable.pop_back();
      if (!advance(stage)) continue;
      runnable.push_back((stage + 1) % options.stages);
      runnable.push_back((stage + options.stages - 1) % options.stages);
    }
  }

  [[nodiscard]] int parts() const { return options_.stages * options_.chunks; }
  [[nodiscard]] int part_of(const PipelineStep& step, int stage) const {
    return step.chunk * options_.stages + stage;
  }
  [[nodiscard]] const std::vector<PipelineStep>& steps_of(int stage) const {
    return stages_[to_size(stage)].steps;
  }
  [[nodiscard]] int end_of(Pass pass, int microbatch, int part) const {
    return ends_[index_of(pass, microbatch, part)];
  }

  /// The parts whose message a pass takes, and to which it gives one; -1 for none.
  [[nodiscard]] int source_of(Pass pass, int part) const { return neighbour(pass, part, -1); }
  [[nodiscard]] int destination_of(Pass pass, int part) const { return neighbour(pass, part, 1); }

 private:
  struct Stage {
    std::vector<PipelineStep> steps;
    std::size_t next = 0;
    int time = 0;
  };

  [[nodiscard]] int neighbour(Pass pass, int part, int distance) const {
    const int other = pass == Pass::forward ? part + distance : part - distance;
    return pass == Pass::weight_gradient || other == parts() ? -1 : other;
  }

  [[nodiscard]] std::size_t index_of(Pass pass, int microbatch, int part) const {
    return 3 * to_size(part * options_.microbatches + microbatch) + static_cast<std::size_t>(pass);
  }

  /// Runs a stage until it lacks a message. True if it has run a step.
  bool advance(int number) {
    Stage& stage = stages_[to_size(number)];
    const std::size_t first = stage.next;
    for (; stage.next < stage.steps.size(); ++stage.next) {
      const PipelineStep& step = stage.steps[stage.next];
      const int part = part_of(step, number);
      if (const int source = source_of(step.pass, part); source >= 0) {
        const int arrival = end_of(step.pass, step.microbatch, source);
        if (arrival == 0) break;
        stage.time = std::max(stage.time, arrival);
      }
      stage.time += step.pass == Pass::backward && options_.schedule != Schedule::zero_bubble ? 2 : 1;
      ends_[index_of(step.pass, step.microbatch, part)] = stage.time;
    }
    return stage.next != first;
  }

  PipelineOptions options_;
  std::vector<int> ends_;  // 0 until it is known
  std::vector<Stage> stages_;
};

/// One stage's actions for a batch. Under every schedule, the weights' gradients are a step of their own.
class PipelinePlan {
 public:
  static constexpr int no_buffer = -1;

  struct Transfer {
    bool is_send;
    int peer;
    int microbatch;
    int boundary;  ///< the part whose output this is, or is the gradient of
    int buffer;
  };

  struct Step : PipelineStep {
    int part = 0;
    int input = no_buffer, output = no_buffer, output_gradient = no_buffer, input_gradient = no_buffer;
  };

  /// Exactly one of the three.
  struct Action {
    std::vector<Transfer> launch{};
    bool waits = false;  ///< for the oldest launch that has not been waited for
    Step step{};
  };

  PipelinePlan(const PipelineOptions& options, int stage, bool is_forward_only)
      : options_{options},
        stage_{stage},
        last_pass_{is_forward_only ? Pass::forward : Pass::weight_gradient},
        arrivals_(2 * to_size(options.chunks) * to_size(options.microbatches)) {
    const PipelineTimes times{options, is_forward_only};
    list_receives(times);
    for (const PipelineStep& step : times.steps_of(stage)) add_step(times, step);
    while (!unwaited_.empty()) wait();
  }

  [[nodiscard]] const std::vector<Action>& actions() const { return actions_; }
  [[nodiscard]] int buffers() const { return buffers_; }

 private:
  /// A stage that runs further ahead of its receivers would only need more buffers.
  static constexpr std::size_t max_unwaited_sends = 2;

  struct Receive {
    int time;
    PipelineStep step;
    Transfer transfer;
  };

  /// Where a step finds its message, and how many launches must have been waited for by then.
  struct Arrival {
    int buffer = no_buffer;
    std::size_t launches = 0;
  };

  Arrival& arrival_for(Pass pass, int microbatch, int chunk) {
    return arrivals_[2 * to_size(chunk * options_.microbatches + microbatch) +
                     (pass == Pass::forward ? 0 : 1)];
  }

  void list_receives(const PipelineTimes& times) {
    for (const PipelineStep& step : times.steps_of(stage_)) {
      const int part = times.part_of(step, stage_);
      const int source = times.source_of(step.pass, part);
      if (source < 0 || options_.stages == 1) continue;
      receives_.push_back(
          {times.end_of(step.pass, step.microbatch, source),
           step,
           {false, source % options_.stages, step.microbatch, std::min(source, part), no_buffer}});
    }
    std::sort(receives_.begin(), receives_.end(), [](const Receive& left, const Receive& right) {
      return std::tie(left.time, left.transfer.peer) < std::tie(right.time, right.transfer.peer);
    });
  }

  void add_step(const PipelineTimes& times, const PipelineStep& scheduled) {
    const auto [pass, microbatch, chunk] = scheduled;
    Step step{scheduled, times.part_of(scheduled, stage_)};
    const int end = times.end_of(pass, microbatch, step.part);
    while (!receives_.empty() && receives_.front().time < end) launch(receives_.front().time, {});
    while (waited_ < arrival_for(pass, microbatch, chunk).launches || unwaited_sends_ > max_unwaited_sends)
      wait();

    step.input = arrival_for(Pass::forward, microbatch, chunk).buffer;
    if (pass != Pass::forward) step.output_gradient = arrival_for(pass, microbatch, chunk).buffer;
    const int destination = times.destination_of(pass, step.part);
    const int result = destination < 0 ? no_buffer : take_buffer();
    (pass == Pass::forward ? step.output : step.input_gradient) = result;
    actions_.push_back({.step = step});

    if (destination >= 0 && options_.stages == 1) {
      arrival_for(pass, microbatch, destination).buffer = result;
    } else if (destination >= 0) {
      launch(end,
             {{true, destination % options_.stages, microbatch, std::min(destination, step.part), result}});
    }
    if (pass == Pass::backward && options_.schedule != Schedule::zero_bubble) {
      step.pass = Pass::weight_gradient;
      step.input_gradient = no_buffer;
      actions_.push_back({.step = step});
    }
    if (step.pass != last_pass_) return;
    release(step.input);
    release(step.output_gradient);
  }

  /// Launches the receives of this time, with the send if there is one.
  void launch(int time, std::vector<Transfer> transfers) {
    unwaited_.push_back(transfers.empty() ? no_buffer : transfers[0].buffer);
    unwaited_sends_ += transfers.size();
    for (; !receives_.empty() && receives_.front().time == time; receives_.pop_front()) {
      const PipelineStep& step = receives_.front().step;
      const int buffer = transfers.emplace_back(receives_.front().transfer).buffer = take_buffer();
      arrival_for(step.pass, step.microbatch, step.chunk) = {buffer, waited_ + unwaited_.size()};
    }
    actions_.push_back({.launch = std::move(transfers)});
  }

  void wait() {
    actions_.push_back({.waits = true});
    if (unwaited_.front() != no_buffer) --unwaited_sends_;
    release(unwaited_.front());
    unwaited_.pop_front();
    ++waited_;
  }

  int take_buffer() {
    if (free_buffers_.empty()) return buffers_++;
    const int buffer = free_buffers_.back();
    free_buffers_.pop_back();
    return buffer;
  }

  void release(int buffer) {
    if (buffer != no_buffer) free_buffers_.push_back(buffer);
  }

  PipelineOptions options_;
  int stage_;
  Pass last_pass_;  // that uses a microbatch's buffers
  std::vector<Action> actions_;
  int buffers_ = 0;

  // The state of the stage while the plan is made.
  std::deque<Receive> receives_;  // that are yet to be launched
  std::vector<Arrival> arrivals_;
  std::deque<int> unwaited_;  // for each launch, the buffer that it sends
  std::size_t waited_ = 0, unwaited_sends_ = 0;
  std::vector<int> free_buffers_;
};

}  // namespace tutti::detail
