#pragma once

// A transformer over ASCII with one mixture-of-experts layer, as one rank of a pipeline stage holds it.
// Heads, hidden units, experts and the vocabulary are cut among the tp ranks. Between the layers, each has a
// part of the sequence.

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/layers.hpp>
#include <tutti/training.hpp>

#include "tape.hpp"

namespace train {

using Comm = tutti::Communicator<tutti::Host>;
using Context = tutti::ParallelContext<tutti::Host>;
using PassArguments = tutti::PassArguments<float, tutti::Memory::host>;

inline constexpr std::size_t vocabulary = 127, context = 32, width = 32, head_dim = 8, hidden = 64,
                             experts = 4;
inline constexpr std::int64_t layers = 4, expert_layer = 2;

class Model {
 public:
  /// The weights depend only on their names, so every mesh starts with the same model.
  Model(Context& ctx, const tutti::PipelineOptions& pipeline) : parameters{ctx}, tp_{ctx.tp()} {
    const Comm* const ends = ctx.pipeline_ends();
    if (ends != nullptr) {
      add("embedding", {vocabulary, width}, 0.3F, tutti::SplitConfig{.remainder = tutti::Remainder::pad});
      parameters.mark_tied("embedding", *ends);
    }
    if (ctx.is_last_stage()) add("norm", {1, width}, 0);
    for (int chunk = 0; chunk < pipeline.chunks; ++chunk) {
      const tutti::Slice own =
          chunks_.emplace_back(tutti::shard_layers(layers, pipeline, ctx.pp().rank(), chunk));
      for (std::int64_t layer = own.start; layer < own.stop; ++layer) add_layer(layer);
    }
  }

  tutti::Parameters<tutti::Host> parameters;
  std::map<std::string, Matrix> weights;

  /// Of the activations between two parts.
  [[nodiscard]] tutti::Shape activation_shape() const { return {context / ranks(), width}; }

  /// The names of a chunk's layers, from the last.
  [[nodiscard]] std::vector<std::string> modules_of(int chunk) const {
    std::vector<std::string> names;
    const tutti::Slice own = chunks_[static_cast<std::size_t>(chunk)];
    for (std::int64_t layer = own.stop; layer-- > own.start;) names.push_back(name_of(layer));
    return names;
  }

  /// `text` has one character more than the context. The last part returns the mean loss times `share`.
  double forward(const PassArguments& pass, std::string_view text, double share) {
    Activations& saved = saved_[{pass.chunk, pass.microbatch}] = {};
    Tape& tape = saved.tape;
    Matrix* x = saved.input = pass.is_first_part ? &embed(tape, {text.begin(), text.end() - 1})
                                                 : &tape.matrix(context / ranks(), width);
    std::ranges::copy(pass.input, x->values.begin());
    const tutti::Slice own = chunks_[static_cast<std::size_t>(pass.chunk)];
    for (std::int64_t layer = own.start; layer < own.stop; ++layer) {
      x = &tape.add(*x, attend(tape, *x, name_of(layer)));
      x = &tape.add(*x, layer == expert_layer ? mix_experts(tape, *x, name_of(layer))
                                              : feed_forward(tape, *x, name_of(layer)));
    }
    saved.output = x;
    if (pass.is_last_part) return score(tape, *x, {text.begin() + 1, text.end()}, share);
    std::ranges::copy(x->values, pass.output.begin());
    return 0;
  }

  void backward(const PassArguments& pass) {
    const Activations& saved = saved_.at({pass.chunk, pass.microbatch});
    std::ranges::copy(pass.output_gradient, saved.output->gradient.begin());
    saved.tape.backward();
    if (!pass.is_first_part) std::ranges::copy(saved.input->gradient, pass.input_gradient.begin());
  }

  void weight_gradient(const PassArguments& pass) {
    saved_.extract({pass.chunk, pass.microbatch}).mapped().tape.weight_gradient();
  }

  void zero_gradients() {
    for (auto& [name, weight] : weights) std::ranges::fill(weight.gradient, 0.0F);
  }

 private:
  struct Activations {
    Tape tape;
    Matrix *input = nullptr, *output = nullptr;
  };

  static std::string name_of(std::int64_t layer) { return "layers." + std::to_string(layer); }
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(tp_.size()); }
  [[nodiscard]] std::size_t rank() const { return static_cast<std::size_t>(tp_.rank()); }
  [[nodiscard]] tutti::Slice words() const {
    return tutti::shard_vocabulary(vocabulary, tp_.rank(), tp_.size());
  }

  /// Uniform in [-range, range]. Without a split, every tp rank applies it to its own part of the sequence.
  void add(const std::string& name, const tutti::Shape& shape, float range,
           std::optional<tutti::SplitConfig> split = {}) {
    std::vector<float> whole(element_count(shape));
    const tutti::RngState state{std::hash<std::string>{}(name)};
    for (std::size_t i = 0; i < whole.size(); ++i)
      whole[i] = range * (static_cast<float>(tutti::philox(state, 0, i)) * 0x1p-31F - 1);
    const tutti::ShardedInfo info =
        split ? tutti::shard_of(*split, shape, tp_.rank(), tp_.size()) : tutti::shard_of({}, shape, 0, 1);
    Matrix& weight = weights[name] = {static_cast<std::size_t>(info.local_shape[0]),
                                      static_cast<std::size_t>(info.local_shape[1])};
    tutti::extract_shard(info, whole, weight.values);
    parameters.add(name, weight.view(), weight.gradient);
    split ? parameters.mark_sharded(name, tp_, info) : parameters.mark_sequence_parallel(name);
  }

