#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <tutti/layers/rms_norm_kernels.hpp>
#include <tutti/memory/kernel_call.hpp>

namespace tutti::detail {

/// The fused norm on a CPU. The ranks' parts go through the transport a chunk at a time, and the kernel reads
/// them there, so no sum is written to memory and read again.
///
/// On two ranks, and for small calls, it is one-shot: each rank reads all parts. Otherwise it is two-shot:
/// each sums a segment of the chunk, and all read those sums, which travel as float32. Both give the same
/// bits.
template <Backend B, KernelFloat T, KernelFloat Residual, KernelFloat Weight>
class RmsNormInRounds {
 public:
  RmsNormInRounds(KernelCall<B>& call, const T* partial, std::int64_t rows,
                  const NormOperands<Residual, Weight, T>& operands)
      : call_{call},
        partial_{partial},
        rows_{rows},
        count_{rows * operands.columns},
        operands_{operands},
        rank_{call.info().rank},
        size_{call.info().size} {}

  void operator()(Rounds& rounds) const {
    constexpr std::size_t max_one_shot_bytes = std::size_t{32} << 10;  // of all ranks together
    if (size_ == 2 && bytes_of<T>(operands_.columns) <= rounds.max_bytes) return in_pair(rounds);
    size_ <= 2 || bytes_of<T>(count_) * to_size(size_) <= max_one_shot_bytes ? one_shot(rounds)
                                                                             : two_shot(rounds);
  }

 private:
  template <KernelFloat Element>
  static std::size_t bytes_of(std::int64_t count) {
    return static_cast<std::size_t>(count) * sizeof(Element);
  }

  /// How many elements to put in a buffer: at most `limit`, and whole rows if one fits.
  [[nodiscard]] std::int64_t in_whole_rows(std::int64_t limit) const {
    const std::int64_t columns = operands_.columns;
    return columns == 0 || limit < columns ? limit : limit / columns * columns;
  }

  /// One-shot, in chunks of whole rows, with the kernel filling each send buffer but the first.
  void in_pair(Rounds& rounds) const {
    const std::int64_t columns = operands_.columns;
    const std::int64_t chunk = bytes_of<T>(count_) <= rounds.max_bytes
                                   ? rows_
                                   : static_cast<std::int64_t>(rounds.max_bytes / bytes_of<T>(columns));
    const std::size_t first_bytes = bytes_of<T>(chunk * columns);
    if (first_bytes != 0) copy_bytes(rounds.shared_send_buffer(first_bytes), partial_, first_bytes);
    std::int64_t row = 0;
    do {
      const std::int64_t rows = std::min(chunk, rows_ - row);
      const std::int64_t next_count = std::min(chunk, rows_ - row - rows) * columns;
      rounds.post();
      rounds.collect();
      const T* const own = partial_ + row * columns;
      const auto* const theirs =
          reinterpret_cast<const T*>(rounds.shared_recv_buffer(1 - rank_, bytes_of<T>(rows * columns)));
      std::byte* const send_buffer =
          next_count != 0 ? rounds.shared_send_buffer(bytes_of<T>(next_count)) : nullptr;
      call_.launch(RmsNorm<T, Residual, Weight, T, PairOfAddends<T>>{
          rows,
          {rank_ == 0 ? own : theirs, rank_ == 0 ? theirs : own, theirs, own + rows * columns, next_count,
           reinterpret_cast<T*>(send_buffer)},
          operands_.from_row(row)});
    } while ((row += chunk) < rows_);
  }

  void one_shot(Rounds& rounds) const {
    const auto fits = static_cast<std::int64_t>(rounds.max_bytes / sizeof(T));
    const std::int64_t chunk = size_ == 1 || count_ <= fits ? count_ : in_whole_rows(fits);
    std::int64_t first = 0;
    do {
      const std::int64_t count = std::min(chunk, count_ - first);
      const std::size_t bytes = bytes_of<T>(count);
      if (size_ != 1 && count != 0) copy_bytes(rounds.shared_send_buffer(bytes), partial_ + first, bytes);
      rounds.post();
      rounds.collect();
      for (int rank = 0; rank < size_; ++rank) {
        rounds.sources[to_size(rank)] = rank == rank_ ? reinterpret_cast<const std::byte*>(partial_ + first)
                                                      : rounds.shared_recv_buffer(rank, bytes);
      }
      consume<T>(rounds.sources, first, count);
      first += count;
    } while (first < count_);
  }

