#pragma once

#include <cstdint>

#include <tutti/core/kernel_assertion.hpp>

// A slot is one of a token's k choices of an expert, and has the number token * k + choice. A rank sends the
// rows of its slots by expert, and a slot's position is its place in that order. A segment is the rows that
// one rank sends one expert. With a capacity, every segment has room for that many, so that no size depends
// on the data. The ranks gather a table of the segments' sizes, from which each lays out its experts' rows.
namespace tutti::detail {
TUTTI_BEGIN_ROW_KERNELS

/// The same on all ranks, but for the last two.
struct ExpertLayout {
  std::int64_t experts = 0;
  std::int64_t capacity = 0;  ///< 0 for none
  std::int64_t ranks = 0;
  std::int64_t first_own = 0, own_experts = 0;

  /// How many rows a segment of `count` slots has, and how much room it takes.
  [[nodiscard]] TUTTI_HOST_DEVICE std::int64_t rows_for(std::int64_t count) const {
    return count < 0 ? 0 : capacity == 0 ? count : least_of(count, capacity);
  }
  [[nodiscard]] TUTTI_HOST_DEVICE std::int64_t room_for(std::int64_t count) const {
    return capacity == 0 ? count : capacity;
  }
};

/// A rank's part has its first token with a bad id, or -1, and that id; then a count for each expert.
struct RoutingTable {
  static constexpr std::int64_t header_words = 2;

  std::int64_t* words;
  std::int64_t part_words;

  [[nodiscard]] TUTTI_HOST_DEVICE std::int64_t& bad_token(std::int64_t rank) const {
    return words[rank * part_words];
  }
  [[nodiscard]] TUTTI_HOST_DEVICE std::int64_t& bad_id(std::int64_t rank) const {
    return words[rank * part_words + 1];
  }
  [[nodiscard]] TUTTI_HOST_DEVICE std::int64_t& count(std::int64_t rank, std::int64_t expert) const {
    return words[rank * part_words + header_words + expert];
  }
};

/// A stable counting sort of the slots by expert. Each partition of the slots belongs to one thread.
struct SortSlots {
  std::int64_t rows, rank, k, partitions;
  ExpertLayout layout;
  Integers ids;
  RoutingTable table;
  std::int64_t* cursors;    ///< [partitions + 1, experts]; the last row is each expert's first position
  std::int64_t* positions;  ///< for each slot; -1 if it sends no row

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t /*row*/) const {
    const std::int64_t experts = layout.experts;
    std::int64_t* const starts = cursors + partitions * experts;
    const auto for_each_slot = [&](const std::copy_constructible auto& function) {
      const std::int64_t length = (ids.count + partitions - 1) / partitions;
      for_each_index(group, partitions, [&](std::int64_t partition) {
        for (std::int64_t slot = partition * length; slot < least_of(ids.count, (partition + 1) * length);
             ++slot) {
          const std::int64_t expert = ids[slot];
          positions[slot] = expert < 0 || expert >= experts
                                ? -1
                                : function(expert, cursors[partition * experts + expert]++);
        }
      });
      group.sync();
    };

    for_each_index(group, partitions * experts, [&](std::int64_t index) { cursors[index] = 0; });
    group.sync();
    for_each_slot([](std::int64_t /*expert*/, std::int64_t ordinal) { return ordinal; });
    for_each_index(group, experts, [&](std::int64_t expert) {
      std::int64_t total = 0;
      for (std::int64_t partition = 0; partition < partitions; ++partition) {
        std::int64_t& cursor = cursors[partition * experts + expert];
        total += cursor;
        cursor = total - cursor;
      }
      table.count(rank, expert) = total;
    });
    const std::int64_t bad = first_index(
        group, ids.count, [&](std::int64_t slot) { return ids[slot] < -1 || ids[slot] >= experts; });
    if (group.thread() == 0) {
      table.bad_token(rank) = bad == ids.count ? -1 : bad / k;
      table.bad_id(rank) = bad == ids.count ? 0 : ids[bad];
      for (std::int64_t expert = 0, start = 0; expert < experts; ++expert) {
        starts[expert] = start;
        start += layout.room_for(table.count(rank, expert));
      }
    }
    group.sync();
    for_each_slot([&](std::int64_t expert, std::int64_t ordinal) {
      return layout.capacity != 0 && ordinal >= layout.capacity ? -1 : starts[expert] + ordinal;
    });
  }
};

