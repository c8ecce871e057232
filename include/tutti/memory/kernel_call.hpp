#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include <tutti/core/packed_shape.hpp>
#include <tutti/memory/allocating_step.hpp>
#include <tutti/memory/memory_buffer.hpp>

namespace tutti {
namespace detail {

template <class T, DType... dtypes>
concept BufferOf = Buffer<T> && ((dtype_v<ElementOf<T>> == dtypes) || ...) &&
                   sizeof(ElementOf<T>) == size_of(dtype_v<ElementOf<T>>);

}  // namespace detail

/// A buffer of float32, bfloat16 or float16 that a call on `To` can read.
template <class T, class To>
concept FloatsOn = ReadableOn<T, To> && detail::BufferOf<T, DType::float32, DType::bfloat16, DType::float16>;

/// A buffer of 32- or 64-bit integers that a call on `To` can read.
template <class T, class To>
concept IdsOn =
    ReadableOn<T, To> && detail::BufferOf<T, DType::int32, DType::uint32, DType::int64, DType::uint64>;

namespace detail {

/// The KernelFloat that a buffer's elements are laid out as.
template <Buffer T>
using FloatOf =
    std::conditional_t<dtype_v<ElementOf<T>> == DType::float32, float,
                       std::conditional_t<dtype_v<ElementOf<T>> == DType::bfloat16, bfloat16, float16>>;

/// One of tutti's own buffers, whose shape needs neither a copy nor a check.
template <class T>
concept OwnBuffer = std::derived_from<TraitsOf<T>, OwnBufferTraits<memory_of<T>(), true>> ||
                    std::derived_from<TraitsOf<T>, OwnBufferTraits<memory_of<T>(), false>>;

/// A tensor as a matrix: its last dimension is the columns. A flat buffer is one row.
struct MatrixShape {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
};

/// One call that runs row kernels. It checks the buffers, orders the call after unwaited ones that use them,
/// and launches on the target's stream. All buffers are named before anything is launched.
template <Backend B>
class KernelCall {
 public:
  using Stream = typename B::Stream;

  template <OrderedTarget To>
  KernelCall(const To& to, Origin origin, const Site& site)
      : route_{Access::route(to, site)}, origin_{origin}, site_{site} {
    comm().check(name(), site);
    if constexpr (StreamKernelEngine<typename B::Engine>)
      comm().engine().expect_kernels_allowed(name(), site);
  }
  KernelCall(const KernelCall&) = delete;
  KernelCall& operator=(const KernelCall&) = delete;

  [[nodiscard]] const OnStream<B>& route() const { return route_; }
  [[nodiscard]] CommState<B>& comm() const { return state_of(route_); }
  [[nodiscard]] const CommInfo& info() const { return comm().info(); }
  [[nodiscard]] const char* name() const { return origin_.name; }
  [[nodiscard]] const Site& site() const { return site_; }

  [[noreturn]] void refuse(TextParts reason) const { info().refuse(name(), site_, reason); }

  /// `role` names the buffer in errors.
  template <Buffer T>
  const FloatOf<T>* reads(const char* role, T& buffer) {
    return reinterpret_cast<const FloatOf<T>*>(use(role, buffer, false));
  }

  /// It may overlap no other buffer, unless it is the very one at `in_place_of`.
  template <Writable T>
  FloatOf<T>* writes(const char* role, T& buffer, const void* in_place_of = nullptr) {
    return reinterpret_cast<FloatOf<T>*>(use(role, buffer, true, in_place_of));
  }

  template <Buffer T>
  Integers integers(const char* role, T& buffer, bool is_written = false) {
    return {use(role, buffer, is_written), static_cast<std::int64_t>(count_of(buffer)),
            dtype_v<ElementOf<T>>};
  }

  template <Buffer T>
  [[gnu::always_inline]] std::byte* use(const char* role, T& buffer, bool is_written,
                                        const void* in_place_of = nullptr) {
    if (!is_contiguous(buffer)) refuse({role, ": ", strided_buffer});
    const Region region = region_of(buffer);
    add(role, region.data, region.bytes, is_written, in_place_of);
    return region.data;
  }

  template <Buffer T>
  [[nodiscard]] MatrixShape matrix_of(const char* role, T& buffer) const {
    MatrixShape matrix{.columns = static_cast<std::int64_t>(count_of(buffer))};
    const auto take = [&](const Shape& shape) {
      for (std::size_t axis = 1; axis < shape.size(); ++axis)
        matrix = {matrix.rows * shape[axis - 1], shape[axis]};
    };
    if constexpr (OwnBuffer<T>) {
      take(buffer.shape());
    } else if constexpr (Shaped<T>) {
      const Shape shape = shape_of(buffer);
      if (element_count(shape, site_) != count_of(buffer))
        refuse({role, " has the shape ", to_string(shape), ", but ", count_of(buffer), " elements"});
      take(shape);
    }
    return matrix;
  }

  /// The columns that two matrices share. One of them may be flat.
  template <Buffer First, Buffer Second>
  [[nodiscard]] std::int64_t columns_of(const char* role, First& first, const char* other_role,
                                        Second& second) const {
    if (shape_of(first).size() > 1) return matrix_of(role, first).columns;
    if (shape_of(second).size() <= 1)
      refuse({role, " and ", other_role, " are both flat; tutti::view gives a buffer a shape"});
    return matrix_of(other_role, second).columns;
  }

  /// The rows of a buffer with these columns. It may be flat.
  template <Buffer T>
  [[nodiscard]] std::int64_t rows_of(const char* role, T& buffer, std::int64_t columns) const {
    const MatrixShape given = matrix_of(role, buffer);
    if (given.columns == columns) return given.rows;
    if (columns == 0 || given.columns % columns != 0 || shape_of(buffer).size() > 1)
      refuse({role, " is ", to_string(shape_of(buffer)), ", but must have rows of ", columns});
    return given.columns / columns;
  }

