#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <tutti/parameters/layout.hpp>
#include <tutti/parameters/parameters.hpp>
#include <tutti/parameters/ready_gradients.hpp>
#include <tutti/training/norm_kernels.hpp>

// Every rank adds up the squares of all that it holds, each divided by the number of its copies. One
// all-reduce over the world then counts each element once, and gives all ranks the same bits.
namespace tutti {
namespace detail {

/// One call on all the gradients of a set, or on their shares.
template <Backend B>
class GradientNorm {
 public:
  GradientNorm(Parameters<B>& parameters, const UserCall& call)
      : set_{set_of(parameters)},
        user_call_{call},
        call_{set_.world->on(set_.stream), call.origin, call.site} {}

  template <Writable Out>
  float* norm_in(Out& norm) {
    expect_one("norm", count_of(norm));
    return call_.writes("norm", norm);
  }

  template <Writable Out>
  Integers flag_in(Out& flag) {
    expect_one("are_finite", count_of(flag));
    return call_.integers("are_finite", flag, true);
  }

  /// Collective. Unless it `counts_finite` squares, the sum says only whether there are others. The ranks
  /// must agree on `tag`.
  void add_squares(bool counts_finite, std::uint64_t tag = 0) {
    list_gradients();
    constexpr std::int64_t rows = GradientList::max_rows;
    double* const sums = call_.template scratch<double>("tutti.squares", rows + 1);
    total_ = sums + rows;
    call_.comm().copy({.to = reinterpret_cast<std::byte*>(sums), .width = rows * sizeof(double)}, set_.stream,
                      call_.name(), call_.site());
    for (const GradientList& list : lists_) call_.launch(AddSquares{list.rows(), list, counts_finite, sums});
    call_.launch(AddRows{1, rows, sums, total_});
    const std::span total{total_, 1};
    Op sum = call_.template collective<double>(Kind::all_reduce, total, total, PackedShape::of_tag(tag));
    sum.kernel = kernel_of<B, DType::float64>();
    submit(call_.route(), sum);
  }

