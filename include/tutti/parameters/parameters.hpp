#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/os/environment.hpp>
#include <tutti/parameters/copies.hpp>
#include <tutti/parameters/linear.hpp>

namespace tutti {
namespace detail {

/// A buffer that Parameters can borrow.
template <class T, class B>
concept ParameterBuffer = WritableOn<T, Communicator<B>> && Lasting<T>;

/// What Parameters owns.
template <Backend B>
struct Model {
  const Communicator<B>* world;
  typename B::Stream stream;
  Copies<B> copies;
  Entries<B> entries{};

  [[noreturn]] void refuse(std::string_view name, const char* call, const Site& site,
                           TextParts reason) const {
    state_at(*world, site).info().refuse(call, site, {"parameter ", in_quotes(name), ": ", text(reason)});
  }

  [[nodiscard]] const Entry<B>& at(std::string_view name, const char* call, const Site& site) const {
    const auto found = entries.find(name);
    if (found == entries.end()) refuse(name, call, site, {"it is not among the ", entries.size(), " added"});
    return *found;
  }
};

}  // namespace detail

/// This rank's parameters by name. It borrows the buffers, the context and the groups that marks name, which
/// must all outlive it. A parameter is replicated until it is marked: equal on all ranks of its pipeline
/// stage. Adding and marking are local, and change nothing if they throw.
template <Backend B>
class Parameters {
 public:
  /// Calls on the set go on `stream`.
  explicit Parameters(const ParallelContext<B>& ctx, typename B::Stream stream = B::default_stream())
      : model_{&ctx.world(), stream, detail::Copies<B>{ctx}} {}
  explicit Parameters(const ParallelContext<B>&&, typename B::Stream = {}) = delete;
  Parameters(Parameters&&) noexcept = default;
  Parameters& operator=(Parameters&&) noexcept = default;

  /// Adds a buffer, with the shape that it has. A weight that two layers of this rank share is added once.
  template <detail::ParameterBuffer<B> Values>
  void add(std::string_view name, Values&& values, Site site = Site::current()) {
    insert(name, shape_of(values), elements_of(name, values, site), {}, site);
  }

  /// The same with its gradient, which has as many elements, of any dtype.
  template <detail::ParameterBuffer<B> Values, detail::ParameterBuffer<B> Gradient>
    requires Reducible<ElementOf<Gradient>>
  void add(std::string_view name, Values&& values, Gradient&& gradient, Site site = Site::current()) {
    insert(name, shape_of(values), elements_of(name, values, site), elements_of(name, gradient, site), site);
  }

  /// The number of parameters on this rank.
  [[nodiscard]] std::size_t size() const { return model_.entries.size(); }
  /// Whether this rank has a parameter of this name.
  [[nodiscard]] bool contains(std::string_view name) const { return model_.entries.contains(name); }
  /// The parameter of this name. An unknown name is an ArgumentError.
  [[nodiscard]] const Parameter& at(std::string_view name, Site site = Site::current()) const {
    return model_.at(name, "Parameters::at", site);
  }
  /// Each Parameter, in name order.
  [[nodiscard]] auto begin() const { return model_.entries.begin(); }
  [[nodiscard]] auto end() const { return model_.entries.end(); }

  /// Marks a parameter as this rank's shard, cut among `group` as `config` says.
  void mark_sharded(std::string_view name, const Communicator<B>& group, const SplitConfig& config,
                    Site site = Site::current()) {
    const Call call{"mark_sharded", site};
    commit({cut(draft(name, call), group, config, nullptr, call)}, call);
  }

  /// The same from the shape of the whole, which a padded, uneven or replicated split needs.
  void mark_sharded(std::string_view name, const Communicator<B>& group, const SplitConfig& config,
                    const Shape& unsharded_shape, Site site = Site::current()) {
    const Call call{"mark_sharded", site};
    commit({cut(draft(name, call), group, config, &unsharded_shape, call)}, call);
  }

