// Every reducing collective, dtype and reduction, against a plain loop.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>

#include "support/suite.hpp"

using namespace support;
using tutti::Reduction;

namespace {

constexpr Reduction all_reductions[] = {tutti::sum, tutti::prod, tutti::min, tutti::max, tutti::avg};

/// The inputs repeat after this many elements. It is a prime, so that a misplaced chunk shows.
constexpr std::size_t period = 2039;

/// Inputs whose sums and products every dtype holds exactly, in any order: at most 8 ranks change a result.
double input(Reduction op, bool is_signed, int rank, int ranks, std::size_t index) {
  if ((index + static_cast<std::size_t>(rank)) % static_cast<std::size_t>(ranks) >= 8)
    return op == tutti::prod ? 1 : 0;
  const std::size_t mixed = (index * 2654435761U >> 7) + static_cast<std::size_t>(rank) * 5;
  const double sign = is_signed && mixed / 8 % 3 == 0 ? -1 : 1;
  if (op == tutti::prod) return sign * (mixed % 4 == 0 ? 2 : 1);
  if (op == tutti::min || op == tutti::max) return sign * static_cast<double>(mixed % 8);
  return sign * static_cast<double>(mixed % 2);
}

double expected(Reduction op, bool is_signed, int ranks, std::size_t index) {
  double result = input(op, is_signed, 0, ranks, index);
  for (int rank = 1; rank < ranks; ++rank) {
    const double value = input(op, is_signed, rank, ranks, index);
    result = op == tutti::prod  ? result * value
             : op == tutti::min ? std::min(result, value)
             : op == tutti::max ? std::max(result, value)
                                : result + value;
  }
  return op == tutti::avg ? result / ranks : result;
}

/// One case: the inputs on this rank, and the check of any part of the result.
template <tutti::Reducible T>
struct Case {
  Comm& comm;
  Reduction op;
  static constexpr bool is_signed = !std::is_unsigned_v<T>;

  [[nodiscard]] Array<T> inputs(std::size_t count) const {
    std::vector<T> values(count);
    for (std::size_t i = 0; i < count && i < period; ++i)
      values[i] = static_cast<T>(input(op, is_signed, comm.rank(), comm.size(), i));
    for (std::size_t i = period; i < count; i += period)
      std::copy_n(values.begin(), std::min(period, count - i), &values[i]);
    return upload(comm, values);
  }

  void check(const char* call, tutti::View<T, Backend::memory> result, std::size_t first = 0) const {
    // An average is rounded: once on Host, and at every step by NCCL.
    const double rounding = sizeof(T) == 1 ? 0.25 : sizeof(T) == 2 ? 1.0 / 128 : 1e-6;
    const std::vector<T> values = download(comm, result);
    // If the result repeats too, its first period stands for all.
    const bool repeats = values.size() > period && std::memcmp(values.data(), &values[period],
                                                               (values.size() - period) * sizeof(T)) == 0;
    for (std::size_t i = 0, end = repeats ? period : values.size(); i < end; ++i) {
      double want = expected(op, is_signed, comm.size(), (first + i) % period);
      if (std::is_integral_v<T>) want = std::trunc(want);
      const double tolerance = op != tutti::avg || std::is_integral_v<T> ? 0
                               : on_host                                 ? std::abs(want) * rounding / 2
                                                                         : rounding * 2;
      const auto got = static_cast<double>(values[i]);
      if (std::abs(got - want) <= tolerance) continue;
      FAIL(call << " " << name_of(op) << " of " << values.size() << " " << name_of(tutti::dtype_v<T>)
                << ": element " << i << " is " << got << ", not " << want);
    }
  }

