// Dtypes, buffers and the narrow floats.
#include <array>
#include <cmath>
#include <limits>
#include <list>
#include <span>
#include <string>
#include <vector>

#include <tutti/core/packed_shape.hpp>
#include <tutti/core/view.hpp>

#include "support/checks.hpp"

using tutti::DType;
using tutti::dtype_v;
using tutti::Memory;
using tutti::detail::memory_of;

static_assert(dtype_v<long> == DType::int64 && dtype_v<long long> == DType::int64 &&
              dtype_v<const unsigned long long> == DType::uint64);
static_assert(dtype_v<signed char> == DType::int8 && dtype_v<unsigned char> == DType::uint8 &&
              dtype_v<unsigned> == DType::uint32);
static_assert(!tutti::Reducible<bool> && !tutti::Reducible<short> && !tutti::Reducible<std::byte> &&
              !tutti::Reducible<long double>);
static_assert(tutti::Transferable<bool> && tutti::Transferable<short> &&
              tutti::Transferable<std::array<double, 3>>);
static_assert(!tutti::Transferable<int*> && !tutti::Transferable<std::span<int>> &&
              !tutti::Transferable<std::string_view> && !tutti::Transferable<std::string>);

static_assert(tutti::Buffer<int[3]> && tutti::Buffer<std::string> && !tutti::Buffer<std::list<int>> &&
              !tutti::Buffer<std::vector<bool>> && !tutti::Buffer<int*>);
static_assert(tutti::Writable<const std::span<int>> && !tutti::Writable<std::span<const int>> &&
              !tutti::Writable<const std::vector<int>>);
static_assert(memory_of<std::vector<int>>() == Memory::host &&
              memory_of<std::array<int, 2>>() == Memory::host &&
              memory_of<std::span<int>>() == Memory::unknown);
static_assert(memory_of<decltype(tutti::view(std::declval<std::vector<int>&>(), {1}))>() == Memory::host);
static_assert(tutti::bfloat16{1.5F} == 1.5F && tutti::float16{-2} * 2 == -4);

static_assert([] {
  tutti::bfloat16 value = 3;
  value += 1;
  value /= 8;
  return value == 0.5F;
}());

namespace {

/// The value of a bit pattern, from the format's definition.
double value_of(unsigned bits, int exponent_bits, int mantissa_bits) {
  const int exponent = static_cast<int>(bits >> mantissa_bits);
  const double mantissa = bits % (1U << mantissa_bits) + (exponent == 0 ? 0 : 1U << mantissa_bits);
  return std::ldexp(mantissa, std::max(exponent, 1) - ((1 << (exponent_bits - 1)) - 1) - mantissa_bits);
}

/// Every finite value converts both ways, and everything between two of them rounds to the nearer, ties to
/// even.
template <tutti::Reducible T>
void check_format(int exponent_bits, int mantissa_bits, unsigned largest, float overflow) {
  int wrong = 0;
  for (unsigned bits = 0; bits <= largest; ++bits) {
    T stored{};
    stored.bits = static_cast<decltype(T::bits)>(bits);
    const auto value = static_cast<float>(value_of(bits, exponent_bits, mantissa_bits));
    wrong += stored != value || T{value}.bits != bits || T{-value} != -value;
    if (bits == largest) break;
    const auto middle = static_cast<float>((value + value_of(bits + 1, exponent_bits, mantissa_bits)) / 2);
    wrong += T{std::nextafter(middle, 0.0F)}.bits != bits || T{middle}.bits != bits + bits % 2 ||
             T{std::nextafter(middle, INFINITY)}.bits != bits + 1;
  }
  CHECK(wrong == 0);
  CHECK(T{std::numeric_limits<float>::max()} == overflow);
  CHECK(T{-INFINITY} == -overflow);
  CHECK(T{std::numeric_limits<float>::denorm_min()} == 0);
  CHECK(std::isnan(static_cast<float>(T{NAN})));
}

}  // namespace

