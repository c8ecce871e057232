// One checkpoint of weights, optimizer state, random states and metadata.
#include <csignal>
#include <deque>
#include <functional>

#include <sys/resource.h>

#include "checkpoint/fixtures.hpp"
#include "faults/faults.hpp"
#include "fixtures.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::Checkpoint;

namespace {

/// Momentum on a model in which every element's gradient depends only on the step and on its place in the
/// whole.
struct Run {
  using Narrow = tutti::bfloat16;

  Run(const Comm& comm, const tutti::Mesh& mesh, std::vector<std::string> names = {"momentum"})
      : world{comm}, ctx{comm, mesh} {
    const tutti::SplitConfig padded{.split_dim = 1, .remainder = tutti::Remainder::pad};
    add("embedding", {7, 9}, padded);
    parameters.mark_tied("embedding", ctx.pp());
    if (ctx.is_first_stage()) add("first.kernel", {3, 5, 7}, padded);
    if (ctx.is_last_stage())
      add("last.key", {30, 2},
          {.contiguous_chunks = {1, 29}, .replicate = true, .remainder = tutti::Remainder::uneven});
    state.emplace(parameters, tutti::OptimizerStateOptions{.names = std::move(names)});
  }

  void add(const std::string& name, const tutti::Shape& shape, const tutti::SplitConfig& split) {
    const tutti::ShardedInfo info = tutti::shard_of(split, shape, ctx.tp().rank(), ctx.tp().size());
    const Floats start = numbered_shard(info);
    weights.push_back(matrix<Narrow>(world, start, info.local_shape));
    gradients.push_back(upload(world, start));
    parameters.add(name, weights.back(), gradients.back());
    parameters.mark_sharded(name, ctx.tp(), info);
  }

  void step() {
    const tutti::RngScope scope{rng, tutti::RngTracker::global};
    const float rate = static_cast<float>(tutti::philox(rng.take(1), 0) % 100 + 1) * 1e-4F;
    state->reduce_gradients();
    update(world, state->at("momentum"), state->weights(),
           [](float momentum, float weight) { return momentum / 2 + weight; });
    update(world, state->weights(), state->at("momentum"),
           [&](float weight, float momentum) { return weight - rate * momentum; });
    state->gather_weights();
  }

  /// All that a resume sets.
  [[nodiscard]] std::string contents() const {
    std::string all = to_string(rng.save()) + bytes_of(download(world, state->weights())) +
                      bytes_of(download(world, state->at("momentum")));
    for (const Array<Narrow>& array : weights) all += bytes_of(download(world, array));
    return all;
  }

  const Comm& world;
  tutti::ParallelContext<Backend> ctx;
  std::deque<Array<Narrow>> weights;
  std::deque<Array<float>> gradients;
  tutti::Parameters<Backend> parameters{ctx};
  std::optional<State> state;
  tutti::RngTracker rng{5, ctx};
};

std::string step_in(const fs::path& folder) { return Checkpoint{folder}.metadata().at("step"); }

}  // namespace

TEST_CASE("a run resumes bit for bit, on its own mesh and on another", "[training]") {
  const Folder folder;
  on_world(4, [&](Comm& world) {
    Run first{world, {.dp = 2, .tp = 2}};
    static_cast<void>(first.rng.take(8 * rank_of(world)));
    first.step();
    save_checkpoint(first.parameters, folder.path(),
                    {.metadata = {{"step", "1"}, {"rank " + std::to_string(world.rank()), "\"é\"\n"}},
                     .rng = &first.rng});
    const std::string saved = first.contents();
    first.step();
    save_safetensors(first.parameters, folder / "a/first.safetensors");

    const Checkpoint checkpoint{folder.path()};
    CHECK(checkpoint.names() == std::vector<std::string>{"embedding", "first.kernel", "last.key"});
    CHECK(checkpoint.metadata().size() == 5);
    CHECK(checkpoint.metadata().at("rank 3") == "\"é\"\n");
    const std::string later = first.contents();
    checkpoint.resume(first.parameters, first.rng);
    CHECK(first.contents() == saved);
    first.step();
    CHECK(first.contents() == later);

    Run second{world, {.pp = 2, .dp = 2}};
    second.rng = tutti::RngTracker{6, second.ctx};
    checkpoint.resume(second.parameters, second.rng);
    CHECK(second.rng.current().state ==
          tutti::RngState{tutti::RngTracker{5, second.ctx}.current().state.seed, 24});
    second.step();
    save_safetensors(second.parameters, folder / "a/second.safetensors");
    CHECK(content_of(folder / "a/second.safetensors") == content_of(folder / "a/first.safetensors"));
  });
  CHECK(Checkpoint{folder / "a/first.safetensors"}.metadata() == tutti::Metadata{{"format", "pt"}});
}

