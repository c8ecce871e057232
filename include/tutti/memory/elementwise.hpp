#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <tutti/memory/kernel_call.hpp>

namespace tutti {
namespace detail {
TUTTI_BEGIN_ROW_KERNELS

/// An elementwise kernel's row is a run of this many elements.
inline constexpr std::int64_t elements_per_run = 4096;

constexpr std::int64_t runs_in(std::int64_t count) {
  return (count + elements_per_run - 1) / elements_per_run;
}

template <std::size_t bytes, std::size_t alignment>
struct Fill {
  // Compilers vectorise stores of a word, and not of its bytes.
  using Word = std::conditional_t<alignment % 4 == 0, std::uint32_t,
                                  std::conditional_t<alignment == 2, std::uint16_t, std::uint8_t>>;
  struct Words {
    Word words[bytes / sizeof(Word)];
  };
  using Element = std::conditional_t<bytes == sizeof(Word), Word, Words>;

  std::int64_t rows, count;
  Element* out;
  Element element;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    Element* const run = out + row * elements_per_run;
    const std::int64_t length = least_of(elements_per_run, count - row * elements_per_run);
    const auto write = [run, value = element](std::int64_t index) { run[index] = value; };
    // Compilers vectorise a loop of constant length.
    length == elements_per_run ? for_each_index(group, elements_per_run, write)
                               : for_each_index(group, length, write);
  }
};

template <KernelFloat In, KernelFloat Out>
struct Multiply {
  std::int64_t rows, count;
  const In* in;
  Out* out;
  float factor;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    const std::int64_t first = row * elements_per_run;
    group.for_each(least_of(elements_per_run, count - first), [&](const Columns auto& at) TUTTI_VECTORISED {
      at.store(out + first, at.load(in + first) * factor);
    });
  }
};

TUTTI_END_ROW_KERNELS
}  // namespace detail

/// Sets every element, in the order of the target's stream. On `Nccl` it needs `<tutti/nccl.cuh>`.
template <OrderedTarget To, WritableOn<To> Out>
void fill(To&& to, Out&& out, const ElementOf<Out>& value, Site site = Site::current()) {
  using namespace detail;
  using Kernel = Fill<sizeof(value), alignof(ElementOf<Out>)>;
  KernelCall call{to, Origin{"fill"}, site};
  const auto count = static_cast<std::int64_t>(count_of(out));
  Kernel kernel{
      runs_in(count), count, reinterpret_cast<typename Kernel::Element*>(call.use("out", out, true)), {}};
  std::memcpy(&kernel.element, static_cast<const void*>(&value), sizeof(value));
  call.launch(kernel);
}

/// Multiplies every element by `factor` in float32, in the order of the target's stream. On `Nccl` it needs
/// `<tutti/nccl.cuh>`.
template <OrderedTarget To, FloatsOn<To> InOut>
  requires Writable<InOut>
void scale(To&& to, InOut&& buffer, double factor, Site site = Site::current()) {
  using namespace detail;
  KernelCall call{to, Origin{"scale"}, site};
  const auto count = static_cast<std::int64_t>(count_of(buffer));
  FloatOf<InOut>* const values = call.writes("the buffer", buffer);
  call.launch(Multiply<FloatOf<InOut>, FloatOf<InOut>>{runs_in(count), count, values, values,
                                                       static_cast<float>(factor)});
}

/// Copies between float dtypes in the back end's memory, in the order of the target's stream. It rounds to
/// nearest, ties to even, so a value past the range becomes infinite. On `Nccl` it needs `<tutti/nccl.cuh>`.
template <OrderedTarget To, FloatsOn<To> In, FloatsOn<To> Out>
  requires Writable<Out>
void convert(To&& to, In&& in, Out&& out, Site site = Site::current()) {
  using namespace detail;
  KernelCall call{to, Origin{"convert"}, site};
  if (count_of(in) != count_of(out))
    call.refuse({"in has ", count_of(in), " elements and out ", count_of(out), ", but they must be equal"});
  const auto count = static_cast<std::int64_t>(count_of(in));
  const FloatOf<In>* const from = call.reads("in", in);
  call.launch(
      Multiply<FloatOf<In>, FloatOf<Out>>{runs_in(count), count, from, call.writes("out", out, from), 1});
}

}  // namespace tutti
