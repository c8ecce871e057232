#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <tutti/comm/communicator.hpp>
#include <tutti/comm/group.hpp>
#include <tutti/comm/holds.hpp>
#include <tutti/comm/region_set.hpp>
#include <tutti/parameters/ready_gradients.hpp>
#include <tutti/parameters/scalable.hpp>

namespace tutti {

/// How GradientBuckets groups and combines. All ranks give the same.
struct BucketOptions {
  /// A bucket takes gradients until it holds this many bytes.
  std::size_t bucket_bytes = std::size_t{25} << 20;
  /// How the ranks' gradients are combined.
  Reduction reduction = sum;
  /// Multiplies every value before the sum. Unless it is 1, the gradients are floats of 16 bits or more.
  double scale = 1;
};

template <Backend B>
class GradientBuckets;

/// Any borrowed buffer that can be reduced on a back end, so that one list can mix dtypes.
template <Backend B>
class Gradient {
 public:
  template <WritableOn<Async<B>> T>
    requires Reducible<ElementOf<T>>
  Gradient(T&& buffer)  // NOLINT(bugprone-forwarding-reference-overload): a Gradient is no buffer
      : region_{detail::region_of(buffer)},
        dtype_{dtype_v<ElementOf<T>>},
        contiguous_{detail::is_contiguous(buffer)},
        kernel_{detail::kernel_for<Async<B>, T>()},
        scaling_{.kernel = detail::scaled_kernel_for<B, T>()},
        block_{detail::keep_alive(region_)} {}

 private:
  friend GradientBuckets<B>;

  [[nodiscard]] detail::Op all_reduce(Reduction reduction, const Site& site) const {
    detail::Op op{.kind = detail::Kind::all_reduce,
                  .origin = detail::origin_named<"GradientBuckets">(),
                  .reduction = reduction,
                  .dtype = dtype_,
                  .element_bytes = size_of(dtype_),
                  .in = region_,
                  .out = region_,
                  .kernel = kernel_,
                  .site = site};
    if (scaling_.factor != 1) op.kernel.scaling = &scaling_;
    return op;
  }

  detail::Region region_;
  DType dtype_;
  bool contiguous_;
  detail::Kernel kernel_;
  detail::Scaling scaling_;
  std::shared_ptr<void> block_;  // keeps pooled memory alive
};

/// All-reduces many gradients in place, in a few launches that run beside the work that produces the rest.
/// In each step, call `ready` as each gradient is produced, and then `finish`. Buckets launch in their order,
/// whatever the order of `ready`. The communicator must outlive it, as must gradients that are not pooled.
template <Backend B>
class GradientBuckets {
 public:
  /// Collective, and blocks the host. `gradients` are listed in the order in which they tend to be produced,
  /// on the stream of `to`. Ranks that differ in a size, a dtype or an option get a MismatchError.
  template <OrderedTarget To, std::ranges::input_range List = std::initializer_list<Gradient<B>>>
    requires std::same_as<BackendOf<To>, B> &&
                 std::convertible_to<std::ranges::range_reference_t<List>, Gradient<B>> &&
                 (std::ranges::borrowed_range<List> ||
                  std::convertible_to<std::ranges::range_value_t<List>, Gradient<B>>)
  GradientBuckets(const To& to, List&& gradients, const BucketOptions& options = {},
                  Site site = Site::current())
      : target_{detail::Access::route(to, site).async()}, options_{options} {
    state_of(target_).collective_step(origin.name, site, [&] {
      for (auto&& gradient : gradients) gradients_.emplace_back(gradient);
      expect_usable(site);
      for (std::size_t index = 0, bytes = 0; index < gradients_.size(); ++index) {
        bytes += gradients_[index].region_.bytes;
        if (bytes < options.bucket_bytes && index + 1 < gradients_.size()) continue;
        ends_.push_back(index + 1);
        bytes = 0;
      }
      is_ready_.resize(gradients_.size());
      ready_regions_ = std::make_unique<detail::ReadyGradients>();
      works_.reserve(ends_.size());
      set_scale(options.scale, site);
      expect_same_gradients_everywhere(site);
    });
  }

  GradientBuckets(GradientBuckets&&) noexcept = default;
  GradientBuckets& operator=(GradientBuckets&&) noexcept = default;
  /// Waits for what has been launched, and launches nothing.
  ~GradientBuckets() { works_.clear(); }

