#pragma once

#include <cstddef>
#include <cstdint>

#include <tutti/backend/nccl/fast_path/kernel_args.hpp>

// Copies between a call's tensors, which may be many, strided or misaligned, and one array of packs.
// Alignment decides only how a rank moves its own bytes, so it may differ between ranks.
namespace tutti::detail::fast_path {

/// `bytes` bytes, in rows of `width` that start `pitch` apart.
template <Object Byte>
struct PitchedSpan {
  Byte* data;
  std::uint32_t bytes;
  std::uint32_t width;
  std::uint32_t pitch;
};

/// Reads or writes one pack of some Rows.
template <Object Byte>
class PackCursor {
 public:
  TUTTI_HOST_DEVICE PackCursor(const PitchedSpan<Byte>& rows, std::uint32_t pack)
      : rows_{rows}, left_{rows.bytes - pack * pack_bytes}, column_{pack * pack_bytes}, row_{rows.data} {
    if (column_ < rows.width) return;
    row_ += column_ / rows.width * rows.pitch;
    column_ %= rows.width;
  }

  [[nodiscard]] TUTTI_HOST_DEVICE Pack read() {
    if (is_whole()) return *reinterpret_cast<const Pack*>(row_ + column_);
    Pack pack{};
    for (std::uint32_t byte = 0; byte < pack_bytes; ++byte) {
      if (byte < left_) pack.words[byte / 4] |= static_cast<std::uint32_t>(next()) << byte % 4 * 8;
    }
    return pack;
  }

  TUTTI_HOST_DEVICE void write(const Pack pack) {
    if (is_whole()) {
      *reinterpret_cast<Pack*>(row_ + column_) = pack;
      return;
    }
    for (std::uint32_t byte = 0; byte < pack_bytes; ++byte) {
      if (byte < left_) next() = static_cast<std::byte>(pack.words[byte / 4] >> byte % 4 * 8);
    }
  }

 private:
  [[nodiscard]] TUTTI_HOST_DEVICE bool is_whole() const {
    return rows_.width - column_ >= pack_bytes &&
           reinterpret_cast<std::uintptr_t>(row_ + column_) % pack_bytes == 0;
  }

  TUTTI_HOST_DEVICE Byte& next() {
    if (column_ == rows_.width) {
      row_ += rows_.pitch;
      column_ = 0;
    }
    return row_[column_++];
  }

  PitchedSpan<Byte> rows_;
  std::uint32_t left_;
  std::uint32_t column_;
  Byte* row_;
};

TUTTI_HOST_DEVICE const PackedTensor& tensor_with(const Plan& plan, std::uint32_t pack) {
  std::uint32_t first = 0;
  for (std::uint32_t last = plan.tensor_count; last - first > 1;) {
    const std::uint32_t middle = (first + last) / 2;
    (plan.tensors[middle].first_pack <= pack ? first : last) = middle;
  }
  return plan.tensors[first];
}

/// A pack of the call's inputs.
TUTTI_HOST_DEVICE Pack read_input(const Plan& plan, std::uint32_t pack) {
  const PackedTensor& tensor = tensor_with(plan, pack);
  return PackCursor<const std::byte>{{tensor.in, tensor.bytes, tensor.bytes, 0}, pack - tensor.first_pack}
      .read();
}

TUTTI_HOST_DEVICE void write_output(const Plan& plan, std::uint32_t pack, const Pack value) {
  const PackedTensor& tensor = tensor_with(plan, pack);
  PackCursor<std::byte>{{tensor.out, tensor.bytes, tensor.bytes, 0}, pack - tensor.first_pack}.write(value);
}

/// A pack of one rank's part of `whole`, each of whose rows has a piece of every part.
template <Object Byte>
TUTTI_HOST_DEVICE PackCursor<Byte> cursor_in_part(const KernelArgs& args, Byte* whole, std::uint32_t rank,
                                                  std::uint32_t pack) {
  const std::uint32_t width = args.plan.row_bytes;
  return {{whole + rank * width, args.plan.tensors[0].bytes, width, width * args.comm.ranks}, pack};
}

}  // namespace tutti::detail::fast_path
