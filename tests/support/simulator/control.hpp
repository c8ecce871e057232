// What a test can see of, and do to, the simulator: the installed NCCL's host code over a simulated GPU.
//
// The program holds real NCCL's handles and sees its results. Real NCCL's kernels do nothing, so each of its
// communicators has a twin in the double (../double), which gets the same calls and moves the data.
// docs/simulator.md lists the variables.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace simulator {

/// The exit status that test runners show as a skip.
inline constexpr int skipped_status = 77;

/// Prints why the simulator cannot go on, and ends the process with `skipped_status`.
[[noreturn]] void unsupported(const std::string& reason);

/// Whether this process, or any that was forked from it, has ended through `unsupported`.
bool met_unsupported();

/// A call that real NCCL makes to the CUDA runtime or driver.
struct CudaCall {
  const char* name;
  std::uintptr_t site;  ///< the return address, as an offset into the library; addr2line takes it
};

/// `observer` runs before each such call, on the calling thread. Null removes it. Forks inherit it.
void observe_cuda_calls(void (*observer)(CudaCall));

/// `observer` runs after each WARN line of real NCCL has been printed. Null removes it. Forks inherit it.
void observe_warnings(void (*observer)(std::string_view line));

/// How often real NCCL's threads in this process have polled and found nothing. It stands still unless one
/// of them spins.
std::uint64_t idle_polls();

/// Aborts the process if something has written to heap memory that real NCCL freed lately.
void check_freed_memory();

}  // namespace simulator
