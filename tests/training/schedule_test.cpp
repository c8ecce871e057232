// Schedules and the runner's plans, in simulators that share no code with them.
#include <algorithm>
#include <climits>
#include <map>
#include <tuple>
#include <vector>

#include <tutti/training/pipeline_plan.hpp>

#include "support/suite.hpp"

using namespace support;
using tutti::Pass;
using tutti::PipelineOptions;
using tutti::Schedule;

namespace {

std::vector<PipelineOptions> all_small_pipelines() {
  std::vector<PipelineOptions> all;
  for (int stages = 1; stages <= 6; ++stages) {
    for (int microbatches = 1; microbatches <= 13; ++microbatches) {
      for (const Schedule schedule : {Schedule::gpipe, Schedule::one_f_one_b, Schedule::zero_bubble})
        all.push_back({schedule, stages, microbatches});
      for (const int chunks : {2, 3}) all.push_back({Schedule::one_f_one_b, stages, microbatches, chunks});
    }
  }
  return all;
}

struct Outcome {
  int length = 0;
  std::vector<int> live;  ///< each stage's most activations at a time
};

/// In each tick, every stage runs its next step if that one's input was there before the tick.
Outcome simulate(const PipelineOptions& options) {
  const auto [schedule, stages, microbatches, chunks] = options;
  const Pass last = schedule == Schedule::zero_bubble ? Pass::weight_gradient : Pass::backward;
  std::map<std::tuple<Pass, int, int>, int> ends;
  std::vector<std::vector<tutti::PipelineStep>> left;
  for (int stage = 0; stage < stages; ++stage) left.push_back(tutti::pipeline_steps(options, stage));
  Outcome outcome{0, std::vector<int>(left.size())};
  for (std::vector<int> live(left.size());
       !std::ranges::all_of(left, [](const auto& steps) { return steps.empty(); });) {
    const std::size_t before = ends.size();
    const int now = ++outcome.length;
    for (std::size_t stage = 0; stage < left.size(); ++stage) {
      if (left[stage].empty()) continue;
      const tutti::PipelineStep step = left[stage].front();
      const int part = step.chunk * stages + static_cast<int>(stage);
      const auto is_done = [&](Pass pass, int of) {
        const auto found = ends.find({pass, step.microbatch, of});
        return found != ends.end() && found->second < now;
      };
      const bool can_run = step.pass == Pass::forward ? part == 0 || is_done(Pass::forward, part - 1)
                           : step.pass == Pass::backward
                               ? is_done(Pass::forward, part) &&
                                     (part == stages * chunks - 1 || is_done(Pass::backward, part + 1))
                               : is_done(Pass::backward, part);
      if (!can_run) continue;
      if (step.microbatch != 0 && !ends.contains({step.pass, step.microbatch - 1, part}))
        FAIL("out of order");
      ends[{step.pass, step.microbatch, part}] = now;
      live[stage] += step.pass == Pass::forward ? 1 : step.pass == last ? -1 : 0;
      outcome.live[stage] = std::max(outcome.live[stage], live[stage]);
      left[stage].erase(left[stage].begin());
    }
    if (ends.size() == before) FAIL("it deadlocks, or repeats a step");
  }
  CHECK(std::ssize(ends) == (schedule == Schedule::zero_bubble ? 3 : 2) * stages * chunks * microbatches);
  return outcome;
}

using Plan = tutti::detail::PipelinePlan;

/// Runs the plans with every launch blocking until the peers have made theirs.
void run_with_no_buffering(const PipelineOptions& options, bool is_forward_only) {
  std::vector<std::vector<std::vector<Plan::Transfer>>> launches;
  for (int stage = 0; stage < options.stages; ++stage) {
    launches.emplace_back();
    const Plan plan{options, stage, is_forward_only};
    for (const Plan::Action& action : plan.actions()) {
      if (!action.launch.empty()) launches.back().push_back(action.launch);
    }
  }
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (int stage = 0; auto& own : launches) {
      for (std::size_t index = 0; !own.empty() && index < own[0].size(); ++index) {
        const Plan::Transfer sent = own[0][index];
        auto& peers = launches[static_cast<std::size_t>(sent.peer)];
        if (!sent.is_send || peers.empty()) continue;
        const auto received = std::ranges::find_if(
            peers[0], [&](const auto& other) { return !other.is_send && other.peer == stage; });
        if (received == peers[0].end()) continue;
        if (received->microbatch != sent.microbatch || received->boundary != sent.boundary)
          FAIL("a send meets another's receive");
        peers[0].erase(received);
        own[0].erase(own[0].begin() + static_cast<std::ptrdiff_t>(index));
        for (auto* side : {&own, &peers}) {
          if (side->front().empty()) side->erase(side->begin());
        }
        has_moved = true;
        break;
      }
      ++stage;
    }
  }
  CHECK(std::ranges::all_of(launches, [](const auto& own) { return own.empty(); }));
}

}  // namespace

