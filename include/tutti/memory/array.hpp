#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <utility>

#include <tutti/comm/communicator.hpp>
#include <tutti/core/view.hpp>

namespace tutti {

/// Shaped, uninitialised elements in a back end's memory, which it owns.
template <Transferable T, Memory memory>
class Array {
 public:
  Array() = default;
  Array(detail::Allocation owner, const Shape& shape)
      : owner_{std::move(owner)}, view_{reinterpret_cast<T*>(owner_.get()), shape} {}
  Array(Array&& other) noexcept : owner_{std::move(other.owner_)}, view_{std::exchange(other.view_, {})} {}
  /// Releases its own elements and takes the other's, leaving that one empty.
  Array& operator=(Array&& other) noexcept {
    owner_ = std::move(other.owner_);
    view_ = std::exchange(other.view_, {});
    return *this;
  }

  /// The first element.
  [[nodiscard]] T* data() { return view_.data(); }
  [[nodiscard]] const T* data() const { return view_.data(); }
  /// The number of elements.
  [[nodiscard]] std::size_t size() const { return view_.size(); }
  /// Whether it has no elements.
  [[nodiscard]] bool empty() const { return view_.empty(); }
  /// The extents, outermost first.
  [[nodiscard]] const Shape& shape() const { return view_.shape(); }
  /// The elements in row-major order. The host cannot read through these in device memory.
  [[nodiscard]] T* begin() { return view_.begin(); }
  [[nodiscard]] T* end() { return view_.end(); }
  [[nodiscard]] const T* begin() const { return view_.begin(); }
  [[nodiscard]] const T* end() const { return view_.end(); }

  /// The element at a flat index. The host cannot index device memory.
  T& operator[](std::integral auto index)
    requires(memory == Memory::host)
  {
    return view_[index];
  }
  const T& operator[](std::integral auto index) const
    requires(memory == Memory::host)
  {
    return view_[index];
  }

  /// `count` elements from `offset` on, as a flat view.
  [[nodiscard]] View<T, memory> subview(std::size_t offset, std::size_t count,
                                        Site site = Site::current()) & {
    return view_.subview(offset, count, site);
  }
  [[nodiscard]] View<const T, memory> subview(std::size_t offset, std::size_t count,
                                              Site site = Site::current()) const& {
    return {view_.subview(offset, count, site).data(), Shape{count}};
  }
  void subview(std::size_t, std::size_t) && = delete;

 private:
  friend const detail::Allocation& owner_of(const Array& array) { return array.owner_; }

  detail::Allocation owner_;
  View<T, memory> view_;
};

template <Transferable T, Memory memory>
struct buffer_traits<Array<T, memory>> : detail::OwnBufferTraits<memory, false> {};

/// The Array that `allocate` returns on a back end.
template <Transferable T, Backend B>
using ArrayOn = Array<T, B::memory>;

namespace detail {

template <Transferable T>
std::size_t bytes_for(const Shape& shape, const Site& site) {
  static_assert(alignof(T) <= 64, "tutti aligns its memory to 64 bytes");
  const std::size_t count = element_count(shape, site);
  if (count > PTRDIFF_MAX / 2 / sizeof(T)) refuse("an allocation", site, {to_string(shape), " is too large"});
  return count * sizeof(T);
}

/// The engine's allocation, whose failure says who asked for it.
template <Backend B>
Allocation allocate_for(const char* call, const Site& site, std::size_t bytes, int device) {
  try {
    return B::Engine::allocate(bytes, device);
  } catch (const BackendError& error) {
    throw BackendError{text({error.what(), "\n  in ", call, " at ", file_of(site), ":", site.line()})};
  } catch (const std::exception&) {
    rethrow_as_error(call, site);
  }
}

/// What a rank asks of a symmetric allocation.
struct SymmetricRequest {
  std::size_t bytes;
  std::size_t reusable;  ///< which block the rank would take again, counting from 1; or 0
};

/// Checks that all ranks ask for as many bytes. True if they all would take the same block again.
template <Backend B>
bool agree_on(CommState<B>& comm, SymmetricRequest own, const Site& site) {
  const auto requests = gather_values(comm, own, origin_named<"allocate_symmetric">(), site);
  bool reuse = own.reusable != 0;
  for (int rank = 0; const SymmetricRequest& request : requests) {
    if (request.bytes != requests[0].bytes) {
      comm.fail_for_disagreement("allocate_symmetric", site, "a symmetric allocation",
                                 text({requests[0].bytes, " bytes"}), rank, text({request.bytes, " bytes"}));
    }
    reuse = reuse && request.reusable == own.reusable;
    ++rank;
  }
  return reuse;
}

template <Backend B>
Allocation allocate_symmetric(CommState<B>& comm, std::size_t bytes, const Site& site) {
  const typename CommState<B>::CallGuard guard{comm, "allocate_symmetric", site};
  if (bytes == 0) return nullptr;
  if constexpr (SymmetricMemoryEngine<typename B::Engine>) {
    return comm.collective_step("allocate_symmetric", site,
                                [&] { return process_owned(comm.engine().allocate_symmetric(bytes, site)); });
  } else {
    try {
      return allocate_for<B>("allocate_symmetric", site, bytes, comm.engine().device());
    } catch (const BackendError& error) {
      comm.fail_for_own_error(reason_of(error));
      throw;
    }
  }
}

}  // namespace detail

/// An Array on this rank's device. `shape` may be a count.
template <Transferable T, Target To>
[[nodiscard]] ArrayOn<T, BackendOf<To>> allocate(const To& to, const Shape& shape,
                                                 Site site = Site::current()) {
  const int device = detail::state_at(to, site).engine().device();
  return {detail::allocate_for<BackendOf<To>>("allocate", site, detail::bytes_for<T>(shape, site), device),
          shape};
}

/// Collective, with one shape on all ranks. An Array that the other ranks reach directly, which makes
/// calls on this communicator faster.
template <Transferable T, Backend B>
[[nodiscard]] ArrayOn<T, B> allocate_symmetric(const Communicator<B>& comm, const Shape& shape,
                                               Site site = Site::current()) {
  const std::size_t bytes = detail::bytes_for<T>(shape, site);
  detail::agree_on(detail::state_at(comm, site), {bytes, 0}, site);
  return {detail::allocate_symmetric(detail::state_at(comm, site), bytes, site), shape};
}

}  // namespace tutti
