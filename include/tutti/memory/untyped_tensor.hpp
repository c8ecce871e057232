#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tutti/comm/submit.hpp>

// For tensors whose dtype is known only at run time: the checks that the concepts make for all others.
namespace tutti::detail {

/// An element type as a value.
struct ElementFormat {
  DType dtype = DType::opaque;
  std::size_t bytes = 1;
  /// Tells types without a dtype apart, like "int" of 16 bits. It is null for a C++ type, whose size must do.
  const char* family = nullptr;
  unsigned bits = 0;

  [[nodiscard]] bool matches(const ElementFormat& other) const {
    return dtype == other.dtype && bytes == other.bytes &&
           (family == nullptr || other.family == nullptr ||
            (std::string_view{family} == other.family && bits == other.bits));
  }

  /// Reads like "float32", "float32 x 4" or "16-bit int".
  [[nodiscard]] std::string name() const {
    if (dtype == DType::opaque && family == nullptr) return text({"a ", bytes, "-byte type"});
    const std::string one = dtype == DType::opaque ? text({bits, "-bit ", family}) : name_of(dtype);
    const std::size_t lanes = dtype != DType::opaque ? bytes / size_of(dtype) : bytes * 8 / bits;
    return lanes == 1 ? one : text({one, " x ", lanes});
  }
};

template <Transferable T>
inline constexpr ElementFormat format_of{Reducible<T> ? dtype_v<T> : DType::opaque, sizeof(T)};

/// All that a call needs to know of contiguous elements.
struct UntypedTensor {
  std::byte* data = nullptr;
  Shape shape{0};
  std::size_t count = 0;
  ElementFormat format{};
  Memory memory = Memory::unknown;
  int device = -1;  ///< or negative if it is not known
  bool writable = true;
  bool is_placeholder = false;  ///< it stands for no tensor, and so suits any format

  [[nodiscard]] Region region() const { return {data, count * format.bytes}; }
};

/// Names one argument of a call in errors, with the communicator if the call has one.
struct TensorArgument {
  const char* role;
  std::string_view call;
  Site site{};
  const CommInfo* info = nullptr;

  [[noreturn]] void refuse(TextParts reason) const {
    if (info != nullptr) info->refuse(call, site, {"the ", role, " ", text(reason)});
    detail::refuse(call, site, {"the ", role, " ", text(reason)});
  }
};

/// The traits of a tensor that `read_tensor(tensor, argument)` reads and checks.
template <Object T>
struct UntypedTensorTraits {
  static constexpr bool borrowed = true;

  static UntypedTensor untyped(const T& tensor, const TensorArgument& argument) {
    return read_tensor(tensor, argument);
  }
  static Untyped* data(const T& tensor) {
    return reinterpret_cast<Untyped*>(untyped(tensor, {"tensor", "data"}).data);
  }
  static std::size_t size(const T& tensor) { return untyped(tensor, {"tensor", "size"}).count; }
  static Shape shape(const T& tensor) { return untyped(tensor, {"tensor", "shape_of"}).shape; }
};

template <class T>
concept HasUntypedTraits =
    requires(T& buffer, const TensorArgument& argument) { TraitsOf<T>::untyped(buffer, argument); };

template <Buffer T>
UntypedTensor untyped(T& buffer, const TensorArgument& argument) {
  if constexpr (!RunTimeTyped<T>) {
    if (!is_contiguous(buffer)) argument.refuse({"is refused: ", strided_buffer});
    return {.data = region_of(buffer).data, .count = count_of(buffer), .format = format_of<ElementOf<T>>};
  } else {
    static_assert(HasUntypedTraits<T>,
                  "tutti: a call that returns its result needs the element type; give it an output, or "
                  "tutti::view<T>(tensor)");
    return TraitsOf<T>::untyped(buffer, argument);
  }
}

/// Refuses elements that a back end with this memory and device cannot reach.
inline void expect_reachable(const UntypedTensor& tensor, Memory memory, int device,
                             const TensorArgument& argument) {
  if (tensor.count == 0 || tensor.memory == Memory::unknown) return;
  if (tensor.memory != memory) {
    argument.refuse({tensor.memory == Memory::host
                         ? "is in host memory, but the back end needs device memory"
                         : "is in device memory, but the back end needs host memory"});
  }
  if (memory == Memory::device && tensor.device != device)
    argument.refuse({"is on device ", tensor.device, ", but this rank uses device ", device});
}

inline void expect_output_for(const UntypedTensor& in, const UntypedTensor& out,
                              const TensorArgument& argument) {
  if (!out.writable) argument.refuse({"is read-only"});
  if (!in.is_placeholder && !out.is_placeholder && !in.format.matches(out.format))
    argument.refuse(
        {"holds ", out.format.name(), ", but must hold ", in.format.name(), " as the input does"});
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
  const bool is_in_place = static_cast<const void*>(std::addressof(in)) == std::addressof(out);
  const TensorArgument input{is_in_place ? "tensor" : "input", name_of(op), op.site, &comm.info()};
  const TensorArgument output{is_in_place ? "tensor" : "output", name_of(op), op.site, &comm.info()};
  const UntypedTensor source = untyped(in, input);
  const UntypedTensor result = untyped(out, output);
  expect_reachable(source, BackendOf<To>::memory, comm.engine().device(), input);
  expect_reachable(result, BackendOf<To>::memory, comm.engine().device(), output);
  if (op.kind != Kind::send) expect_output_for(source, result, output);
  const ElementFormat& format = (source.is_placeholder ? result : source).format;
  op.dtype = format.dtype;
  op.element_bytes = format.bytes;
  op.in = source.region();
  op.out = result.region();
  if (reduces(op.kind)) {
    if (op.dtype == DType::opaque)
      input.refuse({"holds ", format.name(), ", which can be moved but not reduced"});
    op.kernel = kernel_at_run_time<To, In, Out>(op.dtype);
  }
  return op;
}

}  // namespace tutti::detail
