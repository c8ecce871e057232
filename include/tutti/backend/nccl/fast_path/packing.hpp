#pragma once

#include <cstddef>
#include <cstdint>

#include <tutti/backend/nccl/fast_path/job.hpp>

// Between users' tensors, which may be many, strided or misaligned, and one run of packs. Alignment decides
// only how a rank moves its own bytes, so it may differ between ranks.
namespace tutti::detail::fast_path {

/// `bytes` bytes, in rows of `width` that start `pitch` apart.
template <Object Byte>
struct Rows {
  Byte* data;
  std::uint32_t bytes;
  std::uint32_t width;
  std::uint32_t pitch;
};

/// Where a pack starts in some rows.
template <Object Byte>
class Cursor {
 public:
  TUTTI_IN_KERNEL Cursor(const Rows<Byte>& rows, std::uint32_t pack)
      : rows_{rows}, left_{rows.bytes - pack * pack_bytes}, column_{pack * pack_bytes}, row_{rows.data} {
    if (column_ < rows.width) return;
    row_ += column_ / rows.width * rows.pitch;
    column_ %= rows.width;
  }

  [[nodiscard]] TUTTI_IN_KERNEL Pack read() {
    if (is_whole()) return *reinterpret_cast<const Pack*>(row_ + column_);
    Pack pack{};
    for (std::uint32_t byte = 0; byte < pack_bytes; ++byte) {
      if (byte < left_) pack.words[byte / 4] |= static_cast<std::uint32_t>(next()) << byte % 4 * 8;
    }
    return pack;
  }

  TUTTI_IN_KERNEL void write(const Pack pack) {
    if (is_whole()) {
      *reinterpret_cast<Pack*>(row_ + column_) = pack;
      return;
    }
    for (std::uint32_t byte = 0; byte < pack_bytes; ++byte) {
      if (byte < left_) next() = static_cast<std::byte>(pack.words[byte / 4] >> byte % 4 * 8);
    }
  }

 private:
  [[nodiscard]] TUTTI_IN_KERNEL bool is_whole() const {
    return rows_.width - column_ >= pack_bytes &&
           reinterpret_cast<std::uintptr_t>(row_ + column_) % pack_bytes == 0;
  }

  TUTTI_IN_KERNEL Byte& next() {
    if (column_ == rows_.width) {
      row_ += rows_.pitch;
      column_ = 0;
    }
    return row_[column_++];
  }

  Rows<Byte> rows_;
  std::uint32_t left_;
  std::uint32_t column_;
  Byte* row_;
};

TUTTI_IN_KERNEL const Tensor& tensor_with(const Plan& plan, std::uint32_t pack) {
  std::uint32_t first = 0;
  for (std::uint32_t last = plan.tensor_count; last - first > 1;) {
    const std::uint32_t middle = (first + last) / 2;
    (plan.tensors[middle].first_pack <= pack ? first : last) = middle;
  }
  return plan.tensors[first];
}

/// A pack of the call's inputs.
TUTTI_IN_KERNEL Pack read_input(const Plan& plan, std::uint32_t pack) {
  const Tensor& tensor = tensor_with(plan, pack);
  return Cursor<const std::byte>{{tensor.in, tensor.bytes, tensor.bytes, 0}, pack - tensor.first_pack}.read();
}

TUTTI_IN_KERNEL void write_output(const Plan& plan, std::uint32_t pack, const Pack value) {
  const Tensor& tensor = tensor_with(plan, pack);
  Cursor<std::byte>{{tensor.out, tensor.bytes, tensor.bytes, 0}, pack - tensor.first_pack}.write(value);
}

/// A pack of one rank's part of `whole`, each of whose rows has a piece of every part.
template <Object Byte>
TUTTI_IN_KERNEL Cursor<Byte> in_part(const Job& job, Byte* whole, std::uint32_t rank, std::uint32_t pack) {
  const std::uint32_t width = job.plan.row_bytes;
  return {{whole + rank * width, job.plan.tensors[0].bytes, width, width * job.wiring.ranks}, pack};
}

}  // namespace tutti::detail::fast_path
