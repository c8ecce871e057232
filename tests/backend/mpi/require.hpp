#pragma once

#include <stdexcept>
#include <string>

#include <tutti/core/error.hpp>

namespace support {

/// An assertion for the programs that run under mpirun without Catch2.
inline void require(bool condition, tutti::Site site = tutti::Site::current()) {
  if (!condition) throw std::runtime_error{"line " + std::to_string(site.line()) + " has failed"};
}

}  // namespace support
