#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/checkpoint/catalog.hpp>
#include <tutti/checkpoint/loader.hpp>
#include <tutti/checkpoint/nearest_name.hpp>
#include <tutti/memory/copy.hpp>
#include <tutti/os/environment.hpp>
#include <tutti/parameters/parameters.hpp>

namespace tutti {

/// How a Checkpoint loads.
struct CheckpointOptions {
  /// Called on the loading thread after each MiB or less. What it throws ends the load.
  std::function<void(const LoadProgress&)> progress{};
};

/// A .safetensors file, a Hugging Face folder or a nanotron folder, as whole tensors by name.
/// Nothing here communicates, so ranks load what they like, in any order, from any number of threads.
class Checkpoint {
 public:
  /// Reads and checks the headers. A missing or malformed file is an ArgumentError that names it.
  explicit Checkpoint(std::filesystem::path path, CheckpointOptions options = {}, Site site = Site::current())
      : path_{std::move(path)}, options_{std::move(options)} {
    detail::reporting("Checkpoint", site, [&] {
      if (path_.empty()) detail::reject(path_, {"the path is empty"});
      catalog_ = detail::read_catalog(std::filesystem::absolute(path_));
    });
  }

  /// The tensors' names, in order.
  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> all;
    all.reserve(catalog_.size());
    for (const auto& [name, tensor] : catalog_) all.push_back(name);
    return all;
  }

  /// Whether it has a tensor of this name.
  [[nodiscard]] bool contains(std::string_view name) const { return catalog_.contains(name); }

  /// The shape of the whole tensor, however it was sharded.
  [[nodiscard]] Shape shape(std::string_view name, Site site = Site::current()) const {
    return find(name, "Checkpoint::shape", site).shape;
  }

  /// The tensor's dtype; `opaque` for those that tutti cannot reduce, like BOOL.
  [[nodiscard]] DType dtype(std::string_view name, Site site = Site::current()) const {
    return find(name, "Checkpoint::dtype", site).type->dtype;
  }

  /// The dtype as the file spells it, like "BF16".
  [[nodiscard]] std::string_view stored_dtype(std::string_view name, Site site = Site::current()) const {
    return find(name, "Checkpoint::stored_dtype", site).type->name;
  }

  /// Fills `shard`, in host memory or the back end's, with this rank's slices under `config`, and its padding
  /// with zeros. Floating-point dtypes are converted, and a buffer of `std::byte` gets the stored bytes.
  /// It follows the work on the target's stream, and blocks the host.
  template <OrderedTarget To, detail::CopyableOn<To> Shard>
    requires Writable<Shard>
  void load(To&& to, std::string_view name, const SplitConfig& config, Shard&& shard,
            Site site = Site::current()) const {
    load(to, name, shard_for(name, config, to.rank(), to.size(), site), shard, site);
  }

  /// The same with explicit slice pairs.
  template <OrderedTarget To, detail::CopyableOn<To> Shard>
    requires Writable<Shard>
  void load(To&& to, std::string_view name, const ShardedInfo& info, Shard&& shard,
            Site site = Site::current()) const {
    const detail::Request request = request_for(name, &info, shard, site);
    run({&request, 1}, detail::transfer_on(to, detail::memory_of<Shard>(), call, site), site);
  }

  /// The same for the whole tensor.
  template <OrderedTarget To, detail::CopyableOn<To> Whole>
    requires Writable<Whole>
  void load(To&& to, std::string_view name, Whole&& whole, Site site = Site::current()) const {
    const detail::Request request = request_for(name, nullptr, whole, site);
    run({&request, 1}, detail::transfer_on(to, detail::memory_of<Whole>(), call, site), site);
  }

  /// Slices into host memory, which needs no communicator.
  template <detail::HostBuffer Shard>
    requires Writable<Shard>
  void load(std::string_view name, const ShardedInfo& info, Shard&& shard,
            Site site = Site::current()) const {
    const detail::Request request = request_for(name, &info, shard, site);
    run({&request, 1}, {}, site);
  }

  /// A whole tensor into host memory.
  template <detail::HostBuffer Whole>
    requires Writable<Whole>
  void load(std::string_view name, Whole&& whole, Site site = Site::current()) const {
    const detail::Request request = request_for(name, nullptr, whole, site);
    run({&request, 1}, {}, site);
  }

  /// Fills every parameter as it is marked. A tied one that is not there by its name is sought by its key.
  /// All names, shapes and dtypes are checked before any buffer changes.
  template <Backend B>
  void load(Parameters<B>& parameters, Site site = Site::current()) const {
    const detail::Model<B>& model = model_of(parameters);
    std::vector<detail::Request> requests;
    for (const detail::Entry<B>& entry : model.entries) {
      const bool by_key = entry.tie && !contains(entry.name) && contains(entry.tie->key);
      const Destination destination{entry.values.region, entry.shape, entry.values.element_bytes,
                                    detail::stored_type(entry.dtype)};
      requests.push_back(checked(by_key ? entry.tie->key : entry.name,
                                 entry.sharding ? &*entry.sharding : nullptr, destination, site));
    }
    run(requests, detail::transfer_on(model.world->on(model.stream), B::memory, call, site), site);
  }

 private:
  static constexpr const char* call = "Checkpoint::load";

