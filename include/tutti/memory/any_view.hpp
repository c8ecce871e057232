#pragma once

// Tensors whose dtype is known only at run time. Only dlpack.hpp includes this, so other programs do not pay
// for it.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tutti/comm/submit.hpp>
#include <tutti/core/view.hpp>
#include <tutti/memory/copy.hpp>

namespace tutti {
namespace detail {

/// An element type as a value.
struct Format {
  DType dtype = DType::opaque;
  std::size_t bytes = 1;
  /// Tells types without a dtype apart, like "int" of 16 bits. It is null for a C++ type, whose size must do.
  const char* family = nullptr;
  unsigned bits = 0;

  [[nodiscard]] bool matches(const Format& other) const {
    return dtype == other.dtype && bytes == other.bytes &&
           (family == nullptr || other.family == nullptr ||
            (std::string_view{family} == other.family && bits == other.bits));
  }

  /// Reads like "float32", "float32 x 4" or "16-bit int".
  [[gnu::cold]] [[nodiscard]] std::string name() const {
    if (dtype == DType::opaque && family == nullptr) return text({"a ", bytes, "-byte type"});
    const std::string one = dtype == DType::opaque ? text({bits, "-bit ", family}) : name_of(dtype);
    const std::size_t lanes = dtype != DType::opaque ? bytes / size_of(dtype) : bytes * 8 / bits;
    return lanes == 1 ? one : text({one, " x ", lanes});
  }
};

template <Transferable T>
inline constexpr Format format_of{Reducible<T> ? dtype_v<T> : DType::opaque, sizeof(T)};

/// All that a call needs to know of contiguous elements.
struct Description {
  std::byte* data = nullptr;
  Shape shape{0};
  std::size_t count = 0;
  Format format{};
  Memory memory = Memory::unknown;
  int device = -1;  ///< or negative if it is not known
  bool writable = true;
  bool is_blank = false;  ///< it stands for no tensor, and so suits any format

  [[nodiscard]] Region region() const { return {data, count * format.bytes}; }
};

/// Refuses one argument of a call, in the name of a communicator if the call has one.
struct Objection {
  const char* role;
  std::string_view call;
  Site site{};
  const CommInfo* info = nullptr;

  [[noreturn, gnu::cold]] void operator()(TextParts flaw) const {
    if (info != nullptr) info->refuse(call, site, {"the ", role, " ", text(flaw)});
    refuse(call, site, {"the ", role, " ", text(flaw)});
  }
};

/// The traits of a tensor that `describe_tensor(tensor, objection)` reads and checks.
template <Object T>
struct DescribedTraits {
  static constexpr bool borrowed = true;

  static Description describe(const T& tensor, const Objection& object) {
    return describe_tensor(tensor, object);
  }
  static Untyped* data(const T& tensor) {
    return reinterpret_cast<Untyped*>(describe(tensor, {"tensor", "data"}).data);
  }
  static std::size_t size(const T& tensor) { return describe(tensor, {"tensor", "size"}).count; }
  static Shape shape(const T& tensor) { return describe(tensor, {"tensor", "shape_of"}).shape; }
};

template <Buffer T>
Description describe(T& buffer, const Objection& object) {
  if constexpr (!RunTimeTyped<T>) {
    if (!is_contiguous(buffer)) object({"is refused: ", strided_buffer});
    return {.data = region_of(buffer).data, .count = count_of(buffer), .format = format_of<ElementOf<T>>};
  } else {
    static_assert(
        requires { TraitsOf<T>::describe(buffer, object); },
        "tutti: a call that returns its result needs the element type; give it an output, or "
        "tutti::view<T>(tensor)");
    return TraitsOf<T>::describe(buffer, object);
  }
}

/// Refuses elements that a back end with this memory and device cannot reach.
inline void expect_reachable(const Description& tensor, Memory memory, int device, const Objection& object) {
  if (tensor.count == 0 || tensor.memory == Memory::unknown) return;
  if (tensor.memory != memory) {
    object({tensor.memory == Memory::host ? "is in host memory, but the back end needs device memory"
                                          : "is in device memory, but the back end needs host memory"});
  }
  if (memory == Memory::device && tensor.device != device)
    object({"is on device ", tensor.device, ", but this rank uses device ", device});
}

inline void expect_output_for(const Description& in, const Description& out, const Objection& object) {
  if (!out.writable) object({"is read-only"});
  if (!in.is_blank && !out.is_blank && !in.format.matches(out.format))
    object({"holds ", out.format.name(), ", but must hold ", in.format.name(), " as the input does"});
}

/// The kernel of a dtype. Unless one buffer's type tells it, this compiles them all.
template <Target To, Buffer In, Buffer Out>
Kernel kernel_at_run_time([[maybe_unused]] DType dtype) {
  using Known = std::conditional_t<RunTimeTyped<In>, Out, In>;
  if constexpr (RunTimeTyped<Known>) {
    return [dtype]<std::size_t... all>(std::index_sequence<all...>) {
      const Kernel kernels[] = {kernel_of<BackendOf<To>, static_cast<DType>(all)>()...};
      return kernels[static_cast<std::size_t>(dtype)];
    }(std::make_index_sequence<static_cast<std::size_t>(DType::opaque)>{});
  } else if constexpr (Reducible<ElementOf<Known>>) {
    return kernel_for<To, Known>();
  } else {
    return nullptr;
  }
}

/// `with_buffers`, making the checks that the compiler could not.
template <Target To, Buffer In, Buffer Out>
Op with_run_time_types(const To& to, Op op, In& in, Out& out) {
  auto& comm = state_at(to, op.site);
  const bool is_one = static_cast<const void*>(std::addressof(in)) == std::addressof(out);
  const Objection to_input{is_one ? "tensor" : "input", name_of(op), op.site, &comm.info()};
  const Objection to_output{is_one ? "tensor" : "output", name_of(op), op.site, &comm.info()};
  const Description source = describe(in, to_input);
  const Description result = describe(out, to_output);
  expect_reachable(source, BackendOf<To>::memory, comm.engine().device(), to_input);
  expect_reachable(result, BackendOf<To>::memory, comm.engine().device(), to_output);
  if (op.kind != Kind::send) expect_output_for(source, result, to_output);
  const Format& format = (source.is_blank ? result : source).format;
  op.dtype = format.dtype;
  op.element_bytes = format.bytes;
  op.in = source.region();
  op.out = result.region();
  if (reduces(op.kind)) {
    if (op.dtype == DType::opaque)
      to_input({"holds ", format.name(), ", which can be moved but not reduced"});
    op.kernel = kernel_at_run_time<To, In, Out>(op.dtype);
  }
  return op;
}

}  // namespace detail

/// Borrowed contiguous elements with a shape, whose dtype and memory are known only at run time. `view` makes
/// one of a DLPack tensor, which it has then checked.
class AnyView {
 public:
  /// Empty, and of any dtype: for a buffer that only the root uses.
  AnyView() = default;
  explicit AnyView(const detail::Description& tensor) : tensor_{tensor} {}

