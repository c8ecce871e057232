#pragma once

#include <bit>
#include <cstdint>
#include <span>

#include <tutti/layers/rms_norm_rounds.hpp>

namespace tutti {

/// The constants of a norm.
struct RmsNormOptions {
  float epsilon = 1e-5F;  ///< is added to the mean of the squares
};

namespace detail {

/// A target whose own all-reduce can also run the kernel that follows it.
template <class To, class Kernel>
concept RunsEpilogue =
    requires(const RouteOf<To>& route, const WithEpilogue<Kernel, typename BackendOf<To>::Stream>& call) {
      { Access::try_run(route, call) } -> std::same_as<bool>;
    };

}  // namespace detail

/// Adds the ranks' sum of `partial` to `residual`, and writes each row of that, divided by its root mean
/// square and multiplied by `weight`, to `out`. `weight` is [hidden], and the others are [tokens, hidden].
/// `out` may be `partial`.
template <OrderedTarget To, FloatsOn<To> Partial, FloatsOn<To> Residual, FloatsOn<To> Weight,
          FloatsOn<To> Out>
  requires Writable<Residual> && Writable<Out> && SameElement<Partial, Out>
void all_reduce_rms_norm(To&& tp, Partial&& partial, Residual&& residual, Weight&& weight, Out&& out,
                         const RmsNormOptions& options = {}, Site site = Site::current()) {
  using namespace detail;
  using B = BackendOf<To>;
  using T = FloatOf<Partial>;
  KernelCall call{tp, origin_named<"all_reduce_rms_norm">(), site};
  if (std::bit_cast<std::uint32_t>(options.epsilon) >= 0x7F80'0000)
    call.refuse({"epsilon must be finite, and not negative"});
  const auto hidden = static_cast<std::int64_t>(count_of(weight));
  const std::int64_t tokens = call.rows_of("partial", partial, hidden);
  call.expect_matrix("residual", residual, {tokens, hidden}, "[tokens, hidden]");
  call.expect_matrix("out", out, {tokens, hidden}, "[tokens, hidden]");
  const T* const in = call.reads("partial", partial);
  const NormOperands<FloatOf<Residual>, FloatOf<Weight>, T> operands{
      hidden, call.writes("residual", residual), call.reads("weight", weight), call.writes("out", out, in),
      options.epsilon};

  const Op sum = call.template collective<T>(Kind::all_reduce, {in, count_of(partial)},
                                             {operands.out, count_of(out)}, {{tokens, hidden}, 0, 0});
  if constexpr (RoundEngine<typename B::Engine>) {
    call.run_rounds(sum,
                    RmsNormInRounds<B, T, FloatOf<Residual>, FloatOf<Weight>>{call, in, tokens, operands});
  } else {
    using Kernel = RmsNorm<T, FloatOf<Residual>, FloatOf<Weight>, T>;
    const Kernel kernel{tokens, {operands.out}, operands};
    if constexpr (RunsEpilogue<To, Kernel>) {
      const WithEpilogue<Kernel, typename B::Stream> fused{sum, kernel, call.context()};
      if (call.comm().collective_step(call.name(), site,
                                      [&] { return Access::try_run(Access::route(tp, site), fused); }))
        return;
    }
    submit(tp, sum);
    call.launch(kernel);
  }
}

}  // namespace tutti
