#include "fixtures.hpp"

using namespace support;

namespace {

/// Each rank has a residual and a weight of its own, so none can take another's result.
template <Float T, Float Residual, Float Weight, tutti::OrderedTarget To>
void check_norm(const Comm& world, const To& target, std::int64_t tokens, std::int64_t hidden,
                bool in_place) {
  CAPTURE(tokens, hidden, in_place);
  const tutti::Shape shape{tokens, hidden};
  Doubles sums = eighths(tokens * hidden, 100 + world.rank());
  const Doubles gains = eighths(hidden, 200 + world.rank());
  auto partial = matrix<T>(world, eighths(tokens * hidden, world.rank()), shape);
  auto residual = matrix<Residual>(world, sums, shape);
  auto out = blank<T>(world, shape);
  tutti::all_reduce_rms_norm(target, partial, residual, matrix<Weight>(world, gains, hidden),
                             in_place ? partial : out, {.epsilon = 0.25F});

  for (int rank = 0; rank < world.size(); ++rank)
    std::ranges::transform(sums, eighths(tokens * hidden, rank), sums.begin(), std::plus{});
  for (double& sum : sums) sum = static_cast<float>(Residual{static_cast<float>(sum)});  // exact on few ranks
  Doubles normalised;
  for (auto row = sums.begin(); row != sums.end(); row += hidden) {
    const double mean = std::inner_product(row, row + hidden, row, 0.0) / static_cast<double>(hidden);
    for (std::int64_t column = 0; column < hidden; ++column)
      normalised.push_back(row[column] / std::sqrt(mean + 0.25) * at(gains, column));
  }
  check_close(world, residual, sums);
  check_close(world, in_place ? partial : out, normalised, 2e-5);
  if (!in_place) check_close(world, partial, eighths(tokens * hidden, world.rank()));
}

}  // namespace

TEST_CASE("all_reduce_rms_norm equals a plain loop", "[layers]") {
  on_world(GENERATE_RANKS(1, 2, 3, 4), [](Comm& world) {
    // No tokens, a header's payload, one round, several, and rows that are longer than a round.
    const std::pair<std::int64_t, std::int64_t> shapes[] = {{0, 8},    {1, 3},     {5, 100},
                                                            {1, 7001}, {110, 577}, {2, 40'001}};
    bool in_place = false;
    for (const auto& [tokens, hidden] : shapes) {
      for_each_float([&, tokens = tokens, hidden = hidden]<Float T>() {
        check_norm<T, T, T>(world, world, tokens, hidden, in_place = !in_place);
      });
    }
    check_norm<tutti::bfloat16, float, tutti::float16>(world, world, 70, 300, false);
  });
}

TEST_CASE("all_reduce_rms_norm rounds the residual once", "[layers]") {
  SKIP_UNLESS(on_host, "NCCL rounds the ranks' sum");
  on_world(GENERATE_RANKS(2, 3), [](Comm& world) {
    for (const std::int64_t count : {32, 64'000}) {
      const auto filled = [&](double value, std::int64_t size) {
        return matrix<tutti::bfloat16>(world, Doubles(static_cast<std::size_t>(size), value), size);
      };
      auto partial = filled(world.rank() == 0 ? 1024 : 1, count);
      auto residual = filled(-1024, count);
      tutti::all_reduce_rms_norm(world, partial, residual, filled(1, 32), partial);
      check_close(world, residual, Doubles(residual.size(), world.size() - 1));
    }
  });
}

#ifdef SUITE_ON_NCCL
TEST_CASE("all_reduce_rms_norm on a FastPath equals a plain loop", "[layers]") {
  on_world(GENERATE_RANKS(2, 3), [](Comm& world) {
    const tutti::FastPath fast{world, {.max_bytes = 64 << 10, .two_pass_bytes = 4096, .any_topology = true}};
    // Inside the kernel, one-shot and two-shot; after it, for rows that are no whole packs or too long; after
    // NCCL.
    const std::pair<std::int64_t, std::int64_t> shapes[] = {
        {1, 64}, {70, 72}, {3, 33}, {1, 16'000}, {40, 1000}};
    for (const auto& [tokens, hidden] : shapes) {
      check_norm<float, float, float>(world, fast, tokens, hidden, true);
      check_norm<tutti::bfloat16, float, tutti::float16>(world, fast, tokens, hidden, false);
    }
  });
}
#endif

TEST_CASE("all_reduce_rms_norm refuses wrong buffers, and changes nothing", "[layers]") {
  on_world(2, [](Comm& world) {
    auto partial = blank<float>(world, {2, 6}), residual = blank<float>(world, {2, 6});
    auto weight = blank<float>(world, 6), other = blank<float>(world, {3, 4});
    const auto refused = [&](Array<float>& sums, Array<float>& gains, Array<float>& out, float epsilon,
                             std::string_view words) {
      check_throws<tutti::ArgumentError>(
          [&] { tutti::all_reduce_rms_norm(world, partial, sums, gains, out, {epsilon}); },
          {"all_reduce_rms_norm", words, "rms_norm_test.cpp"});
    };
    refused(other, weight, partial, 1, "residual is [3, 4], but must be [tokens, hidden], which is [2, 6]");
    refused(residual, other, partial, 1, "partial is [2, 6], but must have rows of 12");
    refused(residual, weight, residual, 1, "out overlaps residual");
    refused(partial, weight, residual, 1, "residual overlaps partial");
    refused(residual, weight, partial, -1, "epsilon");
    check_close(world, residual, Doubles(12, 777));
  });
}

TEST_CASE("ranks that disagree about all_reduce_rms_norm get a MismatchError", "[layers][faults]") {
  check_all_throw<tutti::MismatchError>(
      2,
      [](Comm& world) {
        const std::int64_t hidden = world.rank() == 0 ? 6 : 4;
        auto partial = blank<float>(world, 12), residual = blank<float>(world, 12),
             weight = blank<float>(world, hidden);
        tutti::all_reduce_rms_norm(world, partial, residual, weight, partial);
      },
      {"[2, 6]", "[3, 4]", "all_reduce_rms_norm"});
  check_all_throw<tutti::MismatchError>(
      2,
      [](Comm& world) {
        auto partial = tutti::allocate_symmetric<float>(world, 1 << 16);
        auto residual = blank<float>(world, 1 << 16), weight = blank<float>(world, 16);
        world.rank() == 0 ? tutti::all_reduce(world, partial)
                          : tutti::all_reduce_rms_norm(world, partial, residual, weight, partial);
      },
      {"(for all_reduce_rms_norm)"});
}
