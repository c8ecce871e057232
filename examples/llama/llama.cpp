// Llama in float32, tensor-parallel on any number of ranks up to its query heads. Compiled by nvcc it runs on
// GPUs, and by a host compiler on Host.
//   tutti-run -n 2 llama FOLDER NEW_TOKENS TOKEN...
#include <array>
#include <cmath>
#include <span>
#include <string>
#include <vector>

#ifdef __CUDACC__
#include <tutti/nccl.cuh>
#else
#include <tutti/tutti.hpp>
#endif
#include <tutti/layers.hpp>

#include "../driver.hpp"
#include "arithmetic.hpp"

namespace llama {

#ifdef __CUDACC__
using Backend = tutti::Nccl;
#else
using Backend = tutti::Host;
#endif
using Tensor = tutti::ArrayOn<float, Backend>;

Matrix matrix(tutti::Buffer auto& tensor) {
  return {tensor.data(), static_cast<int>(tensor.shape()[0]), static_cast<int>(tensor.shape()[1])};
}

tutti::Heads heads_in(const nlohmann::json& config) {
  const int query = config.at("num_attention_heads"), hidden = config.at("hidden_size");
  const auto number = [&](const char* key, int otherwise) {
    return config.contains(key) && !config[key].is_null() ? config[key].get<int>() : otherwise;
  };
  return {query, number("num_key_value_heads", query), number("head_dim", hidden / std::max(query, 1))};
}

class Llama {
 public:
  static constexpr const char* computes = R"({
    "model_type": ["llama"], "hidden_act": ["silu", "swish"], "attention_bias": [false], "mlp_bias": [false],
    "quantization_config": [null], "sliding_window": [null], "rope_interleaved": [false],
    "rope_scaling": [null, {"rope_type": "default"}], "partial_rotary_factor": [1],
    "rope_parameters/rope_type": ["default"], "rope_parameters/type": ["default"],
    "rope_parameters/partial_rotary_factor": [1]})";

  Llama(const tutti::Communicator<Backend>& tp, const driver::Job& job)
      : tp_{tp},
        heads_{tutti::shard_heads(heads_in(job.config), tp.rank(), tp.size())},
        words_{tutti::shard_vocabulary(job.config.at("vocab_size"), tp.rank(), tp.size())},
        hidden_{job.config.at("hidden_size")},
        norm_{job.config.value("rms_norm_eps", 1e-6F)},
        theta_{job.config.value("/rope_parameters/rope_theta"_json_pointer,
                                job.config.value("rope_theta", 1e4F))} {
    const auto load = [&](const std::vector<tutti::FusedPart>& parts) {
      Tensor tensor = tutti::allocate<float>(tp, tutti::fused_shape(parts));
      job.checkpoint.load_fused(tp, parts, tensor);
      return tensor;
    };
    const auto cut = [&](const tutti::Shape& shape, int dim, tutti::Remainder remainder) {
      return tutti::shard_of({.split_dim = dim, .remainder = remainder}, shape, tp.rank(), tp.size());
    };
    const auto [query, key_value, dim] = heads_.all;
    const int inner = job.config.at("intermediate_size");
    const auto q = heads_.query_shard({query * dim, hidden_});
    const auto kv = heads_.key_value_shard({key_value * dim, hidden_});
    const auto o = heads_.query_shard({hidden_, query * dim}, tutti::Dim{1});
    const auto up = cut({inner, hidden_}, 0, tutti::Remainder::uneven);
    const auto down = cut({hidden_, inner}, 1, tutti::Remainder::uneven);
    const auto table = cut({job.config.at("vocab_size").get<int>(), hidden_}, 0, tutti::Remainder::pad);
    const auto whole = tutti::shard_of({}, {hidden_}, 0, 1);

    embedding_ = load({{"model.embed_tokens.weight", table}});
    if (!job.config.value("tie_word_embeddings", false)) head_ = load({{"lm_head.weight", table}});
    final_norm_ = load({{"model.norm.weight", whole}});
    for (int index = 0; index < job.config.at("num_hidden_layers").get<int>(); ++index) {
      const auto name = [&](const char* part) {
        return "model.layers." + std::to_string(index) + "." + part + ".weight";
      };
      layers_.push_back(
          {.attention_norm = load({{name("input_layernorm"), whole}}),
           .qkv = load({{name("self_attn.q_proj"), q},
                        {name("self_attn.k_proj"), kv},
                        {name("self_attn.v_proj"), kv}}),
           .out = load({{name("self_attn.o_proj"), o}}),
           .mlp_norm = load({{name("post_attention_layernorm"), whole}}),
           .gate_up = load({{name("mlp.gate_proj"), up}, {name("mlp.up_proj"), up}}),
           .down = load({{name("mlp.down_proj"), down}}),
           .cache = tutti::allocate<float>(tp, {job.positions, q.local_shape[0] + 2 * kv.local_shape[0]})});
    }
  }

  int next(std::span<const int> tokens) {
    const auto rows = static_cast<int>(tokens.size());
    auto ids = pool().get<int>("ids", {rows}), best = pool().get<int>("best", {1});
    auto residual = pool().get<float>("residual", {rows, hidden_});
    auto x =
        pool().get<float>("x", {rows, hidden_});  // a block's input, and then this rank's term of its output
    tutti::copy(tp_, tokens, ids);
    tutti::vocab_embedding(tp_, embedding_, words_, ids, residual);
    tutti::fill(tp_, x, 0);
    for (Layer& layer : layers_) {
      tutti::all_reduce_rms_norm(tp_, x, residual, layer.attention_norm, x, norm_);
      attend(layer, matrix(x));
      tutti::all_reduce_rms_norm(tp_, x, residual, layer.mlp_norm, x, norm_);
      feed_forward(layer, matrix(x));
    }
    tutti::all_reduce_rms_norm(tp_, x, residual, final_norm_, x, norm_);
    seen_ += rows;

    const Matrix head = matrix(head_.empty() ? embedding_ : head_);
    auto logits = pool().get<float>("logits", {1, head.rows});
    multiply(matrix(x).rows_at(rows - 1, 1), head, Use::transposed, matrix(logits));
    tutti::vocab_argmax(tp_, logits, words_, best);
    std::array<int, 1> token{};
    tutti::copy(tp_, best, token);
    return token[0];
  }

 private:
  struct Layer {
    Tensor attention_norm, qkv, out, mlp_norm, gate_up, down;
    Tensor cache;  // for each position, the queries, keys and values of this rank's heads
  };

  static tutti::MemoryBuffer<Backend>& pool() { return tutti::MemoryBuffer<Backend>::instance(); }

  static Matrix scratch(const char* name, int rows, int columns) {
    return {pool().get<float>(name, {rows, columns}).data(), rows, columns};
  }

  void attend(Layer& layer, Matrix x) const {
    const Matrix cache = matrix(layer.cache).rows_at(0, seen_ + x.rows), fresh = cache.rows_at(seen_, x.rows);
    const int dim = static_cast<int>(heads_.all.dim), query_width = matrix(layer.out).columns;
    const int key_width = (cache.columns - query_width) / 2;
    multiply(x, matrix(layer.qkv), Use::transposed, fresh);
    rotate(fresh.columns_at(0, query_width + key_width), dim, seen_, theta_);

    const Matrix scores = scratch("scores", x.rows, cache.rows),
                 mixed = scratch("mixed", x.rows, query_width);
    for (int query = 0; query < query_width; query += dim) {
      const int key = query_width + static_cast<int>(heads_.key_value_of(query / dim)) * dim;
      multiply(fresh.columns_at(query, dim), cache.columns_at(key, dim), Use::transposed, scores);
      causal_softmax(scores, 1 / std::sqrt(static_cast<float>(dim)));
      multiply(scores, cache.columns_at(key + key_width, dim), Use::as_is, mixed.columns_at(query, dim));
    }
    multiply(mixed, matrix(layer.out), Use::transposed, x);
  }

  static void feed_forward(Layer& layer, Matrix x) {
    const int inner = matrix(layer.down).columns;
    const Matrix both = scratch("gate_up", x.rows, 2 * inner), gate = both.columns_at(0, inner);
    multiply(x, matrix(layer.gate_up), Use::transposed, both);
    swiglu(gate, both.columns_at(inner, inner));
    multiply(gate, matrix(layer.down), Use::transposed, x);
  }

  const tutti::Communicator<Backend>& tp_;
  tutti::HeadShard heads_;
  tutti::Slice words_;
  int hidden_;
  tutti::RmsNormOptions norm_;
  float theta_;
  Tensor embedding_, head_, final_norm_;  // with tied embeddings there is no head
  std::vector<Layer> layers_;
  int seen_ = 0;
};

}  // namespace llama

int main(int argc, char** argv) { return driver::generate<llama::Backend, llama::Llama>(argc, argv); }
