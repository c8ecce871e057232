#pragma once

// MPI-3 dropped the C++ bindings. Where they remain, they would need another library.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <cstdint>
#include <string>

#include <tutti/core/error.hpp>
#include <tutti/core/hash.hpp>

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

/// Equal on the ranks of one machine, between which MPI uses its own shared memory.
inline std::uint64_t machine_id() {
  char name[MPI_MAX_PROCESSOR_NAME]{};
  int length = 0;
  expect_success(MPI_Get_processor_name(name, &length), "MPI_Get_processor_name");
  return digest_of(static_cast<const char*>(name));
}

inline bool is_finalised() {
  int finalised = 0;
  MPI_Finalized(&finalised);
  return finalised != 0;
}

}  // namespace tutti::detail::mpi
