#pragma once

#include <cstdint>

#include <tutti/core/comm_info.hpp>
#include <tutti/core/row_kernel.hpp>

// A kernel asserts what only it can see, such as that the ids in a buffer are in range. It cannot throw, so
// it leaves a record for the host. Its outputs are then garbage, but it stays within its buffers. Kernels
// assert only on what the ranks have gathered, so all ranks find the same.
namespace tutti::detail {
TUTTI_BEGIN_ROW_KERNELS

/// Which assertion of a kernel has failed, and the numbers for its message.
struct AssertionValues {
  int which = 0;
  std::int64_t numbers[4]{};
};

/// The call that a kernel belongs to. A GPU only copies it.
struct AssertionSource {
  Failure (*describe)(const AssertionValues&, const CommInfo&) = nullptr;
  const char* call = nullptr;
  const char* file = nullptr;
  std::uint32_t line = 0;
  std::uint64_t launch = 0;  ///< the communicator's last before the kernel, where the back end counts them
};

/// The first assertion that has failed.
struct AssertionRecord {
  std::uint64_t has_failed = 0;
  AssertionSource source{};
  AssertionValues values{};
};

/// A member of a kernel that asserts.
struct KernelAssertion {
  AssertionRecord* record = nullptr;
  AssertionSource source{};

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void fail(const G& group, const AssertionValues& values) const {
    if (group.thread() != 0 || record->has_failed != 0) return;
    record->source = source;
    record->values = values;
    group.publish(&record->has_failed, 1);
  }
};

TUTTI_END_ROW_KERNELS
}  // namespace tutti::detail