  /// A flat buffer needs only the right size. `layout` reads like "[tokens, hidden]".
  template <Buffer T>
  void expect_matrix(const char* role, T& buffer, MatrixShape expected, const char* layout) const {
    const MatrixShape given = matrix_of(role, buffer);
    if (given.rows * given.columns == expected.rows * expected.columns &&
        (given.columns == expected.columns || shape_of(buffer).size() <= 1))
      return;
    refuse({role, " is ", to_string(shape_of(buffer)), ", but must be ", layout, ", which is [",
            expected.rows, ", ", expected.columns, "]"});
  }

  /// Uninitialised memory from the pool, which later calls on this stream use again. Sizes are rounded up, so
  /// that slowly growing requests seldom allocate.
  template <Transferable T>
  T* scratch(std::string_view pool_name, std::int64_t count) {
    const auto bytes = static_cast<std::size_t>(count) * sizeof(T);
    const std::size_t step = std::bit_ceil(bytes) / 8 + 1;
    const auto memory = allocating_step(comm(), name(), site_, [&] {
      return MemoryBuffer<B>::instance().template get<std::byte>(route_, pool_name,
                                                                 (bytes + step - 1) / step * step, site_);
    });
    if (!blocks_) blocks_.emplace();
    (*blocks_)[scratch_count_++] = block_of(memory);
    std::construct_at(&regions_[count_++], Region{memory.data(), bytes});
    return reinterpret_cast<T*>(memory.data());
  }

  [[nodiscard]] KernelAssertion assertion(decltype(AssertionSource::describe) describe) {
    const AssertionSource source{describe, name(), file_of(site_), site_.line()};
    if constexpr (StreamKernelEngine<typename B::Engine>) {
      return allocating_step(comm(), name(), site_, [&] { return comm().engine().make_assertion(source); });
    } else {
      return {&record_, source};
    }
  }

  [[nodiscard]] KernelContext<Stream> context() const {
    return {route_.stream(), {regions_, count_}, name(), site_};
  }

  /// Where it runs at once, this throws for a failed assertion.
  template <RowKernel Kernel>
  void launch(const Kernel& kernel) const {
    if (kernel.rows == 0) return;
    allocating_step(comm(), name(), site_, [&] { comm().engine().run_kernel(kernel, context()); });
    if (record_.has_failed != 0) [[unlikely]]
      raise(record_.source.describe(record_.values, info()));
  }

  /// For what all ranks find alike.
  [[gnu::cold]] void raise(const Failure& failure) const {
    if (failure.kind == ErrorKind::mismatch) comm().fail_for_mismatch(name(), site_, {failure.message});
    refuse({failure.message});
  }

  /// A collective of this call, whose ranks must also agree on `shape`.
  template <Reducible T>
  [[nodiscard]] Op collective(Kind kind, std::span<const T> in, std::span<T> out, PackedShape shape) const {
    return {.kind = kind,
            .origin = origin_,
            .dtype = dtype_v<T>,
            .element_bytes = sizeof(T),
            .in = region_of(in),
            .out = region_of(out),
            .site = site_,
            .shape = shape.word()};
  }

  /// Runs `op` with an algorithm that takes the transport's Rounds.
  template <std::invocable<Rounds&> Algorithm>
    requires RoundEngine<typename B::Engine>
  void run_rounds(const Op& op, const Algorithm& algorithm) const {
    comm().collective_step(name(), site_, [&] {
      const typename CommState<B>::CallGuard guard{comm(), name(), site_};
      comm().engine().run_rounds(op, std::cref(algorithm));
    });
  }

 private:
  static constexpr std::size_t max_buffers = 16;  // scratch included
  static constexpr std::size_t max_scratch = 8;

  [[gnu::always_inline]] void add(const char* role, std::byte* data, std::size_t bytes, bool is_written,
                                  const void* in_place_of) {
    const Region region{data, bytes};
    if (region.bytes != 0 && region.data == nullptr) refuse({role, " has elements, but its pointer is null"});
    for (std::size_t index = 0; index < count_; ++index) {
      const Region& other = regions_[index];
      if ((is_written || is_written_[index]) && other.overlaps(region) &&
          (other.data != in_place_of || region.data != in_place_of || other.bytes != region.bytes ||
           is_written_[index] || std::exchange(is_in_place_, true)))
        refuse({role, " overlaps ", roles_[index]});
    }
    comm().inspect({.kind = Kind::send, .origin = origin_, .in = region, .site = site_});
    if (UnwaitedLaunch::any()) [[unlikely]]
      order_after_unwaited(is_written ? Footprint{.written = region} : Footprint{.read = region});
    roles_[count_] = role;
    is_written_[count_] = is_written;
    std::construct_at(&regions_[count_++], region);
  }

  [[gnu::noinline]] void order_after_unwaited(const Footprint& footprint) const {
    comm().collective_step(name(), site_,
                           [&] { comm().order_after_unwaited(footprint, route_.stream(), name(), site_); });
  }

  OnStream<B> route_;
  Origin origin_;
  Site site_;
  AssertionRecord record_;
  bool is_in_place_ = false;
  std::size_t count_ = 0, scratch_count_ = 0;
  // Initialising these would take as long as a small call's checks.
  union {
    Region regions_[max_buffers];
  };
  const char* roles_[max_buffers];
  bool is_written_[max_buffers];
  std::optional<std::array<std::shared_ptr<void>, max_scratch>> blocks_;
};

template <OrderedTarget To>
KernelCall(const To&, Origin, const Site&) -> KernelCall<BackendOf<To>>;

}  // namespace detail
}  // namespace tutti
