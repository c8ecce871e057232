#include <array>

#include "fixtures.hpp"

using namespace support;

TEST_CASE("fill, scale and convert work at any size and alignment", "[layers]") {
  on_world(1, [](Comm& world) {
    for_each_float([&]<Float T>() {
      for (const std::size_t count : {0U, 1U, 33U, 4096U, 9001U}) {
        const Doubles values = eighths(static_cast<std::int64_t>(count) + 2, 1);
        auto array = matrix<T>(world, values, count + 2);
        const auto inner = array.subview(1, count);
        Doubles want = values;
        tutti::scale(world, inner, 0.3);
        for (std::size_t index = 1; index <= count; ++index) want[index] *= 0.3;
        check_close(world, array, want, 1e-7);

        tutti::fill(world, inner, -1.5F);
        std::fill(want.begin() + 1, want.end() - 1, -1.5);
        check_close(world, array, want);
      }
    });
    auto triples = tutti::allocate<std::array<char, 3>>(world, 5000);
    tutti::fill(world, triples, {'a', 'b', 'c'});
    CHECK(download(world, triples) == std::vector(5000, std::array{'a', 'b', 'c'}));
  });
}

TEST_CASE("convert rounds to nearest and to even, and keeps infinities, NaNs and subnormal numbers",
          "[layers]") {
  struct Case {
    float value, as_bfloat16, as_float16;
  };
  const Case cases[] = {{0x1.01p0F, 1, 0x1.01p0F},
                        {0x1.03p0F, 0x1.04p0F, 0x1.03p0F},
                        {0x1.002p0F, 1, 1},
                        {0x1.0061p0F, 1, 0x1.008p0F},
                        {0x1p-24F, 0x1p-24F, 0x1p-24F},
                        {0x1p-130F, 0x1p-130F, 0},
                        {-65536, -65536, -INFINITY},
                        {INFINITY, INFINITY, INFINITY},
                        {0x1.fffffep127F, INFINITY, INFINITY},
                        {std::bit_cast<float>(0x7FFF'FFFF), NAN, NAN}};
  on_world(1, [&](Comm& world) {
    std::vector<float> values;  // a batch, and then single columns
    for (std::size_t index = 0; index < 42; ++index) values.push_back(cases[index % 10].value);
    const auto floats = upload(world, values);
    const auto check_as = [&]<Float T>(float Case::* expected) {
      auto narrow = tutti::allocate<T>(world, values.size());
      auto wide = tutti::allocate<float>(world, values.size());
      tutti::convert(world, floats, narrow);
      tutti::convert(world, narrow, wide);
      for (std::size_t index = 0; const float got : download(world, wide)) {
        const float want = cases[index++ % 10].*expected;
        CAPTURE(index, got, want);
        CHECK((got == want || (std::isnan(got) && std::isnan(want))));
      }
    };
    check_as.operator()<tutti::bfloat16>(&Case::as_bfloat16);
    check_as.operator()<tutti::float16>(&Case::as_float16);
  });
}

TEST_CASE("a kernel waits for an unwaited call on its buffers, and refuses wrong ones", "[layers]") {
  on_world(2, [](Comm& world) {
    const Stream stream;
    auto values = matrix<float>(world, Doubles(100, 1), 100);
    auto halves = blank<tutti::float16>(world, 100);
    stream.delay();
    const tutti::Work work = tutti::all_reduce(world.on(stream.get()).async(), values);
    tutti::convert(world, values, halves);
    check_close(world, halves, Doubles(100, 2));

    check_throws<tutti::ArgumentError>([&] { tutti::convert(world, values.subview(0, 99), halves); },
                                       {"convert", "99 elements", "elementwise_test.cpp"});
    check_throws<tutti::ArgumentError>(
        [&] {
          tutti::convert(world, values, tutti::view(reinterpret_cast<tutti::float16*>(values.data()), 100));
        },
        {"out overlaps in"});
    check_throws<tutti::ArgumentError>(
        [&] { tutti::fill(world, tutti::view(static_cast<int*>(nullptr), 3), 0); }, {"null"});
  });
}
