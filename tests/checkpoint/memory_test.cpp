// Loading, saving and resharding in the back end's memory.
#include <chrono>
#include <thread>

#include "fixtures.hpp"

using namespace support;
using tutti::Remainder;
using tutti::Shape;
using tutti::SplitConfig;
using Floats = std::vector<float>;

TEST_CASE("shards larger than the staging buffer are saved and loaded", "[checkpoint]") {
  const Folder folder;
  on_world(2, [&](Comm& world) {
    const Shape shape{500, 1101};
    const SplitConfig columns{.split_dim = 1, .remainder = Remainder::pad};
    const SplitConfig rows{.contiguous_chunks = {100, 400}};
    const Floats by_columns = numbered_shard(tutti::shard_of(columns, shape, world.rank(), 2));
    const Floats by_rows = numbered_shard(tutti::shard_of(rows, shape, world.rank(), 2));

    const tutti::ParallelContext ctx{world, {.tp = 2}};
    tutti::Parameters parameters{ctx};
    auto weight = upload(world, by_columns);
    parameters.add("weight", weight);
    parameters.mark_sharded("weight", ctx.tp(), columns, shape);
    tutti::save_checkpoint(parameters, folder / "shards");
    tutti::save_safetensors(parameters, folder / "merged");

    for (const fs::path& path : {folder / "shards", folder / "merged"}) {
      const tutti::Checkpoint checkpoint{path};
      const auto info = tutti::shard_of(rows, checkpoint.shape("weight"), ctx.tp().rank(), ctx.tp().size());
      auto shard = tutti::allocate<double>(ctx.tp(), info.local_shape);
      checkpoint.load(ctx.tp(), "weight", rows, shard);
      CHECK(std::ranges::equal(download(world, shard), by_rows));

      Floats on_host(by_rows.size());
      checkpoint.load(ctx.tp(), "weight", rows, on_host);
      CHECK(bool{on_host == by_rows});

      tutti::copy(world, Floats(weight.size(), -1), weight);
      checkpoint.load(parameters);
      CHECK(bool{download(world, weight) == by_columns});
    }
  });
}

TEST_CASE("a load that would change a weight is refused before the back end's memory changes",
          "[checkpoint]") {
  const Folder folder;
  const fs::path file = write_file(
      folder / "f", tensors_file({{"large", "BF16", {2}, bytes_of<std::uint16_t>({0x3F80, 0x4800})},
                                  {"small", "F16", {2}, bytes_of<std::uint16_t>({0x0001, 0x0200})},
                                  {"up.weight", "F8_E4M3", {2}, "\x40\x40"},
                                  one_float("up.weight_scale_inv", 1.0F / 256)}));
  on_world(1, [&](Comm& world) {
    const tutti::Checkpoint checkpoint{file};
    auto halves = upload(world, std::vector<tutti::float16>(2, 7.0F));
    check_throws<tutti::ArgumentError>([&] { checkpoint.load(world, "large", SplitConfig{}, halves); },
                                       {"131072"});
    check_throws<tutti::ArgumentError>([&] { checkpoint.load(world, "up.weight", SplitConfig{}, halves); },
                                       {"up.weight_scale_inv"});
    CHECK(download(world, halves) == std::vector<tutti::float16>(2, 7.0F));
    auto floats = tutti::allocate<float>(world, 2);
    checkpoint.load(world, "small", SplitConfig{}, floats);
    CHECK(download(world, floats) == Floats{0x1p-24F, 0x1p-15F});
  });
}

TEST_CASE("a save refuses copies that differ, and leaves the previous checkpoint", "[checkpoint]") {
  const Folder folder;
  on_world(2, [&](Comm& world) {
    const tutti::ParallelContext ctx{world, {.dp = 2}};
    tutti::Parameters parameters{ctx};
    auto weight = upload(world, Floats{1});
    parameters.add("w", weight);
    const std::function<void()> saves[] = {[&] { tutti::save_checkpoint(parameters, folder / "shards"); },
                                           [&] { tutti::save_safetensors(parameters, folder / "merged"); }};
    for (const auto& save : saves) save();
    tutti::copy(world, Floats{10 + static_cast<float>(world.rank())}, weight);
    for (const auto& save : saves) check_throws<tutti::ArgumentError>(save, {"\"w\""});
    tutti::barrier(world);
  });
  for (const char* name : {"shards", "merged"})
    CHECK(whole_of(tutti::Checkpoint{folder / name}, "w") == Floats{1});
}