TEST_CASE("the state of a random layout is saved once, and comes back", "[training]") {
  const Folder folder;
  for_random_layouts([&](MarkedModel& model, const RandomParameter& w) {
    const State state{model.parameters, {.names = {"m"}}};
    update(model.world, state.at("m"), state.weights(), [](float /*zero*/, float weight) { return -weight; });
    const Floats saved = download(model.world, state.at("m"));
    try {
      save_checkpoint(model.parameters, folder.path());
    } catch (const ArgumentError& error) {
      if (w.layout.is_ordinary()) FAIL(error.what());
      return;  // a save refuses some groups of arbitrary ranks
    }
    tutti::copy(model.world, Floats(state.size()), state.at("m"));
    Checkpoint{folder.path()}.resume(model.parameters);
    CHECK(download(model.world, state.at("m")) == saved);
    w.check_elements(model.values(w.name.c_str()), [](int element) { return element; });
  });
}

TEST_CASE("a checkpoint that lacks part of the state is refused on all ranks, and changes nothing",
          "[training]") {
  const Folder folder;
  on_world(2, [&](Comm& world) {
    Run run{world, {.pp = 2}};
    const auto save = [&](const char* name, const tutti::RngTracker* rng) {
      save_checkpoint(run.parameters, folder / name, {.rng = rng});
    };
    const auto remake = [&](std::vector<std::string> names, const std::string& frozen = "") {
      run.state.reset();
      run.state.emplace(run.parameters,
                        tutti::OptimizerStateOptions{
                            std::move(names), [&](const tutti::Parameter& p) { return p.name != frozen; }});
    };
    save("no random", nullptr);
    save("whole", &run.rng);
    remake({});
    save("no momentum", &run.rng);
    remake({"momentum", "more"});
    save("more", &run.rng);
    remake({"momentum"}, "last.key");
    save("frozen", &run.rng);
    run.state.reset();
    save("weights", &run.rng);
    check_throws<ArgumentError>([&] { Checkpoint{folder / "whole"}.resume(run.parameters, run.rng); },
                                {"make the OptimizerState first"});
    remake({"momentum"});
    run.step();
    if (world.rank() == 1) run.rng.add("dropout", 1);

    const auto refuses = [&](const char* name, std::initializer_list<std::string_view> reasons) {
      const std::string before = run.contents();
      check_throws<ArgumentError>([&] { Checkpoint{folder / name}.resume(run.parameters, run.rng); },
                                  reasons);
      CHECK(run.contents() == before);
    };
    refuses("no random", {"it lacks random states"});
    refuses("weights", {"it lacks an optimizer's state"});
    refuses("no momentum", {"it lacks the optimizer's \"momentum\" of parameter \"embedding\""});
    refuses("more", {"the array \"more\""});
    refuses("frozen", {"on rank 1", "of parameter \"last.key\""});
    refuses("whole", {"on rank 1", "it lacks the random state \"dropout\""});
    check_throws<ArgumentError>([&] { Checkpoint{folder / "whole"}.resume(run.parameters); },
                                {"it holds random states"});

    check_throws<ArgumentError>(
        [&] {
          Checkpoint{folder / (world.rank() == 0 ? "whole" : "frozen")}.resume(run.parameters, run.rng);
        },
        {"another path"});
    run.state->reduce_gradients();
    check_throws<ArgumentError>([&] { save("whole", &run.rng); }, {"within a step"});
    check_throws<ArgumentError>([&] { Checkpoint{folder / "whole"}.resume(run.parameters, run.rng); },
                                {"within a step"});
    run.state->discard_gradients();

    const Checkpoint replaced{folder / "whole"};
    save("whole", &run.rng);
    check_throws<ArgumentError>([&] { replaced.resume(run.parameters, run.rng); }, {"has changed since"});
    const auto save_with = [&](const tutti::SaveOptions& options) {
      save_checkpoint(run.parameters, folder / "whole", options);
    };
    check_throws<ArgumentError>([&] { save_with({.metadata = {{"step", std::to_string(world.rank())}}}); },
                                {"\"step\" of rank 1"});
    check_throws<ArgumentError>([&] { save_with({.metadata = {{"step", "\xFF"}}}); }, {"not UTF-8"});
    check_throws<ArgumentError>([&] { save_with({.rng = world.rank() == 0 ? &run.rng : nullptr}); },
                                {"rank 1 gives no random states"});

    remake({"momentum"}, "last.key");
    refuses("whole", {"the optimizer's state of \"last.key\", which no rank trains"});
    tutti::Parameters<Backend> none{run.ctx};
    tutti::RngTracker fresh{5, run.ctx};
    check_throws<ArgumentError>([&] { Checkpoint{folder / "weights"}.resume(none, fresh); },
                                {"\"embedding\", which no rank has"});
    if (world.rank() == 0) fs::remove(folder / "whole/model/training.tutti/optimizer-1.safetensors");
    barrier(world);
    refuses("whole", {"incomplete", "optimizer-1"});
  });
  fs::remove_all(folder / "whole/model/training.tutti");
  CHECK(whole_of(Checkpoint{folder / "whole"}, "last.key").size() == 60);
  CHECK(tutti::has_checkpoint(folder / "whole"));
  CHECK_FALSE(tutti::has_checkpoint(folder / "none"));
}

