#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tutti/collectives/host_broadcast.hpp>
#include <tutti/comm/group.hpp>
#include <tutti/comm/region_set.hpp>
#include <tutti/memory/array.hpp>
#include <tutti/objects/manifest.hpp>

namespace tutti {
namespace detail {
template <Backend B>
class DictBroadcast;
}  // namespace detail

/// Named tensors in a back end's memory, and named host values, of any types. Its copies show the same
/// tensors. Setting a name replaces what it had.
template <Backend B>
class TensorDict {
 public:
  /// Borrows a buffer, under the shape that it has. A bad one is refused when it is used, so that in a
  /// broadcast all ranks hear of it.
  template <ReadableOn<Async<B>> T>
  void set_tensor(std::string_view name, T&& buffer) {
    set(name, entry_for(buffer));
  }

  /// Takes an Array over.
  template <Transferable T>
  void set_tensor(std::string_view name, ArrayOn<T, B>&& array) {
    const ArrayOn<T, B> taken = std::move(array);
    Entry entry = entry_for(taken);
    entry.owner = owner_of(taken);
    entry.writable = true;
    set(name, std::move(entry));
  }

  /// Keeps a copy of a host value.
  template <Serializable T>
  void set_value(std::string_view name, const T& value) {
    set(name, {.form = {.value_type = detail::Codec<T>::name(), .value = detail::encode<T>(value)}});
  }
  /// Keeps a text, as a `std::string`.
  void set_value(std::string_view name, std::string_view words) {
    set_value<std::string>(name, std::string{words});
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
    return find(name, site).form.is_tensor();
  }
  /// A tensor's shape.
  [[nodiscard]] Shape shape(std::string_view name, Site site = Site::current()) const {
    return find_tensor(name, site).form.shape;
  }
  /// A tensor's dtype.
  [[nodiscard]] DType dtype(std::string_view name, Site site = Site::current()) const {
    return find_tensor(name, site).form.dtype;
  }

  /// A tensor, whose elements must be `T`; `const T` if it was lent as const. The view lasts as the entry
  /// does.
  template <Transferable T>
  [[nodiscard]] View<T, B::memory> tensor(std::string_view name, Site site = Site::current()) const {
    const Entry& entry = find_tensor(name, site);
    if (entry.form.dtype != dtype_v<T> || entry.form.element_bytes != sizeof(T)) {
      refuse(name, site,
             {" has elements of ", element_name(entry.form.dtype, entry.form.element_bytes), ", not of ",
              element_name(dtype_v<T>, sizeof(T))});
    }
    // The locals here and in find_tensor are for nvcc 13, which garbles these lists if they name `entry`.
    if (const std::string& fault = entry.fault; !fault.empty()) refuse(name, site, {": ", fault});
    if (!entry.writable && !std::is_const_v<T>)
      refuse(name, site, {" was lent as const, so ask for const elements"});
    return {reinterpret_cast<T*>(entry.region.data), entry.form.shape};
  }

  /// A copy of a value, which must be a `T`.
  template <Serializable T>
  [[nodiscard]] T value(std::string_view name, Site site = Site::current()) const {
    const detail::ManifestEntry& form = find(name, site).form;
    if (form.is_tensor()) refuse(name, site, {" is a tensor, not a value"});
    const std::string wanted = detail::Codec<T>::name();
    if (form.value_type != wanted) refuse(name, site, {" holds ", form.value_type, ", not ", wanted});
    T result{};
    if (!detail::decode(form.value, result)) refuse(name, site, {" does not hold a whole ", wanted});
    return result;
  }

 private:
  friend detail::DictBroadcast<B>;

  struct Entry {
    detail::ManifestEntry form{};
    detail::Region region{};
    detail::Allocation owner{};
    bool writable = true;
    std::string fault{};  // what is wrong with the tensor
  };

  template <Buffer T>
  static Entry entry_for(T& buffer) {
    using namespace detail;
    Entry entry{.form = {.dtype = dtype_v<ElementOf<T>>, .element_bytes = sizeof(ElementOf<T>)},
                .region = region_of(buffer),
                .writable = Writable<T>};
    try {
      entry.form.shape = shape_of(buffer);
      if (element_count(entry.form.shape) != count_of(buffer))
        entry.fault =
            text({"it has the shape ", to_string(entry.form.shape), ", but ", count_of(buffer), " elements"});
      if (!is_contiguous(buffer)) entry.fault = strided_buffer;
    } catch (const ArgumentError&) {
      entry.fault = text({"a shape has at most ", max_dimensions, " extents, none of them negative"});
    }
    if (entry.region.data == nullptr && entry.region.bytes != 0)
      entry.fault = "it has elements, but its pointer is null";
    return entry;
  }

