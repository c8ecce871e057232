#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tutti/comm/holds.hpp>
#include <tutti/comm/unwaited.hpp>
#include <tutti/memory/array.hpp>
#include <tutti/objects/codec.hpp>
#include <tutti/objects/manifest.hpp>

namespace tutti {
namespace detail {
template <Backend B>
class DictBroadcast;
}  // namespace detail

/// Named tensors in a back end's memory, and named host values, of any types. Its copies share the
/// tensors. Setting a name replaces what it had.
template <Backend B>
class TensorDict {
 public:
  /// Borrows a buffer, under the shape that it has. A bad one is refused when it is used, so that a
  /// broadcast reports it on all ranks. A pooled block stays alive as long as the entry.
  template <ReadableOn<Async<B>> T>
  void set_tensor(std::string_view name, T&& buffer, Site site = Site::current()) {
    detail::local_step("TensorDict", site, [&] {
      Entry entry = entry_for(buffer);
      entry.owner = detail::keep_alive(entry.region);
      set(name, std::move(entry));
    });
  }

  /// Takes an Array over.
  template <Transferable T>
  void set_tensor(std::string_view name, ArrayOn<T, B>&& array, Site site = Site::current()) {
    const ArrayOn<T, B> taken = std::move(array);
    detail::local_step("TensorDict", site, [&] {
      Entry entry = entry_for(taken);
      entry.owner = owner_of(taken);
      entry.writable = true;
      set(name, std::move(entry));
    });
  }

  /// Keeps a copy of a host value.
  template <Serializable T>
  void set_value(std::string_view name, const T& value, Site site = Site::current()) {
    using namespace detail;
    local_step("TensorDict", site, [&] {
      if (UnwaitedLaunch::any()) {
        for (const Region& region : regions_of<T>(value))
          await_unwaited({.read = region}, "TensorDict", site);
      }
      set(name, {.metadata = {.value_type = Codec<T>::name(), .value = encode<T>(value)}});
    });
  }
  /// Keeps a text, as a `std::string`.
  void set_value(std::string_view name, std::string_view words, Site site = Site::current()) {
    detail::local_step("TensorDict", site, [&] { set_value<std::string>(name, std::string{words}, site); });
  }

  /// Whether there was such an entry.
  bool erase(std::string_view name) { return entries_.erase(std::string{name}) != 0; }

  /// The number of tensors and values.
  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  /// Whether it has no entries.
  [[nodiscard]] bool empty() const { return entries_.empty(); }
  /// Whether it has a tensor or a value of this name.
  [[nodiscard]] bool contains(std::string_view name) const { return entries_.contains(name); }

  /// All names, sorted.
  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> all;
    all.reserve(size());
    for (const auto& [name, entry] : entries_) all.push_back(name);
    return all;
  }

  /// Whether an entry is a tensor, and not a value.
  [[nodiscard]] bool is_tensor(std::string_view name, Site site = Site::current()) const {
    return find(name, site).metadata.is_tensor();
  }
  /// A tensor's shape.
  [[nodiscard]] Shape shape(std::string_view name, Site site = Site::current()) const {
    return find_tensor(name, site).metadata.shape;
  }
  /// A tensor's dtype.
  [[nodiscard]] DType dtype(std::string_view name, Site site = Site::current()) const {
    return find_tensor(name, site).metadata.dtype;
  }

  /// A tensor, whose elements must be `T`; `const T` if it was lent as const. The view lasts as the entry
  /// does.
  template <Transferable T>
  [[nodiscard]] View<T, B::memory> tensor(std::string_view name, Site site = Site::current()) const {
    const Entry& entry = find_tensor(name, site);
    if (entry.metadata.dtype != dtype_v<T> || entry.metadata.element_bytes != sizeof(T)) {
      refuse(name, site,
             {" has elements of ", element_name(entry.metadata.dtype, entry.metadata.element_bytes),
              ", not of ", element_name(dtype_v<T>, sizeof(T))});
    }
    // The locals here and in find_tensor are for nvcc 13, which miscompiles these lists if they name `entry`.
    if (const std::string& error = entry.error; !error.empty()) refuse(name, site, {": ", error});
    if (!entry.writable && !std::is_const_v<T>)
      refuse(name, site, {" was lent as const, so ask for const elements"});
    return {reinterpret_cast<T*>(entry.region.data), entry.metadata.shape};
  }

