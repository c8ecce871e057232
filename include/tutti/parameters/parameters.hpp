#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/comm/holds.hpp>
#include <tutti/parallel/context.hpp>
#include <tutti/parallel/host_gather.hpp>
#include <tutti/parameters/linear.hpp>
#include <tutti/parameters/parameter_set.hpp>
#include <tutti/parameters/scalable.hpp>
#include <tutti/sharding/fused.hpp>

namespace tutti {
namespace detail {

/// A buffer that Parameters can borrow.
template <class T, class B>
concept ParameterBuffer = WritableOn<T, Communicator<B>> && BorrowedBuffer<T>;

}  // namespace detail

/// This rank's parameters by name. It borrows the buffers, the context and the groups that marks name, which
/// must all outlive it; pooled buffers it keeps alive. A parameter is replicated until it is marked: equal on
/// all ranks of its pipeline stage. Adding and marking are local, and change nothing if they throw.
template <Backend B>
class Parameters {
 public:
  /// Calls on the set go on `stream`.
  explicit Parameters(const ParallelContext<B>& ctx, typename B::Stream stream = B::default_stream())
      : set_{&ctx.world(), stream, ctx.mesh(), {&ctx.ep(), &ctx.pp(), &ctx.dp(), &ctx.cp(), &ctx.tp()}} {}
  explicit Parameters(const ParallelContext<B>&&, typename B::Stream = {}) = delete;
  Parameters(Parameters&&) noexcept = default;
  Parameters& operator=(Parameters&&) noexcept = default;

  /// Adds a buffer, with the shape that it has. A weight that two layers of this rank share is added once.
  template <detail::ParameterBuffer<B> Values>
  void add(std::string_view name, Values&& values, Site site = Site::current()) {
    insert(name, shape_of(values), untyped(name, values, site), {}, site);
  }

  /// The same with its gradient, which has as many elements, of any dtype.
  template <detail::ParameterBuffer<B> Values, detail::ParameterBuffer<B> Gradient>
    requires Reducible<ElementOf<Gradient>>
  void add(std::string_view name, Values&& values, Gradient&& gradient, Site site = Site::current()) {
    insert(name, shape_of(values), untyped(name, values, site), untyped_gradient(name, gradient, site), site);
  }

  /// Adds a buffer that holds shards one under the other, as `Checkpoint::load_fused` fills it. Each becomes
  /// a parameter of its own name, which is marked as sharded among `group`.
  template <detail::ParameterBuffer<B> Values>
  void add_fused(const Communicator<B>& group, const std::vector<FusedPart>& parts, Values&& values,
                 Site site = Site::current()) {
    insert_fused(group, parts, shape_of(values), untyped("fused", values, site), {}, site);
  }

  /// The same with its gradient.
  template <detail::ParameterBuffer<B> Values, detail::ParameterBuffer<B> Gradient>
    requires Reducible<ElementOf<Gradient>>
  void add_fused(const Communicator<B>& group, const std::vector<FusedPart>& parts, Values&& values,
                 Gradient&& gradient, Site site = Site::current()) {
    insert_fused(group, parts, shape_of(values), untyped("fused", values, site),
                 untyped_gradient("fused", gradient, site), site);
  }

  /// The number of parameters on this rank.
  [[nodiscard]] std::size_t size() const { return set_.parameters.size(); }
  /// Whether this rank has a parameter of this name.
  [[nodiscard]] bool contains(std::string_view name) const { return set_.parameters.contains(name); }
  /// The parameter of this name. An unknown name is an ArgumentError.
  [[nodiscard]] const Parameter& at(std::string_view name, Site site = Site::current()) const {
    return set_.at(name, "Parameters::at", site);
  }
  /// Each Parameter, in name order.
  [[nodiscard]] auto begin() const { return set_.parameters.begin(); }
  [[nodiscard]] auto end() const { return set_.parameters.end(); }

  /// Marks a parameter as this rank's shard, cut among `group` as `config` says.
  void mark_sharded(std::string_view name, const Communicator<B>& group, const SplitConfig& config,
                    Site site = Site::current());

