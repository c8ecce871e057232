#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include <tutti/core/layout.hpp>
#include <tutti/core/region.hpp>

namespace tutti {

/// A number of elements for each rank: a list of any integers, in host memory. It borrows a named list or a
/// view, and copies a temporary list or one in braces.
class Counts {
 public:
  template <Buffer List>
    requires std::integral<ElementOf<List>> && (detail::memory_of<List>() != Memory::device)
  Counts(List&& list,
         Site site = Site::current())  // NOLINT(bugprone-forwarding-reference-overload): no buffer
      : size_{detail::count_of(list)} {
    using Number = ElementOf<List>;
    if (!detail::is_contiguous(list)) detail::refuse("a list of counts", site, {detail::strided_buffer});
    if constexpr (detail::BorrowedBuffer<List>) {
      borrowed_ = detail::region_of(list);
      read_ = [](const void* numbers, int rank) {
        return static_cast<std::int64_t>(static_cast<const Number*>(numbers)[rank]);
      };
    } else {
      detail::local_step("a list of counts", site, [&] { copy(detail::data_of(list)); });
    }
  }

  template <std::integral Number>
  Counts(std::initializer_list<Number> list) : size_{list.size()} {
    copy(list.begin());
  }

  /// How many counts there are.
  [[nodiscard]] std::size_t size() const { return size_; }
  /// One rank's count.
  std::int64_t operator[](int rank) const {
    return read_ != nullptr ? read_(borrowed_.data, rank) : (many_.empty() ? few_ : many_.data())[rank];
  }

 private:
  friend const detail::Region& borrowed_by(const Counts& counts) { return counts.borrowed_; }
  static constexpr std::size_t max_few = 16;

  template <std::integral Number>
  void copy(const Number* numbers) {
    if (size_ > max_few) many_.resize(size_);
    std::int64_t* const own = many_.empty() ? few_ : many_.data();
    for (std::size_t index = 0; index < size_; ++index)
      own[index] = static_cast<std::int64_t>(numbers[index]);
  }

  std::size_t size_;
  detail::Region borrowed_{};
  std::int64_t (*read_)(const void*, int) = nullptr;  // null for a copy
  std::int64_t few_[max_few]{};                       // so that a short copy allocates nothing
  std::vector<std::int64_t> many_{};
};

}  // namespace tutti
