#pragma once

// What the tests of the calls that compute share. Expected values are doubles.

#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#ifdef SUITE_ON_NCCL
#include <tutti/nccl.cuh>
#endif
#include <tutti/layers.hpp>

#include "support/suite.hpp"

namespace support {

using Doubles = std::vector<double>;
using Ids = std::vector<std::int64_t>;

template <class T>
concept Float = tutti::detail::KernelFloat<T>;

/// Calls `action.operator()<T>()` for each dtype that the layers compute with.
template <std::copy_constructible Action>
void for_each_float(Action action) {
  action.template operator()<float>();
  action.template operator()<tutti::bfloat16>();
  action.template operator()<tutti::float16>();
}

/// Seeded multiples of 1/8 from -2 to 2. Every dtype holds them, and a sum of up to 8, exactly.
inline Doubles eighths(std::int64_t count, std::int64_t seed) {
  std::minstd_rand random{static_cast<unsigned>(seed) * 7919 + 1};
  Doubles values(static_cast<std::size_t>(count));
  for (double& value : values) value = static_cast<double>(random() % 33) / 8 - 2;
  return values;
}

/// A matrix in the back end's memory.
template <tutti::Reducible T, tutti::Reducible From>
Array<T> matrix(const Comm& comm, const std::vector<From>& values, const tutti::Shape& shape) {
  auto array = tutti::allocate<T>(comm, shape);
  tutti::copy(comm, std::vector<T>(values.begin(), values.end()), array);
  return array;
}

/// One in which an element that no call wrote shows.
template <Float T>
Array<T> blank(const Comm& comm, const tutti::Shape& shape) {
  return matrix<T>(comm, Doubles(tutti::element_count(shape), 777), shape);
}

/// Fails at the first element that is further from `want` than one rounding to its dtype, and `slack`.
template <Float T>
void check_close(const Comm& comm, const Array<T>& array, const Doubles& want, double slack = 0,
                 tutti::Site site = tutti::Site::current()) {
  const double rounding = std::same_as<T, float>            ? 0x1p-24
                          : std::same_as<T, tutti::float16> ? 0x1p-11
                                                            : 0x1p-8;
  const std::vector<T> got = download(comm, array);
  REQUIRE(got.size() == want.size());
  for (std::size_t index = 0; index < got.size(); ++index) {
    const double value = static_cast<float>(got[index]);
    if (value == want[index] || std::abs(value - want[index]) <= rounding * std::abs(want[index]) + slack)
      continue;
    FAIL("line " << site.line() << ": " << name_of(tutti::dtype_v<T>) << " element " << index << " is "
                 << value << ", not " << want[index]);
  }
  SUCCEED();
}

/// Every rank must get this error: from the call or, where kernels run later, from the wait after it.
template <std::derived_from<tutti::Error> Expected>
void check_all_throw(int ranks, const std::function<void(Comm&)>& call,
                     std::initializer_list<std::string_view> parts,
                     tutti::Site site = tutti::Site::current()) {
  on_world(ranks, [&](Comm& world) {
    check_throws<Expected>(
        [&] {
          call(world);
          world.synchronize();
        },
        parts, site);
  });
}

template <std::copyable T>
const T& at(const std::vector<T>& values, std::int64_t index) {
  return values.at(static_cast<std::size_t>(index));
}
template <std::copyable T>
T& at(std::vector<T>& values, std::int64_t index) {
  return values.at(static_cast<std::size_t>(index));
}

}  // namespace support
