// Saves a tensor-parallel model, and loads it again with each weight cut along its other dimension.
//   tutti-run -n 2 checkpoint FOLDER
#include <cstdio>
#include <numeric>
#include <vector>

#include <tutti/checkpoint.hpp>
#include <tutti/tutti.hpp>

namespace {

using Context = tutti::ParallelContext<tutti::Host>;

constexpr tutti::Shape weight_shape{24, 48};

/// A linear layer whose weight is cut among the tp ranks, and a norm that all of them hold.
struct Model {
  Model(const Context& ctx, const tutti::SplitConfig& split)
      : shard{tutti::shard_of(split, weight_shape, ctx.tp().rank(), ctx.tp().size())},
        weight(tutti::element_count(shard.local_shape)),
        parameters{ctx} {
    parameters.add("linear.weight", tutti::view(weight, shard.local_shape));
    parameters.add("norm.weight", norm);
    parameters.mark_sharded("linear.weight", ctx.tp(), split, weight_shape);
  }

  tutti::ShardedInfo shard;
  std::vector<float> weight;
  std::vector<float> norm = std::vector<float>(24);
  tutti::Parameters<tutti::Host> parameters;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: checkpoint FOLDER\n", stderr);
    return 2;
  }
  const auto world = tutti::init<tutti::Host>();
  const Context ctx{world, {.tp = world.size()}};

  std::vector<float> whole(tutti::element_count(weight_shape));
  std::iota(whole.begin(), whole.end(), 0.0F);

  Model saved{ctx, {.split_dim = 0, .remainder = tutti::Remainder::uneven}};
  tutti::extract_shard(saved.shard, whole, saved.weight);
  std::iota(saved.norm.begin(), saved.norm.end(), static_cast<float>(world.rank() + 1));
  tutti::initial_sync(saved.parameters);  // every rank takes the norm of rank 0
  tutti::save_checkpoint(saved.parameters, argv[1]);

  Model loaded{ctx, {.split_dim = 1, .remainder = tutti::Remainder::pad}};
  const tutti::Checkpoint checkpoint{argv[1]};
  checkpoint.load(loaded.parameters);

  std::vector<float> expected(loaded.weight.size());
  tutti::extract_shard(loaded.shard, whole, expected);
  const bool is_right = loaded.weight == expected && loaded.norm == saved.norm;
  std::printf("rank %d loaded %zu tensors %s\n", world.rank(), checkpoint.names().size(),
              is_right ? "as they were saved" : "with wrong values");
  return is_right ? 0 : 1;
}