/// Where a segment's rows are among those that this rank receives, and among its experts'.
struct ExpertSegment {
  std::int64_t position, row, count;
};

/// Checks the table, and lays out the segments of this rank's experts.
struct LayOutSegments {
  enum Assertion { ids_are_in_range, rows_fit };

  std::int64_t rows;
  ExpertLayout layout;
  RoutingTable table;
  ExpertSegment* segments;  ///< [own experts, ranks]
  std::int64_t* filled;     ///< for each own expert, its rows without padding
  KernelAssertion assertion;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t /*row*/) const {
    const std::int64_t ranks = layout.ranks, experts = layout.experts;
    const std::int64_t bad =
        first_index(group, ranks, [&](std::int64_t rank) { return table.bad_token(rank) >= 0; });
    if (bad != ranks)
      assertion.fail(group, {ids_are_in_range, {bad, table.bad_token(bad), table.bad_id(bad), experts}});
    const std::int64_t checked = layout.capacity == 0 ? 0 : ranks * experts;
    const auto count_of = [&](std::int64_t segment) {
      return table.count(segment / experts, segment % experts);
    };
    const std::int64_t full = first_index(
        group, checked, [&](std::int64_t segment) { return count_of(segment) > layout.capacity; });
    if (full != checked)
      assertion.fail(group, {rows_fit, {full / experts, full % experts, count_of(full), layout.capacity}});
    if (group.thread() == 0) lay_out();
  }

  TUTTI_HOST_DEVICE void lay_out() const {
    for (std::int64_t rank = 0, position = 0; rank < layout.ranks; ++rank) {
      for (std::int64_t expert = 0; expert < layout.own_experts; ++expert) {
        const std::int64_t count = layout.rows_for(table.count(rank, layout.first_own + expert));
        segments[expert * layout.ranks + rank] = {position, 0, count};
        position += layout.room_for(count);
      }
    }
    for (std::int64_t expert = 0, first_row = 0; expert < layout.own_experts; ++expert) {
      std::int64_t count = 0;
      for (std::int64_t rank = 0; rank < layout.ranks; ++rank) {
        ExpertSegment& segment = segments[expert * layout.ranks + rank];
        segment.row = first_row + count;
        count += segment.count;
      }
      filled[expert] = count;
      first_row += layout.capacity == 0 ? count : layout.ranks * layout.capacity;
    }
  }

  [[gnu::cold]] static Failure describe(const AssertionValues& values, const CommInfo& /*info*/) {
    const auto [rank, second, third, limit] = values.numbers;
    return {ErrorKind::argument, values.which == ids_are_in_range
                                     ? text({"token ", second, " of rank ", rank, " has the expert id ",
                                             third, ", but there are ", limit, " experts, and -1 is none"})
                                     : text({"an overflow: rank ", rank, " sends expert ", second, " ", third,
                                             " rows, but the capacity is ", limit})};
  }
};

/// For each row of one of this rank's experts, its position among the received; -1 for padding.
struct PlaceRows {
  std::int64_t rows;
  ExpertLayout layout;
  const ExpertSegment* segments;
  const std::int64_t* filled;
  std::int64_t* positions;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t expert) const {
    const ExpertSegment* const own = segments + expert * layout.ranks;
    for (std::int64_t rank = 0; rank < layout.ranks; ++rank) {
      for_each_index(group, own[rank].count, [&](std::int64_t index) {
        positions[own[rank].row + index] = own[rank].position + index;
      });
    }
    for_each_index(group, layout.ranks * layout.capacity - filled[expert],
                   [&](std::int64_t index) { positions[own[0].row + filled[expert] + index] = -1; });
  }
};

TUTTI_END_ROW_KERNELS
}  // namespace tutti::detail
