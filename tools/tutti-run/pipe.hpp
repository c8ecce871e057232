#pragma once

#include <cstdlib>
#include <utility>

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <tutti/os/descriptor.hpp>
#include "namespace.hpp"

namespace tutti_run {

struct Pipe {
  Descriptor reader;
  Descriptor writer;

  static Pipe open() {
    int ends[2];
    if (::pipe2(ends, O_CLOEXEC) != 0) raise_errno({"create a pipe"});
    return {Descriptor{ends[0]}, Descriptor{ends[1]}};
  }

  /// A pseudo-terminal if `target` is a terminal, so that the writer's stdio does not hold lines back.
  static Pipe open_like(int target) {
    termios modes{};
    if (::tcgetattr(target, &modes) != 0) return open();
    constexpr int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    Descriptor reader{::posix_openpt(flags)};
    if (!reader || ::unlockpt(reader.get()) != 0) return open();
    Descriptor writer{::open(::ptsname(reader.get()), flags)};
    ::cfmakeraw(&modes);
    if (!writer || ::tcsetattr(writer.get(), TCSANOW, &modes) != 0) return open();
    if (winsize size{}; ::ioctl(target, TIOCGWINSZ, &size) == 0) ::ioctl(writer.get(), TIOCSWINSZ, &size);
    return {std::move(reader), std::move(writer)};
  }
};

}  // namespace tutti_run