  /// The first element.
  [[nodiscard]] void* data() const { return tensor_.data; }
  /// The number of elements.
  [[nodiscard]] std::size_t size() const { return tensor_.count; }
  /// The extents, outermost first.
  [[nodiscard]] const Shape& shape() const { return tensor_.shape; }
  /// The dtype of an element, or of each of its lanes; `opaque` if it can only be moved.
  [[nodiscard]] DType dtype() const { return tensor_.format.dtype; }
  /// The bytes in one element, with all its lanes.
  [[nodiscard]] std::size_t element_bytes() const { return tensor_.format.bytes; }
  /// Where the elements are; `unknown` for managed memory, which every back end takes.
  [[nodiscard]] Memory memory() const { return tensor_.memory; }

 private:
  friend detail::Description describe_tensor(const AnyView& view, const detail::Objection& /*object*/) {
    return view.tensor_;
  }

  detail::Description tensor_{.is_blank = true};
};

template <>
struct buffer_traits<AnyView> : detail::DescribedTraits<AnyView> {};

/// A DLPack tensor's elements under the shape that it has.
template <detail::RunTimeTyped Tensor>
AnyView view(const Tensor& tensor, Site site = Site::current()) {
  return AnyView{detail::describe(tensor, {"tensor", "view", site})};
}

/// A DLPack tensor's elements under a shape, which must have as many.
template <detail::RunTimeTyped Tensor>
AnyView view(const Tensor& tensor, const Shape& shape, Site site = Site::current()) {
  detail::Description found = detail::describe(tensor, {"tensor", "view", site});
  detail::expect_view_of(found.count, shape, site);
  found.shape = shape;
  return AnyView{found};
}

/// A DLPack tensor as elements of `T`, which it must hold, for the calls that need a type. `T` is const if
/// the tensor is read-only. With a `memory`, the tensor must be there, and the View's type says so.
template <Transferable T, Memory memory = Memory::unknown, detail::RunTimeTyped Tensor>
View<T, memory> view(const Tensor& tensor, Site site = Site::current()) {
  using namespace detail;
  const Objection object{"tensor", "view", site};
  const Description found = describe(tensor, object);
  if (!found.is_blank && !found.format.matches(format_of<T>))
    object({"holds ", found.format.name(), ", not ", format_of<T>.name()});
  if (!found.writable && !std::is_const_v<T>)
    object({"is read-only, so its view needs a const element type"});
  if (found.region().first() % alignof(T) != 0) object({"is not aligned to ", alignof(T), " bytes"});
  if (memory != Memory::unknown && found.memory != Memory::unknown && found.memory != memory &&
      found.count != 0)
    object({"is not in ", memory == Memory::host ? "host" : "device", " memory"});
  return {reinterpret_cast<T*>(found.data), found.shape, site};
}

/// `copy` from or to a DLPack tensor.
template <OrderedTarget To, detail::CopyableOn<To> From, detail::CopyableOn<To> Into>
  requires Writable<Into> && SameElement<From, Into> &&
           (detail::RunTimeTyped<From> || detail::RunTimeTyped<Into>)
void copy(To&& to, From&& from, Into&& into, Site site = Site::current()) {
  using namespace detail;
  auto& comm = state_at(to, site);
  const Objection to_source{"source", "copy", site, &comm.info()};
  const Objection to_destination{"destination", "copy", site, &comm.info()};
  const Description source = describe(from, to_source);
  const Description destination = describe(into, to_destination);
  if constexpr (BackendOf<To>::memory == Memory::host) {
    expect_reachable(source, Memory::host, 0, to_source);
    expect_reachable(destination, Memory::host, 0, to_destination);
  }
  expect_output_for(source, destination, to_destination);
  if (source.count != destination.count)
    to_source({"has ", source.count, " elements and the destination ", destination.count,
               ", but they must be equal"});
  tutti::copy(to, std::span{source.data, source.region().bytes},
              std::span{destination.data, destination.region().bytes}, site);
}

}  // namespace tutti
