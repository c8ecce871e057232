#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <tutti/collectives/uneven.hpp>
#include <tutti/layers/expert_kernels.hpp>
#include <tutti/layers/routing_state.hpp>
#include <tutti/memory/kernel_call.hpp>

namespace tutti::detail {

/// Moves rows between tokens and experts on a CPU, straight through the transport's buffers.
///
/// Each round moves a tile: the rows of a window of tokens, which has the same token numbers on all ranks. So
/// all of a token's rows come back together, and are summed where they arrive. The window is the largest
/// whose rows always fit a buffer. If one token's do not, a tile has only some of the columns.
template <Backend B>
class RoundsExchange {
 public:
  RoundsExchange(KernelCall<B>& call, const RoutingState<B>& routing)
      : call_{call}, routing_{routing}, schedule_{routing.schedule}, rank_{to_size(call.info().rank)} {}

  /// The last step of routing: each rank tells the others which tokens their rows belong to.
  static void prepare(KernelCall<B>& call, RoutingState<B>& routing, const Integers& ids,
                      ExpertSegment* segments) {
    const ExpertLayout& layout = routing.layout;
    const auto ranks = to_size(call.info().size);
    RoundSchedule& schedule = routing.schedule;
    schedule.slots.assign(ranks, {});
    schedule.rows.assign(ranks, {});
    for (std::int64_t slot = 0; slot < ids.count; ++slot) {
      if (ids[slot] >= 0) schedule.slots[owner_of(ids[slot], layout)].push_back({slot / routing.k, slot});
    }

    std::vector<Entry> sent;  // each with its expert as the index
    std::vector<std::int64_t> sent_counts, received_counts(ranks);
    for (const std::vector<Entry>& slots : schedule.slots) {
      for (const Entry& slot : slots) sent.push_back({slot.token, ids[slot.index]});
      sent_counts.push_back(std::ssize(slots));
    }
    std::size_t total = 0;
    for (std::size_t segment = 0; segment < static_cast<std::size_t>(layout.own_experts) * ranks; ++segment) {
      received_counts[segment % ranks] += segments[segment].count;
      total += static_cast<std::size_t>(segments[segment].count);
    }
    std::vector<Entry> received(total);
    exchange_uneven(call.route(), {.in = region_of(sent), .out = region_of(received), .site = call.site()},
                    sent_counts, received_counts, sizeof(Entry));
    const Entry* next = received.data();
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      for (std::int64_t left = received_counts[rank]; left != 0; --left, ++next) {
        ExpertSegment& segment =
            segments[static_cast<std::size_t>(next->index - layout.first_own) * ranks + rank];
        schedule.rows[rank].push_back({next->token, segment.row++});
      }
    }
    agree_on_windows(call, routing);
  }

  /// Each row of `in` serves `k` neighbouring slots.
  template <KernelFloat T>
  void to_experts(const T* in, std::int64_t k, std::int64_t columns, T* rows) const {
    const std::size_t output_bytes = static_cast<std::size_t>(routing_.rows * columns) * sizeof(T);
    const auto row_of = [&](const Entry& slot) { return k == routing_.k ? slot.token : slot.index; };
    for_each_tile<T>(columns, [&](Rounds& rounds, const Tile& tile) {
      const bool is_large = rounds.exceeds_cache(output_bytes);
      const auto source = [&](const Entry& slot) { return in + row_of(slot) * columns + tile.first_column; };
      const auto write = [&](const Entry& row, const void* from) {
        T* const to = rows + row.index * columns + tile.first_column;
        is_large ? rounds.copy_non_temporal(to, from, tile.bytes) : copy_bytes(to, from, tile.bytes);
      };
      send(rounds, tile, schedule_.slots, source);
      const std::span<const Entry> own_rows = tile.of(schedule_.rows[rank_]);
      for (std::size_t index = 0; const Entry& slot : tile.of(schedule_.slots[rank_]))
        write(own_rows[index++], source(slot));
      receive(rounds, tile, schedule_.rows, write);
    });

    const std::int64_t room = routing_.layout.ranks * routing_.layout.capacity;
    for (std::int64_t expert = 0; room != 0 && expert < routing_.layout.own_experts; ++expert)
      std::fill(rows + (expert * room + routing_.filled[expert]) * columns,
                rows + (expert + 1) * room * columns, T{});
  }

