// GPT-2, tensor-parallel on the host, with greedy decoding. generate.py turns text into tokens and back.
//   tutti-run -n 2 gpt2 FOLDER NEW_TOKENS TOKEN...
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numbers>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include <cblas.h>

#include <nlohmann/json.hpp>

#include <tutti/checkpoint.hpp>
#include <tutti/tutti.hpp>

namespace {

using Comm = tutti::Communicator<tutti::Host>;
using Clock = std::chrono::steady_clock;
using Floats = std::vector<float>;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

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
  Gpt2(const Comm& tp, const tutti::Checkpoint& checkpoint, const nlohmann::json& config)
      : tp_{tp},
        checkpoint_{checkpoint},
        prefix_{checkpoint.contains("wte.weight") ? "" : "transformer."},
        vocabulary_{checkpoint.shape(prefix_ + "wte.weight")[0]},
        width_{static_cast<int>(checkpoint.shape(prefix_ + "wte.weight")[1])},
        head_{width_ / config.value("n_head", 12)},
        epsilon_{config.value("layer_norm_epsilon", 1e-5F)} {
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
    for (int index = 0; index < config.value("n_layer", 12); ++index) {
      const std::string at = "h." + std::to_string(index) + ".";
      blocks_.push_back({norm(at + "ln_1"),
                         {shard(at + "attn.c_attn.weight", qkv), shard(at + "attn.c_attn.bias", qkv)},
                         {shard(at + "attn.c_proj.weight", heads), whole(at + "attn.c_proj.bias")},
                         norm(at + "ln_2"),
                         {shard(at + "mlp.c_fc.weight", columns), shard(at + "mlp.c_fc.bias", columns)},
                         {shard(at + "mlp.c_proj.weight", rows), whole(at + "mlp.c_proj.bias")}});
    }
  }

  /// The likeliest token after these, which continue those of the earlier calls.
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
    Floats own(static_cast<std::size_t>(own_vocabulary()));
    Floats logits(own.size() * static_cast<std::size_t>(tp_.size()));
    cblas_sgemv(CblasRowMajor, CblasNoTrans, own_vocabulary(), width_, 1, embedding_.data(), width_,
                last.data(), 1, 0, own.data(), 1);
    timed([&] { tutti::all_gather(tp_, tutti::view(own, {1, own.size()}), logits, tutti::Dim{-1}); });
    // The padding of the vocabulary is at the end.
    return static_cast<int>(std::max_element(logits.begin(), logits.begin() + vocabulary_) - logits.begin());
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
  [[nodiscard]] int own_vocabulary() const { return static_cast<int>(embedding_.size()) / width_; }

  void timed(const std::invocable auto& communicate) {
    const auto start = Clock::now();
    communicate();
    communicating_ += seconds_since(start);
  }

  /// Each rank looks up the tokens that it has, and the sum has all.
  Floats embed(std::span<const int> tokens) {
    Floats x(tokens.size() * static_cast<std::size_t>(width_));
    for (float* row = x.data(); const int token : tokens) {
      if (token < 0 || token >= vocabulary_)
        throw std::runtime_error{"there is no token " + std::to_string(token)};
      if (token / own_vocabulary() == tp_.rank())
        std::copy_n(embedding_.data() + token % own_vocabulary() * width_, width_, row);
      row += width_;
    }
    timed([&] { tutti::all_reduce(tp_, x); });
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
  std::int64_t vocabulary_;
  int width_, head_;
  float epsilon_;
  Floats embedding_, positions_;
  Affine final_norm_;
  std::vector<Block> blocks_;
  int seen_ = 0, rows_ = 0;
  double communicating_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error{"usage: gpt2 FOLDER NEW_TOKENS TOKEN..."};
  const std::filesystem::path folder = argv[1];
  const int wanted = std::stoi(argv[2]);
  std::vector<int> tokens;
  for (int index = 3; index < argc; ++index) tokens.push_back(std::stoi(argv[index]));

  const auto tp = tutti::init<tutti::Host>();
  const tutti::Checkpoint checkpoint{folder};
  const auto config = nlohmann::json::parse(std::ifstream{folder / "config.json"});
  Gpt2 model{tp, checkpoint, config};

  tutti::barrier(tp);
  const auto start = Clock::now();
  int made = 0;
  do {
    tokens = {model.next(tokens)};
    if (tp.rank() == 0) std::printf("%d\n", tokens[0]);
    std::fflush(stdout);
  } while (++made < wanted && tokens[0] != config.value("eos_token_id", nlohmann::json(50256)));
  const double seconds = seconds_since(start);
  const double communicating = tutti::all_reduce_value(tp, model.seconds_communicating(), tutti::avg);
  if (tp.rank() == 0) {
    std::printf("%d tokens on %d rank%s: %.1f tokens/s, %.1f%% of the time communicating or waiting\n", made,
                tp.size(), tp.size() == 1 ? "" : "s", made / seconds, 100 * communicating / seconds);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