  /// The number of gradients.
  [[nodiscard]] std::size_t size() const { return gradients_.size(); }
  /// The number of buckets, and so of launches in a step.
  [[nodiscard]] std::size_t bucket_count() const { return ends_.size(); }
  /// How many buckets this step has launched.
  [[nodiscard]] std::size_t launched() const { return works_.size(); }

  /// The work now on the stream completes gradient `index`, which is then left alone until `finish`:
  /// a `reduce_gradients` that would change it is a MismatchError.
  void ready(std::size_t index, Site site = Site::current()) {
    if (index >= size()) refuse(site, {"there is no gradient ", index, " among ", size()});
    if (is_ready_[index]) refuse(site, {"gradient ", index, " is ready already; finish() ends a step"});
    state_of(target_).collective_step(origin.name, site,
                                      [&] { ready_regions_->add(gradients_[index].region_); });
    is_ready_[index] = true;
    in_step_ = true;
    while (ready_prefix_ < size() && is_ready_[ready_prefix_]) ++ready_prefix_;
    launch_up_to(ready_prefix_, site);
  }

  /// Ends the step: takes all other gradients as ready, and waits as `Work::wait` does.
  void finish(Site site = Site::current()) {
    if (ready_regions_) ready_regions_->clear();
    launch_up_to(size(), site);
    for (Work& work : works_) work.wait(site);
    works_.clear();
    is_ready_.assign(size(), false);
    ready_prefix_ = 0;
    in_step_ = false;
  }

  /// Collective, between steps, and blocks the host. Changes `BucketOptions::scale`.
  void set_scale(double scale, Site site = Site::current()) {
    if (in_step_) refuse(site, {"the scale cannot change during a step; call finish() first"});
    // By its bits, since under -ffast-math NaN may equal 1.
    if (std::bit_cast<std::uint64_t>(scale) != std::bit_cast<std::uint64_t>(1.0))
      expect_scalable(scale, site);
    const Settings own{size(), options_.bucket_bytes, static_cast<std::uint64_t>(options_.reduction),
                       std::bit_cast<std::uint64_t>(scale)};
    const auto settings = detail::gather_values(state_of(target_), own, origin, site);
    for (std::size_t rank = 0; rank < settings.size(); ++rank) {
      if (settings[rank] != settings[0])
        fail_for_mismatch(settings[0].describe(), rank, settings[rank].describe(), site);
    }
    for (Gradient<B>& gradient : gradients_) gradient.scaling_.factor = scale;
  }

 private:
  static constexpr detail::Origin origin = detail::origin_named<"GradientBuckets">();

  /// What all ranks must agree on, apart from the gradients themselves.
  struct Settings {
    std::uint64_t gradients, bucket_bytes, reduction, scale;

    bool operator==(const Settings&) const = default;
    [[nodiscard]] std::string describe() const {
      return detail::text({name_of(static_cast<Reduction>(reduction)), " of ", gradients,
                           " gradients in buckets of ", bucket_bytes, " bytes, with the scale ",
                           scale_text(std::bit_cast<double>(scale))});
    }
  };

  /// What they must agree on about one gradient.
  struct GradientInfo {
    std::uint64_t elements, dtype;

    bool operator==(const GradientInfo&) const = default;
    [[nodiscard]] std::string describe(std::size_t index) const {
      return detail::text({"gradient ", index, " is ", elements, " ", name_of(static_cast<DType>(dtype))});
    }
  };

  static std::string scale_text(double scale) {
    char digits[32];
    std::snprintf(digits, sizeof digits, "%.17g", scale);
    return digits;
  }

  void launch_up_to(std::size_t end, const Site& site) {
    while (launched() < bucket_count() && ends_[launched()] <= end) {
      Group group{target_, site};
      for (std::size_t index = works_.empty() ? 0 : ends_[launched() - 1]; index < ends_[launched()]; ++index)
        detail::submit(group, gradients_[index].all_reduce(options_.reduction, site));
      works_.push_back(group.launch());
    }
  }