  void set(std::string_view name, Entry entry) {
    entry.form.name = name;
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
    const detail::ManifestEntry& form = entry.form;
    if (!form.is_tensor()) refuse(name, site, {" holds ", form.value_type, ", not a tensor"});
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

/// One call of `broadcast_tensor_dict`.
template <Backend B>
class DictBroadcast {
 public:
  DictBroadcast(OnStream<B> to, int root, const Site& site)
      : to_{to}, comm_{state_of(to)}, root_{root}, site_{site} {}

  void run(TensorDict<B>& dict) const {
    const HostBroadcast announcement{comm_, root_, origin, site_};
    const std::string manifest = announcement.share("a dictionary", [&] { return manifest_of(dict); });
    const bool is_root = to_.rank() == root_;
    // No two calls of a launch may write one place, so a root whose tensors overlap takes a copy too.
    if (is_root && !has_overlaps(dict)) return broadcast(dict, dict);

    std::vector<ManifestEntry> forms;
    if (!read_manifest(manifest, forms)) announcement.fail_as_malformed();
    TensorDict<B> received;
    announcement.or_fail([&] { received = allocate_for(std::move(forms)); });
    broadcast(is_root ? dict : received, received);
    if (is_root) return comm_.engine().finish(to_.stream(), origin.name, site_);
    dict = std::move(received);
  }

 private:
  using Entry = typename TensorDict<B>::Entry;
  static constexpr Origin origin = origin_named<"broadcast_tensor_dict">();

  [[nodiscard]] Op op_for(const Entry& from, const Entry& into) const {
    return {.kind = Kind::broadcast,
            .origin = origin,
            .dtype = into.form.dtype,
            .root = root_,
            .element_bytes = into.form.element_bytes,
            .in = from.region,
            .out = into.region,
            .site = site_};
  }

  /// Finds all that could stop the root later, while the other ranks can still be told.
  [[nodiscard]] std::string manifest_of(const TensorDict<B>& dict) const {
    if (dict.size() > max_dict_entries)
      refuse({"the dictionary has ", dict.size(), " entries, but the limit is ", max_dict_entries});
    std::size_t tensor_bytes = 0;
    for (const auto& [name, entry] : dict.entries_) {
      if (!entry.fault.empty()) refuse({"tensor ", dict.label(name), ": ", entry.fault});
      tensor_bytes += entry.form.tensor_bytes();
      if (tensor_bytes > max_dict_tensor_bytes) {
        refuse({"tensor ", dict.label(name), " of shape ", to_string(entry.form.shape),
                " takes the dictionary's tensors past the limit of ", max_dict_tensor_bytes, " bytes"});
      }
      try {
        comm_.inspect(op_for(entry, entry));
      } catch (const ArgumentError& error) {
        throw ArgumentError{text({error.what(), "\n  for tensor ", dict.label(name)})};
      }
    }
    if (const std::size_t bytes = write(dict, nullptr); bytes > max_object_bytes)
      refuse({"the dictionary's names, shapes and values take ", bytes, " bytes, but the limit is ",
              max_object_bytes});
    std::string manifest;
    write(dict, &manifest);
    return manifest;
  }

  static std::size_t write(const TensorDict<B>& dict, std::string* out) {
    ObjectWriter writer{out};
    writer.put_length(dict.size());
    for (const auto& [name, entry] : dict.entries_) write_entry(writer, entry.form);
    return writer.bytes;
  }

  static bool has_overlaps(const TensorDict<B>& dict) {
    RegionSet taken;
    for (const auto& [name, entry] : dict.entries_) {
      if (taken.touches(entry.region)) return true;
      taken.add(entry.region);
    }
    return false;
  }

  /// All tensors share one allocation, each as aligned as one of its own would be.
  [[nodiscard]] TensorDict<B> allocate_for(std::vector<ManifestEntry>&& forms) const {
    const auto padded = [](std::size_t bytes) { return (bytes + 255) / 256 * 256; };
    std::size_t total = 0;
    for (const ManifestEntry& form : forms) total += padded(form.tensor_bytes());
    const Allocation memory = B::Engine::allocate(total, comm_.engine().device());
    TensorDict<B> dict;
    std::byte* next = memory.get();
    for (ManifestEntry& form : forms) {
      const Region region{next, form.tensor_bytes()};
      next += padded(region.bytes);
      const std::string name = form.name;
      dict.set(name,
               {.form = std::move(form), .region = region, .owner = region.bytes == 0 ? nullptr : memory});
    }
    return dict;
  }

  void broadcast(const TensorDict<B>& from, const TensorDict<B>& into) const {
    Group group{to_, site_};
    auto source = from.entries_.begin();
    for (const auto& [name, entry] : into.entries_) {
      if (entry.region.bytes != 0) submit(group, op_for(source->second, entry));
      ++source;
    }
    group.launch();
  }

  [[noreturn]] void refuse(TextParts reason) const { comm_.info().refuse(origin.name, site_, reason); }

  OnStream<B> to_;
  CommState<B>& comm_;
  int root_;
  Site site_;
};

}  // namespace detail

/// Replaces `dict` on all other ranks with a copy of that of `root`, in at most three launches. It blocks the
/// host for the names, shapes and values; the tensors arrive in the order of the target's stream. If the
/// root's dictionary is bad or past a limit, every rank gets the ArgumentError, and no dictionary changes.
template <OrderedTarget To>
void broadcast_tensor_dict(To&& to, TensorDict<BackendOf<To>>& dict, int root, Site site = Site::current()) {
  detail::DictBroadcast<BackendOf<To>>{detail::Access::route(to, site), root, site}.run(dict);
}

}  // namespace tutti