  void add_layer(std::int64_t layer) {
    const tutti::SplitConfig rows{.split_dim = 0}, columns{.split_dim = 1};
    const std::string name = name_of(layer);
    add(name + ".attention_norm", {1, width}, 0);
    add(name + ".qkv", {3 * width, width}, 0.2F, rows);
    add(name + ".out", {width, width}, 0.1F, columns);
    add(name + ".mlp_norm", {1, width}, 0);
    const bool has_experts = layer == expert_layer;
    if (has_experts) add(name + ".router", {experts, width}, 0.3F);
    add(name + ".up", {(has_experts ? experts : 1) * hidden, width}, 0.2F, rows);
    add(name + ".down", {(has_experts ? experts : 1) * width, hidden}, 0.1F, has_experts ? rows : columns);
  }

  /// Takes `x` through a mapping, into a matrix of these rows.
  template <tutti::Step forward_step, tutti::Step backward_step>
  Matrix& map(Tape& tape, tutti::Mapping<forward_step, backward_step> mapping, Matrix& x, std::size_t rows) {
    Matrix& y = tape.matrix(rows, x.columns);
    mapping.forward(tp_, x.view(), y.view());
    tape.on_backward([&, mapping] { add_to(x.gradient, mapping.backward(tp_, y.gradient_view())); });
    return y;
  }

  Matrix& norm_and_gather(Tape& tape, Matrix& x, const std::string& gain) {
    return map(tape, tutti::gather_from_sequence, tape.rms_norm(x, weights.at(gain)), context);
  }

  Matrix& project_and_scatter(Tape& tape, Matrix& x, const std::string& weight) {
    return map(tape, tutti::reduce_to_sequence, tape.linear(x, weights.at(weight)), context / ranks());
  }

  Matrix& embed(Tape& tape, const std::vector<int>& ids) {
    Matrix &table = weights.at("embedding"), &x = tape.matrix(context, width);
    tutti::vocab_embedding(tp_, table.view(), words(), ids, x.view());
    tape.on_weight_gradient([&, ids] {
      tutti::vocab_embedding_backward(tp_, x.gradient_view(), words(), ids, table.gradient_view());
    });
    return map(tape, tutti::split_to_ranks.along(tutti::Dim{0}), x, context / ranks());
  }

  Matrix& attend(Tape& tape, Matrix& x, const std::string& layer) {
    Matrix& qkv =
        tape.linear(norm_and_gather(tape, x, layer + ".attention_norm"), weights.at(layer + ".qkv"));
    return project_and_scatter(tape, tape.attention(qkv, head_dim, width / head_dim / ranks() * rank()),
                               layer + ".out");
  }

  Matrix& feed_forward(Tape& tape, Matrix& x, const std::string& layer) {
    Matrix& up = tape.linear(norm_and_gather(tape, x, layer + ".mlp_norm"), weights.at(layer + ".up"));
    return project_and_scatter(tape, tape.squared_relu(up), layer + ".down");
  }

  /// A token goes to every expert whose gate is not zero. Unlike a choice of the best, that is continuous, so
  /// rounding cannot part two runs.
  Matrix& mix_experts(Tape& tape, Matrix& residual, const std::string& layer) {
    Matrix& x = tape.rms_norm(residual, weights.at(layer + ".mlp_norm"));
    Matrix& gates = tape.squared_relu(tape.linear(x, weights.at(layer + ".router")));
    std::vector<int> ids(gates.values.size());
    for (std::size_t i = 0; i < ids.size(); ++i)
      ids[i] = gates.values[i] > 0 ? static_cast<int>(i % experts) : -1;
    const auto routing = std::make_shared<tutti::Routing<tutti::Host>>(
        tutti::route(tp_, tutti::view(ids, {x.rows, experts}), experts));

    Matrix& rows = tape.matrix(routing->rows(), width);
    tutti::dispatch(tp_, *routing, x.view(), rows.view());
    // This is the first backward pass to reach the gradient of `x`, so it may overwrite it.
    tape.on_backward(
        [&, routing] { tutti::dispatch_backward(tp_, *routing, rows.gradient_view(), x.gradient_view()); });
    Matrix& up = tape.linear(rows, weights.at(layer + ".up"), routing->counts());
    Matrix& y = tape.linear(tape.squared_relu(up), weights.at(layer + ".down"), routing->counts());
    Matrix& out = tape.matrix(x.rows, width);
    tutti::combine(tp_, *routing, y.view(), gates.view(), out.view());
    tape.on_backward([&, routing] {
      tutti::combine_backward(tp_, *routing, y.view(), gates.view(), out.gradient_view(), y.gradient_view(),
                              gates.gradient_view());
    });
    return out;
  }

  double score(Tape& tape, Matrix& x, const std::vector<int>& targets, double share) {
    Matrix& logits = tape.linear(norm_and_gather(tape, x, "norm"), weights.at("embedding"));
    std::vector<float> losses(context);
    tutti::vocab_cross_entropy(tp_, logits.view(), words(), targets, losses, logits.gradient_view(),
                               {.gradient_scale = share / context});
    return std::accumulate(losses.begin(), losses.end(), 0.0) * share / context;
  }

  const Comm& tp_;
  std::vector<tutti::Slice> chunks_;                  // the layers of each
  std::map<std::pair<int, int>, Activations> saved_;  // by chunk and microbatch
};

}  // namespace train
