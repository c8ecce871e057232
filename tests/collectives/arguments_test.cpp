// Wrong arguments are refused with their numbers, before anything is launched.
#include <array>
#include <span>

#include "support/suite.hpp"

using namespace support;
using tutti::ArgumentError;

namespace {

/// A user's tensor class, as many are.
struct Matrix {
  float* values;
  std::array<long, 2> extents, steps;
  [[nodiscard]] float* data() const { return values; }
  [[nodiscard]] long size() const { return extents[0] * extents[1]; }
  [[nodiscard]] const std::array<long, 2>& shape() const { return extents; }
  [[nodiscard]] const std::array<long, 2>& strides() const { return steps; }
};

/// One that shares no names with the standard's.
struct Blob {
  float* start;
  int length;
};

}  // namespace

template <>
struct tutti::buffer_traits<Blob> {
  static constexpr Memory memory = support::Backend::memory;
  static float* data(const Blob& blob) { return blob.start; }
  static int size(const Blob& blob) { return blob.length; }
};

TEST_CASE("wrong sizes, roots and overlaps throw, and take no place in the order") {
  on_world(GENERATE(1, 3), [](Comm& world) {
    const std::size_t ranks = ranks_of(world);
    const std::vector<float> values = counting(24, 1.0F);
    auto memory = upload(world, values);
    const auto at = [&](std::size_t offset, std::size_t count) { return memory.subview(offset, count); };
    const std::string needed = "must have " + std::to_string(2 * ranks);

    // One rank alone makes the mistakes, so any launch would leave the ranks out of step.
    if (world.rank() == 0) {
      check_throws<ArgumentError>([&] { tutti::all_reduce(world, at(0, 4), at(8, 5)); },
                                  {"tutti::ArgumentError", "has 4 elements", "output 5", "all_reduce",
                                   "arguments_test.cpp:", "rank 0", "\"world\""});
      check_throws<ArgumentError>([&] { tutti::reduce(world, at(0, 4), at(8, 0), 0); },
                                  {"has 4 elements", "output 0"});
      check_throws<ArgumentError>([&] { tutti::broadcast(world, at(0, 4), at(8, 3), 0); },
                                  {"has 4 elements", "output 3"});
      check_throws<ArgumentError>([&] { tutti::all_gather(world, at(0, 2), at(8, 7)); },
                                  {"output has 7", needed});
      check_throws<ArgumentError>([&] { tutti::gather(world, at(0, 2), at(8, 7), 0); },
                                  {"output has 7", needed});
      check_throws<ArgumentError>([&] { tutti::reduce_scatter(world, at(8, 7), at(0, 2)); },
                                  {"input has 7", needed});
      check_throws<ArgumentError>([&] { tutti::scatter(world, at(8, 7), at(0, 2), 0); },
                                  {"input has 7", needed});
      check_throws<ArgumentError>([&] { tutti::all_to_all(world, at(0, 3), at(8, 6)); },
                                  {"has 3 elements", "output 6"});
      if (ranks > 1)
        check_throws<ArgumentError>([&] { tutti::all_to_all(world, at(0, 4), at(8, 4)); },
                                    {"4 elements", "3 ranks"});

      for (const int wrong : {-1, world.size()}) {
        const std::string number = " " + std::to_string(wrong) + " is not a rank";
        check_throws<ArgumentError>([&] { tutti::broadcast(world, memory, wrong); }, {"root" + number});
        check_throws<ArgumentError>([&] { tutti::reduce(world, memory, wrong); }, {"root" + number});
        check_throws<ArgumentError>([&] { tutti::gather(world, at(0, 1), at(8, ranks), wrong); },
                                    {"root" + number});
        check_throws<ArgumentError>([&] { tutti::scatter(world, at(8, ranks), at(0, 1), wrong); },
                                    {"root" + number});
        check_throws<ArgumentError>([&] { tutti::send(world, memory, wrong); }, {"peer" + number});
        check_throws<ArgumentError>([&] { tutti::recv(world.async(), memory, wrong).wait(); },
                                    {"peer" + number});
      }
      check_throws<ArgumentError>([&] { tutti::send(world, memory, 0); }, {"to itself", "Group"});
      check_throws<ArgumentError>([&] { tutti::recv(world.async(), memory, 0).wait(); },
                                  {"to itself", "Group"});

      check_throws<ArgumentError>([&] { tutti::all_reduce(world, at(3, 4), at(0, 4)); },
                                  {"overlap", "element 3", "element 0"});
      check_throws<ArgumentError>([&] { tutti::all_gather(world, at(1, 2), at(0, 2 * ranks)); },
                                  {"overlap", "element 1"});
      check_throws<ArgumentError>([&] { tutti::reduce_scatter(world, at(1, 2 * ranks), at(0, 2)); },
                                  {"overlap", "element -1"});
      check_throws<ArgumentError>([&] { tutti::all_to_all(world, at(0, 6), at(1, 6)); }, {"overlap"});
      check_throws<ArgumentError>(
          [&] { tutti::all_reduce(world, std::span<float>{static_cast<float*>(nullptr), 4}); }, {"null"});
      check_throws<ArgumentError>([&] { tutti::all_reduce(world, Matrix{memory.data(), {2, 3}, {1, 2}}); },
                                  {"strided or transposed"});
      check_throws<ArgumentError>([&] { tutti::all_reduce(world, Matrix{memory.data(), {2, 3}, {4, 1}}); },
                                  {"strided or transposed"});
      check_throws<ArgumentError>([&] { tutti::copy(world, at(0, 4), at(8, 5)); },
                                  {"has 4 elements", "destination 5"});
    }
    CHECK(download(world, memory) == values);
    CHECK(tutti::all_reduce_value(world, 1) == world.size());
  });
}

TEST_CASE("spans, views and users' classes are buffers") {
  on_world(2, [](Comm& world) {
    auto memory = upload(world, std::vector<float>(6, 1));
    tutti::all_reduce(world, std::span{memory.data(), 6});
    tutti::all_reduce(world, tutti::view(memory.data(), 6));
    tutti::all_reduce(world, Matrix{memory.data(), {2, 3}, {3, 1}});
    tutti::all_reduce(world, Blob{memory.data(), 6});
    CHECK(download(world, memory) == std::vector<float>(6, 16));
  });
}