  /// Each row of `out` is the sum of `k` neighbouring slots.
  template <KernelFloat T, KernelFloat Gate, KernelFloat Out>
  void to_tokens(const T* rows, std::int64_t k, std::int64_t columns, const Gate* gates, Out* out) const {
    const std::int64_t outputs = k == routing_.k ? 1 : routing_.k;  // of a token
    const auto output_bytes = static_cast<std::size_t>(routing_.tokens * outputs * columns) * sizeof(Out);
    const std::byte** addresses = nullptr;  // for each slot of a window, as are the gates in float32
    float* wide_gates = nullptr;
    Out* staged_row = nullptr;  // if the output exceeds the cache
    for_each_tile<T>(columns, [&](Rounds& rounds, const Tile& tile) {
      const std::int64_t tokens =
          std::clamp<std::int64_t>(routing_.tokens - tile.first_token, 0, tile.tokens);
      const std::int64_t first_slot = tile.first_token * routing_.k, slots = tokens * routing_.k;
      const auto width = static_cast<std::int64_t>(tile.bytes / sizeof(T));
      if (addresses == nullptr && slots != 0) {  // the first tile is the largest
        addresses =
            reinterpret_cast<const std::byte**>(call_.template scratch<std::uintptr_t>("tutti.slots", slots));
        if (gates != nullptr) wide_gates = call_.template scratch<float>("tutti.wide_gates", slots);
        if (rounds.exceeds_cache(output_bytes)) staged_row = call_.template scratch<Out>("tutti.row", width);
      }
      const auto source = [&](const Entry& row) { return rows + row.index * columns + tile.first_column; };
      const auto note = [&](const Entry& slot, const void* from) {
        addresses[slot.index - first_slot] = static_cast<const std::byte*>(from);
      };
      send(rounds, tile, schedule_.rows, source);
      std::fill_n(addresses, slots, nullptr);
      for (std::int64_t slot = 0; gates != nullptr && slot < slots; ++slot)
        wide_gates[slot] = static_cast<float>(gates[first_slot + slot]);
      const std::span<const Entry> own_rows = tile.of(schedule_.rows[rank_]);
      for (std::size_t index = 0; const Entry& slot : tile.of(schedule_.slots[rank_]))
        note(slot, source(own_rows[index++]));
      receive(rounds, tile, schedule_.slots, note);
      if (tokens == 0) return;

      const auto sum = [&](std::int64_t first_row, std::int64_t count, Out* to) {
        const float* const own_gates = gates != nullptr ? wide_gates + first_row * k : nullptr;
        call_.launch(SumSlots<RowsByAddress<T>, float, Out>{
            count, width, k, {addresses + first_row * k}, own_gates, to, columns});
      };
      Out* const to = out + tile.first_token * outputs * columns + tile.first_column;
      if (staged_row == nullptr) return sum(0, tokens * outputs, to);
      for (std::int64_t row = 0; row < tokens * outputs; ++row) {
        sum(row, 1, staged_row);
        rounds.copy_non_temporal(to + row * columns, staged_row,
                                 static_cast<std::size_t>(width) * sizeof(Out));
      }
    });
  }

 private:
  using Entry = RoundSchedule::Entry;
  using Lists = std::vector<std::vector<Entry>>;

  struct Tile {
    std::int64_t first_token, tokens, first_column;
    std::size_t bytes;  ///< of each row

    [[nodiscard]] std::span<const Entry> of(const std::vector<Entry>& list) const {
      return {std::ranges::lower_bound(list, first_token, {}, &Entry::token),
              std::ranges::lower_bound(list, first_token + tokens, {}, &Entry::token)};
    }
  };

  /// The inverse of `uneven_share`.
  static std::size_t owner_of(std::int64_t expert, const ExpertLayout& layout) {
    const std::int64_t each = layout.experts / layout.ranks, spare = layout.experts % layout.ranks;
    return static_cast<std::size_t>(expert < spare * (each + 1) ? expert / (each + 1)
                                                                : (expert - spare) / each);
  }

