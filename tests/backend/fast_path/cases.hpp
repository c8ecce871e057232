#pragma once

// Calls of the fast path's kernel, with what plain loops say that they leave in every byte of each rank's
// memory. Host threads and GPUs run the same ones.

#include <cstddef>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include <tutti/backend/nccl/fast_path/plan.hpp>

namespace kernel_cases {

using tutti::DType;
using tutti::detail::Kind;
using tutti::detail::Op;
using Bytes = std::vector<std::byte>;

struct Case {
  Kind kind = Kind::all_reduce;
  DType dtype = DType::float32;
  tutti::Reduction reduction = tutti::sum;
  std::vector<std::size_t> counts{};  ///< of each tensor, or of one row of a rank's part
  std::size_t rows = 1;
  bool in_place = false;
  bool misaligned = false;  ///< by as many elements as the rank's number
};

/// Every kind of call, with parts of up to `most` elements.
inline std::vector<Case> cases_up_to(std::size_t most, unsigned seed) {
  std::mt19937 random{seed};
  const auto below = [&](std::size_t bound) { return static_cast<std::size_t>(random() % bound); };
  std::vector<Case> cases;
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    for (const bool odd : {false, true}) {
      const tutti::Reduction op = odd ? tutti::avg : tutti::sum;
      const std::size_t width = odd ? 2 * below(9) + 1 : 8 * (1 + below(3));
      cases.push_back({Kind::all_reduce, dtype, op, {odd ? 1 + below(9) : most}, 1, odd, false});
      cases.push_back({Kind::all_reduce, dtype, op, {1 + below(most)}, 1, !odd, odd});
      cases.push_back(
          {Kind::all_reduce, dtype, op, {below(most / 2), 0, 1, 16, below(most / 4)}, 1, odd, !odd});
      for (const Kind kind : {Kind::all_gather, Kind::reduce_scatter}) {
        cases.push_back({kind, dtype, op, {width}, 1 + below(most / width), false, below(2) == 0});
        cases.push_back({kind, dtype, op, {odd ? 1 + below(most) : most}, 1, true, odd});
      }
    }
  }
  cases.push_back({.kind = Kind::all_gather, .dtype = DType::opaque, .counts = {3}, .rows = 11});
  cases.push_back({.counts = std::vector<std::size_t>(tutti::detail::fast_path::max_tensors, 1)});
  return cases;
}

/// A Case laid out in each rank's memory, with gaps between the tensors that must stay as they are.
class CaseMemory {
 public:
  CaseMemory(const Case& call, std::size_t ranks, unsigned seed) : call_{call}, ranks_{ranks} {
    std::mt19937 random{seed};
    for (const std::size_t count : call.counts)
      stride_ = std::max(stride_, count * call.rows * ranks * size());
    stride_ = (stride_ / 16 + 4) * 16;
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      Bytes& memory = before.emplace_back(2 * stride_ * call.counts.size(), std::byte{0xA5});
      for (const Op& op : ops(rank, memory.data())) {
        // Of such different sizes that the order of the sums, and their precision, show in the result.
        for (std::size_t at = 0; at < op.in.bytes; at += size()) {
          const auto numerator = static_cast<float>(random() % 4001) - 2000;
          put(op.in.data + at, numerator / static_cast<float>(3 + random() % 500));
        }
      }
    }
    after = before;
    std::vector<std::vector<Op>> given;
    for (std::size_t rank = 0; rank < ranks; ++rank) given.push_back(ops(rank, before[rank].data()));
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      for (std::size_t tensor = 0; const Op& op : ops(rank, after[rank].data()))
        fill(op, rank, given, tensor++);
    }
  }

  /// A rank's calls on a copy of its memory, which is aligned to 16 bytes.
  [[nodiscard]] std::vector<Op> ops(std::size_t rank, std::byte* memory) const {
    std::vector<Op> all;
    for (const std::size_t count : call_.counts) {
      const std::size_t part = count * call_.rows * size();
      const bool has_parts = call_.kind != Kind::all_reduce;
      std::byte* const first = memory + 2 * stride_ * all.size() + (call_.misaligned ? rank * size() : 0);
      const tutti::detail::Region whole{first, has_parts ? part * ranks_ : part, call_.rows};
      const tutti::detail::Region own{first + (!call_.in_place ? stride_
                                               : has_parts     ? rank * part
                                                               : 0),
                                      part};
      const bool gathers = call_.kind == Kind::all_gather;
      all.push_back({.kind = call_.kind,
                     .reduction = call_.reduction,
                     .dtype = call_.dtype,
                     .element_bytes = size(),
                     .in = gathers ? own : whole,
                     .out = gathers ? whole : own});
    }
    return all;
  }

  [[nodiscard]] std::string name() const {
    return tutti::detail::text({name_of(call_.kind), " of ", call_.counts.size(), " x ", call_.rows, " x ",
                                call_.counts[0], " ", name_of(call_.dtype), " on ", ranks_, " ranks"});
  }

  std::vector<Bytes> before;
  std::vector<Bytes> after;

 private:
  [[nodiscard]] std::size_t size() const { return size_of(call_.dtype); }

  void put(std::byte* place, float value) const {
    if (call_.dtype == DType::float32) {
      std::memcpy(place, &value, sizeof value);
    } else {
      const auto bits =
          call_.dtype == DType::float16 ? tutti::float16{value}.bits : tutti::bfloat16{value}.bits;
      std::memcpy(place, &bits, size());
    }
  }

  template <tutti::Reducible T>
  static float read(const std::byte* place) {
    T value{};
    std::memcpy(&value, place, sizeof value);
    return value;
  }

  [[nodiscard]] float get(const std::byte* place) const {
    if (call_.dtype == DType::float32) return read<float>(place);
    return call_.dtype == DType::float16 ? read<tutti::float16>(place) : read<tutti::bfloat16>(place);
  }

  void fill(const Op& op, std::size_t rank, const std::vector<std::vector<Op>>& given,
            std::size_t tensor) const {
    const std::size_t width = call_.counts[tensor];
    for (std::size_t index = 0; index < op.out.bytes / size(); ++index) {
      std::byte* const place = op.out.data + index * size();
      const auto input = [&](std::size_t from, std::size_t at) {
        return given[from][tensor].in.data + at * size();
      };
      const std::size_t row = index / width;
      if (op.kind == Kind::all_gather) {
        std::memcpy(place, input(row % ranks_, row / ranks_ * width + index % width), size());
        continue;
      }
      const std::size_t at =
          op.kind == Kind::all_reduce ? index : (row * ranks_ + rank) * width + index % width;
      float total = get(input(0, at));
      for (std::size_t from = 1; from < ranks_; ++from) total += get(input(from, at));
      put(place, op.reduction == tutti::avg ? total / static_cast<float>(ranks_) : total);
    }
  }

  Case call_;
  std::size_t ranks_;
  std::size_t stride_ = 0;
};

}  // namespace kernel_cases