  /// A buffer without its type.
  struct Destination {
    detail::Region region;
    Shape shape;
    std::size_t element_bytes;
    const detail::StoredType* type;  // null if the format has no name for it
    bool is_raw = false;
  };

  const detail::StoredTensor& find(std::string_view name, const char* caller, const Site& site) const {
    const auto found = catalog_.find(name);
    if (found != catalog_.end()) return found->second;
    detail::refuse(caller, site,
                   {detail::in_quotes(path_.native()), ": it has no tensor ", detail::excerpt(name),
                    catalog_.empty() ? ", nor any other" : "; the nearest is ",
                    catalog_.empty() ? "" : detail::excerpt(detail::nearest_name(catalog_, name))});
  }

  [[noreturn]] void refuse(std::string_view name, const Site& site, detail::TextParts reason) const {
    const detail::StoredTensor& tensor = find(name, call, site);
    detail::refuse(
        call, site,
        {detail::in_quotes(tensor.shards[0].file->path), ": tensor ", detail::excerpt(name), " is ",
         to_string(tensor.shape), " of ", tensor.type->name, ", but ", detail::text(reason)});
  }

  [[nodiscard]] ShardedInfo shard_for(std::string_view name, const SplitConfig& config, int rank, int size,
                                      const Site& site) const {
    const Shape& whole = find(name, call, site).shape;
    try {
      return shard_of(config, whole, rank, size, site);
    } catch (const ArgumentError& error) {
      const std::string_view reason = detail::reason_of(error);
      refuse(name, site, {"tutti ", reason.substr(0, reason.find('\n'))});
    }
  }

  template <Buffer T>
  detail::Request request_for(std::string_view name, const ShardedInfo* info, T& buffer,
                              const Site& site) const {
    using Element = ElementOf<T>;
    if (!detail::is_contiguous(buffer)) refuse(name, site, {detail::strided_buffer});
    return checked(name, info,
                   {detail::region_of(buffer), shape_of(buffer), sizeof(Element),
                    detail::stored_type_of<Element>(), std::same_as<Element, std::byte>},
                   site);
  }

  /// The dtype in which the buffer is filled.
  [[nodiscard]] const detail::StoredType& type_for(std::string_view name, const detail::StoredType& stored,
                                                   const Destination& buffer, const Site& site) const {
    const bool same_size =
        buffer.type == nullptr && stored.dtype == DType::opaque && stored.bytes() == buffer.element_bytes;
    // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): stored types are entries of a static table
    if (buffer.is_raw || buffer.type == &stored || same_size) return stored;
    if (buffer.type != nullptr && stored.to_float != nullptr && buffer.type->from_float != nullptr)
      return *buffer.type;
    refuse(
        name, site,
        {"the buffer holds ", buffer.type != nullptr ? buffer.type->name : "a type without a dtype",
         "; only floating-point dtypes of 8 bits or more convert, and std::byte takes any as it is stored"});
  }

  [[nodiscard]] detail::Request checked(std::string_view name, const ShardedInfo* info,
                                        const Destination& buffer, const Site& site) const {
    const detail::StoredTensor& tensor = find(name, call, site);
    const detail::StoredType& type = type_for(name, *tensor.type, buffer, site);
    if (info != nullptr) {
      if (info->unsharded_shape != tensor.shape)
        refuse(name, site, {"the slices are those of a tensor of shape ", to_string(info->unsharded_shape)});
      if (!detail::has_countable_bits(info->local_shape))
        refuse(name, site, {"the shard's shape is too large"});
      element_count(info->local_shape, site);
      if (const std::string flaw = detail::flaw_in(*info); !flaw.empty()) refuse(name, site, {flaw});
    }
    if (type.bytes() == 0 &&
        (info != nullptr || tensor.shards.size() != 1 || tensor.shards[0].shape != tensor.shape))
      refuse(name, site, {"values of less than a byte cannot be sliced or joined"});

    const Shape& shape = info != nullptr ? info->local_shape : tensor.shape;
    const bool has_comparable_shape = buffer.shape.size() > 1 && buffer.element_bytes == type.bytes();
    if (buffer.region.bytes != element_count(shape) * type.bits / 8 ||
        (has_comparable_shape && buffer.shape != shape)) {
      refuse(name, site,
             {"the buffer's shape is ", to_string(buffer.shape), " where ",
              info != nullptr ? "the shard" : "it", " needs ", to_string(shape), ", which is ",
              element_count(shape) * type.bits / 8 / buffer.element_bytes, " elements"});
    }
    if (buffer.region.bytes != 0 && buffer.region.data == nullptr)
      refuse(name, site, {"the buffer's pointer is null"});
    return {name, &tensor, info, buffer.region.data, &type};
  }

  void run(std::span<const detail::Request> requests, detail::Transfer transfer, const Site& site) const {
    std::uint64_t total = 0;
    for (const detail::Request& request : requests) total += request.stored_bytes();
    detail::Loader loader{std::move(transfer), options_.progress, total};
    detail::reporting(call, site, [&] {
      for (const detail::Request& request : requests) loader.load(request);
    });
  }

  std::filesystem::path path_;
  CheckpointOptions options_;
  detail::Catalog catalog_;
};

}  // namespace tutti
