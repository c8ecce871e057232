// What NCCL's entry points share.
#pragma once

#include <nccl.h>

#include <optional>
#include <set>

#include "process.hpp"

namespace doubled {

/// A failure that real NCCL reports. The entry point returns the code; ncclGetLastError gives the text.
struct NcclError {
  ncclResult_t code;
  std::string text;
};

inline void require_argument(bool condition, const char* otherwise) {
  if (!condition) throw NcclError{ncclInvalidArgument, otherwise};
}

struct PlannedFailure {
  ncclResult_t error;
  int skip;
};

struct NcclState {
  std::optional<PlannedFailure> planned_failure;
  std::optional<ncclConfig_t> last_config;
  std::set<std::string> config_strings;
  std::size_t leaked_windows = 0;
};

/// Throws if a test has asked for this call to fail.
void fail_if_planned();

int nccl_version();

/// Throws `otherwise` if the version that the double plays is older than `version`.
void require_version(int version, ncclResult_t otherwise = ncclInvalidUsage);

/// Inside a catch block: the result for the exception, whose text is kept for ncclGetLastError.
ncclResult_t report_failure();

/// For the entry points that report success while their work on a non-blocking communicator goes on.
inline ncclResult_t hide_progress(ncclResult_t result) {
  return result == ncclInProgress ? ncclSuccess : result;
}

/// Runs the body of the NCCL entry point `name` under the lock. A body may return its result.
template <std::invocable Body>
ncclResult_t nccl_call(const char* name, Body body) {
  try {
    const auto lock = enter_runtime(name);
    if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
      body();
      return ncclSuccess;
    } else {
      return body();
    }
  } catch (...) {
    return report_failure();
  }
}

}  // namespace doubled
