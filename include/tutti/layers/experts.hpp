#pragma once

#include <cstdint>

#include <tutti/layers/routing.hpp>

namespace tutti {
namespace detail {

/// Checks a routing, and a matrix of its tokens and one of its rows. Returns their columns.
template <Backend B, Buffer Tokens, Buffer Rows>
std::int64_t checked_hidden(const KernelCall<B>& call, const RoutingState<B>& routing,
                            const char* tokens_role, Tokens& tokens, const char* rows_role, Rows& rows) {
  expect_own_routing(call, routing);
  if (!routing.is_routed) call.refuse({"the routing is empty; route fills it"});
  const std::int64_t hidden = call.columns_of(tokens_role, tokens, rows_role, rows);
  call.expect_matrix(tokens_role, tokens, {routing.tokens, hidden}, "[tokens, hidden]");
  call.expect_matrix(rows_role, rows, {routing.rows, hidden}, "[routing.rows(), hidden]");
  return hidden;
}

}  // namespace detail

/// Sends each token's row of `x`, [tokens, hidden], to its experts. `rows` is [routing.rows(), hidden],
/// ordered by expert, then source rank, then token. With a capacity, each expert's rows end in zeros.
template <OrderedTarget To, FloatsOn<To> X, FloatsOn<To> Rows>
  requires Writable<Rows> && SameElement<X, Rows>
void dispatch(To&& ep, const Routing<BackendOf<To>>& routing, X&& x, Rows&& rows,
              Site site = Site::current()) {
  using namespace detail;
  KernelCall call{ep, origin_named<"dispatch">(), site};
  const auto& state = contents_of(routing);
  const std::int64_t hidden = checked_hidden(call, state, "x", x, "rows", rows);
  const FloatOf<X>* const in = call.reads("x", x);
  ExpertExchange<BackendOf<To>>{call, state}.to_experts(in, state.k, hidden, call.writes("rows", rows));
}

/// The backward pass of `dispatch`: each row of `x_gradients` becomes the sum of its rows of `row_gradients`.
template <OrderedTarget To, FloatsOn<To> Rows, FloatsOn<To> X>
  requires Writable<X>
void dispatch_backward(To&& ep, const Routing<BackendOf<To>>& routing, Rows&& row_gradients, X&& x_gradients,
                       Site site = Site::current()) {
  using namespace detail;
  KernelCall call{ep, origin_named<"dispatch_backward">(), site};
  const auto& state = contents_of(routing);
  const std::int64_t hidden =
      checked_hidden(call, state, "x_gradients", x_gradients, "row_gradients", row_gradients);
  const FloatOf<Rows>* const in = call.reads("row_gradients", row_gradients);
  ExpertExchange<BackendOf<To>>{call, state}.to_tokens(
      in, state.k, hidden, static_cast<const float*>(nullptr), call.writes("x_gradients", x_gradients));
}

/// Brings the experts' results back. Each row of `out`, [tokens, hidden], becomes the sum of the token's rows
/// of `y`, each times its gate. `y` is laid out as `dispatch`'s rows, and `gates` is [tokens, k].
template <OrderedTarget To, FloatsOn<To> Y, FloatsOn<To> Gates, FloatsOn<To> Out>
  requires Writable<Out>
void combine(To&& ep, const Routing<BackendOf<To>>& routing, Y&& y, Gates&& gates, Out&& out,
             Site site = Site::current()) {
  using namespace detail;
  KernelCall call{ep, origin_named<"combine">(), site};
  const auto& state = contents_of(routing);
  const std::int64_t hidden = checked_hidden(call, state, "out", out, "y", y);
  call.expect_matrix("gates", gates, {state.tokens, state.k}, "[tokens, k]");
  const FloatOf<Y>* const in = call.reads("y", y);
  const FloatOf<Gates>* const factors = call.reads("gates", gates);
  ExpertExchange<BackendOf<To>>{call, state}.to_tokens(in, state.k, hidden, factors, call.writes("out", out));
}

/// The backward pass of `combine`, from its `y` and `gates` and the gradients of its `out`. The gate of no
/// expert has a gradient of 0.
template <OrderedTarget To, FloatsOn<To> Y, FloatsOn<To> Gates, FloatsOn<To> Out, FloatsOn<To> YGradients,
          FloatsOn<To> GateGradients>
  requires Writable<YGradients> && Writable<GateGradients> && SameElement<Y, Out> &&
           SameElement<Y, YGradients>
void combine_backward(To&& ep, const Routing<BackendOf<To>>& routing, Y&& y, Gates&& gates,
                      Out&& out_gradients, YGradients&& y_gradients, GateGradients&& gate_gradients,
                      Site site = Site::current()) {
  using namespace detail;
  KernelCall call{ep, origin_named<"combine_backward">(), site};
  const auto& state = contents_of(routing);
  const std::int64_t hidden = checked_hidden(call, state, "out_gradients", out_gradients, "y", y);
  call.expect_matrix("y_gradients", y_gradients, {state.rows, hidden}, "[routing.rows(), hidden]");
  call.expect_matrix("gates", gates, {state.tokens, state.k}, "[tokens, k]");
  call.expect_matrix("gate_gradients", gate_gradients, {state.tokens, state.k}, "[tokens, k]");
  const FloatOf<Y>* const values = call.reads("y", y);
  const FloatOf<Gates>* const factors = call.reads("gates", gates);
  const FloatOf<Y>* const of_tokens = call.reads("out_gradients", out_gradients);
  FloatOf<Y>* const of_rows = call.writes("y_gradients", y_gradients);
  FloatOf<GateGradients>* const of_gates = call.writes("gate_gradients", gate_gradients);

  auto* const row_gates = call.template scratch<FloatOf<Gates>>("tutti.gates", state.rows);
  auto* const products = call.template scratch<float>("tutti.gate_gradients", state.rows);
  const ExpertExchange<BackendOf<To>> exchange{call, state};
  exchange.to_experts(of_tokens, state.k, hidden, of_rows);
  exchange.to_experts(factors, 1, 1, row_gates);
  call.launch(
      ApplyGates<FloatOf<Y>, FloatOf<Gates>>{state.rows, hidden, values, row_gates, of_rows, products});
  exchange.to_tokens(products, 1, 1, static_cast<const float*>(nullptr), of_gates);
}

}  // namespace tutti
