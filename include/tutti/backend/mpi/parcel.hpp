#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/core/signature.hpp>

namespace tutti::detail::mpi {

/// The most data in one message. It stays in the cache between its copies, and MPI's `int` counts it.
inline constexpr std::size_t largest_piece = std::size_t{256} << 10;

/// What precedes the data of a call, so that ranks that disagree find out before they use a byte.
struct Header {
  Signature signature{};
  std::uint32_t line = 0;  ///< 0 if there has been no call
  char file[68]{};

  Header() = default;
  Header(const Op& op, int ranks) : signature{op, ranks}, line{op.site.line()} {
    std::string_view{file_of(op.site)}.copy(file, sizeof file - 1);
  }

  [[gnu::cold]] [[nodiscard]] std::string call() const {
    return text({describe(signature), " at ", static_cast<const char*>(file), ":", line});
  }
};

/// The memory of one message. MPI cannot take back a send or a matched receive, so it never gets the user's
/// buffers, which may be freed once a call has thrown.
struct Parcel {
  std::unique_ptr<std::byte[]> memory;
  std::size_t shelf = 0;
  std::size_t bytes = 0;
  int holders = 0;
  bool arriving = false;
  Parcel* next = nullptr;

  [[nodiscard]] std::byte* data() const { return memory.get() + sizeof(Header); }
  [[nodiscard]] std::string_view words() const {
    return {reinterpret_cast<const char*>(memory.get()), bytes};
  }
  [[nodiscard]] Header header() const {
    Header header;
    std::memcpy(&header, memory.get(), sizeof header);
    return header;
  }
  void stamp(const Header& header) const { std::memcpy(memory.get(), &header, sizeof header); }
};

/// Owns parcels, and hands out again those that nobody holds.
class Parcels {
 public:
  /// With one holder.
  Parcel* take(std::size_t bytes) {
    const std::size_t shelf = std::bit_width(std::max(bytes, sizeof(Header) + 256) - sizeof(Header) - 1);
    if (free_[shelf] == nullptr) [[unlikely]]
      make(shelf);
    Parcel* parcel = std::exchange(free_[shelf], free_[shelf]->next);
    parcel->bytes = bytes;
    parcel->holders = 1;
    return parcel;
  }

  void drop(Parcel* parcel) {
    if (--parcel->holders == 0) parcel->next = std::exchange(free_[parcel->shelf], parcel);
  }

 private:
  [[gnu::cold]] void make(std::size_t shelf) {
    auto memory = std::make_unique_for_overwrite<std::byte[]>(sizeof(Header) + (std::size_t{1} << shelf));
    free_[shelf] = all_.emplace_back(std::make_unique<Parcel>(Parcel{std::move(memory), shelf})).get();
  }

  std::vector<std::unique_ptr<Parcel>> all_;
  Parcel* free_[32]{};  // by the power of two that their data may fill
};

/// The parcels of one kind from one rank, in the order in which it sent them.
class Tray {
 public:
  [[nodiscard]] bool empty() const { return first_ == nullptr; }

  /// The first, once all of it has arrived.
  [[nodiscard]] Parcel* front() const { return empty() || first_->arriving ? nullptr : first_; }
  Parcel* pop() { return std::exchange(first_, first_->next); }

  void push(Parcel* parcel) {
    parcel->next = nullptr;
    (empty() ? first_ : last_->next) = parcel;
    last_ = parcel;
  }

 private:
  Parcel* first_ = nullptr;
  Parcel* last_ = nullptr;
};

}  // namespace tutti::detail::mpi