  void clip(double limit) {
    const auto bits = std::bit_cast<std::uint64_t>(limit);
    if (bits > std::bit_cast<std::uint64_t>(HUGE_VAL))
      call_.refuse({"the limit is negative or not a number"});
    writes_gradients_ = true;
    add_squares(true, mix(0, bits) % 1'000'000'000 + 1);
    for (const GradientList& list : lists_) call_.launch(ClipGradients{list.rows(), list, total_, limit});
  }

  void write(float* norm, const Integers& are_finite = {}) const {
    call_.launch(WriteNorm{1, total_, norm, are_finite});
  }

  /// Blocks the host.
  [[nodiscard]] double norm() const {
    double squares = 0;
    const auto finish = [&] { call_.comm().engine().finish(set_.stream, call_.name(), call_.site()); };
    finish();  // CUDA's copies to pageable memory wait for the stream with no deadline
    call_.comm().copy(
        {reinterpret_cast<std::byte*>(&squares), reinterpret_cast<const std::byte*>(total_), sizeof squares},
        set_.stream, call_.name(), call_.site());
    finish();
    return std::sqrt(squares);
  }

 private:
  void expect_one(const char* role, std::size_t count) const {
    if (count != 1) call_.refuse({role, " has ", count, " elements, but must have one"});
  }

  void list_gradients() {
    const std::shared_ptr<const Shares> shares = set_.shares.lock();
    if (shares) {
      shares->expect_current(call_.info(), call_.name(), call_.site());
      if (shares->phase != Shares::Phase::updating)
        call_.refuse({"the gradients are sharded; call reduce_gradients on their OptimizerState first"});
    }
    step_on(set_, user_call_, [&] { shares ? list_shares(*shares) : list_segments(); });
  }

  void list_shares(const Shares& shares) {
    order_after_unwaited({reinterpret_cast<std::byte*>(shares.gradients), shares.size * sizeof(float)});
    for (const Share& share : shares.list)
      add({StridedBox{share.end - share.begin}, shares.gradients + share.offset, DType::float32,
           1.0 / share.copies});
  }

  void list_segments() {
    Layout<B>& layout = Layout<B>::of(set_);
    layout.expect_proved(set_, user_call_);
    for (const Segment<B>& segment : layout.plan().segments(set_)) {
      const ParameterState<B>& parameter = *segment.parameter;
      if (!parameter.has_gradient()) continue;
      const UntypedBuffer& gradient = parameter.gradient;
      const char* const obstacle =
          !is_scalable(gradient.dtype) || gradient.element_bytes != size_of(gradient.dtype)
              ? "its gradient is no float of 16 bits or more"
          : ReadyGradients::any() && ReadyGradients::any_touches(gradient.region)
              ? "its gradient has been handed to GradientBuckets::ready; call finish() first"
              : nullptr;
      if (obstacle != nullptr)
        Layout<B>::refuse_alone(set_, parameter_error(parameter, {obstacle}), user_call_);
      order_after_unwaited(gradient.region);
      add({{segment.pair.local_slices, parameter.shape},
           gradient.region.data,
           gradient.dtype,
           1.0 / segment.copies()});
    }
  }

  void order_after_unwaited(const Region& gradient) const {
    call_.comm().order_after_unwaited(
        writes_gradients_ ? Footprint{.written = gradient} : Footprint{.read = gradient}, set_.stream,
        call_.name(), call_.site());
  }

  void add(const GradientBox& entry) {
    if (entry.box.count == 0) return;
    if (lists_.empty() || lists_.back().size == GradientList::capacity) lists_.emplace_back();
    GradientList& list = lists_.back();
    list.boxes[list.size++] = entry;
    list.count += entry.box.count;
  }

  const ParameterSet<B>& set_;
  UserCall user_call_;
  KernelCall<B> call_;
  bool writes_gradients_ = false;
  std::vector<GradientList> lists_;
  double* total_ = nullptr;
};

/// A buffer of float32 that a call on a set can write.
template <class T, class B>
concept NormBuffer = WritableOn<T, Communicator<B>> && BufferOf<T, DType::float32>;

}  // namespace detail

/// Collective over the world, after the gradients have been reduced, and blocks the host. The 2-norm of the
/// whole model's gradient, the same on all ranks. It counts each element once, whatever is sharded,
/// replicated or tied, and no padding. If the parameters have an OptimizerState, it is that of the gradients
/// there.
template <Backend B>
[[nodiscard]] double gradient_norm(Parameters<B>& parameters, Site site = Site::current()) {
  detail::GradientNorm<B> call{parameters, {detail::origin_named<"gradient_norm">(), site}};
  call.add_squares(true);
  return call.norm();
}

/// The same into one float32 in the back end's memory, in the order of the set's stream.
template <Backend B, detail::NormBuffer<B> Norm>
void gradient_norm(Parameters<B>& parameters, Norm&& norm, Site site = Site::current()) {
  detail::GradientNorm<B> call{parameters, {detail::origin_named<"gradient_norm">(), site}};
  float* const out = call.norm_in(norm);
  call.add_squares(true);
  call.write(out);
}

/// Collective like `gradient_norm`, and returns that. Multiplies those gradients by
/// min(1, limit / (norm + 1e-6)), unless the norm is not finite. All ranks give the same limit.
template <Backend B>
double clip_gradients(Parameters<B>& parameters, double limit, Site site = Site::current()) {
  detail::GradientNorm<B> call{parameters, {detail::origin_named<"clip_gradients">(), site}};
  call.clip(limit);
  return call.norm();
}

/// The same in the order of the set's stream, with the norm in one float32 in the back end's memory.
template <Backend B, detail::NormBuffer<B> Norm>
void clip_gradients(Parameters<B>& parameters, double limit, Norm&& norm, Site site = Site::current()) {
  detail::GradientNorm<B> call{parameters, {detail::origin_named<"clip_gradients">(), site}};
  float* const out = call.norm_in(norm);
  call.clip(limit);
  call.write(out);
}

/// Collective like `gradient_norm`. False on all ranks if any rank has an infinity or a NaN in those
/// gradients.
template <Backend B>
[[nodiscard]] bool gradients_are_finite(Parameters<B>& parameters, Site site = Site::current()) {
  detail::GradientNorm<B> call{parameters, {detail::origin_named<"gradients_are_finite">(), site}};
  call.add_squares(false);
  return detail::is_finite(call.norm());
}

/// The same in the order of the set's stream, as 1 or 0 in one integer in the back end's memory.
template <Backend B, IdsOn<Communicator<B>> Flag>
  requires Writable<Flag>
void gradients_are_finite(Parameters<B>& parameters, Flag&& are_finite, Site site = Site::current()) {
  detail::GradientNorm<B> call{parameters, {detail::origin_named<"gradients_are_finite">(), site}};
  const detail::Integers out = call.flag_in(are_finite);
  call.add_squares(false);
  call.write(nullptr, out);
}

}  // namespace tutti
