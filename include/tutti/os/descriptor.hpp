#pragma once

#include <string_view>
#include <utility>

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <tutti/core/deadline.hpp>
#include <tutti/core/error.hpp>

namespace tutti::detail {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_{number} {}
  Descriptor(Descriptor&& other) noexcept : number_{std::exchange(other.number_, -1)} {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

  /// Waits for poll(2) events, or an error. False if the deadline came first.
  [[nodiscard]] bool wait_for(short events, const Deadline& deadline) const {
    pollfd watched{number_, events, 0};
    while (::poll(&watched, 1, deadline.milliseconds_left()) <= 0) {
      if (deadline.passed()) return false;
    }
    return true;
  }

  /// Writes all of `bytes` to a blocking descriptor. False on an error.
  [[nodiscard]] bool write(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = ::write(number_, bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
    }
    return true;
  }

 private:
  int number_ = -1;
};

[[gnu::cold]] inline bool has_free_descriptor() {
  return static_cast<bool>(Descriptor{::eventfd(0, EFD_CLOEXEC)});
}

}  // namespace tutti::detail