TEST_CASE("a save and a load wait for another communicator's unwaited call", "[checkpoint]") {
  const Folder folder;
  on_world(2, [&](Comm& world) {
    const Comm alone = world.split(world.rank());
    const tutti::ParallelContext ctx{alone, {}};
    tutti::Parameters parameters{ctx};
    auto weight = upload(world, Floats{1});
    parameters.add("w", weight);
    const Stream stream;
    const auto while_summing = [&](const std::function<void()>& action) {
      if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds{150});
      stream.delay();
      tutti::Work work = tutti::all_reduce(world.on(stream.get()).async(), weight);
      if (world.rank() == 0) action();
      work.synchronize();
    };
    while_summing([&] { tutti::save_safetensors(parameters, folder / "w"); });
    while_summing([&] { tutti::Checkpoint{folder / "w"}.load(parameters); });
    CHECK(download(world, weight) == Floats{world.rank() == 0 ? 2.0F : 4.0F});
  });
}

TEST_CASE("a copy that CUDA refuses on one rank fails the save on all", "[checkpoint]") {
  SKIP_UNLESS(!on_host, "only CUDA checks the range of a copy");
  const Folder folder;
  on_world(2, [&](Comm& world) {
    const tutti::ParallelContext ctx{world, {.pp = 2}};
    tutti::Parameters parameters{ctx};
    auto weight = upload(world, Floats(4));
    parameters.add(std::to_string(world.rank()), std::span{weight.data(), world.rank() == 0 ? 4U : 1U << 24});
    check_throws<tutti::BackendError>([&] { tutti::save_checkpoint(parameters, folder.path()); },
                                      {"failed on rank 1", "copy"});
    tutti::barrier(world);
  });
  CHECK(fs::is_empty(folder.path()));
}

TEST_CASE("a tensor is resharded from any split to any other", "[reshard]") {
  for (const int ranks : {1, 3}) {
    on_world(ranks, [&](Comm& comm) {
      const Shape shape{8, 2, 5};
      const SplitConfig splits[] = {{.contiguous_chunks = {6, 1, 1}, .replicate = true},
                                    {.split_dim = 1, .remainder = Remainder::uneven},
                                    {.split_dim = -1, .remainder = Remainder::pad}};
      const auto own = [&](const SplitConfig& split) {
        return tutti::shard_of(split, shape, comm.rank(), ranks);
      };
      for (const SplitConfig& from : splits) {
        const auto in = upload(comm, numbered_shard(own(from)));
        for (const SplitConfig& into : splits) {
          const Floats expected = numbered_shard(own(into));
          auto out = upload(comm, Floats(expected.size(), -1));
          tutti::reshard(comm, shape, from, in, into, out);
          CHECK(download(comm, out) == expected);
        }
      }

      const auto in = upload(comm, numbered_shard(own(splits[0])));
      const auto mirrored = tutti::shard_of(splits[2], shape, ranks - 1 - comm.rank(), ranks);
      auto out = tutti::allocate<float>(comm, mirrored.local_shape);
      auto partial = own(splits[0]);
      partial.slices_pairs.count = 2;
      check_throws<tutti::ArgumentError>([&] { tutti::reshard(comm, partial, in, mirrored, out); },
                                         {"70 of the 80"});
      check_throws<tutti::ArgumentError>(
          [&] { tutti::reshard(comm, {8, 2, 9}, splits[0], in, splits[2], out); }, {"input"});
      tutti::reshard(comm, own(splits[0]), in, mirrored, out);
      CHECK(download(comm, out) == numbered_shard(mirrored));
    });
  }
}