// GPipe and 1F1B: Narayanan et al. 2021, section 2.2. ZB-H1: Qi et al. 2024, table 2.
TEST_CASE("each schedule reaches its published length and number of live activations", "[training]") {
  for (const PipelineOptions& options : all_small_pipelines()) {
    const auto [schedule, p, m, v] = options;
    INFO(name_of(schedule) << " on " << p << " stages, " << m << " microbatches, " << v << " chunks");
    const auto [length, live] = simulate(options);
    if (schedule == Schedule::zero_bubble) {
      if (m >= p) CHECK(length == 3 * m + p - 1);
      CHECK(length <= 3 * m + 2 * (p - 1));
      CHECK(live == std::vector(live.size(), std::min(p, m)));
      continue;
    }
    if (v == 1 || m >= p) CHECK(length == 2 * (v * m + p - 1));
    for (int stage = 0; stage < p && (v == 1 || m % p == 0); ++stage) {
      const int most = schedule == Schedule::gpipe ? m
                       : v == 1                    ? p - stage
                                                   : 2 * (p - stage - 1) + (v - 1) * p + 1;
      CHECK(live[static_cast<std::size_t>(stage)] == std::min(most, v * m));
    }
  }
}

TEST_CASE("a pipeline's launches match in order even if no send is buffered", "[training]") {
  for (const PipelineOptions& options : all_small_pipelines()) {
    INFO(name_of(options.schedule) << " " << options.stages << " " << options.microbatches << " "
                                   << options.chunks);
    run_with_no_buffering(options, false);
    run_with_no_buffering(options, true);
  }
}

TEST_CASE("a stage's buffers do not grow with the microbatches, except under GPipe", "[training]") {
  for (PipelineOptions options : {PipelineOptions{Schedule::one_f_one_b, 4},
                                  {Schedule::zero_bubble, 4},
                                  {Schedule::one_f_one_b, 4, 1, 2}}) {
    options.microbatches = 400;
    for (int stage = 0; stage < 4; ++stage) {
      CHECK(Plan{options, stage, false}.buffers() <= 2 * 4 * options.chunks + 6);
      CHECK(Plan{options, stage, true}.buffers() <= 8);
    }
  }
}

TEST_CASE("a schedule that cannot exist is refused", "[training]") {
  const auto refuses = [](const PipelineOptions& options, int stage, std::string_view reason) {
    check_throws<tutti::ArgumentError>([&] { static_cast<void>(tutti::pipeline_steps(options, stage)); },
                                       {reason});
  };
  refuses({.stages = 0}, 0, "0 stages");
  refuses({.microbatches = 0}, 0, "0 microbatches");
  refuses({.chunks = -1}, 0, "-1 chunks");
  refuses({.stages = INT_MAX, .microbatches = INT_MAX, .chunks = INT_MAX}, 0, "at most 4194304");
  refuses({.stages = 2}, 2, "no stage 2 among 2");
  refuses({.schedule = Schedule::gpipe, .chunks = 2}, 0, "only one_f_one_b interleaves");
  refuses({.schedule = static_cast<Schedule>(3)}, 0, "no schedule number 3");
}

TEST_CASE("layers are dealt to the parts in order", "[training]") {
  constexpr PipelineOptions options{.stages = 2, .chunks = 2};
  static_assert(tutti::shard_layers(10, options, 0) == tutti::Slice{0, 3});
  static_assert(tutti::shard_layers(10, options, 1) == tutti::Slice{3, 6});
  static_assert(tutti::shard_layers(10, options, 0, 1) == tutti::Slice{6, 8});
  static_assert(tutti::shard_layers(10, options, 1, 1) == tutti::Slice{8, 10});
  check_throws<tutti::ArgumentError>([&] { tutti::shard_layers(3, options, 0); }, {"3 layers are too few"});
  check_throws<tutti::ArgumentError>([&] { tutti::shard_layers(4, options, 0, 2); }, {"no chunk 2"});
}