  void run(std::size_t count) const {
    const auto in = inputs(count);
    auto out = tutti::allocate<T>(comm, count);
    tutti::all_reduce(comm, in, out, op);
    check("all_reduce", tutti::view(out));

    auto buffer = inputs(count);
    tutti::all_reduce(comm, buffer, op);
    check("all_reduce in place", tutti::view(buffer));

    const int root = static_cast<int>(count % ranks_of(comm));
    auto on_root = tutti::allocate<T>(comm, comm.rank() == root ? count : 0);
    tutti::reduce(comm, in, on_root, root, op);
    check("reduce", tutti::view(on_root));

    buffer = inputs(count);
    tutti::reduce(comm, buffer, root, op);
    if (comm.rank() == root) check("reduce in place", tutti::view(buffer));

    const std::size_t part = count / ranks_of(comm);
    auto own = tutti::allocate<T>(comm, part);
    tutti::reduce_scatter(comm, in.subview(0, part * ranks_of(comm)), own, op);
    check("reduce_scatter", tutti::view(own), part * rank_of(comm));

    buffer = inputs(part * ranks_of(comm));
    tutti::reduce_scatter(comm, buffer, buffer.subview(part * rank_of(comm), part), op);
    check("reduce_scatter in place", buffer.subview(part * rank_of(comm), part), part * rank_of(comm));
  }
};

template <tutti::Reducible T>
void check_dtype(Comm& comm) {
  // A few elements, vectors with a tail, and enough for Host's two-shot algorithm.
  for (const Reduction op : all_reductions) {
    for (const std::size_t count :
         {std::size_t{3}, 331 / sizeof(T) + 64, one_pass_bytes(comm.size()) / sizeof(T) + 9})
      Case<T>{comm, op}.run(count);
  }
}

}  // namespace

TEST_CASE("every dtype and reduction equals a plain loop") {
  on_world(GENERATE_RANKS(1, 2, 3, 4, 8), [](Comm& world) {
    check_dtype<std::int8_t>(world);
    check_dtype<std::uint8_t>(world);
    check_dtype<std::int32_t>(world);
    check_dtype<std::uint32_t>(world);
    check_dtype<std::int64_t>(world);
    check_dtype<std::uint64_t>(world);
    check_dtype<tutti::float16>(world);
    check_dtype<tutti::bfloat16>(world);
    check_dtype<float>(world);
    check_dtype<double>(world);
  });
}

TEST_CASE("every reduction of 8-bit floats equals a plain loop") {
  SKIP_UNLESS(reduces_float8(), "this NCCL or this GPU cannot reduce 8-bit floats");
  on_world(GENERATE_RANKS(1, 2, 3, 4, 8), [](Comm& world) {
    check_dtype<tutti::float8_e4m3>(world);
    check_dtype<tutti::float8_e5m2>(world);
  });
}

TEST_CASE("min and max keep a float8_e5m2 infinity") {
  SKIP_UNLESS(reduces_float8(), "this NCCL or this GPU cannot reduce 8-bit floats");
  on_world(2, [](Comm& world) {
    using Bytes = std::vector<std::uint8_t>;
    const auto as_floats = [](auto& bytes, const tutti::Shape& shape) {
      return tutti::view(reinterpret_cast<tutti::float8_e5m2*>(bytes.data()), shape);
    };
    constexpr std::uint8_t one = 0x3C, infinity = 0x7C, below_all = 0xFC, nan = 0x7F, least = 0x01;
    const bool first = world.rank() == 0;
    auto in = upload(world, first ? Bytes{one, one, nan, least} : Bytes{infinity, below_all, infinity, 0});
    auto out = upload(world, Bytes(4));
    tutti::reduce(world, as_floats(in, {4}), as_floats(out, {4}), 0, tutti::min);
    CHECK(download(world, out) == (first ? Bytes{one, below_all, infinity, 0} : Bytes(4)));

    auto column = upload(world, Bytes(2));
    tutti::reduce_scatter(world, as_floats(in, {2, 2}), as_floats(column, {2, 1}), tutti::max, tutti::Dim{1});
    CHECK(download(world, column) == (first ? Bytes{infinity, infinity} : Bytes{one, least}));

    tutti::all_reduce(world, as_floats(in, {4}), tutti::max);
    CHECK(download(world, in) == Bytes{infinity, one, infinity, least});
  });
}

TEST_CASE("reductions are right on both sides of every threshold") {
  on_world(GENERATE_RANKS(1, 2, 3, 4, 8), [](Comm& world) {
    for (const std::size_t count : counts_around_thresholds(world.size(), sizeof(float)))
      Case<float>{world, tutti::sum}.run(count);
  });
}

TEST_CASE("a reduction too large for the cache is right") {
  on_world(2, [](Comm& world) {
    const std::size_t count = uncached_bytes / sizeof(double) + 3;
    const Case<double> large{world, tutti::max};
    const auto in = large.inputs(count);
    auto out = tutti::allocate<double>(world, count + 1);
    tutti::all_reduce(world, in, out.subview(1, count), tutti::max);
    large.check("all_reduce", out.subview(1, count));
  });
}

