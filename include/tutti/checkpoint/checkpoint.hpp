#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/checkpoint/load_request.hpp>
#include <tutti/checkpoint/set_access.hpp>
#include <tutti/checkpoint/stored_tensor.hpp>
#include <tutti/core/config.hpp>
#include <tutti/memory/copy.hpp>
#include <tutti/parallel/rng.hpp>
#include <tutti/parameters/parameters.hpp>
#include <tutti/sharding/fused.hpp>

namespace tutti {

/// How a Checkpoint loads.
struct CheckpointOptions {
  /// Called on the loading thread after each MiB or less. What it throws ends the load.
  std::function<void(const LoadProgress&)> progress{};
};

/// A .safetensors file, a Hugging Face folder or a nanotron folder, as whole tensors by name.
/// Only `resume` communicates, so ranks load what they like, in any order, from any number of threads.
class Checkpoint {
 public:
  /// Reads and checks the headers. A missing or malformed file is an ArgumentError that names it.
  TUTTI_INLINE explicit Checkpoint(std::filesystem::path path, CheckpointOptions options = {},
                                   Site site = Site::current());

  /// The stored tensors' names, in order.
  [[nodiscard]] TUTTI_INLINE std::vector<std::string> names(Site site = Site::current()) const;

  /// Whether it has a tensor of this name, or the metadata gives one this second name.
  [[nodiscard]] bool contains(std::string_view name) const { return contents_.catalog.contains(name); }

  /// What `save_checkpoint` was given. For safetensors files, their `__metadata__`.
  [[nodiscard]] const Metadata& metadata() const& { return contents_.metadata; }
  [[nodiscard]] Metadata metadata() && { return contents_.metadata; }

  /// The shape of the whole tensor, however it was sharded.
  [[nodiscard]] TUTTI_INLINE Shape shape(std::string_view name, Site site = Site::current()) const;

  /// The tensor's dtype; `opaque` for those that tutti cannot reduce, like BOOL.
  [[nodiscard]] TUTTI_INLINE DType dtype(std::string_view name, Site site = Site::current()) const;

  /// The dtype as the file spells it, like "BF16".
  [[nodiscard]] TUTTI_INLINE std::string_view stored_dtype(std::string_view name,
                                                           Site site = Site::current()) const;

  /// Fills `shard`, in host memory or the back end's, with this rank's slices under `config`, and its padding
  /// with zeros. Floating-point dtypes are converted, and a buffer of `std::byte` gets the stored bytes.
  /// A value outside the buffer's range is an ArgumentError, as is converting a weight that has a scale.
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
    const detail::LoadRequest request = request_for(name, &info, detail::load_buffer_of(shard), site);
    run({&request, 1}, detail::backend_copy_on(to, detail::memory_of<Shard>(), call, site), site);
  }

  /// The same for the whole tensor.
  template <OrderedTarget To, detail::CopyableOn<To> Whole>
    requires Writable<Whole>
  void load(To&& to, std::string_view name, Whole&& whole, Site site = Site::current()) const {
    const detail::LoadRequest request = request_for(name, nullptr, detail::load_buffer_of(whole), site);
    run({&request, 1}, detail::backend_copy_on(to, detail::memory_of<Whole>(), call, site), site);
  }

  /// Fills `fused` with the shards of several tensors, one under the other, as `load` would each. All are
  /// checked before it changes.
  template <OrderedTarget To, detail::CopyableOn<To> Fused>
    requires Writable<Fused>
  void load_fused(To&& to, const std::vector<FusedPart>& parts, Fused&& fused,
                  Site site = Site::current()) const {
    run(requests_for(parts, detail::load_buffer_of(fused), site),
        detail::backend_copy_on(to, detail::memory_of<Fused>(), call, site), site);
  }