  /// The same from explicit slice pairs. Ranks that name the same box of the whole hold copies of it.
  void mark_sharded(std::string_view name, const Communicator<B>& group, const ShardedInfo& info,
                    Site site = Site::current()) {
    const Call call{"mark_sharded", site};
    commit({sharded(draft(name, call), group, info, true, call)}, call);
  }

  /// Marks every parameter of `module` as sharded: "mlp" has "mlp.weight" and "mlp.up.bias", and "" has all.
  /// `split_dim` counts in those with the most dimensions. One that lacks it, like a bias, stays as it is.
  void mark_all_sharded(std::string_view module, const Communicator<B>& group, SplitConfig config,
                        Site site = Site::current()) {
    const Call call{"mark_all_sharded", site};
    Drafts drafts = drafts_of(module, call);
    const Entry* deepest = &drafts.front();
    for (const Entry& entry : drafts) deepest = entry.shape.size() > deepest->shape.size() ? &entry : deepest;
    if (!detail::has_dimension(deepest->shape, config.split_dim))
      refuse(deepest->name, call, {to_string(deepest->shape), " has no dimension ", config.split_dim});
    config.split_dim = static_cast<int>(detail::axis_of(deepest->shape, config.split_dim));
    for (Entry& entry : drafts) {
      if (detail::has_dimension(entry.shape, config.split_dim))
        entry = cut(entry, group, config, nullptr, call);
    }
    commit(std::move(drafts), call);
  }

  /// Marks the matrices and biases of `module` as linear layers cut among `group`. A row-parallel layer's
  /// bias stays as it is.
  void mark_linear(std::string_view module, const Communicator<B>& group, Linear mode,
                   WeightLayout layout = WeightLayout::out_in, Site site = Site::current()) {
    const Call call{"mark_linear", site};
    Drafts drafts = drafts_of(module, call);
    if (std::none_of(drafts.begin(), drafts.end(),
                     [](const Entry& entry) { return entry.shape.size() == 2; }))
      refuse(module, call, {"it has no matrix; tutti::view gives a buffer a shape"});
    for (Entry& entry : drafts) {
      const bool is_bias = entry.shape.size() == 1;
      if (!is_bias && entry.shape.size() != 2)
        refuse(entry.name, call, {to_string(entry.shape), " is neither a matrix nor a bias"});
      if (!is_bias || mode == Linear::column)
        entry = cut(entry, group, {.split_dim = is_bias ? 0 : split_axis(mode, layout)}, nullptr, call);
    }
    commit(std::move(drafts), call);
  }

  /// Marks a parameter as one weight with a copy on each rank of `group`, all of which mark theirs.
  void mark_tied(std::string_view name, const Communicator<B>& group, TieOptions options = {},
                 Site site = Site::current()) {
    const Call call{"mark_tied", site};
    Entry entry = draft(name, call);
    if (entry.tie) refuse(name, call, {"it is tied already; tie it once, across all ranks that hold a copy"});
    if (options.key.empty()) options.key = name;
    for (const Entry& other : model_.entries) {
      if (other.tie && other.tie->key == options.key) {
        refuse(name, call,
               {detail::in_quotes(other.name), " has the key ", detail::in_quotes(options.key),
                " too; layers of one rank share one buffer, which is added once"});
      }
    }
    entry.tie = Tie{std::move(options), group.global_ranks()};
    entry.tie_group = &group;
    commit({entry}, call);
  }

  /// Marks a parameter, or all of a module, as seeing a part of the sequence on each tp rank, as a norm does.
  void mark_sequence_parallel(std::string_view module, Site site = Site::current()) {
    const Call call{"mark_sequence_parallel", site};
    Drafts drafts = drafts_of(module, call);
    for (Entry& entry : drafts) entry.sequence_parallel = true;
    commit(std::move(drafts), call);
  }

