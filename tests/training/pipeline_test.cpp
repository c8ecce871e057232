#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <vector>

#include <tutti/training/pipeline.hpp>

#include "faults/faults.hpp"
#include "support/targets.hpp"

using namespace support;
using tutti::Pass;
using tutti::PipelineOptions;
using tutti::Schedule;

namespace {

using Arguments = tutti::PassArguments<int, Backend::memory>;

/// Passes whose every message says what it is, and which check all that they are given.
struct CheckedPasses {
  tutti::OnStream<Backend> to;
  const Comm& comm;
  PipelineOptions options;
  tutti::OutputShape shape_of;
  std::vector<tutti::PipelineStep> steps{};

  [[nodiscard]] Ints message(int microbatch, int boundary, int sign) const {
    if (boundary < 0 || boundary == options.stages * options.chunks - 1) return {};
    return Ints(element_count(shape_of(microbatch, boundary)), sign * (100 * microbatch + boundary + 1));
  }

  void operator()(const Arguments& pass) {
    steps.push_back(pass);
    const auto expect = [&](const auto& buffer, const Ints& want) {
      Ints got(buffer.size());
      tutti::copy(to, buffer, got);
      if (got != want)
        FAIL("a wrong message in " << name_of(pass.pass) << " " << pass.microbatch << " of part "
                                   << pass.part);
    };
    CHECK(pass.part == pass.chunk * options.stages + comm.rank());
    CHECK(pass.is_last_microbatch == (pass.microbatch == options.microbatches - 1));
    CHECK(pass.is_first_part == (pass.part == 0));
    expect(pass.input, message(pass.microbatch, pass.part - 1, 1));
    expect(pass.output_gradient,
           pass.pass == Pass::forward ? Ints{} : message(pass.microbatch, pass.part, -1));
    tutti::copy(to, pass.pass == Pass::forward ? message(pass.microbatch, pass.part, 1) : Ints{},
                pass.output);
    tutti::copy(to, pass.pass == Pass::backward ? message(pass.microbatch, pass.part - 1, -1) : Ints{},
                pass.input_gradient);
  }
};

void check_pipeline(const Comm& comm, Backend::Stream stream, const PipelineOptions& options,
                    const tutti::OutputShape& shape_of) {
  INFO(name_of(options.schedule) << " of " << options.microbatches << " microbatches in " << options.chunks
                                 << " chunks");
  tutti::Pipeline pipeline{comm.on(stream), options};
  CheckedPasses passes{comm.on(stream), comm, options, shape_of};
  pipeline.run<int>(shape_of, {std::ref(passes), std::ref(passes), std::ref(passes)});
  std::vector<tutti::PipelineStep> expected, forward;
  for (const tutti::PipelineStep step : tutti::pipeline_steps(options, comm.rank())) {
    expected.push_back(step);
    if (step.pass == Pass::forward) forward.push_back(step);
    if (step.pass == Pass::backward && options.schedule != Schedule::zero_bubble)
      expected.push_back({Pass::weight_gradient, step.microbatch, step.chunk});
  }
  CHECK(std::exchange(passes.steps, {}) == expected);
  pipeline.run_forward<int>(shape_of, std::ref(passes));
  CHECK(passes.steps == forward);
}

void pass_on_zeros(const Comm& comm, const Arguments& pass) {
  for (const auto& buffer : {pass.output, pass.input_gradient})
    tutti::copy(comm, Ints(buffer.size()), buffer);
}

}  // namespace

// With the check, Host and Mpi buffer no send. On two stages with chunks, a stage's neighbours coincide.
TEST_CASE("a pipeline delivers every message under each schedule, at any size", "[training]") {
  const int stages = GENERATE_RANKS(1, 2, 3);
  const auto body = [&](Comm& world) {
    const Stream stream;
    // The work grows with the square of the stages.
    const auto large = [&](int /*microbatch*/, int /*part*/) {
      return tutti::Shape{stages <= 8 ? 300 : 17, 1000};
    };
    const auto varied = [](int microbatch, int part) { return tutti::Shape{microbatch % 3, part + 1}; };
    for (PipelineOptions options :
         {PipelineOptions{.chunks = 2}, {}, {Schedule::gpipe}, {Schedule::zero_bubble}}) {
      options.stages = stages;
      for (const int microbatches : {stages + 1, 1, 7}) {
        options.microbatches = microbatches;
        microbatches == 7 ? check_pipeline(world, stream.get(), options, varied)
                          : check_pipeline(world, Backend::default_stream(), options, large);
      }
    }
    world.synchronize();
  };
  on_world(stages, body, {.check = true});
}

