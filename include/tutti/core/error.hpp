#pragma once

#include <concepts>
#include <cstring>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>

#include <tutti/core/config.hpp>
#include <tutti/core/text.hpp>

namespace tutti {

/// Where a call was made. A wrapper passes its own caller's site on, so that errors point there.
using Site = std::source_location;

/// The base of everything that tutti throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// This rank's arguments are wrong. Nothing was launched, and the communicator stays usable.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// Ranks disagree about a call. The communicator has failed.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank did not arrive in time. The communicator has failed.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// A rank died, left or aborted. The communicator has failed.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// CUDA, NCCL, MPI or the operating system refused.
class BackendError : public Error {
 public:
  using Error::Error;
};

namespace detail {

/// An error's type as a value, which can be stored and sent to other ranks.
enum class ErrorKind : unsigned char { argument, mismatch, timeout, peer, backend };

/// Why a communicator has failed.
struct Failure {
  ErrorKind kind = ErrorKind::peer;
  std::string message{};
  bool is_inherited = false;  ///< it began on another communicator, of this rank or of a peer
  bool is_common = false;     ///< every rank finds this error in its own arguments
};

/// Throws the exception of this kind, with its type's name before the message.
[[noreturn, gnu::cold]] TUTTI_INLINE void raise(ErrorKind kind, TextParts pieces);

/// An error's message without the type before it.
inline const char* reason_of(const Error& error) { return std::strchr(error.what(), ' ') + 1; }

/// Reports the system call that has just failed.
[[noreturn, gnu::cold]] TUTTI_INLINE void raise_errno(TextParts attempt);

inline const char* file_of(const Site& site) {
  const char* slash = std::strrchr(site.file_name(), '/');
  return slash != nullptr ? slash + 1 : site.file_name();
}

/// Rejects the arguments of a call that involves no communicator.
[[noreturn, gnu::cold]] TUTTI_INLINE void refuse(std::string_view call, const Site& site, TextParts reason);

/// In a handler of std::exception: the cause in words, or nothing if the exception is a tutti::Error.
[[gnu::cold]] TUTTI_INLINE std::string describe_foreign_exception();

/// In such a handler: rethrows a tutti::Error, and throws any other exception as a BackendError of `call`.
[[noreturn, gnu::cold]] TUTTI_INLINE void rethrow_as_error(std::string_view call, const Site& site);

/// Runs a part of a call that involves no other rank, and lets only a tutti::Error out.
template <std::invocable Step>
decltype(auto) local_step(std::string_view call, const Site& site, Step&& step) {
  try {
    return step();
  } catch (const std::exception&) {
    rethrow_as_error(call, site);
  }
}

}  // namespace detail
}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/core/error_impl.hpp>
#endif
