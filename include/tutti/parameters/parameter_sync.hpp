#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <tutti/comm/group.hpp>
#include <tutti/objects/codec.hpp>
#include <tutti/parameters/parameters.hpp>
#include <tutti/sharding/shard_copy.hpp>

namespace tutti {

/// How copies become equal.
enum class Sync : std::uint8_t {
  broadcast,  ///< all take those of their group's rank 0, so equal copies keep every bit
  average,    ///< all take the mean, which rounds; what is not floating-point is broadcast
};

/// What `reduce_gradients` covers.
struct GradientOptions {
  /// Whether it averages over dp and cp. CallGuard it off where GradientBuckets or an optimiser does that.
  bool data_parallel = true;
};

namespace detail {

constexpr bool is_floating(DType dtype) { return DType::float16 <= dtype && dtype <= DType::float8_e5m2; }

/// The contiguous bytes of a replica. A strided box goes through its own scratch memory.
template <Backend B>
class Packed {
 public:
  Packed(const Model<B>& model, const Replica<B>& replica, const Elements& elements, const Cause& cause)
      : model_{&model}, replica_{&replica}, elements_{&elements}, cause_{&cause} {}

  [[nodiscard]] Region pack() const {
    if (replica_->box == nullptr) return elements_->region;
    return visit(Toward::shard);
  }

  void unpack() const {
    if (replica_->box != nullptr) static_cast<void>(visit(Toward::whole));
  }

 private:
  [[nodiscard]] Region visit(Toward toward) const {
    const ShardedInfo info = box_as_shard(replica_->box->pair.local_slices, replica_->entry->shape);
    const std::size_t size = elements_->element_bytes;
    std::byte* const scratch = replica_->box->packed.get();
    Region packed{scratch, element_count(info.local_shape) * size};
    for_each_patch(info, info.slices_pairs[0], [&](const Patch& patch) {
      if (scratch == nullptr) {
        packed.data = elements_->region.data + patch.global.offset * size;
        return;
      }
      state_at(*model_->world, cause_->site)
          .engine()
          .copy(copy_of(toward, patch, scratch, elements_->region.data, size), model_->stream, cause_->name(),
                cause_->site);
    });
    return packed;
  }

  const Model<B>* model_;
  const Replica<B>* replica_;
  const Elements* elements_;
  const Cause* cause_;
};

/// One launch on a circle, of in-place calls on its replicas.
template <Backend B>
class Round {
 public:
  Round(const Model<B>& model, const Circle<B>& circle, const Cause& cause)
      : model_{model}, cause_{cause}, group_{circle.comm->on(model.stream), cause.site} {}

  /// Without a reduction, it broadcasts.
  void add(const Replica<B>& replica, const Elements& elements, std::optional<Reduction> reduction) {
    const Region region = packed_.emplace_back(model_, replica, elements, cause_).pack();
    submit(group_, {.kind = reduction ? Kind::all_reduce : Kind::broadcast,
                    .origin = cause_.origin,
                    .reduction = reduction.value_or(Reduction::sum),
                    .dtype = elements.dtype,
                    .element_bytes = elements.element_bytes,
                    .in = region,
                    .out = region,
                    .kernel = elements.kernel,
                    .site = cause_.site});
  }

  void launch() {
    group_.launch();
    for (const Packed<B>& packed : packed_) packed.unpack();
  }