  /// Makes every check that a launch makes, so that none fails in the middle of a step.
  void expect_usable(const Site& site) const {
    auto& comm = state_of(target_);
    detail::Op options{.origin = origin, .reduction = options_.reduction, .site = site};
    detail::Validation{options, comm.info()}.run();
    detail::RegionSet taken;
    for (std::size_t index = 0; index < size(); ++index) {
      const Gradient<B>& gradient = gradients_[index];
      if (!gradient.contiguous_) refuse(site, {"gradient ", index, ": ", detail::strided_buffer});
      for (std::size_t other = 0; other < index && taken.touches(gradient.region_); ++other) {
        if (gradients_[other].region_.overlaps(gradient.region_))
          refuse(site, {"gradients ", other, " and ", index, " overlap; list a tied weight's gradient once"});
      }
      taken.add(gradient.region_);
      try {
        detail::Op op = gradient.all_reduce(options_.reduction, site);
        detail::Validation{op, comm.info()}.run();
        comm.inspect(op);
      } catch (const ArgumentError& error) {
        throw ArgumentError{detail::text({error.what(), "\n  for gradient ", index})};
      }
    }
  }

  /// NCCL takes the scale in the gradient's dtype, so on every back end that must be able to hold it.
  void expect_scalable(double scale, const Site& site) const {
    if (options_.reduction != sum)
      refuse(site, {"a scale goes with the sum, but the reduction is ", name_of(options_.reduction)});
    for (std::size_t index = 0; index < size(); ++index) {
      const DType dtype = gradients_[index].dtype_;
      if (!detail::is_scalable(dtype))
        refuse(site,
               {"gradient ", index, " is ", name_of(dtype), ", but a scale needs floats of 16 bits or more"});
      const bool fits = dtype == DType::float16    ? detail::is_finite_nonzero_in<float16>(scale)
                        : dtype == DType::bfloat16 ? detail::is_finite_nonzero_in<bfloat16>(scale)
                        : dtype == DType::float32  ? detail::is_finite_nonzero_in<float>(scale)
                                                   : detail::is_finite_nonzero_in<double>(scale);
      if (!fits && std::bit_cast<std::uint64_t>(scale) << 1 != 0) {
        refuse(site, {"the scale ", scale_text(scale), " is out of the range of gradient ", index,
                      ", which is ", name_of(dtype)});
      }
    }
  }

  /// Each rank compares its list with rank 0's, and all learn of the first difference.
  void expect_same_gradients_everywhere(const Site& site) const {
    using namespace detail;
    std::vector<GradientInfo> own;
    own.reserve(size());
    for (const Gradient<B>& gradient : gradients_)
      own.push_back(
          {gradient.region_.bytes / size_of(gradient.dtype_), static_cast<std::uint64_t>(gradient.dtype_)});
    std::vector<GradientInfo> first(size());
    run_on_host(state_of(target_),
                with_buffers(target_, {.kind = Kind::broadcast, .origin = origin, .site = site}, own, first));
    struct FirstDifference {
      std::size_t index = 0;
      GradientInfo info{};
    } found;
    while (found.index < size() && own[found.index] == first[found.index]) ++found.index;
    if (found.index < size()) found.info = own[found.index];
    for (std::size_t rank = 0;
         const auto& [index, info] : gather_values(state_of(target_), found, origin, site)) {
      if (index < size()) fail_for_mismatch(first[index].describe(index), rank, info.describe(index), site);
      ++rank;
    }
  }

  void fail_for_mismatch(const std::string& first, std::size_t rank, const std::string& other,
                         const Site& site) const {
    state_of(target_).fail_for_disagreement(origin.name, site, "the gradient buckets", first, rank, other);
  }

  [[noreturn]] void refuse(const Site& site, detail::TextParts reason) const {
    state_of(target_).info().refuse(origin.name, site, reason);
  }

  std::vector<Work> works_;  // first, so that an assignment waits for them before their gradients go
  Async<B> target_;
  BucketOptions options_;
  std::vector<Gradient<B>> gradients_;
  std::vector<std::size_t> ends_;  // of each bucket, as an index of `gradients_`
  std::vector<bool> is_ready_;
  std::unique_ptr<detail::ReadyGradients> ready_regions_;
  std::size_t ready_prefix_ = 0;  // the gradients before this index are all ready
  bool in_step_ = false;
};

template <OrderedTarget To, std::ranges::input_range List = std::initializer_list<Gradient<BackendOf<To>>>>
GradientBuckets(const To&, List&&, const BucketOptions& = {}, Site = Site::current())
    -> GradientBuckets<BackendOf<To>>;

}  // namespace tutti