  /// A copy of a value, which must be a `T`.
  template <Serializable T>
  [[nodiscard]] T value(std::string_view name, Site site = Site::current()) const {
    const detail::ManifestEntry& metadata = find(name, site).metadata;
    if (metadata.is_tensor()) refuse(name, site, {" is a tensor, not a value"});
    const std::string wanted = detail::Codec<T>::name();
    if (metadata.value_type != wanted) refuse(name, site, {" holds ", metadata.value_type, ", not ", wanted});
    T result{};
    if (!detail::local_step("TensorDict", site, [&] { return detail::decode(metadata.value, result); }))
      refuse(name, site, {" does not hold a whole ", wanted});
    return result;
  }

 private:
  friend detail::DictBroadcast<B>;

  struct Entry {
    detail::ManifestEntry metadata{};
    detail::Region region{};
    std::shared_ptr<void> owner{};
    bool writable = true;
    std::string error{};  // why the tensor cannot be used; empty if it can
  };

  template <Buffer T>
  static Entry entry_for(T& buffer) {
    using namespace detail;
    Entry entry{.metadata = {.dtype = dtype_v<ElementOf<T>>, .element_bytes = sizeof(ElementOf<T>)},
                .region = region_of(buffer),
                .writable = Writable<T>};
    try {
      entry.metadata.shape = shape_of(buffer);
      if (element_count(entry.metadata.shape) != count_of(buffer))
        entry.error = text(
            {"it has the shape ", to_string(entry.metadata.shape), ", but ", count_of(buffer), " elements"});
      if (!is_contiguous(buffer)) entry.error = strided_buffer;
    } catch (const ArgumentError&) {
      entry.error = text({"a shape has at most ", max_dimensions, " extents, none of them negative"});
    }
    if (entry.region.data == nullptr && entry.region.bytes != 0)
      entry.error = "it has elements, but its pointer is null";
    return entry;
  }

  void set(std::string_view name, Entry entry) {
    entry.metadata.name = name;
    // A new view of an entry's own tensor, under another shape say, takes over its memory.
    if (const auto old = entries_.find(name);
        old != entries_.end() && !entry.owner && old->second.region.overlaps(entry.region))
      entry.owner = old->second.owner;
    entries_.insert_or_assign(std::string{name}, std::move(entry));
  }

  [[nodiscard]] const Entry& find(std::string_view name, const Site& site) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) refuse(name, site, {" is not among the dictionary's ", size(), " entries"});
    return found->second;
  }

  [[nodiscard]] const Entry& find_tensor(std::string_view name, const Site& site) const {
    const Entry& entry = find(name, site);
    const detail::ManifestEntry& metadata = entry.metadata;
    if (!metadata.is_tensor()) refuse(name, site, {" holds ", metadata.value_type, ", not a tensor"});
    return entry;
  }

  static std::string element_name(DType dtype, std::size_t bytes) {
    if (dtype != DType::opaque && bytes == size_of(dtype)) return name_of(dtype);
    return detail::text({bytes / size_of(dtype), " ", name_of(dtype)});
  }

  static std::string label(std::string_view name) {
    constexpr std::size_t longest = 200;
    return detail::in_quotes(name.substr(0, longest));
  }

  [[noreturn]] static void refuse(std::string_view name, const Site& site, detail::TextParts reason) {
    detail::refuse("TensorDict", site, {label(name), detail::text(reason)});
  }

  std::map<std::string, Entry, std::less<>> entries_;
};

namespace detail {

template <Backend B>
void broadcast_dict(const OnStream<B>& to, TensorDict<B>& dict, int root, const Site& site);

}  // namespace detail

/// Replaces `dict` on all other ranks with a copy of that of `root`, in at most three launches. It blocks the
/// host for the names, shapes and values; the tensors arrive in the order of the target's stream. If the
/// root's dictionary is bad or past a limit, every rank gets the ArgumentError, and no dictionary changes.
template <OrderedTarget To>
void broadcast_tensor_dict(To&& to, TensorDict<BackendOf<To>>& dict, int root, Site site = Site::current()) {
  detail::broadcast_dict(detail::Access::route(to, site), dict, root, site);
}

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/objects/tensor_dict_impl.hpp>
#endif
