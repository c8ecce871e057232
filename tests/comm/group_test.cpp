#include <optional>
#include <stdexcept>

#include "support/suite.hpp"

using namespace support;
using tutti::ArgumentError;

namespace {

int next_of(const Comm& comm) { return (comm.rank() + 1) % comm.size(); }
int previous_of(const Comm& comm) { return (comm.rank() + comm.size() - 1) % comm.size(); }

}  // namespace

TEST_CASE("a ring of sends and receives in a group completes at any size") {
  on_world(GENERATE_RANKS(1, 2, 3, 4, 8), [](Comm& world) {
    for (const std::size_t count : {0U, 1U, 9U, 40'000U, 700'001U}) {
      const auto first = upload(world, counting(count, world.rank()));
      const auto second = upload(world, counting(3, -world.rank()));
      auto got_first = tutti::allocate<int>(world, count);
      auto got_second = tutti::allocate<int>(world, 3);
      {
        tutti::Group group{world};
        tutti::send(group, first, next_of(world));
        tutti::send(group, second, next_of(world));
        tutti::recv(group, got_first, previous_of(world));
        tutti::recv(group, got_second, previous_of(world));
      }
      CHECK((download(world, got_first) == counting(count, previous_of(world))));
      CHECK(download(world, got_second) == counting(3, -previous_of(world)));
    }
  });
}

TEST_CASE("a group takes any mix of calls, dtypes and reductions") {
  on_world(GENERATE_RANKS(1, 2, 3, 4, 8), [](Comm& world) {
    const int ranks = world.size();
    std::vector<Array<int>> small;
    for (int i = 0; i < 150; ++i)
      small.push_back(upload(world, std::vector<int>(static_cast<std::size_t>(i * 7), i + world.rank())));
    auto doubles = upload(world, std::vector<double>(50'000, 0.5));
    auto spread = upload(world, std::vector{world.rank()});
    const auto own = upload(world, std::vector{world.rank()});
    auto gathered = tutti::allocate<int>(world, ranks);
    auto exchanged = upload(world, std::vector(ranks_of(world), world.rank()));
    auto received = tutti::allocate<int>(world, 1);
    {
      tutti::Group group{world};
      // Sends and receives may come anywhere among the collectives.
      if (world.rank() % 2 == 0) tutti::send(group, own, next_of(world));
      for (std::size_t i = 0; i < small.size(); ++i)
        tutti::all_reduce(group, small[i], i % 2 == 0 ? tutti::min : tutti::max);
      tutti::all_reduce(group, doubles);
      tutti::barrier(group);
      tutti::broadcast(group, spread, ranks - 1);
      tutti::recv(group, received, previous_of(world));
      tutti::all_gather(group, own, gathered);
      tutti::all_to_all(group, exchanged);
      if (world.rank() % 2 == 1) tutti::send(group, own, next_of(world));
    }
    for (int i = 0; const auto& values : small) {
      CHECK(download(world, values) == std::vector<int>(values.size(), i % 2 == 0 ? i : i + ranks - 1));
      ++i;
    }
    CHECK((download(world, doubles) == std::vector<double>(50'000, 0.5 * ranks)));
    CHECK(download(world, spread) == std::vector{ranks - 1});
    CHECK(download(world, received) == std::vector{previous_of(world)});
    CHECK(download(world, gathered) == counting(ranks_of(world), 0));
    CHECK(download(world, exchanged) == counting(ranks_of(world), 0));
  });
}

TEST_CASE("a group launches at its end or when told, and not when an exception unwinds it") {
  on_world(2, [](Comm& world) {
    auto value = upload(world, std::vector{1});
    {
      tutti::Group group{world};
      tutti::all_reduce(group, value);
      CHECK(download(world, value) == std::vector{1});
      group.launch();
      CHECK(download(world, value) == std::vector{2});
      {
        tutti::Group inner{group};
        tutti::all_reduce(inner, value);
      }
      CHECK(download(world, value) == std::vector{2});
    }
    CHECK(download(world, value) == std::vector{4});

    if (world.rank() == 0) {
      check_throws<std::logic_error>([&] {
        tutti::Group group{world};
        tutti::all_reduce(group, value);
        throw std::logic_error{"changed my mind"};
      });
    }
    tutti::all_reduce(world, value);
    CHECK(download(world, value) == std::vector{8});
  });
}

TEST_CASE("a group refuses a bad call and keeps the others") {
  on_world(2, [](Comm& world) {
    auto memory = upload(world, std::vector(12, 1));
    const auto at = [&](std::size_t offset) { return memory.subview(offset, 2); };
    {
      tutti::Group group{world};
      tutti::all_reduce(group, at(8));
      tutti::all_reduce(group, at(0), at(4));
      check_throws<ArgumentError>([&] { tutti::broadcast(group, at(10), 7); }, {"root 7"});
      check_throws<ArgumentError>([&] { tutti::send(group, at(5), 0); },
                                  {"overlaps", "all_reduce at group_test.cpp:"});
      check_throws<ArgumentError>([&] { tutti::recv(group, at(1), 0); }, {"overlaps"});
      check_throws<ArgumentError>([&] { tutti::all_reduce(group, at(7)); }, {"overlaps"});
      tutti::all_reduce(group, at(0), at(2));  // two calls may read one buffer
    }
    CHECK(download(world, memory) == std::vector{1, 1, 2, 2, 2, 2, 1, 1, 2, 2, 1, 1});

    check_throws<ArgumentError>(
        [&] {
          tutti::Group group{world};
          tutti::send(group, at(0), world.rank());
          tutti::recv(group, memory.subview(4, 3), world.rank());
        },
        {"send of 2 int32", "recv of 3 int32"});
    CHECK(tutti::all_reduce_value(world, 1) == 2);
  });
}

TEST_CASE("a group spans communicators and streams, in any order") {
  on_world(4, [](Comm& world) {
    const Comm row = world.split(world.rank() / 2);
    const Comm column = world.split(world.rank() % 2);
    const Stream stream;
    for (const bool asynchronous : {false, true}) {
      auto across = upload(world, std::vector{world.rank()});
      auto down = upload(world, std::vector{world.rank()});
      const auto sent = upload(world, counting(300'000, world.rank()));
      auto received = tutti::allocate<int>(world, sent.size());
      const auto record = [&](auto& group) {
        // The ring 0, 1, 3, 2 leaves each rank by one communicator and reaches it by the other.
        const bool along_row = world.rank() == 0 || world.rank() == 3;
        const Comm& out = along_row ? row : column;
        const Comm& in = along_row ? column : row;
        tutti::send(group.with(out), sent, 1 - out.rank());
        tutti::recv(group.with(in), received, 1 - in.rank());
        if (along_row) tutti::all_reduce(group.with(row.on(stream.get())), across);
        tutti::all_reduce(group.with(column), down);
        if (!along_row) tutti::all_reduce(group.with(row.on(stream.get())), across);
      };
      if (asynchronous) {
        tutti::Group group{world.async()};
        record(group);
        group.launch().synchronize();
      } else {
        tutti::Group group{world};
        record(group);
      }
      stream.synchronize();
      CHECK(download(world, across) == std::vector{world.rank() < 2 ? 1 : 5});
      CHECK(download(world, down) == std::vector{world.rank() % 2 == 0 ? 2 : 4});
      CHECK((download(world, received) == counting(300'000, std::vector{2, 0, 3, 1}[rank_of(world)])));
    }
  });
}
