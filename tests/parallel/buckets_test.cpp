// Gradient buckets, against plain loops.
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "support/targets.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::bfloat16;
using tutti::float16;

namespace {

using Buckets = tutti::GradientBuckets<Backend>;

/// A gradient whose sums, scaled by a power of two, every float holds exactly on up to 8 ranks.
template <tutti::Reducible T>
struct Tensor {
  const Comm& comm;
  std::size_t count;
  Array<T> array = tutti::allocate<T>(comm, count);

  static double value(int rank, std::size_t index) {
    return static_cast<double>((index + 3 * static_cast<std::size_t>(rank)) % 7 + 1);
  }

  void fill() {
    std::vector<T> values(count);
    for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<T>(value(comm.rank(), i));
    tutti::copy(comm, values, array);
  }

  void check(double scale) const {
    const std::vector<T> values = download(comm, array);
    for (std::size_t i = 0; i < count; ++i) {
      double want = 0;
      for (int rank = 0; rank < comm.size(); ++rank) want += scale * value(rank, i);
      want = static_cast<double>(static_cast<T>(want));  // exact on few ranks
      if (static_cast<double>(values[i]) != want)
        FAIL("element " << i << " of " << count << " " << name_of(tutti::dtype_v<T>) << " is "
                        << static_cast<double>(values[i]) << ", not " << want);
    }
    SUCCEED();
  }
};

static_assert(!std::constructible_from<Buckets, Comm&, std::vector<Array<float>>>,
              "the gradients would be gone");
static_assert(std::constructible_from<Buckets, Comm&, std::vector<Array<float>>&>);

}  // namespace

