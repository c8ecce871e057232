// Calls on a chosen stream, and asynchronous ones.
#include <atomic>
#include <optional>
#include <thread>

#include "support/suite.hpp"

using namespace support;

namespace {

template <class Stream>
concept CanWaitOn = requires(const tutti::Work& work, Stream stream) { work.wait(stream); };
static_assert(CanWaitOn<Backend::Stream> && CanWaitOn<std::nullptr_t>);
static_assert(!CanWaitOn<void*> && !CanWaitOn<float*> && !CanWaitOn<int> && !CanWaitOn<std::nullopt_t>);

/// Stands for the stream of a second back end in the program.
struct OtherStream {};

}  // namespace

template <>
inline constexpr std::string_view tutti::detail::stream_type_name<OtherStream> = "stream of another back end";

namespace {

/// Holds rank 1 back, so that rank 0's call cannot have finished when rank 0 goes on.
void delay_rank_1(const Comm& comm) {
  if (comm.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds{60});
}

/// Buffers for `result = all_reduce(copy of source)`, which shows a missing wait on either side of the call.
struct Pipeline {
  explicit Pipeline(const Comm& comm)
      : source{upload(comm, std::vector(1000, 3))},
        buffer{upload(comm, std::vector(1000, -1))},
        result{upload(comm, std::vector(1000, -2))} {
    tutti::all_reduce(comm, buffer,
                      tutti::max);  // NCCL's first call connects the ranks, which blocks the host
    comm.synchronize();
  }
  Array<int> source, buffer, result;
};

}  // namespace

TEST_CASE("a call on a stream runs in that stream's order") {
  on_world(GENERATE_RANKS(1, 2, 3), [](Comm& world) {
    Pipeline data{world};
    const Stream stream;
    const auto on_stream = world.on(stream.get());
    stream.delay();
    tutti::copy(on_stream, data.source, data.buffer);
    tutti::barrier(on_stream);
    tutti::all_reduce(on_stream, data.buffer);
    tutti::copy(on_stream, data.buffer, data.result);
    stream.synchronize();
    CHECK(download(world, data.result) == std::vector(1000, 3 * world.size()));
  });
}

TEST_CASE("an asynchronous call starts after the work on its stream", "[stream-order]") {
  on_world(GENERATE_RANKS(1, 2), [](Comm& world) {
    Pipeline data{world};
    const Stream stream;
    stream.delay();
    tutti::copy(world.on(stream.get()), data.source, data.buffer);
    tutti::all_reduce(world.on(stream.get()).async(), data.buffer, data.result).synchronize();
    CHECK(download(world, data.result) == std::vector(1000, 3 * world.size()));
  });
}

TEST_CASE("each way to wait for a Work orders what follows", "[stream-order]") {
  enum class Way { wait, wait_on_another_stream, destructor, assignment, polling, communicator };
  on_world(2, [](Comm& world) {
    for (const Way way : {Way::wait, Way::wait_on_another_stream, Way::destructor, Way::assignment,
                          Way::polling, Way::communicator}) {
      CAPTURE(way);
      Pipeline data{world};
      const Stream origin;
      const Stream other;
      delay_rank_1(world);
      std::optional<tutti::Work> work =
          tutti::all_reduce(world.on(origin.get()).async(), data.source, data.buffer);
      if (way == Way::wait) work->wait();
      if (way == Way::wait_on_another_stream) work->wait(other.get());
      if (way == Way::destructor) work.reset();
      if (way == Way::assignment) *work = {};
      while (way == Way::polling && !work->done()) std::this_thread::yield();
      if (way == Way::communicator) world.synchronize();

      const Stream& next =
          way == Way::wait || way == Way::destructor || way == Way::assignment ? origin : other;
      tutti::copy(world.on(next.get()), data.buffer, data.result);
      next.synchronize();
      CHECK(download(world, data.result) == std::vector(1000, 6));
    }
  });
}

TEST_CASE("a Work refuses the stream of another back end") {
  on_world(1, [](Comm& world) {
    auto values = upload(world, std::vector(4, 1));
    const tutti::Work work = tutti::all_reduce(world.async(), values);
    check_throws<tutti::ArgumentError>([&] { work.wait(OtherStream{}); },
                                       {"the stream is a stream of another back end", "in Work::wait"});
    work.wait(Backend::default_stream());
    CHECK(download(world, values) == std::vector(4, 1));
  });
}

TEST_CASE("an asynchronous call returns before its peers have come") {
  const Shared<std::atomic<bool>> returned;
  on_world(2, [&](Comm& world) {
    Pipeline data{world};
    while (world.rank() == 1 && !*returned) std::this_thread::yield();
    tutti::Work work = tutti::all_reduce(world.async(), data.source, data.result);
    if (world.rank() == 0) CHECK_FALSE(work.done());
    *returned = true;
    work.wait();
    CHECK(download(world, data.result) == std::vector(1000, 6));
    CHECK(work.done());
    CHECK(tutti::Work{}.done());
  });
}

TEST_CASE("asynchronous and ordinary calls match in the order in which they were made") {
  on_world(GENERATE_RANKS(2, 4), [](Comm& world) {
    std::vector<Array<int>> buffers;
    for (int i = 0; i < 40; ++i)
      buffers.push_back(upload(world, std::vector(static_cast<std::size_t>(1 + 500 * i), i)));
    std::vector<tutti::Work> works;
    for (int i = 0; auto& buffer : buffers) {
      if ((i++ + world.rank()) % 3 == 0) {
        tutti::all_reduce(world, buffer);
      } else {
        works.push_back(tutti::all_reduce(world.async(), buffer));
      }
    }
    for (; !works.empty(); works.pop_back()) works.back().wait();
    for (int i = 0; const auto& buffer : buffers)
      CHECK((download(world, buffer) == std::vector(buffer.size(), i++ * world.size())));
  });
}

TEST_CASE("synchronize waits for calls on a stream that is gone, and a Work may outlive its communicator") {
  on_world(2, [](Comm& world) {
    Pipeline data{world};
    {
      const Stream stream;
      stream.delay();
      tutti::all_reduce(world.on(stream.get()), data.source, data.result);
    }
    world.synchronize();
    CHECK(download(world, data.result) == std::vector(1000, 6));

    tutti::Work work = tutti::all_reduce(world.split(0).async(), data.result);
    work.synchronize();
    CHECK(download(world, data.result) == std::vector(1000, 12));
  });
}

TEST_CASE("calls that need scratch memory may be on different streams", "[stream-order]") {
  on_world(2, [](Comm& world) {
    const Stream first;
    const Stream second;
    auto early = upload(world, std::vector(2000, world.rank()));
    auto late = upload(world, std::vector(2000, 10 + world.rank()));
    // The first one blocks the host while NCCL connects, so no rank would be late for it.
    auto unused = upload(world, std::vector(2, 0));
    tutti::all_to_all(world, unused);
    world.synchronize();
    delay_rank_1(world);
    tutti::all_to_all(world.on(first.get()), early);
    tutti::all_to_all(world.on(second.get()), late);
    world.synchronize();
    CHECK(download(world, early.subview(999, 2)) == std::vector{0, 1});
    CHECK(download(world, late.subview(999, 2)) == std::vector{10, 11});
  });
}