  void two_shot(Rounds& rounds) const {
    const auto fits = static_cast<std::int64_t>(rounds.max_bytes / sizeof(float));
    const std::int64_t even = (count_ + size_ - 1) / size_;
    const std::int64_t segment =
        in_whole_rows(std::min(fits, even < operands_.columns ? even : even + operands_.columns - 1));
    auto* const sums = call_.template scratch<float>("tutti.rms_norm", segment);
    for (std::int64_t chunk = 0; chunk < count_; chunk += segment * size_) {
      const auto first_of = [&](int rank) { return std::min(chunk + rank * segment, count_); };
      const auto count_of = [&](int rank) { return first_of(rank + 1) - first_of(rank); };
      const std::int64_t own = count_of(rank_);
      for (int peer = 0; peer < size_; ++peer) {
        const std::size_t bytes = bytes_of<T>(count_of(peer));
        if (peer != rank_) copy_bytes(rounds.send_buffer(peer, bytes), partial_ + first_of(peer), bytes);
      }
      rounds.post();
      rounds.collect();

      for (int rank = 0; rank < size_; ++rank) {
        rounds.sources[to_size(rank)] = rank == rank_
                                            ? reinterpret_cast<const std::byte*>(partial_ + first_of(rank_))
                                            : rounds.recv_buffer(rank, bytes_of<T>(own));
      }
      call_.launch(AddUp<T, float>{1, own, addends_of<T>(rounds.sources), sums, false});
      copy_bytes(rounds.shared_send_buffer(bytes_of<float>(own)), sums, bytes_of<float>(own));
      rounds.post();
      rounds.collect();

      for (int rank = 0; rank < size_; ++rank) {
        const std::byte* sum = rank == rank_
                                   ? reinterpret_cast<const std::byte*>(sums)
                                   : rounds.shared_recv_buffer(rank, bytes_of<float>(count_of(rank)));
        consume<float>({&sum, 1}, first_of(rank), count_of(rank));
      }
    }
  }

  template <KernelFloat Element>
  static Addends<Element> addends_of(std::span<const std::byte*> sources) {
    return {reinterpret_cast<const Element*>(sources[0]), sources.data() + 1, std::ssize(sources) - 1};
  }

  /// Takes the next `count` elements of the sum. A row that comes in pieces is normalised after its last.
  template <KernelFloat Element>
  void consume(std::span<const std::byte*> sources, std::int64_t first, std::int64_t count) const {
    using Norm = RmsNorm<Element, Residual, Weight, T>;
    const std::int64_t columns = operands_.columns;
    while (count != 0) {
      const std::int64_t row = first / columns;
      const std::int64_t rest_of_row = (row + 1) * columns - first;
      const std::int64_t whole_rows = rest_of_row == columns ? count / columns : 0;
      const std::int64_t taken = whole_rows != 0 ? whole_rows * columns : std::min(count, rest_of_row);
      const Addends<Element> addends = addends_of<Element>(sources);
      if (whole_rows != 0) {
        call_.launch(Norm{whole_rows, addends, operands_.from_row(row)});
      } else {
        call_.launch(AddUp<Element, Residual>{1, taken, addends, operands_.residual + first, true});
        if (taken == rest_of_row) call_.launch(Norm{1, {}, operands_.from_row(row)});
      }
      for (const std::byte*& source : sources) source += bytes_of<Element>(taken);
      first += taken;
      count -= taken;
    }
  }

  KernelCall<B>& call_;
  const T* partial_;
  std::int64_t rows_, count_;
  NormOperands<Residual, Weight, T> operands_;
  int rank_;
  int size_;
};

}  // namespace tutti::detail
