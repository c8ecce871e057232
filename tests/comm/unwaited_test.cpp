// Calls on memory that an unwaited asynchronous call is using.
#include <array>
#include <functional>
#include <thread>

#include "faults/faults.hpp"

using namespace support;

TEST_CASE("a call waits for an unwaited call that shares its memory, on any communicator", "[stream-order]") {
  on_world(2, [](Comm& world) {
    constexpr std::size_t count = 50'000;
    const Comm alone = world.split(world.rank());
    const Stream stream;
    const auto target = alone.on(stream.get());
    const auto zeros = upload(world, std::vector(count, 0));
    auto source = upload(world, std::vector(count, 3));
    auto sums = tutti::allocate<int>(world, count);
    auto seen = tutti::allocate<int>(world, 4);
    const auto tail = sums.subview(count - 4, 4);
    tutti::all_reduce(world, source, sums);  // NCCL's first call blocks the host

    const std::function<void()> uses[] = {
        [&] { tutti::all_reduce(target, tail, seen); },
        [&] { tutti::all_reduce(target.async(), tail, seen).wait(); },
        [&] { tutti::all_reduce_coalesced(target, std::array{tail}, std::array{tutti::view(seen)}); },
        [&] { tutti::copy(target, tail, seen); },
        [&] { tutti::copy(alone, download(alone, tail), seen); },
        [&] {
          tutti::extract_shard(target, tutti::shard_of({}, {8}, 1, 2), sums.subview(count - 8, 8), seen);
        },
        [&] {  // overwrites the unwaited call's input
          tutti::copy(target, zeros, source);
          tutti::copy(target, tail, seen);
        },
    };
    for (int index = 0; const auto& use : uses) {
      CAPTURE(index++);
      tutti::copy(world, zeros, sums);
      tutti::copy(world, zeros.subview(0, 4), seen);
      tutti::barrier(world);
      if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds{40});
      const tutti::Work work = tutti::all_reduce(world.async(), source, sums);
      use();
      stream.synchronize();
      work.synchronize();
      CHECK(download(world, seen) == std::vector(4, 6));
    }
  });
}

TEST_CASE("calls that only read together, or lie side by side, or queue on one communicator do not wait") {
  const faults::Gate passed;
  on_world(2, [&](Comm& world) {
    const Comm alone = world.split(world.rank());
    const Stream stream;
    const auto target = alone.on(stream.get());
    auto memory = upload(world, std::vector(20, 1));
    const auto part = [&](std::size_t index) { return memory.subview(4 * index, 4); };
    auto unused = upload(world, std::vector(4, 0));
    tutti::all_reduce(world, unused);
    tutti::broadcast(world, unused, 0);
    tutti::barrier(world);

    if (world.rank() == 1) passed.await(1);
    const tutti::Work works[] = {
        tutti::all_reduce(world.async(), part(0), part(2)), tutti::all_reduce(world.async(), part(2)),
        tutti::broadcast(world.async(), part(4), 0),  // which the root only reads
    };
    tutti::copy(target, part(0), part(1));
    tutti::all_reduce(target, part(4), part(3));
    stream.synchronize();
    passed.arrive();
    CHECK(download(world, part(2)) == std::vector(4, 4));
    world.synchronize();
  });
}

TEST_CASE("a call that reads the result of a failed unwaited call gets its error", "[faults]") {
  const faults::Gate ready;
  const faults::Gate started;
  const faults::Gate checked;
  on_world(2, [&](Comm& world) {
    const Comm tp = world.split(0);
    const Comm readers[] = {world.split(world.rank()), world.split(world.rank())};
    auto values = upload(world, std::vector(4, 1));
    tutti::all_reduce(tp, values);
    tp.synchronize();
    ready.meet(2);
    if (world.rank() == 1) {
      started.await(1);
      tp.abort("no data");
      return checked.await(1);
    }
    const tutti::Work work = tutti::all_reduce(tp.async(), values);
    started.arrive();
    check_throws<tutti::PeerError>([&] { download(readers[0], values); }, {"no data", "in copy"});
    if (on_host) {  // the program knows now, and may use the buffer again
      tutti::copy(readers[1], std::vector(4, 7), values);
      CHECK(download(readers[1], values) == std::vector(4, 7));
    }
    checked.arrive();
  });
}
