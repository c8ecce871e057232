#pragma once

#include <cerrno>
#include <cstring>
#include <string>

#include <tutti/core/error.hpp>

namespace tutti::detail {

TUTTI_INLINE void raise(ErrorKind kind, TextParts pieces) {
  const std::string message = text(pieces);
  switch (kind) {
    case ErrorKind::argument: throw ArgumentError{text({"tutti::ArgumentError: ", message})};
    case ErrorKind::mismatch: throw MismatchError{text({"tutti::MismatchError: ", message})};
    case ErrorKind::timeout: throw TimeoutError{text({"tutti::TimeoutError: ", message})};
    case ErrorKind::peer: throw PeerError{text({"tutti::PeerError: ", message})};
    default: throw BackendError{text({"tutti::BackendError: ", message})};
  }
}

TUTTI_INLINE void raise_errno(TextParts attempt) {
  const int code = errno;
  raise(ErrorKind::backend, {"cannot ", text(attempt), ": ", std::strerror(code)});
}

TUTTI_INLINE void refuse(std::string_view call, const Site& site, TextParts reason) {
  raise(ErrorKind::argument, {text(reason), "\n  in ", call, " at ", file_of(site), ":", site.line()});
}

}  // namespace tutti::detail
