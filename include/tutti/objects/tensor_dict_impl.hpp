#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <tutti/collectives/host_broadcast.hpp>
#include <tutti/comm/group.hpp>
#include <tutti/comm/region_set.hpp>
#include <tutti/objects/manifest_codec.hpp>
#include <tutti/objects/tensor_dict.hpp>

namespace tutti::detail {

/// One call of `broadcast_tensor_dict`. The root broadcasts a manifest of names, shapes and values to the
/// other ranks' hosts. They allocate for it, and then all tensors are broadcast in one launch.
template <Backend B>
class DictBroadcast {
 public:
  DictBroadcast(OnStream<B> to, int root, const Site& site)
      : to_{to}, comm_{state_of(to)}, root_{root}, site_{site} {}

  void run(TensorDict<B>& dict) const {
    const HostBroadcast host_broadcast{comm_, root_, origin, site_};
    const std::string manifest = host_broadcast.run("a dictionary", [&] { return manifest_of(dict); });
    const bool is_root = to_.rank() == root_;
    // No two calls of a launch may write one place, so a root whose tensors overlap takes a copy too.
    if (is_root && !has_overlaps(dict)) return broadcast(dict, dict);

    std::vector<ManifestEntry> entries;
    if (!read_manifest(manifest, entries)) host_broadcast.fail_as_malformed();
    TensorDict<B> received =
        allocating_step(comm_, origin.name, site_, [&] { return allocate_for(std::move(entries)); });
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
            .dtype = into.metadata.dtype,
            .root = root_,
            .element_bytes = into.metadata.element_bytes,
            .in = from.region,
            .out = into.region,
            .site = site_};
  }

  /// Also makes every check that could fail on the root later, while the error can still reach all ranks.
  [[nodiscard]] std::string manifest_of(const TensorDict<B>& dict) const {
    if (dict.size() > max_dict_entries)
      refuse({"the dictionary has ", dict.size(), " entries, but the limit is ", max_dict_entries});
    std::size_t tensor_bytes = 0;
    for (const auto& [name, entry] : dict.entries_) {
      if (!entry.error.empty()) refuse({"tensor ", dict.label(name), ": ", entry.error});
      tensor_bytes += entry.metadata.tensor_bytes();
      if (tensor_bytes > max_dict_tensor_bytes) {
        refuse({"tensor ", dict.label(name), " of shape ", to_string(entry.metadata.shape),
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
    for (const auto& [name, entry] : dict.entries_) write_entry(writer, entry.metadata);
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
  [[nodiscard]] TensorDict<B> allocate_for(std::vector<ManifestEntry>&& entries) const {
    const auto padded = [](std::size_t bytes) { return (bytes + 255) / 256 * 256; };
    std::size_t total = 0;
    for (const ManifestEntry& metadata : entries) total += padded(metadata.tensor_bytes());
    const Allocation memory = detail::allocate_for<B>(origin.name, site_, total, comm_.engine().device());
    TensorDict<B> dict;
    std::byte* next = memory.get();
    for (ManifestEntry& metadata : entries) {
      const Region region{next, metadata.tensor_bytes()};
      next += padded(region.bytes);
      const std::string name = metadata.name;
      dict.set(
          name,
          {.metadata = std::move(metadata), .region = region, .owner = region.bytes == 0 ? nullptr : memory});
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

template <Backend B>
void broadcast_dict(const OnStream<B>& to, TensorDict<B>& dict, int root, const Site& site) {
  state_of(to).collective_step("broadcast_tensor_dict", site,
                               [&] { DictBroadcast<B>{to, root, site}.run(dict); });
}

}  // namespace tutti::detail
