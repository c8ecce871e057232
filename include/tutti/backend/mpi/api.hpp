#pragma once

// MPI-3 dropped the C++ bindings. Where they remain, they would need another library.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <string>

#include <tutti/core/error.hpp>

static_assert(MPI_VERSION >= 3, "tutti::Mpi needs MPI-3 or later");

namespace tutti::detail::mpi {

/// Reads like "MPI_Isend failed: " and MPI's own words.
inline std::string error_text(int code, const char* function) {
  char words[MPI_MAX_ERROR_STRING + 1]{};
  int length = 0;
  MPI_Error_string(code, words, &length);
  return text({function, " failed: ", static_cast<const char*>(words)});
}

inline void expect_success(int code, const char* function) {
  if (code != MPI_SUCCESS) raise(ErrorKind::backend, {error_text(code, function)});
}

inline bool is_finalised() {
  int finalised = 0;
  MPI_Finalized(&finalised);
  return finalised != 0;
}

}  // namespace tutti::detail::mpi
