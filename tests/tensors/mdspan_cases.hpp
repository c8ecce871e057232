#pragma once

// What an mdspan must do, on two ranks of any back end: the standard's where there is one, and else CUDA's.
// It needs no Catch2, which is not built for libc++.

#include <array>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>
#include <version>

#ifdef __cpp_lib_mdspan
#include <mdspan>
#else
#include <cuda/std/array>
#include <cuda/std/mdspan>
#endif

#include <tutti/library.hpp>

namespace tensors {

#ifdef __cpp_lib_mdspan
namespace md = std;
#else
namespace md = cuda::std;
#endif

using Floats = std::vector<float>;

inline void expect(bool holds, tutti::Site site = tutti::Site::current()) {
  if (!holds)
    throw std::logic_error{site.file_name() + (":" + std::to_string(site.line())) + " does not hold"};
}

template <tutti::Backend B, tutti::Buffer T>
Floats values_of(const tutti::Communicator<B>& comm, const T& buffer) {
  Floats values(buffer.size());
  tutti::copy(comm, buffer, values);
  return values;
}

inline bool throws_for_strides(const std::function<void()>& action) {
  try {
    action();
  } catch (const tutti::ArgumentError& error) {
    return std::string{error.what()}.find("strided or transposed") != std::string::npos;
  }
  return false;
}

template <tutti::Backend B, tutti::Buffer T>
bool is_refused(const tutti::Communicator<B>& comm, const T& buffer) {
  return throws_for_strides([&] { tutti::all_reduce(comm, buffer); });
}

/// It has a pointer and gives references, but to every other element.
struct EveryOther {
  using offset_policy = EveryOther;
  using element_type = float;
  using reference = float&;
  using data_handle_type = float*;
  static constexpr float& access(float* data, std::size_t index) { return data[2 * index]; }
  static constexpr float* offset(float* data, std::size_t index) { return data + 2 * index; }
};

using Extents = md::dextents<int, 2>;
using Matrix = md::mdspan<float, Extents>;

static_assert(tutti::Writable<const Matrix> && tutti::detail::BorrowedBuffer<Matrix> &&
              !tutti::Transferable<Matrix>);
static_assert(tutti::Buffer<md::mdspan<const float, Extents>> &&
              !tutti::Writable<md::mdspan<const float, Extents>>);
static_assert(!tutti::Buffer<md::mdspan<float, Extents, md::layout_right, EveryOther>>);

template <tutti::Backend B>
void check_mdspan(const tutti::Communicator<B>& world) {
  auto part = tutti::allocate<float>(world, 6);
  auto whole = tutti::allocate<float>(world, 12);
  tutti::copy(world, world.rank() == 0 ? Floats{0, 1, 2, 3, 4, 5} : Floats{10, 11, 12, 13, 14, 15}, part);

  const md::mdspan logits{part.data(), 2, 3};
  const md::mdspan all_logits{whole.data(), 2, 6};
  tutti::all_gather(world, logits, all_logits, tutti::Dim{1});
  expect(values_of(world, whole) == Floats{0, 1, 2, 10, 11, 12, 3, 4, 5, 13, 14, 15});

  const auto summed = tutti::reduce_scatter(
      world, md::mdspan<const float, md::extents<short, 2, 6>>{whole.data()}, tutti::Dim{0});
  expect(summed.shape() == tutti::Shape{1, 6});
  expect(values_of(world, summed) ==
         (world.rank() == 0 ? Floats{0, 2, 4, 20, 22, 24} : Floats{6, 8, 10, 26, 28, 30}));

  using Columns = md::mdspan<float, Extents, md::layout_left>;
  const auto strided = [&](float* data, Extents extents, int rows, int columns) {
    return md::mdspan<float, Extents, md::layout_stride>{data, {extents, md::array<int, 2>{rows, columns}}};
  };
  expect(is_refused(world, Columns{part.data(), 2, 3}));
  expect(is_refused(world, strided(whole.data(), Extents{2, 3}, 6, 1)));
  expect(is_refused(world, strided(whole.data(), Extents{2, 3}, 1, 2)));
  expect(is_refused(world, strided(whole.data(), Extents{1, 3}, 6, 2)));
  const int counts[] = {6, 6, 6};
  const md::mdspan<const int, Extents, md::layout_stride> column{counts,
                                                                 {Extents{2, 1}, md::array<int, 2>{2, 1}}};
  expect(throws_for_strides([&] { tutti::all_gather_v(world, part, whole, column); }));

  const md::mdspan<float, md::extents<int>> scalar{whole.data() + 11};
  expect(tutti::shape_of(scalar).empty());
  {
    tutti::Group group{world};
    tutti::all_reduce(group, strided(whole.data(), Extents{2, 3}, 3, 1));
    tutti::all_reduce(group, strided(whole.data() + 6, Extents{1, 2}, 99, 1));
    tutti::all_reduce(group, Columns{whole.data() + 8, 1, 3});
    tutti::all_reduce(group, scalar);
    tutti::all_reduce(group, Columns{nullptr, 0, 3});
  }
  expect(values_of(world, whole) == Floats{0, 2, 4, 20, 22, 24, 6, 8, 10, 26, 28, 30});

  md::array<float, 6> on_host{};
  static_assert(tutti::detail::memory_of<decltype(on_host)>() == tutti::Memory::host &&
                !tutti::detail::BorrowedBuffer<decltype(on_host)>);
  tutti::copy(world, tutti::view(whole.data(), 6), on_host);
  expect(on_host[5] == 24 && tutti::view(on_host, {2, 3}).shape() == tutti::shape_of(logits));
}

}  // namespace tensors
