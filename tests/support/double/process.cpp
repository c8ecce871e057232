#include "process.hpp"

#include <pthread.h>
#include <unistd.h>

#include <charconv>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace doubled {
namespace {

bool forked_after_init = false;

}  // namespace

void violation(const std::string& what) {
  std::fprintf(stderr, "violation in %s (process %d): %s\n", this_thread.call, getpid(), what.c_str());
  std::abort();
}

std::unique_lock<std::mutex> enter_runtime(const char* call) {
  [[maybe_unused]] static const bool initialized = [] {
    const char* const loading = std::getenv("CUDA_MODULE_LOADING");
    process().loads_eagerly = loading != nullptr && std::string_view{loading} == "EAGER";
    return pthread_atfork(nullptr, nullptr, [] { forked_after_init = true; }) == 0;
  }();
  this_thread.call = call;
  if (const char* const fatal = process().fatal_call; fatal != nullptr && std::string_view{fatal} == call)
    std::raise(SIGKILL);
  if (this_thread.in_host_function) violation("a host function must not call CUDA or NCCL");
  // Checked before locking: a fork copies the lock, but not the thread that holds it.
  require(!forked_after_init, cudaErrorInitializationError);
  require(!process().unloaded, cudaErrorCudartUnloading);
  require(device_count() > 0, cudaErrorNoDevice);
  return std::unique_lock{process().mutex};
}

int setting(const char* name, int fallback) {
  const char* const found = std::getenv(name);
  if (found == nullptr || *found == '\0') return fallback;
  const std::string_view text{found};
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || end != text.end()) violation(std::string{name} + " is not an integer");
  return value;
}

std::uint64_t mix(std::initializer_list<std::uint64_t> values) {
  std::uint64_t bits = 0;
  for (const std::uint64_t value : values) {  // One SplitMix64 step for each.
    bits += value + 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    bits ^= bits >> 31;
  }
  return bits;
}

std::uint64_t seeded(std::uint64_t position) {
  return mix({static_cast<std::uint64_t>(setting("TUTTI_DOUBLE_SEED", 1)), position});
}

std::uint64_t draw() {
  static std::uint64_t drawn = 0;
  return mix({seeded(++drawn), static_cast<std::uint64_t>(this_thread.device)});
}

}  // namespace doubled