TEST_CASE("a resume in a wider dtype starts from the master weights, and ranks keep seeds of their own",
          "[training]") {
  const Folder folder;
  on_world(2, [&](Comm& world) {
    const std::uint64_t own_seed = 10 + rank_of(world);
    {
      const tutti::ParallelContext ctx{world, {.dp = 2}};
      auto weights = matrix<tutti::bfloat16>(world, Doubles(16, 1), 16),
           gradient = matrix<tutti::bfloat16>(world, Doubles(16), 16);
      tutti::Parameters parameters{ctx};
      parameters.add("w", weights, gradient);
      const State state{parameters};
      tutti::copy(world, Floats(8, 1.003F), state.weights());
      tutti::RngTracker rng{own_seed};
      rng.add("data", 3);
      save_checkpoint(parameters, folder.path(), {.rng = &rng});
    }
    MarkedModel model{world, {.tp = 2}};
    model.add("w", 16);
    const State state{model.parameters};
    tutti::RngTracker rng{own_seed};
    const Checkpoint checkpoint{folder.path()};
    check_throws<ArgumentError>([&] { checkpoint.resume(model.parameters, rng); }, {"\"data\"; add that"});
    rng.add("data", 4);
    checkpoint.resume(model.parameters, rng);
    CHECK(model.values("w") == Floats(16, 1.003F));
    tutti::RngTracker expected{own_seed};
    expected.add("data", 3);
    CHECK(rng.save() == expected.save());
  });
}