  /// Marks a parameter, or all of a module, as unrelated along an axis, as experts are along ep.
  void mark_distinct(std::string_view module, Axis axis, Site site = Site::current()) {
    const Call call{"mark_distinct", site};
    const auto index = static_cast<std::size_t>(axis);
    if (index >= detail::axis_count) refuse(module, call, {"there is no axis number ", index});
    Drafts drafts = drafts_of(module, call);
    for (Entry& entry : drafts) entry.distinct_along[index] = true;
    commit(std::move(drafts), call);
  }

  /// Takes all marks off a parameter, or off all of a module.
  void mark_replicated(std::string_view module, Site site = Site::current()) {
    const Call call{"mark_replicated", site};
    Drafts drafts = drafts_of(module, call);
    for (Entry& entry : drafts) entry = unmarked(entry.name, entry.shape, entry.values, entry.gradient);
    commit(std::move(drafts), call);
  }

 private:
  using Entry = detail::Entry<B>;
  using Drafts = std::vector<Entry>;

  struct Call {
    const char* name;
    Site site;
  };

  friend detail::Model<B>& model_of(Parameters& parameters) { return parameters.model_; }
  friend const detail::Model<B>& model_of(const Parameters& parameters) { return parameters.model_; }

  [[noreturn]] void refuse(std::string_view name, const Call& call, detail::TextParts reason) const {
    model_.refuse(name, call.name, call.site, reason);
  }

  template <Buffer T>
  detail::Elements elements_of(std::string_view name, T& buffer, const Site& site) const {
    if (!detail::is_contiguous(buffer)) refuse(name, {"Parameters::add", site}, {detail::strided_buffer});
    detail::Elements elements{detail::region_of(buffer), dtype_v<ElementOf<T>>, sizeof(ElementOf<T>)};
    if constexpr (Reducible<ElementOf<T>>) elements.kernel = detail::kernel_for<Communicator<B>, T>();
    return elements;
  }

  static Entry unmarked(std::string_view name, const Shape& shape, const detail::Elements& values,
                        const detail::Elements& gradient) {
    return {{.name = std::string{name},
             .shape = shape,
             .dtype = values.dtype,
             .bytes = {values.region.data, values.region.bytes},
             .gradient_dtype = gradient.dtype,
             .gradient_bytes = {gradient.region.data, gradient.region.bytes}},
            values,
            gradient};
  }

  void insert(std::string_view name, const Shape& shape, const detail::Elements& values,
              const detail::Elements& gradient, const Site& site) {
    const Call call{"Parameters::add", site};
    if (name.empty()) refuse(name, call, {"its name is empty"});
    if (contains(name)) refuse(name, call, {"it has been added already"});
    expect_room("buffer", name, shape, values, call);
    if (gradient.dtype != DType::opaque) expect_room("gradient", name, shape, gradient, call);
    if (values.region.overlaps(gradient.region)) refuse(name, call, {"the buffer and its gradient overlap"});
    const Entry& added = *model_.entries.insert(unmarked(name, shape, values, gradient)).first;
    for (const detail::Region& region : {values.region, gradient.region}) {
      if (region.bytes != 0) owners_by_end_[region.last()] = &added;
    }
    model_.copies.forget();
  }

  void expect_room(const char* role, std::string_view name, const Shape& shape,
                   const detail::Elements& elements, const Call& call) const {
    const detail::Region& region = elements.region;
    if (region.bytes / elements.element_bytes != element_count(shape, call.site)) {
      refuse(name, call,
             {"its shape is ", to_string(shape), ", but the ", role, " has ",
              region.bytes / elements.element_bytes, " elements"});
    }
    if (region.bytes != 0 && region.data == nullptr) refuse(name, call, {"the ", role, "'s pointer is null"});
    const auto next = owners_by_end_.upper_bound(region.first());
    if (next == owners_by_end_.end()) return;
    const Entry& other = *next->second;
    if (other.values.region.overlaps(region) || other.gradient.region.overlaps(region)) {
      refuse(name, call,
             {"the ", role, " overlaps memory of ", detail::in_quotes(other.name),
              "; a weight that layers share is added once"});
    }
  }