  /// Slices into host memory, which needs no communicator.
  template <detail::HostBuffer Shard>
    requires Writable<Shard>
  void load(std::string_view name, const ShardedInfo& info, Shard&& shard,
            Site site = Site::current()) const {
    const detail::LoadRequest request = request_for(name, &info, detail::load_buffer_of(shard), site);
    run({&request, 1}, {}, site);
  }

  /// A whole tensor into host memory.
  template <detail::HostBuffer Whole>
    requires Writable<Whole>
  void load(std::string_view name, Whole&& whole, Site site = Site::current()) const {
    const detail::LoadRequest request = request_for(name, nullptr, detail::load_buffer_of(whole), site);
    run({&request, 1}, {}, site);
  }

  /// Fills every parameter as it is marked. A tied one that is not there by its name is sought by its key.
  /// Names, shapes, dtypes and ranges are checked before any buffer changes. A parameter whose elements have
  /// no dtype, like `std::byte`, takes that of its tensor, and is saved with it.
  template <Backend B>
  void load(Parameters<B>& parameters, Site site = Site::current()) const {
    const detail::ParameterSet<B>& set = set_of(parameters);
    std::vector<const detail::ParameterInfo*> all;
    detail::local_step(call, site, [&] {
      for (const detail::ParameterInfo& parameter : set.parameters) all.push_back(&parameter);
    });
    load_all(all, detail::backend_copy_on(set.world->on(set.stream), B::memory, call, site), site);
  }

  /// Collective over the parameters' world, on any mesh. Loads them, and their OptimizerState if they have
  /// one. If the checkpoint lacks any of that, or holds state that would be lost, all ranks get an
  /// ArgumentError and nothing changes.
  template <Backend B>
  void resume(Parameters<B>& parameters, Site site = Site::current()) const {
    resume_all(parameters, nullptr, site);
  }

  /// The same with this rank's random states.
  template <Backend B>
  void resume(Parameters<B>& parameters, RngTracker& rng, Site site = Site::current()) const {
    resume_all(parameters, &rng, site);
  }

 private:
  template <Backend B>
  void resume_all(Parameters<B>& parameters, RngTracker* rng, const Site& site) const {
    using namespace detail;
    with_access_to(parameters, {origin_named<"Checkpoint::resume">(), site},
                   [&](const SetAccess& set) { resume_set(set, rng); });
  }

  static constexpr const char* call = "Checkpoint::load";

  TUTTI_INLINE const detail::StoredTensor& find(std::string_view name, const char* caller,
                                                const Site& site) const;
  [[nodiscard]] TUTTI_INLINE ShardedInfo shard_for(std::string_view name, const SplitConfig& config, int rank,
                                                   int size, const Site& site) const;
  [[nodiscard]] TUTTI_INLINE detail::LoadRequest request_for(std::string_view name, const ShardedInfo* info,
                                                             const detail::LoadBuffer& buffer,
                                                             const Site& site) const;
  [[nodiscard]] TUTTI_INLINE std::vector<detail::LoadRequest> requests_for(
      const std::vector<FusedPart>& parts, const detail::LoadBuffer& fused, const Site& site) const;
  [[nodiscard]] TUTTI_INLINE std::string_view stored_name_of(const Parameter& parameter,
                                                             const Site& site) const;
  [[nodiscard]] TUTTI_INLINE std::vector<detail::LoadRequest> requests_for(
      std::span<const detail::ParameterInfo* const> parameters, const char* caller, const Site& site) const;
  TUTTI_INLINE void resume_set(const detail::SetAccess& set, RngTracker* rng) const;
  TUTTI_INLINE void load_all(std::span<const detail::ParameterInfo* const> parameters,
                             detail::BackendCopy backend_copy, const Site& site) const;
  TUTTI_INLINE void run(std::span<const detail::LoadRequest> requests, detail::BackendCopy backend_copy,
                        const Site& site) const;

  std::filesystem::path path_;
  CheckpointOptions options_;
  detail::CheckpointContents contents_;
};

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/checkpoint/checkpoint_impl.hpp>
#include <tutti/checkpoint/resume_impl.hpp>
#endif
