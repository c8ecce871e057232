#pragma once

#include <cstddef>
#include <string>

#include <fcntl.h>

#include <tutti/os/descriptor.hpp>

// The small text files under /proc and /sys.
namespace tutti::detail {

/// Empty if the file cannot be read.
[[gnu::cold]] inline std::string read_kernel_file(const std::string& path) {
  const Descriptor file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  std::string contents;
  char block[4096];
  for (ssize_t bytes = 0; file && (bytes = ::read(file.get(), block, sizeof block)) > 0;)
    contents.append(block, static_cast<std::size_t>(bytes));
  return contents;
}

}  // namespace tutti::detail