TEST_CASE("all ranks get the same bits, run after run") {
  on_world(GENERATE_RANKS(3, 8), [](Comm& world) {
    for (const std::size_t count : {100U, 100'000U}) {
      std::mt19937 random{static_cast<unsigned>(world.rank())};
      std::vector<float> values(count);
      for (float& value : values) value = std::lognormal_distribution<float>{0, 5}(random);
      const auto in = upload(world, values);
      auto out = tutti::allocate<float>(world, count);
      tutti::all_reduce(world, in, out);
      const std::vector<float> first = download(world, out);
      tutti::all_reduce(world, in, out);
      CHECK(download(world, out) == first);
      tutti::broadcast(world, out, 0);
      CHECK(download(world, out) == first);
    }
  });
}

TEST_CASE("integers wrap around, and their average truncates") {
  on_world(3, [](Comm& world) {
    auto sums = upload(world, std::vector<std::int32_t>(40, std::numeric_limits<std::int32_t>::max()));
    tutti::all_reduce(world, sums);
    CHECK(download(world, sums) == std::vector<std::int32_t>(40, 2'147'483'645));
    auto averages =
        upload(world, std::vector<std::int8_t>{100, static_cast<std::int8_t>(world.rank() == 0 ? -5 : 0)});
    tutti::all_reduce(world, averages, tutti::avg);
    CHECK(download(world, averages) == std::vector<std::int8_t>{14, -1});
  });
}

TEST_CASE("a NaN loses whoever holds it, and an average of large floats is finite") {
  on_world(4, [](Comm& world) {
    std::vector<float> values(19, static_cast<float>(world.rank() + 1));
    std::vector<float> least(19, 1);
    for (std::size_t i = rank_of(world); i < values.size(); i += 4) values[i] = NAN;
    for (std::size_t i = 0; i < least.size(); i += 4) least[i] = 2;
    auto numbers = upload(world, values);
    tutti::all_reduce(world, numbers, tutti::min);
    CHECK(download(world, numbers) == least);

    const tutti::bfloat16 large = 0x1p127F;
    auto averages = upload(world, std::vector(19, large));
    tutti::all_reduce(world, averages, tutti::avg);
    for (const float average : download(world, averages)) CHECK(average == large);
  });
}

TEST_CASE("the average of 4,097 floats on one rank changes none") {
  on_world(1, [](Comm& world) {
    const std::vector<float> values = counting(4097, 0.5F);
    const auto in = upload(world, values);
    auto out = upload(world, std::vector<float>(4097));
    tutti::all_reduce(world, in, out, tutti::avg);
    CHECK(download(world, out) == values);
  });
}

TEST_CASE("all_reduce_value combines host numbers") {
  on_world(GENERATE_RANKS(1, 2, 3, 4, 8), [](Comm& world) {
    const int ranks = world.size();
    CHECK(tutti::all_reduce_value(world, world.rank() + 1) == ranks * (ranks + 1) / 2);
    CHECK(tutti::all_reduce_value(world, (1LL << 60) + world.rank(), tutti::max) == (1LL << 60) + ranks - 1);
    CHECK(std::abs(tutti::all_reduce_value(world, 2.0 * world.rank(), tutti::avg) - (ranks - 1)) < 1e-12);
  });
}

namespace {
struct Point {
  float x, y, z;
  bool operator==(const Point&) const = default;
};
}  // namespace

template <>
struct tutti::dtype_traits<Point> {
  static constexpr DType value = DType::float32;
};

TEST_CASE("a registered element type is reduced value by value, and two names for a dtype mix") {
  on_world(2, [](Comm& world) {
    auto points = upload(world, std::vector<Point>(5001, {1, static_cast<float>(world.rank()), -2}));
    tutti::all_reduce(world, points);
    CHECK(download(world, points) == std::vector<Point>(5001, {2, 1, -4}));

    const auto in = upload(world, std::vector<long>{1L << 40});
    auto out = tutti::allocate<long long>(world, 1);
    tutti::all_reduce(world, in, out);
    CHECK(download(world, out) == std::vector{1LL << 41});
  });
}