TEST_CASE("a stage computes while its last output is on its way", "[training]") {
  const faults::Gate ran_ahead;
  on_world(2, [&](Comm& world) {
    tutti::Pipeline pipeline{world, {.stages = 2, .microbatches = 4}};
    const tutti::Shape shape{1 << 20};
    pipeline.run_forward<int>(shape,
                              [&](const Arguments& pass) { pass_on_zeros(world, pass); });  // NCCL connects
    if (world.rank() == 1) ran_ahead.await(1);
    pipeline.run_forward<int>(shape, [&](const Arguments& pass) {
      pass_on_zeros(world, pass);
      if (pass.is_first_part && pass.microbatch == 2) ran_ahead.arrive();
    });
    world.synchronize();
  });
}

TEST_CASE("a pipeline refuses wrong options and missing passes", "[training][faults]") {
  on_world(2, [](Comm& world) {
    const auto pass = [](const Arguments& /*pass*/) { FAIL("it ran"); };
    check_throws<tutti::ArgumentError>([&] { tutti::Pipeline{world, {.stages = 3}}; },
                                       {"3 stages, but there are 2"});
    tutti::Pipeline pipeline{world, {.schedule = Schedule::zero_bubble, .stages = 2}};
    check_throws<tutti::ArgumentError>([&] { pipeline.run<int>({2, 2}, {pass}); }, {"no backward pass"});
    check_throws<tutti::ArgumentError>([&] { pipeline.run<int>({2, 2}, {pass, pass}); },
                                       {"needs a weight_gradient"});
    check_throws<tutti::MismatchError>(
        [&] { tutti::Pipeline{world, {.stages = 2, .microbatches = 4 + world.rank()}}; },
        {"rank 0: one_f_one_b with 4 microbatches", "rank 1: one_f_one_b with 5"});
  });
}

TEST_CASE("a pass that throws gives the other stages a PeerError at once", "[training][faults]") {
  const faults::Gate ended;
  const auto body = [&](Comm& world) {
    tutti::Pipeline pipeline{world, {.stages = 2, .microbatches = 4}};
    const auto pass = [&](const Arguments& arguments) {
      if (arguments.is_last_part && arguments.microbatch == 1) throw std::domain_error{"the data has ended"};
      pass_on_zeros(world, arguments);
    };
    const auto run = [&] {
      pipeline.run<int>(100'000, {pass, pass});
      world.synchronize();
    };
    world.rank() == 1 ? check_throws<std::domain_error>(run)
                      : check_throws<tutti::PeerError>(run, {"the data has ended"});
    ended.meet(2);
  };
  on_world(2, body, faults::with_long_timeout());
}

TEST_CASE("a trace has a slice for each pass, with the bubble between them", "[training]") {
  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("tutti-passes-" + std::to_string(getpid()));
  tutti::on_ranks(2, [&] {
    setenv("TUTTI_TRACE", path.c_str(), 1);
    const Comm world = start();
    const auto pass = [&](const Arguments& arguments) { pass_on_zeros(world, arguments); };
    tutti::Pipeline{world, {.stages = 2}}.run<int>(8, {pass, pass});
  });
  std::map<std::string, std::pair<double, double>> slices;  // by pass and process
  std::ifstream file{path};
  for (std::string line; std::getline(file, line);) {
    char name[16];
    int process = 0;
    double start = 0, length = 0;
    constexpr const char* format = R"({"ph":"X","name":"%15[a-z]","pid":%d,"tid":%*d,"ts":%lf,"dur":%lf)";
    if (std::sscanf(line.c_str(), format, name, &process, &start, &length) == 4 &&
        line.find(R"("microbatch":0,"chunk":0)") != std::string::npos)
      slices[name + std::to_string(process)] = {start, start + length};
  }
  std::filesystem::remove(path);
  REQUIRE(slices.size() == 4);
  CHECK(slices.at("forward1").second <= slices.at("forward2").first + 1);
  CHECK(slices.at("backward2").second <= slices.at("backward1").first + 1);
}
