#pragma once

#include <cerrno>
#include <cstring>
#include <new>
#include <string>
#include <system_error>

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

TUTTI_INLINE std::string describe_foreign_exception() {
  try {
    throw;
  } catch (const Error&) {
    return {};
  } catch (const std::bad_alloc& error) {
    return text({"the process is out of memory (", error.what(), ")"});
  } catch (const std::system_error& error) {
    return text({"the system refused a thread or another resource: ", error.what()});
  } catch (const std::exception& error) {
    return text({"an exception was thrown: ", error.what()});
  }
}

TUTTI_INLINE void rethrow_as_error(std::string_view call, const Site& site) {
  const std::string reason = describe_foreign_exception();
  if (reason.empty()) throw;
  raise(ErrorKind::backend, {reason, "\n  in ", call, " at ", file_of(site), ":", site.line()});
}

}  // namespace tutti::detail