  static void agree_on_windows(KernelCall<B>& call, RoutingState<B>& routing) {
    struct Load {
      std::int64_t tokens;
      decltype(RoundSchedule::most_rows) most_rows;
    };
    RoundSchedule& schedule = routing.schedule;
    Load own{routing.tokens, {}};
    for (std::size_t peer = 0; peer < schedule.slots.size(); ++peer) {
      const std::vector<Entry>& slots = schedule.slots[peer];
      for (std::size_t bits = 0; bits < own.most_rows.size() && peer != to_size(call.info().rank); ++bits) {
        for (std::size_t first = 0, last = 0; last < slots.size(); ++last) {
          if (slots[last].token >> bits != slots[first].token >> bits) first = last;
          own.most_rows[bits] = std::max(own.most_rows[bits], static_cast<std::int64_t>(last - first + 1));
        }
      }
    }
    schedule.most_tokens = 0;
    schedule.most_rows = {};
    for (const Load& load : gather_values(call.comm(), own, origin_named<"route">(), call.site())) {
      schedule.most_tokens = std::max(schedule.most_tokens, load.tokens);
      for (std::size_t bits = 0; bits < own.most_rows.size(); ++bits)
        schedule.most_rows[bits] = std::max(schedule.most_rows[bits], load.most_rows[bits]);
    }
  }

  template <KernelFloat T, std::invocable<Rounds&, const Tile&> Function>
  void for_each_tile(std::int64_t columns, const Function& function) const {
    // Its size stands for one row to each rank.
    Op op = call_.template collective<T>(Kind::all_to_all, {}, {}, PackedShape::of_tag(routing_.tag));
    op.in.bytes = op.out.bytes = static_cast<std::size_t>(columns * routing_.layout.ranks) * sizeof(T);
    call_.run_rounds(op, [&](Rounds& rounds) {
      const auto fits = static_cast<std::int64_t>(rounds.max_bytes / sizeof(T));
      const auto& most_rows = schedule_.most_rows;
      std::size_t bits = 0;
      while (bits + 1 < most_rows.size() && most_rows[bits + 1] * columns <= fits) ++bits;
      const std::int64_t width = most_rows[bits] * columns <= fits ? columns : fits / most_rows[bits];

      Tile tile{0, std::int64_t{1} << bits, 0, 0};
      do {
        tile.first_column = 0;
        do {
          tile.bytes = static_cast<std::size_t>(std::min(width, columns - tile.first_column)) * sizeof(T);
          function(rounds, tile);
        } while ((tile.first_column += width) < columns);
      } while ((tile.first_token += tile.tokens) < schedule_.most_tokens);
    });
  }

  /// Posts the rows that `source` gives for the tile's entries of each peer.
  template <std::invocable<const Entry&> Source>
  void send(Rounds& rounds, const Tile& tile, const Lists& lists, const Source& source) const {
    for (std::size_t peer = 0; peer < lists.size(); ++peer) {
      const std::span<const Entry> entries = tile.of(lists[peer]);
      if (peer == rank_ || entries.empty() || tile.bytes == 0) continue;
      std::byte* to = rounds.send_buffer(static_cast<int>(peer), entries.size() * tile.bytes);
      for (const Entry& entry : entries)
        copy_bytes(std::exchange(to, to + tile.bytes), source(entry), tile.bytes);
    }
    rounds.post();
  }

  /// Collects, and hands `take` each of the peers' entries with its row.
  template <std::invocable<const Entry&, const void*> Take>
  void receive(Rounds& rounds, const Tile& tile, const Lists& lists, const Take& take) const {
    rounds.collect();
    for (std::size_t peer = 0; peer < lists.size(); ++peer) {
      if (peer == rank_) continue;
      const std::span<const Entry> entries = tile.of(lists[peer]);
      const std::byte* from = rounds.recv_buffer(static_cast<int>(peer), entries.size() * tile.bytes);
      for (const Entry& entry : entries) take(entry, std::exchange(from, from + tile.bytes));
    }
  }

  KernelCall<B>& call_;
  const RoutingState<B>& routing_;
  const RoundSchedule& schedule_;
  std::size_t rank_;
};

}  // namespace tutti::detail