 private:
  const Model<B>& model_;
  const Cause& cause_;
  Group<B> group_;
  std::vector<Packed<B>> packed_;
};

/// Reads the back end's memory through a window of bounded size.
template <Backend B>
std::uint64_t digest_of_memory(const Model<B>& model, const Region& region, const Cause& cause) {
  constexpr std::size_t window_bytes = std::size_t{4} << 20;
  auto& engine = state_at(*model.world, cause.site).engine();
  std::string window;
  std::uint64_t digest = 0;
  engine.finish(model.stream, cause.name(), cause.site);
  for (std::size_t offset = 0; offset < region.bytes; offset += window_bytes) {
    window.resize(std::min(window_bytes, region.bytes - offset));
    engine.copy({region_of(window).data, region.data + offset, window.size()}, model.stream, cause.name(),
                cause.site);
    engine.finish(model.stream, cause.name(), cause.site);
    digest = digest_of(window, digest);
  }
  return digest;
}

/// A parameter whose copies differ, and a line that says where.
struct Difference {
  std::string name;
  std::string line;
};

/// The differences in the circles that this rank is the first of.
template <Backend B>
std::vector<Difference> own_differences(Model<B>& model, const Cause& cause) {
  std::vector<Difference> found;
  std::map<const void*, std::uint64_t> known;
  for (const Circle<B>& circle : model.copies.fresh_circles(model.entries, cause)) {
    if (circle.replicas.empty()) continue;
    std::vector<std::uint64_t> own;
    for (const Replica<B>& replica : circle.replicas) {
      const auto [digest, is_new] =
          known.try_emplace(replica.box ? static_cast<const void*>(replica.box) : replica.entry);
      if (is_new)
        digest->second =
            digest_of_memory(model, Packed<B>{model, replica, replica.entry->values, cause}.pack(), cause);
      own.push_back(digest->second);
    }
    const auto all = gather_lists(*circle.comm, std::span<const std::uint64_t>{own}, cause);
    const CommInfo& info = state_at(*circle.comm, cause.site).info();
    for (std::size_t index = 0; info.rank == 0 && index < own.size(); ++index) {
      std::vector<int> others;
      for (int rank = 1; rank < info.size; ++rank) {
        if (all[to_size(rank) * own.size() + index] != own[index]) others.push_back(rank);
      }
      if (others.empty()) continue;
      const Replica<B>& replica = circle.replicas[index];
      found.push_back({replica.entry->name, text({"\n  ", replica.label(), " differs between rank 0 and ",
                                                  info.who(others), " of ", info.label()})});
    }
  }
  return found;
}

}  // namespace detail

/// Collective over the world. Makes all copies of each parameter equal: across dp in name order, then across
/// cp, tp and ep unless it differs there, then across its tie. Ranks that list different parameters get a
/// MismatchError that names one, before anything is written.
template <Backend B>
void initial_sync(Parameters<B>& parameters, Sync how = Sync::broadcast, Site site = Site::current()) {
  using namespace detail;
  const Cause cause{origin_named<"initial_sync">(), site};
  Model<B>& model = model_of(parameters);
  for (const Circle<B>& circle : model.copies.fresh_circles(model.entries, cause)) {
    Round<B> round{model, circle, cause};
    for (const Replica<B>& replica : circle.replicas) {
      const bool averages = how == Sync::average && is_floating(replica.entry->dtype);
      round.add(replica, replica.entry->values, averages ? std::optional{Reduction::avg} : std::nullopt);
    }
    round.launch();
  }
}

/// Collective over the world, with one launch for each group. Averages gradients over dp and cp, and sums
/// them over tp if sequence-parallel, over the ranks that replicate a part of a shard, and over a tie.
/// It blocks the host only when the set has changed since the last collective call on it.
template <Backend B>
void reduce_gradients(Parameters<B>& parameters, GradientOptions options = {}, Site site = Site::current()) {
  using namespace detail;
  const Cause cause{origin_named<"reduce_gradients">(), site};
  Model<B>& model = model_of(parameters);
  for (const Circle<B>& circle : model.copies.circles(model.entries, cause)) {
    if (circle.bond == Circle<B>::Bond::data && !options.data_parallel) continue;
    Round<B> round{model, circle, cause};
    for (const Replica<B>& replica : circle.replicas) {
      if (replica.gradient && replica.entry->has_gradient())
        round.add(replica, replica.entry->gradient, replica.gradient);
    }
    round.launch();
  }
}

/// Collective over the world, and blocks the host. The sorted names of the parameters whose copies differ in
/// any bit, the same on all ranks.
template <Backend B>
[[nodiscard]] std::vector<std::string> unequal_parameters(Parameters<B>& parameters,
                                                          Site site = Site::current()) {
  using namespace detail;
  const Cause cause{origin_named<"check_in_sync">(), site};
  Model<B>& model = model_of(parameters);
  using Names = std::vector<std::string>;
  Names own;
  for (const Difference& difference : own_differences(model, cause)) own.push_back(difference.name);
  std::set<std::string> names;
  for (const std::string& encoded : gather_texts(*model.world, encode<Names>(own), cause)) {
    Names list;
    if (!decode(encoded, list))
      state_at(*model.world, site)
          .fail_for_mismatch(cause.name(), site, {"a rank's names arrived malformed"});
    names.insert(list.begin(), list.end());
  }
  return {names.begin(), names.end()};
}

/// The same as a MismatchError on all ranks, which names the first 20 such parameters and their ranks.
template <Backend B>
void check_in_sync(Parameters<B>& parameters, Site site = Site::current()) {
  using namespace detail;
  constexpr std::size_t most_lines = 20;
  const Cause cause{origin_named<"check_in_sync">(), site};
  Model<B>& model = model_of(parameters);
  const std::vector<Difference> found = own_differences(model, cause);
  std::string own;
  for (std::size_t index = 0; index < found.size() && index <= most_lines; ++index) own += found[index].line;
  std::string lines;
  for (const std::string& more : gather_texts(*model.world, own, cause)) lines += more;
  if (lines.empty()) return;
  std::size_t end = 0;
  for (std::size_t line = 0; line < most_lines && end != std::string::npos; ++line)
    end = lines.find('\n', end + 1);
  state_at(*model.world, site)
      .fail_for_mismatch(cause.name(), site,
                         {"parameters that should be equal across ranks are not", lines.substr(0, end),
                          end == std::string::npos ? "" : "\n  and more, which unequal_parameters lists"});
}

}  // namespace tutti