TEST_CASE("the narrow floats convert as their formats define") {
  check_format<tutti::bfloat16>(8, 7, 0x7F7F, INFINITY);
  check_format<tutti::float16>(5, 10, 0x7BFF, INFINITY);
  check_format<tutti::float8_e4m3>(4, 3, 0x7E, 448);
  check_format<tutti::float8_e5m2>(5, 2, 0x7B, 57'344);
}

namespace {

/// Tensor classes of 2 by 3 elements with the given strides, each in another spelling.
struct Elements {
  long steps[2];
  static float* data() { return nullptr; }
  static std::size_t size() { return 6; }
};
struct ByAxis : Elements {
  static int ndim() { return 2; }
  static long shape(int axis) { return 2 + axis; }
  [[nodiscard]] long stride(int axis) const { return steps[axis]; }
};
struct ByPointer : Elements {
  long extents[2]{2, 3};
  static std::size_t dim() { return 2; }
  [[nodiscard]] const long* shape() const { return extents; }
  [[nodiscard]] const long* strides() const { return steps; }
};
struct ByMember : Elements {
  std::vector<int> shape{2, 3};
  std::array<long, 2> strides{steps[0], steps[1]};
};
struct ByArray : Elements {
  int ndim = 2;
  long shape[4]{2, 3};
  long strides[4]{steps[0], steps[1]};
};
struct ByRows : Elements {
  static int rows() { return 2; }
  static int cols() { return 3; }
  [[nodiscard]] long stride() const { return steps[0]; }
};

struct ConstantOwner {
  float values[4];
  [[nodiscard]] const float* data() const { return values; }
  static std::size_t size() { return 4; }
};
static_assert(!tutti::detail::BorrowedBuffer<ConstantOwner> &&
              tutti::detail::BorrowedBuffer<std::span<const float>> && tutti::detail::BorrowedBuffer<ByRows>);

}  // namespace

TEMPLATE_TEST_CASE("a transposed or padded tensor is refused, however its class spells that", "", ByAxis,
                   ByPointer, ByMember, ByArray, ByRows) {
  TestType dense{{{3, 1}}};
  CHECK(tutti::view(dense).shape() == tutti::Shape{2, 3});
  for (TestType strided : {TestType{{{1, 2}}}, TestType{{{4, 1}}}}) {
    support::check_throws<tutti::ArgumentError>([&] { tutti::view(strided); }, {"strided or transposed"});
  }
}

TEST_CASE("a packed shape shows its extents, or tells them apart if they do not fit") {
  using tutti::Shape;
  using tutti::detail::PackedShape;
  for (const Shape& shape : {Shape{6, 4}, Shape{0, 1, 2}, Shape{32, 2048, 32, 128}, Shape{INT32_MAX, 3},
                             Shape{1, 2, 3, 1, 2, 3, 4, 5}}) {
    const PackedShape packed{PackedShape{shape, 1, shape.size() - 1}.word()};
    CHECK(packed.describe() == to_string(shape));
    CHECK(packed.cut() == 1);
    CHECK(packed.joined() == shape.size() - 1);
  }
  const PackedShape large{Shape{64, 64, 64, 64, 64, 32}, 0, 0};
  support::check_mentions(large.describe(), {"6 extents"});
  CHECK(large.word() != PackedShape{Shape{64, 64, 64, 64, 32, 64}, 0, 0}.word());
  CHECK((large.word() | PackedShape{Shape{INT64_MAX, 0}, 0, 0}.word()) >> 63 == 0);
  CHECK(PackedShape{Shape{24}, 0, 0}.word() == 0);
}

TEST_CASE("a view gives a buffer a shape that fits it") {
  std::vector<int> values{0, 1, 2, 3, 4, 5};
  const auto matrix = tutti::view(values, {2, values.size() / 2});
  CHECK(tutti::shape_of(matrix) == tutti::Shape{2, 3});
  CHECK(tutti::shape_of(values) == tutti::Shape{6});
  CHECK(matrix.subview(4, 2)[1] == 5);
  support::check_throws<tutti::ArgumentError>([&] { tutti::view(values, {2, 4}); },
                                              {"[2, 4] has 8", "has 6"});
  support::check_throws<tutti::ArgumentError>([&] { static_cast<void>(matrix.subview(5, 2)); },
                                              {"offset 5", "in 6"});
}
