// GPT-2, tensor-parallel on the host, with greedy decoding.
//   tutti-run -n 2 gpt2 FOLDER NEW_TOKENS TOKEN...
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include <cblas.h>

#include <tutti/layers.hpp>
#include <tutti/tutti.hpp>

#include "../driver.hpp"

namespace {

using Comm = tutti::Communicator<tutti::Host>;
using Floats = std::vector<float>;

/// Adds `x` times the `in` by `out` matrix `weight` to each of `y`'s rows.
void multiply_add(const Floats& x, const Floats& weight, Floats& y, int rows) {
  const int in = static_cast<int>(x.size()) / rows;
  const int out = static_cast<int>(y.size()) / rows;
  if (rows == 1) {
    cblas_sgemv(CblasRowMajor, CblasTrans, in, out, 1, weight.data(), out, x.data(), 1, 1, y.data(), 1);
  } else {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, rows, out, in, 1, x.data(), in, weight.data(), out,
                1, y.data(), out);
  }
}

struct Affine {
  Floats weight, bias;
};

struct Block {
  Affine attention_norm, qkv, attention_out, mlp_norm, up, down;
  Floats cache{};  // for each position so far, the queries, keys and values of this rank's heads
};

class Gpt2 {
 public:
  static constexpr const char* computes = R"({
    "model_type": ["gpt2"], "activation_function": ["gelu_new"], "tie_word_embeddings": [true],
    "scale_attn_weights": [true], "scale_attn_by_inverse_layer_idx": [false]})";

  Gpt2(const Comm& tp, const driver::Job& job)
      : tp_{tp},
        checkpoint_{job.checkpoint},
        prefix_{checkpoint_.contains("wte.weight") ? "" : "transformer."},
        words_{tutti::shard_vocabulary(checkpoint_.shape(prefix_ + "wte.weight")[0], tp.rank(), tp.size())},
        width_{static_cast<int>(checkpoint_.shape(prefix_ + "wte.weight")[1])},
        head_{width_ / job.config.value("n_head", 12)},
        epsilon_{job.config.value("layer_norm_epsilon", 1e-5F)} {
    using tutti::Remainder;
    // GPT-2 stores its matrices as [in, out]. A head stays on one rank.
    const tutti::SplitConfig qkv{.split_dim = -1,
                                 .contiguous_chunks = {width_, width_, width_},
                                 .granule = head_,
                                 .remainder = Remainder::uneven};
    const tutti::SplitConfig heads{.split_dim = 0, .granule = head_, .remainder = Remainder::uneven};
    const tutti::SplitConfig columns{.split_dim = -1, .remainder = Remainder::uneven};
    const tutti::SplitConfig rows{.split_dim = 0, .remainder = Remainder::uneven};

    embedding_ = shard("wte.weight", {.split_dim = 0, .remainder = Remainder::pad});
    positions_ = whole("wpe.weight");
    final_norm_ = norm("ln_f");
    for (int index = 0; index < job.config.value("n_layer", 12); ++index) {
      const std::string at = "h." + std::to_string(index) + ".";
      blocks_.push_back({norm(at + "ln_1"),
                         {shard(at + "attn.c_attn.weight", qkv), shard(at + "attn.c_attn.bias", qkv)},
                         {shard(at + "attn.c_proj.weight", heads), whole(at + "attn.c_proj.bias")},
                         norm(at + "ln_2"),
                         {shard(at + "mlp.c_fc.weight", columns), shard(at + "mlp.c_fc.bias", columns)},
                         {shard(at + "mlp.c_proj.weight", rows), whole(at + "mlp.c_proj.bias")}});
    }
  }

  int next(std::span<const int> tokens) {
    rows_ = static_cast<int>(tokens.size());
    Floats x = embed(tokens);
    for (Block& block : blocks_) {
      add_row_parallel(attend(column_parallel(normalised(x, block.attention_norm), block.qkv), block.cache),
                       block.attention_out, x);
      Floats hidden = column_parallel(normalised(x, block.mlp_norm), block.up);
      constexpr float scale = std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
      for (float& value : hidden) value /= 1 + std::exp(-2 * scale * value * (1 + 0.044715F * value * value));
      add_row_parallel(hidden, block.down, x);
    }
    seen_ += rows_;

    const Floats last = normalised({x.end() - width_, x.end()}, final_norm_);
    Floats logits(embedding_.size() / last.size());
    cblas_sgemv(CblasRowMajor, CblasNoTrans, static_cast<int>(logits.size()), width_, 1, embedding_.data(),
                width_, last.data(), 1, 0, logits.data(), 1);
    std::array<int, 1> token{};
    timed([&] { tutti::vocab_argmax(tp_, logits, words_, token); });
    return token[0];
  }

  [[nodiscard]] double seconds_communicating() const { return communicating_; }

 private:
  [[nodiscard]] Floats shard(const std::string& name, const tutti::SplitConfig& split) const {
    const auto info = tutti::shard_of(split, checkpoint_.shape(prefix_ + name), tp_.rank(), tp_.size());
    Floats values(tutti::element_count(info.local_shape));
    checkpoint_.load(tp_, prefix_ + name, split, values);
    return values;
  }

  [[nodiscard]] Floats whole(const std::string& name) const {
    Floats values(tutti::element_count(checkpoint_.shape(prefix_ + name)));
    checkpoint_.load(prefix_ + name, values);
    return values;
  }

  [[nodiscard]] Affine norm(const std::string& name) const {
    return {whole(name + ".weight"), whole(name + ".bias")};
  }

  void timed(const std::invocable auto& communicate) {
    const auto start = driver::Clock::now();
    communicate();
    communicating_ += driver::seconds_since(start);
  }

  Floats embed(std::span<const int> tokens) {
    Floats x(tokens.size() * static_cast<std::size_t>(width_));
    timed([&] { tutti::vocab_embedding(tp_, embedding_, words_, tokens, tutti::view(x, {rows_, width_})); });
    if (seen_ + rows_ > std::ssize(positions_) / width_)
      throw std::runtime_error{"the model has no more positions"};
    cblas_saxpy(rows_ * width_, 1, positions_.data() + seen_ * width_, 1, x.data(), 1);
    return x;
  }

  [[nodiscard]] Floats normalised(Floats x, const Affine& norm) const {
    for (auto row = x.begin(); row != x.end(); row += width_) {
      const std::span values{row, row + width_};
      const auto mean = static_cast<float>(std::accumulate(row, row + width_, 0.0) / width_);
      for (float& value : values) value -= mean;
      const float variance =
          cblas_sdot(width_, values.data(), 1, values.data(), 1) / static_cast<float>(width_);
      const float scale = 1 / std::sqrt(variance + epsilon_);
      for (std::size_t i = 0; i < values.size(); ++i)
        values[i] = values[i] * scale * norm.weight[i] + norm.bias[i];
    }
    return x;
  }

  [[nodiscard]] Floats column_parallel(const Floats& x, const Affine& layer) const {
    Floats y;
    for (int row = 0; row < rows_; ++row) y.insert(y.end(), layer.bias.begin(), layer.bias.end());
    multiply_add(x, layer.weight, y, rows_);
    return y;
  }

  void add_row_parallel(const Floats& x, const Affine& layer, Floats& residual) {
    Floats y(residual.size());
    multiply_add(x, layer.weight, y, rows_);
    timed([&] { tutti::all_reduce(tp_, y); });
    for (std::size_t i = 0; i < y.size(); ++i) residual[i] += y[i] + layer.bias[i % layer.bias.size()];
  }

  [[nodiscard]] Floats attend(const Floats& qkv, Floats& cache) const {
    cache.insert(cache.end(), qkv.begin(), qkv.end());
    Floats mixed(qkv.size() / 3);
    const int own = static_cast<int>(mixed.size()) / rows_;
    for (int row = 0; row < rows_; ++row) {
      const int count = seen_ + row + 1;
      Floats scores(static_cast<std::size_t>(count));
      for (int head = 0; head < own; head += head_) {
        const float* query = qkv.data() + row * 3 * own + head;
        const float* keys = cache.data() + own + head;
        cblas_sgemv(CblasRowMajor, CblasNoTrans, count, head_, 1 / std::sqrt(static_cast<float>(head_)), keys,
                    3 * own, query, 1, 0, scores.data(), 1);
        const float highest = std::ranges::max(scores);
        float total = 0;
        for (float& score : scores) total += score = std::exp(score - highest);
        cblas_sgemv(CblasRowMajor, CblasTrans, count, head_, 1 / total, keys + own, 3 * own, scores.data(), 1,
                    0, mixed.data() + row * own + head, 1);
      }
    }
    return mixed;
  }

  const Comm& tp_;
  const tutti::Checkpoint& checkpoint_;
  std::string prefix_;
  tutti::Slice words_;
  int width_, head_;
  float epsilon_;
  Floats embedding_, positions_;
  Affine final_norm_;
  std::vector<Block> blocks_;
  int seen_ = 0, rows_ = 0;
  double communicating_ = 0;
};

}  // namespace

int main(int argc, char** argv) { return driver::generate<tutti::Host, Gpt2>(argc, argv); }