TEST_CASE("buckets launch in their order, whatever order each rank's gradients come in", "[buckets]") {
  for (const int ranks : ranks_to_test({1, 2, 3, 4, 8})) {
    on_world(ranks, [](Comm& comm) {
      const std::vector<std::size_t> sizes{10, 0, 15, 100, 1, 20'000, 12, 12, 1, 7};
      const std::vector<std::size_t> ends{3, 4, 6, 9, 10};  // where 100 bytes are reached
      std::vector<Array<int>> gradients;
      for (const std::size_t size : sizes) gradients.push_back(unwritten(comm, size));
      tutti::GradientBuckets buckets{comm, gradients, {.bucket_bytes = 100}};
      REQUIRE(buckets.bucket_count() == ends.size());

      std::mt19937 random{static_cast<unsigned>(comm.rank())};
      for (int step = 0; step < 3; ++step) {
        std::vector<std::size_t> pending = counting(sizes.size(), std::size_t{0});
        std::shuffle(pending.begin(), pending.end(), random);
        for (std::size_t index = 0; index < sizes.size(); ++index)
          tutti::copy(comm, Ints(sizes[index], (comm.rank() + 1) * (step + static_cast<int>(index))),
                      gradients[index]);
        while (pending.size() > static_cast<std::size_t>(step)) {  // later steps leave some to finish()
          buckets.ready(pending.back());
          pending.pop_back();
          const std::size_t missing =
              pending.empty() ? sizes.size() : *std::min_element(pending.begin(), pending.end());
          CHECK(buckets.launched() ==
                static_cast<std::size_t>(std::upper_bound(ends.begin(), ends.end(), missing) - ends.begin()));
        }
        buckets.finish();
        for (std::size_t index = 0; index < sizes.size(); ++index) {
          const int total = comm.size() * (comm.size() + 1) / 2 * (step + static_cast<int>(index));
          check_holds(comm, gradients[index], Ints(sizes[index], total));
        }
      }
    });
  }
}

TEST_CASE("the scale reaches every element of every float type, on one rank too", "[buckets]") {
  for (const int ranks : ranks_to_test({1, 2, 3, 4, 8})) {
    on_world(ranks, [](Comm& comm) {
      for (const std::size_t count : {3U, 4097U, 40'001U}) {
        Tensor<float> a{comm, count};
        Tensor<bfloat16> b{comm, count};
        Tensor<float16> c{comm, count};
        Tensor<double> d{comm, count};
        tutti::GradientBuckets buckets{comm, {a.array, b.array, c.array, d.array}, {.scale = 0.25}};
        for (const double scale : {0.25, -2.0}) {
          a.fill(), b.fill(), c.fill(), d.fill();
          buckets.finish();
          a.check(scale), b.check(scale), c.check(scale), d.check(scale);
          buckets.set_scale(-2);
        }
      }
    });
  }
}

TEST_CASE("the scale comes before the sum, which then does not overflow", "[buckets]") {
  on_world(4, [](Comm& world) {
    constexpr float huge = std::numeric_limits<float>::max();
    auto head = upload(world, std::vector<float16>(40, 60'000));
    auto norm = upload(world, std::vector<float>(40, huge));
    auto embedding = upload(world, std::vector<float16>(40, 8));
    tutti::GradientBuckets buckets{world, {head, norm, embedding}, {.scale = 1.0 / world.size()}};
    for (std::size_t index = 0; index < buckets.size(); ++index) {
      // Compute gradient `index` here.
      buckets.ready(index);
    }
    buckets.finish();
    for (const float value : download(world, head)) CHECK(value == 60'000);
    for (const float value : download(world, norm)) CHECK(value >= huge * 0.9999F);
    for (const float value : download(world, norm)) CHECK(std::isfinite(value));
  });
}

TEST_CASE("Host rounds neither the scale nor a product to bfloat16", "[buckets]") {
  SKIP_UNLESS(on_host, "NCCL multiplies in the gradient's dtype");
  on_world(3, [](Comm& comm) {
    std::vector<bfloat16> values;
    for (int i = 0; i < 255; ++i) values.emplace_back(i + 1);
    auto gradient = upload(comm, values);
    Buckets{comm, {gradient}, {.scale = 1.0 / 3}}.finish();
    const auto averaged = download(comm, gradient);
    for (std::size_t i = 0; i < values.size(); ++i) CHECK(averaged[i].bits == values[i].bits);
  });
}

TEST_CASE("a bucket is reduced while later gradients are still to come, after its stream's work",
          "[buckets]") {
  on_world(2, [](Comm& comm) {
    const Stream stream;
    const Comm other = comm.split(0);
    const auto produced = upload(comm, Ints{comm.rank() + 1, 7});
    auto early = unwritten(comm, 2);
    auto late = unwritten(comm, 2);
    const auto on_stream = comm.on(stream.get());
    tutti::GradientBuckets buckets{on_stream, {early, late}, {.bucket_bytes = 1, .reduction = tutti::max}};
    tutti::all_reduce(comm, early,
                      tutti::max);  // NCCL's first call connects the ranks, which blocks the host
    comm.synchronize();
    stream.delay();
    tutti::copy(on_stream, produced, early);
    // If `ready` waited for the other rank, rank 0 would never reach the barrier.
    if (comm.rank() == 0) buckets.ready(0);
    tutti::barrier(other);
    if (comm.rank() == 1) buckets.ready(0);
    comm.synchronize();
    check_holds(comm, early, {2, 7});

    stream.delay();
    tutti::copy(on_stream, produced, late);
    Buckets moved = std::move(buckets);
    moved.finish();
    stream.synchronize();
    check_holds(comm, late, {2, 7});
  });
}

TEST_CASE("bad gradients, options and steps are refused by name", "[buckets]") {
  on_world(2, [](Comm& comm) {
    auto ints = upload(comm, counting(6, 0));
    auto halves = upload(comm, std::vector<float16>(2, 1));
    StridedTensor transposed{ints.data(), 6, {3, 2}, {1, 3}};
    const auto making = [&](const std::vector<tutti::Gradient<Backend>>& list,
                            tutti::BucketOptions options = {}) {
      return [=, &comm] { const Buckets made{comm, list, options}; };
    };
    check_throws<ArgumentError>(making({ints, halves, ints.subview(5, 1)}),
                                {"gradients 0 and 2 overlap", "buckets_test.cpp"});
    check_throws<ArgumentError>(making({halves, transposed}), {"gradient 1", "transposed"});
    check_throws<ArgumentError>(making({halves, tutti::View<int>{nullptr, 2}}), {"gradient 1", "null"});
    check_throws<ArgumentError>(making({halves, ints}, {.scale = 0.5}), {"gradient 1 is int32"});
    check_throws<ArgumentError>(making({halves}, {.reduction = tutti::avg, .scale = 2}), {"sum", "avg"});
    for (const double scale : {1e-9, 1e9, std::nan("")})
      check_throws<ArgumentError>(making({halves}, {.scale = scale}),
                                  {"out of the range of gradient 0", "float16"});

    Buckets none{comm, {}};
    none.finish();
    CHECK(none.bucket_count() == 0);

    Buckets buckets{comm, {ints, halves}};
    buckets.ready(0);
    check_throws<ArgumentError>([&] { buckets.ready(0); }, {"gradient 0 is ready already"});
    check_throws<ArgumentError>([&] { buckets.ready(2); }, {"no gradient 2 among 2"});
    check_throws<ArgumentError>([&] { buckets.set_scale(1); }, {"during a step"});
    buckets.finish();
    check_holds(comm, ints, {0, 2, 4, 6, 8, 10});
  });
}

TEST_CASE("ranks that list other gradients or scales all get a MismatchError", "[buckets]") {
  on_world(3, [](Comm& world) {
    auto floats = tutti::allocate<float>(world, 8);
    const std::size_t cut = world.rank() == 2 ? 5 : 3;
    check_throws<tutti::MismatchError>(
        [&] { const Buckets made{world, {floats.subview(0, cut), floats.subview(cut, 8 - cut)}}; },
        {"rank 0: gradient 0 is 3 float32", "rank 2: gradient 0 is 5 float32"});
  });
  on_world(3, [](Comm& world) {
    auto floats = tutti::allocate<float>(world, 8);
    check_throws<tutti::MismatchError>(
        [&] { const Buckets made{world, {floats}, {.scale = world.rank() == 2 ? 2.5 : 1.5}}; },
        {"scale 1.5", "scale 2.5"});
  });
}
