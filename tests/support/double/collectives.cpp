#include <algorithm>

#include "arithmetic.hpp"
#include "kernels.hpp"

namespace doubled {
namespace {

/// One collective, moved through the exchange a piece at a time.
/// A piece is published before its place in `out` is written, which makes the in-place forms safe.
class Collective {
 public:
  Collective(Fabric& fabric, const Call& call)
      : exchange_{fabric.kernels},
        call_{call},
        rank_{fabric.rank},
        size_{fabric.size},
        root_{static_cast<std::size_t>(call.root)},
        element_{size_of(call.type)},
        part_{call.count * element_},
        in_{call.in.data()},
        out_{call.out.data()} {}

  void run() {
    const bool scatters = call_.kind == Kind::reduce_scatter;
    const std::size_t step = Exchange::capacity / (scatters ? size_ : 1) / element_ * element_;
    for (std::size_t offset = 0; offset < part_; offset += step) {
      const std::size_t bytes = std::min(step, part_ - offset);
      publish(offset, bytes, scatters ? size_ : 1);
      if (out_ != nullptr) collect(out_ + offset, bytes, scatters ? rank_ * bytes : 0);
    }
    if (!agreed_) std::fill_n(out_, call_.out.size, garbage);
  }

 private:
  /// Up to this size, every rank reducing everything is quicker than a second round.
  static constexpr std::size_t small = 4096;

  void publish(std::size_t offset, std::size_t bytes, std::size_t parts) {
    for (std::size_t part = 0; in_ != nullptr && part < parts; ++part) {
      std::memcpy(exchange_.next_slot() + part * bytes, in_ + part * part_ + offset, bytes);
    }
    if (call_.op == pre_mul_sum)
      scale(call_.type, call_.factor.value, exchange_.next_slot(), parts * bytes / element_);
    agreed_ &= exchange_.publish(call_);
  }

  /// Makes this rank's result from the `bytes` at `position` of the published slots.
  void collect(std::byte* out, std::size_t bytes, std::size_t position) {
    if (call_.kind == Kind::all_reduce && bytes > small) {
      reduce_in_shares(out, bytes);
    } else if (call_.reduces()) {
      reduce_slots(out, bytes, position);
    } else if (call_.kind == Kind::broadcast) {
      std::memcpy(out, exchange_.published_by(root_) + position, bytes);
    } else {
      for (std::size_t peer = 0; peer < size_; ++peer) {
        std::memcpy(out + peer * part_, exchange_.published_by(peer) + position, bytes);
      }
    }
  }

  void reduce_slots(std::byte* out, std::size_t bytes, std::size_t position) const {
    std::vector<const std::byte*> inputs(size_);
    for (std::size_t peer = 0; peer < size_; ++peer) inputs[peer] = exchange_.published_by(peer) + position;
    reduce(call_.type, call_.op == pre_mul_sum ? ncclSum : call_.op, inputs, out, bytes / element_);
  }

  void reduce_in_shares(std::byte* out, std::size_t bytes) {
    const auto start = [&](std::size_t rank) { return bytes / element_ * rank / size_ * element_; };
    reduce_slots(exchange_.next_slot(), start(rank_ + 1) - start(rank_), start(rank_));
    agreed_ &= exchange_.publish(call_);
    for (std::size_t peer = 0; peer < size_; ++peer) {
      std::memcpy(out + start(peer), exchange_.published_by(peer), start(peer + 1) - start(peer));
    }
  }

  Exchange& exchange_;
  const Call& call_;
  std::size_t rank_;
  std::size_t size_;
  std::size_t root_;
  std::size_t element_;
  std::size_t part_;  // The bytes of `count` elements.
  const std::byte* in_;
  std::byte* out_;
  bool agreed_ = true;
};

/// How much of a buffer NCCL 2.28.9 writes when it scales or averages on one rank. It gives each block
/// of threads an equal share rounded down, and then up to 16 bytes, so a remainder can be left out.
std::size_t bytes_averaged_alone(std::size_t count, std::size_t element) {
  constexpr std::size_t bytes_per_block = std::size_t{16} << 10;
  constexpr std::size_t most_blocks = 32;
  const std::size_t bytes = count * element;
  const std::size_t blocks = std::min(most_blocks, (bytes + bytes_per_block - 1) / bytes_per_block);
  const std::size_t share = (count / blocks * element + 15) / 16 * 16;
  return std::min(bytes, share * blocks);
}

}  // namespace

void run_collective(Fabric& fabric, const Call& call) { Collective{fabric, call}.run(); }

void run_alone(const Call& call) {
  const bool loses_tail = call.op == pre_mul_sum || (call.op == ncclAvg && is_floating(call.type));
  const std::size_t bytes = loses_tail ? bytes_averaged_alone(call.count, size_of(call.type)) : call.in.size;
  std::memmove(call.out.data(), call.in.data(), bytes);
  if (call.op == pre_mul_sum)
    scale(call.type, call.factor.value, call.out.data(), bytes / size_of(call.type));
}

}  // namespace doubled
