// Every mapping's forward and backward against a plain loop.
#include <cstdlib>
#include <string>

#include "support/suite.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::Dim;
using tutti::Shape;
using tutti::Step;

namespace {

constexpr Shape input_shape{6, 12, 6};

std::vector<float> input_of(int rank) {
  return counting(element_count(input_shape), 1000.0F * static_cast<float>(rank + 1));
}

struct Expected {
  Shape shape;
  std::vector<float> values;
};

Expected expected(Step step, int dim, int rank, int ranks) {
  const int axis = (dim + 3) % 3;
  const bool joins = step == Step::all_gather;
  const bool cuts = step == Step::split || step == Step::reduce_scatter;
  const bool adds = step == Step::all_reduce || step == Step::reduce_scatter;
  Shape shape = input_shape;
  shape[axis] = joins ? shape[axis] * ranks : cuts ? shape[axis] / ranks : shape[axis];
  std::vector<float> values(element_count(shape));
  for (std::int64_t flat = 0; float& value : values) {
    std::int64_t at[] = {flat / shape[2] / shape[1], flat / shape[2] % shape[1], flat % shape[2]};
    const std::int64_t source = joins ? at[axis] / input_shape[axis] : rank;
    at[axis] = cuts ? at[axis] + rank * shape[axis] : at[axis] % input_shape[axis];
    for (std::int64_t other = 0; other < ranks; ++other) {
      if (adds || other == source)
        value += static_cast<float>(1000 * (other + 1) + (at[0] * 12 + at[1]) * 6 + at[2]);
    }
    ++flat;
  }
  return {shape, values};
}

void check_result(const Comm& comm, const Array<float>& result, Step step, Dim dim) {
  INFO("step " << static_cast<int>(step) << " along " << dim.index << " on " << comm.size() << " ranks");
  const Expected want = expected(step, dim.index, comm.rank(), comm.size());
  CHECK(to_string(result.shape()) == to_string(want.shape));
  CHECK(download(comm, result) == want.values);
}

template <Step forward, Step backward>
void check_mapping(const Comm& comm, tutti::Mapping<forward, backward> mapping) {
  const auto values = upload(comm, input_of(comm.rank()));
  const auto in = view(values, input_shape);
  for (const Dim dim : {Dim{0}, Dim{1}, Dim{-1}}) {
    check_result(comm, mapping.along(dim).forward(comm, in), forward, dim);
    check_result(comm, mapping.along(dim).backward(comm, in), backward, dim);
    check_result(comm, mapping.along(dim).forward(comm.async(), in).get(), forward, dim);
    check_result(comm, mapping.along(dim).backward(comm.async(), in).get(), backward, dim);
  }
}

template <Step forward, Step backward>
constexpr bool is(tutti::Mapping<forward, backward> mapping, Step first, Step second, int dim) {
  return forward == first && backward == second && mapping.dim.index == dim;
}

}  // namespace

static_assert(is(tutti::copy_to_ranks, Step::identity, Step::all_reduce, 0));
static_assert(is(tutti::reduce_from_ranks, Step::all_reduce, Step::identity, 0));
static_assert(is(tutti::gather_from_ranks, Step::all_gather, Step::split, -1));
static_assert(is(tutti::split_to_ranks, Step::split, Step::all_gather, -1));
static_assert(is(tutti::gather_from_sequence, Step::all_gather, Step::reduce_scatter, 0));
static_assert(is(tutti::reduce_to_sequence, Step::reduce_scatter, Step::all_gather, 0));
static_assert(is(tutti::gather_from_ranks.reversed(), Step::split, Step::all_gather, -1));

static_assert(split_axis(tutti::Linear::column) == 0 && split_axis(tutti::Linear::row) == 1);
static_assert(split_axis(tutti::Linear::column, tutti::WeightLayout::in_out) == 1);
static_assert(split_axis(tutti::Linear::row, tutti::WeightLayout::in_out) == 0);

TEST_CASE("mappings go forward and backward, in order and overlapped", "[parallel]") {
  on_world(GENERATE(1, 2, 3), [](Comm& world) {
    check_mapping(world, tutti::copy_to_ranks);
    check_mapping(world, tutti::reduce_from_ranks);
    check_mapping(world, tutti::gather_from_ranks);
    check_mapping(world, tutti::split_to_ranks);
    check_mapping(world, tutti::gather_from_sequence);
    check_mapping(world, tutti::reduce_to_sequence);
  });
}

TEST_CASE("identity and all-reduce work in place", "[parallel]") {
  on_world(2, [](Comm& tp) {
    auto gradient = upload(tp, std::vector{1.0F + static_cast<float>(tp.rank())});
    tutti::copy_to_ranks.forward(tp, gradient, gradient);
    tutti::Work work = tutti::copy_to_ranks.backward(tp.async(), gradient, gradient);
    work.wait();
    CHECK(download(tp, gradient) == std::vector{3.0F});
  });
}

TEST_CASE("a local step needs no other rank, and its Work follows it", "[parallel]") {
  on_world(2, [](Comm& world) {
    if (world.rank() == 1) {
      const Stream stream;
      const auto in = upload(world, std::vector{1.0F, 2.0F, 3.0F, 4.0F});
      auto out = upload(world, std::vector{0.0F, 0.0F});
      stream.delay();
      tutti::split_to_ranks.forward(world.on(stream.get()).async(), view(in, {2, 2}), out).synchronize();
      CHECK(download(world, out) == std::vector{2.0F, 4.0F});
    }
    barrier(world);
  });
}

TEST_CASE("a mapping refuses shapes that do not fit, and writes nothing", "[parallel]") {
  on_world(2, [](Comm& world) {
    const auto values = upload(world, counting(6, 1.0F));
    const auto in = view(values, {2, 3});
    auto out = upload(world, std::vector(3, -1.0F));
    check_throws<ArgumentError>([&] { tutti::split_to_ranks.forward(world, in, out); },
                                {"dimension -1", "[2, 3]", "2 ranks", "mappings_test.cpp"});
    check_throws<ArgumentError>([&] { tutti::split_to_ranks.along(Dim{2}).forward(world, in, out); },
                                {"no dimension 2"});
    check_throws<ArgumentError>([&] { tutti::copy_to_ranks.forward(world, in, out); },
                                {"6 elements", "output 3"});
    check_throws<ArgumentError>([&] { tutti::gather_from_sequence.forward(world, in, out); }, {"[4, 3]"});
    CHECK(download(world, out) == std::vector(3, -1.0F));
  });
}

TEST_CASE("CUDA_DEVICE_MAX_CONNECTIONS is advised once, or required", "[parallel]") {
  tutti::on_ranks(1, [] {
    ::unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
    bool passed = true;
    const auto advise = [&] { passed = tutti::advise_max_connections(); };
    check_mentions(stderr_of(advise), {"CUDA_DEVICE_MAX_CONNECTIONS is not set"});
    CHECK(stderr_of(advise).empty());
    CHECK(!passed);
    for (const char* value : {"8", "10", ""}) {
      ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", value, 1);
      check_throws<ArgumentError>([] { tutti::require_max_connections(); },
                                  {std::string{"\""} + value + '"'});
    }
    ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    tutti::require_max_connections();
    ::unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
    tutti::require_max_connections();
    CHECK(tutti::advise_max_connections());
  });
}
