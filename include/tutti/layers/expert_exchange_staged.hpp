#pragma once

#include <cstdint>
#include <numeric>
#include <span>

#include <tutti/collectives/uneven.hpp>
#include <tutti/layers/expert_kernels.hpp>
#include <tutti/layers/routing_state.hpp>
#include <tutti/memory/kernel_call.hpp>

namespace tutti::detail {

/// Moves rows between tokens and experts on a stream: a kernel packs them, an `all_to_all_v` moves them, and
/// a kernel unpacks them.
template <Backend B>
class StagedExchange {
 public:
  StagedExchange(KernelCall<B>& call, const RoutingState<B>& routing) : call_{call}, routing_{routing} {}

  /// The last step of routing.
  static void prepare(KernelCall<B>& call, RoutingState<B>& routing, const Integers& /*ids*/,
                      const ExpertSegment* segments) {
    if (routing.row_positions.empty())
      routing.row_positions =
          allocate_output<std::int64_t>(call.route(), routing.rows, call.name(), call.site());
    call.launch(PlaceRows{routing.layout.own_experts, routing.layout, segments, routing.filled.data(),
                          routing.row_positions.data()});
  }

  /// Each row of `in` serves `k` neighbouring slots.
  template <KernelFloat T>
  void to_experts(const T* in, std::int64_t k, std::int64_t columns, T* rows) const {
    const auto [sent, received] = buffers<T>(columns);
    call_.launch(CopyToSlots<T>{groups_of(k), k, in, {sent.data(), columns, routing_.slot_positions.data()}});
    exchange(sent, routing_.sent_rows, received, routing_.received_rows, columns);
    call_.launch(
        CopyFromSlots<T>{routing_.rows, {received.data(), columns, routing_.row_positions.data()}, rows});
  }

  /// Each row of `out` is the sum of `k` neighbouring slots.
  template <KernelFloat T, KernelFloat Gate, KernelFloat Out>
  void to_tokens(const T* rows, std::int64_t k, std::int64_t columns, const Gate* gates, Out* out) const {
    const auto [sent, received] = buffers<T>(columns);
    call_.launch(
        CopyToSlots<T>{routing_.rows, 1, rows, {received.data(), columns, routing_.row_positions.data()}});
    exchange(received, routing_.received_rows, sent, routing_.sent_rows, columns);
    call_.launch(
        SumSlots<RowsByPosition<const T>, Gate, Out>{groups_of(k),
                                                     columns,
                                                     k,
                                                     {sent.data(), columns, routing_.slot_positions.data()},
                                                     gates,
                                                     out,
                                                     columns});
  }

 private:
  [[nodiscard]] std::int64_t groups_of(std::int64_t k) const {
    return k == routing_.k ? routing_.tokens : routing_.tokens * routing_.k;
  }

  /// For the rows as the tokens' ranks send them, and as the experts' receive them.
  template <KernelFloat T>
  [[nodiscard]] std::pair<std::span<T>, std::span<T>> buffers(std::int64_t columns) const {
    const auto buffer = [&](const char* name, const std::vector<std::int64_t>& rows) {
      const std::int64_t count = std::accumulate(rows.begin(), rows.end(), std::int64_t{0}) * columns;
      return std::span{call_.template scratch<T>(name, count), static_cast<std::size_t>(count)};
    };
    return {buffer("tutti.slots", routing_.sent_rows), buffer("tutti.expert_rows", routing_.received_rows)};
  }

  template <KernelFloat T>
  void exchange(std::span<T> in, const std::vector<std::int64_t>& in_rows, std::span<T> out,
                const std::vector<std::int64_t>& out_rows, std::int64_t columns) const {
    Op op = call_.template collective<T>(Kind::send, in, out, PackedShape{0});
    // With a capacity, the sends of different calls can be alike in all else.
    op.shape = PackedShape::of_tag(routing_.tag ^ std::uint64_t{op.origin.id} << 32).word();
    exchange_uneven(call_.route(), op, in_rows, out_rows, static_cast<std::size_t>(columns) * sizeof(T));
  }

  KernelCall<B>& call_;
  const RoutingState<B>& routing_;
};

}  // namespace tutti::detail
