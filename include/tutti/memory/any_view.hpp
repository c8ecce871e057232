#pragma once

// Only dlpack.hpp includes this, so other programs do not pay for it.

#include <cstddef>
#include <span>
#include <type_traits>

#include <tutti/core/view.hpp>
#include <tutti/memory/copy.hpp>
#include <tutti/memory/untyped_tensor.hpp>

namespace tutti {

/// Borrowed contiguous elements with a shape, whose dtype and memory are known only at run time. `view` makes
/// one of a DLPack tensor, which it has then checked.
class AnyView {
 public:
  /// Empty, and of any dtype: for a buffer that only the root uses.
  AnyView() = default;
  explicit AnyView(const detail::UntypedTensor& tensor) : tensor_{tensor} {}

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
  friend detail::UntypedTensor read_tensor(const AnyView& view, const detail::TensorArgument& /*argument*/) {
    return view.tensor_;
  }

  detail::UntypedTensor tensor_{.is_placeholder = true};
};

template <>
struct buffer_traits<AnyView> : detail::UntypedTensorTraits<AnyView> {};

/// A DLPack tensor's elements under the shape that it has.
template <detail::RunTimeTyped Tensor>
AnyView view(const Tensor& tensor, Site site = Site::current()) {
  return AnyView{detail::untyped(tensor, {"tensor", "view", site})};
}

/// A DLPack tensor's elements under a shape, which must have as many.
template <detail::RunTimeTyped Tensor>
AnyView view(const Tensor& tensor, const Shape& shape, Site site = Site::current()) {
  detail::UntypedTensor found = detail::untyped(tensor, {"tensor", "view", site});
  detail::expect_view_of(found.count, shape, site);
  found.shape = shape;
  return AnyView{found};
}

/// A DLPack tensor as elements of `T`, which it must hold, for the calls that need a type. `T` is const if
/// the tensor is read-only. With a `memory`, the tensor must be there, and the View's type says so.
template <Transferable T, Memory memory = Memory::unknown, detail::RunTimeTyped Tensor>
View<T, memory> view(const Tensor& tensor, Site site = Site::current()) {
  using namespace detail;
  const TensorArgument argument{"tensor", "view", site};
  const UntypedTensor found = untyped(tensor, argument);
  if (!found.is_placeholder && !found.format.matches(format_of<T>))
    argument.refuse({"holds ", found.format.name(), ", not ", format_of<T>.name()});
  if (!found.writable && !std::is_const_v<T>)
    argument.refuse({"is read-only, so its view needs a const element type"});
  if (found.region().first() % alignof(T) != 0) argument.refuse({"is not aligned to ", alignof(T), " bytes"});
  if (memory != Memory::unknown && found.memory != Memory::unknown && found.memory != memory &&
      found.count != 0)
    argument.refuse({"is not in ", memory == Memory::host ? "host" : "device", " memory"});
  return {reinterpret_cast<T*>(found.data), found.shape, site};
}

/// `copy` from or to a DLPack tensor.
template <OrderedTarget To, detail::CopyableOn<To> From, detail::CopyableOn<To> Into>
  requires Writable<Into> && SameElement<From, Into> &&
           (detail::RunTimeTyped<From> || detail::RunTimeTyped<Into>)
void copy(To&& to, From&& from, Into&& into, Site site = Site::current()) {
  using namespace detail;
  auto& comm = state_at(to, site);
  const TensorArgument source_argument{"source", "copy", site, &comm.info()};
  const TensorArgument destination_argument{"destination", "copy", site, &comm.info()};
  const UntypedTensor source = untyped(from, source_argument);
  const UntypedTensor destination = untyped(into, destination_argument);
  if constexpr (BackendOf<To>::memory == Memory::host) {
    expect_reachable(source, Memory::host, 0, source_argument);
    expect_reachable(destination, Memory::host, 0, destination_argument);
  }
  expect_output_for(source, destination, destination_argument);
  if (source.count != destination.count)
    source_argument.refuse({"has ", source.count, " elements and the destination ", destination.count,
                            ", but they must be equal"});
  tutti::copy(to, std::span{source.data, source.region().bytes},
              std::span{destination.data, destination.region().bytes}, site);
}

}  // namespace tutti
