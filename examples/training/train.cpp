// Trains the model of model.hpp with Adam, on any mesh and under any schedule, and prints each step's loss.
// With a folder, it saves there every ten steps, and resumes from what it finds there. demo.py starts it.
//
// usage: train TEXT PP TP SCHEDULE CHUNKS STEPS [FOLDER [STEP_AT_WHICH_A_RANK_IS_KILLED]]
#include <cmath>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

#include <tutti/checkpoint.hpp>

#include "model.hpp"

namespace {

constexpr int batch = 8, steps_between_saves = 10;

/// The update sees only this rank's share, as flat arrays.
void adam(const tutti::OptimizerState<tutti::Host>& state, int step) {
  constexpr float rate = 0.01F, beta1 = 0.9F, beta2 = 0.99F;
  const auto weights = state.weights(), gradients = state.gradients();
  const auto mean = state.at("exp_avg"), square = state.at("exp_avg_sq");
  const auto bias = [step](float beta) { return 1 - static_cast<float>(std::pow(beta, step + 1)); };
  const float bias1 = bias(beta1), bias2 = bias(beta2);
  for (std::size_t i = 0; i < state.size(); ++i) {
    mean[i] = beta1 * mean[i] + (1 - beta1) * gradients[i];
    square[i] = beta2 * square[i] + (1 - beta2) * gradients[i] * gradients[i];
    weights[i] -= rate * mean[i] / bias1 / (std::sqrt(square[i] / bias2) + 1e-6F);
  }
}

tutti::Schedule schedule_named(const std::string& name) {
  using enum tutti::Schedule;
  for (const tutti::Schedule schedule : {gpipe, one_f_one_b, zero_bubble}) {
    if (name == name_of(schedule)) return schedule;
  }
  throw std::invalid_argument{"there is no schedule " + name};
}

void train_on(const std::string& text, train::Context& ctx, const tutti::PipelineOptions& options, int steps,
              const std::filesystem::path& folder, int fatal_step) {
  train::Model model{ctx, options};
  tutti::Pipeline pipeline{ctx.pp(), options};
  tutti::OptimizerState state{model.parameters,
                              {.names = {"exp_avg", "exp_avg_sq"}, .bucket_bytes = 1 << 15}};
  tutti::RngTracker rng{2026, ctx};

  int step = 0;
  if (tutti::has_checkpoint(folder)) {
    const tutti::Checkpoint checkpoint{folder};
    checkpoint.resume(model.parameters, rng);
    step = std::stoi(checkpoint.metadata().at("step"));
  }

  const tutti::RngScope same_everywhere{rng, tutti::RngTracker::global};
  tutti::PendingSave save;
  while (step < steps) {
    if (step == fatal_step && ctx.world().rank() == ctx.world().size() - 1) std::raise(SIGKILL);
    const tutti::RngState places = rng.take(batch);
    const auto sample = [&](int microbatch) {
      const auto index = static_cast<unsigned>(ctx.dp().rank() * options.microbatches + microbatch);
      return text.substr(tutti::philox(places, 0, index) % (text.size() - train::context),
                         train::context + 1);
    };

    double loss = 0;
    const auto forward = [&](const train::PassArguments& pass) {
      loss += model.forward(pass, sample(pass.microbatch), 1.0 / options.microbatches);
    };
    const auto backward = [&](const train::PassArguments& pass) { model.backward(pass); };
    const auto weight_gradient = [&](const train::PassArguments& pass) {
      model.weight_gradient(pass);
      if (!pass.is_last_microbatch) return;
      for (const std::string& module : model.modules_of(pass.chunk)) state.ready(module);
    };
    model.zero_gradients();
    pipeline.run<float>(model.activation_shape(), {forward, backward, weight_gradient});

    state.reduce_gradients();
    const double norm = tutti::clip_gradients(model.parameters, 1.0);
    adam(state, step++);
    state.gather_weights();

    if (!folder.empty() && step % steps_between_saves == 0) {
      save.wait();
      save = tutti::save_checkpoint_async(model.parameters, folder,
                                          {.metadata = {{"step", std::to_string(step)}}, .rng = &rng});
    }
    loss = tutti::all_reduce_value(ctx.world(), loss) / ctx.dp().size() / ctx.tp().size();
    if (ctx.world().rank() == 0) std::printf("step %3d  loss %.6f  gradient norm %.4f\n", step, loss, norm);
  }
  save.wait();
  tutti::check_in_sync(model.parameters);
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments{words, words + count};
  std::ifstream file{arguments.at(1)};
  const std::string text{std::istreambuf_iterator<char>{file}, {}};
  if (text.size() <= train::context) throw std::invalid_argument{arguments[1] + " has too little text"};
  std::setvbuf(stdout, nullptr, _IOLBF, 0);

  train::Context ctx{
      tutti::init<tutti::Host>(),
      {.pp = std::stoi(arguments.at(2)), .dp = tutti::inferred, .tp = std::stoi(arguments.at(3))}};
  if (batch % ctx.dp().size() != 0) throw std::invalid_argument{"dp must divide the batch of 8"};
  const tutti::PipelineOptions options{.schedule = schedule_named(arguments.at(4)),
                                       .stages = ctx.pp().size(),
                                       .microbatches = batch / ctx.dp().size(),
                                       .chunks = std::stoi(arguments.at(5))};
  train_on(text, ctx, options, std::stoi(arguments.at(6)), count > 7 ? arguments[7] : "",
           count > 8 ? std::stoi(arguments[8]) : -1);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