TEST_CASE("a step, a save and a resume take a rank's share and a bounded buffer", "[training]") {
  SKIP_UNLESS(on_host && has_plain_allocator(), "it measures the host's memory, which a sanitizer pads");
  const Folder folder;
  on_world(2, [&](Comm& world) {
    constexpr std::size_t count = std::size_t{8} << 20, share_bytes = count / 2 * sizeof(float);
    const tutti::ParallelContext ctx{world, {.dp = 2}};
    auto weights = tutti::allocate<tutti::bfloat16>(world, count),
         gradient = tutti::allocate<tutti::bfloat16>(world, count);
    for (auto* array : {&weights, &gradient}) tutti::fill(world, *array, tutti::bfloat16{1.0F});
    tutti::Parameters parameters{ctx};
    parameters.add("w", weights, gradient);
    const std::size_t before = status_bytes("VmHWM:");
    State state{parameters, {.names = {"m"}, .bucket_bytes = 1 << 20}};
    state.reduce_gradients();
    state.gather_weights();
    save_checkpoint(parameters, folder.path());
    Checkpoint{folder.path()}.resume(parameters);
    CHECK(status_bytes("VmHWM:") - before < 3 * share_bytes + share_bytes * 3 / 4);
  });
}

TEST_CASE("a background save holds the state of its call, and commits with no further call", "[training]") {
  const Folder folder;
  on_world(2, [&](Comm& world) {
    Run run{world, {.dp = 2}};
    const auto begin = [&](const char* step) {
      return save_checkpoint_async(run.parameters, folder.path(), {{{"step", step}}, &run.rng});
    };
    run.step();
    const std::string saved = run.contents();
    tutti::PendingSave save = begin("1");
    run.step();
    REQUIRE(faults::eventually([&] { return fs::exists(folder / "model"); }));
    Checkpoint{folder.path()}.resume(run.parameters, run.rng);
    CHECK(run.contents() == saved);

    save = begin("2");
    save = begin("3");
    save.wait();
    save.wait();
    CHECK(step_in(folder.path()) == "3");
    if (world.rank() == 0) write_file(folder / "model/notes.txt", "mine");
    save = begin("lost");
    check_throws<ArgumentError>([&] { save = begin("lost"); },
                                {"the last save in the background", "notes.txt"});
    if (world.rank() == 0) fs::remove(folder / "model/notes.txt");
    save = [&] {
      return save_checkpoint_async(Run{world, {.dp = 2}}.parameters, folder.path(), {{{"step", "4"}}});
    }();
  });
  CHECK(step_in(folder.path()) == "4");
  CHECK(std::distance(fs::directory_iterator{folder.path()}, {}) == 1);
}

TEST_CASE("a background save that a rank cannot finish leaves the last checkpoint", "[training][faults]") {
  const Folder folder;
  const bool is_killed = GENERATE(false, true);
  SKIP_UNLESS(survives_losses || !is_killed, "a killed rank ends an MPI job");
  const faults::Gate begun;
  const auto body = [&](Comm& world) {
    Run run{world, {.dp = 2}};
    save_checkpoint(run.parameters, folder.path(), {{{"step", "1"}}});
    if (world.rank() == 1) {  // its thread's first write fails, or waits to be killed
      std::signal(SIGXFSZ, is_killed ? +[](int) { pause(); } : SIG_IGN);
      const rlimit one_byte{1, RLIM_INFINITY};
      REQUIRE(setrlimit(RLIMIT_FSIZE, &one_byte) == 0);
    }
    tutti::PendingSave save = save_checkpoint_async(run.parameters, folder.path(), {{{"step", "2"}}});
    begun.meet(2);
    if (is_killed && world.rank() == 1) std::raise(SIGKILL);
    is_killed
        ? check_throws<tutti::PeerError>([&] { save.wait(); })
        : check_throws<tutti::BackendError>([&] { save.wait(); }, {"failed on rank 1", "File too large"});
  };
  on_world(2, body, faults::with_long_timeout(),
           {.casualties = is_killed ? std::vector{1} : std::vector<int>{}});
  CHECK(step_in(folder.path()) == "1");
}
