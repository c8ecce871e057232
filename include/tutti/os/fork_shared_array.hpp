#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>

#include <sys/mman.h>

#include <tutti/core/error.hpp>

namespace tutti::detail {

/// Zeroed values that stay shared with forked children, which report to their parent through them.
template <std::default_initializable T>
  requires std::is_trivially_destructible_v<T>
class ForkSharedArray {
 public:
  explicit ForkSharedArray(int count) : bytes_{static_cast<std::size_t>(count) * sizeof(T)} {
    if (values_ == MAP_FAILED) raise_errno({"map memory for the ranks' outcomes"});
  }
  ForkSharedArray(const ForkSharedArray&) = delete;
  ForkSharedArray& operator=(const ForkSharedArray&) = delete;
  ~ForkSharedArray() { ::munmap(values_, bytes_); }

  T& operator[](int index) const { return static_cast<T*>(values_)[index]; }

 private:
  std::size_t bytes_;
  void* values_ = ::mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
};

}  // namespace tutti::detail
