#pragma once

#include <string>

#include <tutti/backend/nccl/dtype.hpp>
#include <tutti/core/error.hpp>

// NCCL's calls that concern no communicator.
namespace tutti::detail::nccl {

inline std::string explain(ncclResult_t result) {
  const char* detail = ncclGetLastError(nullptr);
  return text(
      {ncclGetErrorString(result), detail != nullptr && *detail != '\0' ? text({" (", detail, ")"}) : ""});
}

inline std::string version_text(int code) {
  return text({code / 10'000, ".", code / 100 % 100, ".", code % 100});
}

/// Features are chosen by the header's version, so the library must have them all.
inline void expect_matching_library() {
  int version = 0;
  ncclGetVersion(&version);
  if (version / 100 < NCCL_VERSION_CODE / 100) {  // no patch release has added a call that tutti uses
    raise(ErrorKind::backend,
          {"this program was compiled with NCCL ", version_text(NCCL_VERSION_CODE), ", but has loaded ",
           version_text(version),
           "; put the newer libnccl.so first on LD_LIBRARY_PATH, or compile with the older nccl.h"});
  }
}

inline ncclUniqueId make_unique_id() {
  ncclUniqueId id{};
  if (const ncclResult_t result = ncclGetUniqueId(&id); result != ncclSuccess)
    raise(ErrorKind::backend, {"cannot start NCCL: ", explain(result)});
  return id;
}

}  // namespace tutti::detail::nccl