  [[nodiscard]] Entry draft(std::string_view name, const Call& call) const {
    return model_.at(name, call.name, call.site);
  }

  [[nodiscard]] Drafts drafts_of(std::string_view module, const Call& call) const {
    Drafts drafts;
    for (auto entry = model_.entries.lower_bound(module); entry != end() && entry->name.starts_with(module);
         ++entry) {
      if (module.empty() || entry->name.size() == module.size() || entry->name[module.size()] == '.')
        drafts.push_back(*entry);
    }
    if (drafts.empty()) refuse(module, call, {"no parameter or module has this name"});
    return drafts;
  }

  [[nodiscard]] Entry cut(const Entry& entry, const Communicator<B>& group, const SplitConfig& config,
                          const Shape* whole, const Call& call) const {
    ShardedInfo info;
    try {
      info = whole != nullptr ? shard_of(config, *whole, group.rank(), group.size(), call.site)
                              : sharded_info(config, entry.shape, group.rank(), group.size(), call.site);
    } catch (const ArgumentError& error) {
      const std::string_view reason = detail::reason_of(error);
      const bool needs_whole = whole == nullptr && config.contiguous_chunks.empty() &&
                               (config.replicate || config.remainder != Remainder::refuse);
      refuse(entry.name, call,
             {needs_whole ? "a padded, uneven or replicated split needs mark_sharded with the unsharded shape"
                          : reason.substr(0, reason.find('\n'))});
    }
    return sharded(entry, group, info, config.replicate, call);
  }

  [[nodiscard]] Entry sharded(Entry entry, const Communicator<B>& group, const ShardedInfo& info,
                              bool may_share_boxes, const Call& call) const {
    if (entry.sharding) refuse(entry.name, call, {"it is sharded already; mark_replicated takes that off"});
    if (entry.shape.size() > 1 ? entry.shape != info.local_shape
                               : element_count(entry.shape) != element_count(info.local_shape, call.site)) {
      refuse(entry.name, call,
             {"it is ", to_string(entry.shape), ", but the shard of ", to_string(info.unsharded_shape),
              " on rank ", group.rank(), " of ", group.size(), " is ", to_string(info.local_shape)});
    }
    element_count(info.unsharded_shape, call.site);
    if (const std::string flaw = detail::flaw_in(info); !flaw.empty()) refuse(entry.name, call, {flaw});
    entry.shape = info.local_shape;
    entry.sharding = Sharding{info, group.global_ranks()};
    entry.shard_group = &group;
    entry.may_share_boxes = may_share_boxes;
    return entry;
  }

  void expect_marks_fit(const Entry& entry, const Call& call) const {
    if (detail::share_a_peer(entry.shard_group, entry.tie_group))
      refuse(entry.name, call, {"it would be tied to a rank that holds another shard of it"});
    if (!entry.sequence_parallel) return;
    const Communicator<B>* tp = &model_.copies.along(Axis::tp);
    if (detail::share_a_peer(entry.shard_group, tp) ||
        entry.distinct_along[static_cast<std::size_t>(Axis::tp)])
      refuse(entry.name, call,
             {"it would differ along tp, but a sequence-parallel parameter is equal there"});
    if (detail::share_a_peer(entry.tie_group, tp) && entry.tie->gradient)
      refuse(entry.name, call,
             {"its gradient would be reduced along tp twice: as tied and as sequence-parallel"});
  }

  void commit(Drafts drafts, const Call& call) {
    for (const Entry& entry : drafts) expect_marks_fit(entry, call);
    model_.copies.forget();
    // The name, which orders the set, stays as it is.
    for (Entry& entry : drafts) const_cast<Entry&>(*model_.entries.find(entry.name)) = std::move(entry);
  }

  detail::Model<B> model_;
  std::map<std::uintptr_t, const Entry*> owners_by_end_;
};

}  // namespace tutti