  /// The same from the shape of the whole, which a padded, uneven or replicated split needs.
  void mark_sharded(std::string_view name, const Communicator<B>& group, const SplitConfig& config,
                    const Shape& unsharded_shape, Site site = Site::current());

  /// The same from explicit slice pairs. Ranks whose boxes of the whole overlap hold copies of the overlap.
  void mark_sharded(std::string_view name, const Communicator<B>& group, const ShardedInfo& info,
                    Site site = Site::current());

  /// Marks every parameter of `module` as sharded: "mlp" has "mlp.weight" and "mlp.up.bias", and "" has all.
  /// `split_dim` counts in those with the most dimensions. One that lacks it, like a bias, stays as it is.
  /// So does a vector whose size they have only along other dimensions, like a norm's gain.
  void mark_all_sharded(std::string_view module, const Communicator<B>& group, SplitConfig config,
                        Site site = Site::current());

  /// Marks the matrices and biases of `module` as linear layers cut among `group`. A bias is a vector beside
  /// a matrix, of the size of its output. Other vectors, and a row-parallel layer's bias, stay as they are.
  /// Where a vector may or may not be a bias that is cut, that is an ArgumentError.
  void mark_linear(std::string_view module, const Communicator<B>& group, Linear mode,
                   WeightLayout layout = WeightLayout::out_in, Site site = Site::current());

  /// Marks a parameter as one weight with a copy on each rank of `group`, all of which mark theirs.
  void mark_tied(std::string_view name, const Communicator<B>& group, TieOptions options = {},
                 Site site = Site::current());

  /// Marks a parameter, or all of a module, as seeing a part of the sequence on each tp rank, as a norm does.
  void mark_sequence_parallel(std::string_view module, Site site = Site::current());

  /// Marks a parameter, or all of a module, as unrelated along an axis, as experts are along ep.
  void mark_distinct(std::string_view module, Axis axis, Site site = Site::current());

  /// Takes all marks off a parameter, or off all of a module.
  void mark_replicated(std::string_view module, Site site = Site::current());

 private:
  friend detail::ParameterSet<B>& set_of(Parameters& parameters) { return parameters.set_; }
  friend const detail::ParameterSet<B>& set_of(const Parameters& parameters) { return parameters.set_; }

  /// Collective over the world, and fails no communicator. Why the layout does not add up or which copies
  /// differ, the same on all ranks; empty if all is well.
  friend std::string replica_error(const Parameters& parameters, const detail::UserCall& call) {
    return parameters.find_replica_error(call);
  }
  [[nodiscard]] std::string find_replica_error(const detail::UserCall& call) const;

  template <Buffer T>
  detail::UntypedBuffer untyped(std::string_view name, T& buffer, const Site& site) const {
    if (!detail::is_contiguous(buffer)) set_.refuse(name, "Parameters::add", site, {detail::strided_buffer});
    detail::UntypedBuffer result{detail::region_of(buffer), dtype_v<ElementOf<T>>, sizeof(ElementOf<T>)};
    if constexpr (Reducible<ElementOf<T>>) result.kernel = detail::kernel_for<Communicator<B>, T>();
    result.stored = detail::stored_as<ElementOf<T>>();
    result.block = detail::keep_alive(result.region);
    return result;
  }

  template <Buffer T>
  detail::UntypedBuffer untyped_gradient(std::string_view name, T& gradient, const Site& site) const {
    detail::UntypedBuffer result = untyped(name, gradient, site);
    result.scaled_kernel = detail::scaled_kernel_for<B, T>();
    return result;
  }

  void insert(std::string_view name, const Shape& shape, const detail::UntypedBuffer& values,
              const detail::UntypedBuffer& gradient, const Site& site);
  void insert_fused(const Communicator<B>& group, const std::vector<FusedPart>& parts, const Shape& shape,
                    const detail::UntypedBuffer& values, const detail::UntypedBuffer& gradient,
                    const Site& site);
  void erase(std::string_view name);

  detail::ParameterSet<B> set_;
  std::map<std::uintptr_t, const detail::ParameterInfo*> owners_by_end_;  // by each buffer's end address
};

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/parameters/parameters_impl.hpp>
#endif
