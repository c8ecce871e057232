// How many launches, allocations and waits the calls that batch or rearrange cost on the GPU.
#include <string>

#include "support/double/control.hpp"
#include "support/targets.hpp"

using namespace support;

namespace {

doubled::Counters cost_of(const std::function<void()>& action) {
  const doubled::Counters before = doubled::counters();
  action();
  const doubled::Counters after = doubled::counters();
  return {after.allocations - before.allocations, after.host_syncs - before.host_syncs,
          after.group_launches - before.group_launches, after.nccl_calls - before.nccl_calls};
}

}  // namespace

TEST_CASE("many tensors take few launches, and scratch memory is taken once", "[launches]") {
  on_world(2, [](Comm& comm) {
    constexpr std::size_t tensors = 24;
    std::vector<Array<float>> list;
    while (list.size() < tensors) list.push_back(upload(comm, std::vector<float>(8, 1)));
    CHECK(cost_of([&] { tutti::all_reduce_coalesced(comm, list); }) == doubled::Counters{0, 0, 1, tensors});

    tutti::GradientBuckets buckets{comm, list, {.bucket_bytes = 256, .scale = 0.5}};
    CHECK(cost_of([&] { buckets.finish(); }) == doubled::Counters{0, 0, 3, tensors});

    tutti::TensorDict<Backend> dict;
    for (const auto& tensor : list) dict.set_tensor(std::to_string(dict.size()), tensor);
    const doubled::Counters for_dict = cost_of([&] { tutti::broadcast_tensor_dict(comm, dict, 0); });
    CHECK(for_dict.group_launches == 3);
    CHECK(for_dict.allocations == rank_of(comm));

    auto part = tutti::allocate<float>(comm, {256, 256});
    auto whole = tutti::allocate<float>(comm, 2 * part.size());
    const auto gather_along = [&](int dim) {
      return cost_of([&] { tutti::all_gather(comm, part, whole, tutti::Dim{dim}); });
    };
    CHECK(gather_along(0) == doubled::Counters{0, 0, 1, 1});
    CHECK(gather_along(1) == doubled::Counters{1, 0, 1, 1});
    CHECK(gather_along(1) == doubled::Counters{0, 0, 1, 1});
    comm.synchronize();
  });
}

TEST_CASE("reduce_gradients takes one launch for each group, and no allocation or wait", "[launches]") {
  on_world(4, [](Comm& world) {
    const tutti::ParallelContext ctx{world, {.dp = 2, .tp = 2}};
    tutti::Parameters parameters{ctx};
    auto memory = upload(world, std::vector<float>(40, 1));
    for (std::size_t index = 0; index < 10; ++index) {
      parameters.add((index < 3 ? "norm." : "other.") + std::to_string(index), memory.subview(4 * index, 2),
                     memory.subview(4 * index + 2, 2));
    }
    parameters.mark_sequence_parallel("norm");
    tutti::initial_sync(parameters);
    CHECK(cost_of([&] { tutti::reduce_gradients(parameters); }) == doubled::Counters{0, 0, 2, 13});
    parameters.mark_sharded("other.9", ctx.dp(), {.split_dim = 0});
    tutti::reduce_gradients(parameters);
    CHECK(cost_of([&] { tutti::reduce_gradients(parameters); }) == doubled::Counters{0, 0, 3, 13});
  });
}
