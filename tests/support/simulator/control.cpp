#include "control.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "events.hpp"
#include "real.hpp"

namespace simulator {
namespace {

constinit std::atomic<void (*)(CudaCall)> cuda_call_observer = nullptr;
constinit std::atomic<void (*)(std::string_view)> warning_observer = nullptr;
constinit std::atomic<std::uint64_t> idle_poll_count = 0;

/// Shared with forks. Null if there was no memory for it, and until static initialization.
auto* const unsupported_flag = []() -> std::atomic<bool>* {
  void* const page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return page == MAP_FAILED ? nullptr : new (page) std::atomic<bool>{false};
}();

}  // namespace

void unsupported(const std::string& reason) {
  std::fprintf(stderr, "simulator: skipped, because %s\n", reason.c_str());
  std::fflush(nullptr);
  if (unsupported_flag != nullptr) *unsupported_flag = true;
  _exit(skipped_status);
}

bool met_unsupported() { return unsupported_flag != nullptr && *unsupported_flag; }

void observe_cuda_calls(void (*observer)(CudaCall)) { cuda_call_observer = observer; }
void observe_warnings(void (*observer)(std::string_view)) { warning_observer = observer; }
std::uint64_t idle_polls() { return idle_poll_count; }

void report_cuda_call(const char* name, const void* return_address) {
  if (const auto observer = cuda_call_observer.load())
    observer({name, real_nccl().offset_of(return_address)});
}

void report_warning(std::string_view line) {
  if (const auto observer = warning_observer.load()) observer(line);
}

void report_idle_poll() { ++idle_poll_count; }

}  // namespace simulator
