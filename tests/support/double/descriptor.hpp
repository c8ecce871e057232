#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "nccl_call.hpp"

namespace doubled {

/// The result of a system call, unless that failed.
inline int checked(int result) {
  if (result < 0) throw NcclError{ncclSystemError, std::generic_category().message(errno)};
  return result;
}

/// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_{checked(number)} {}
  Descriptor(Descriptor&& other) noexcept : number_{std::exchange(other.number_, -1)} {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

}  // namespace doubled
