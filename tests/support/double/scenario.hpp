// Runs the double's own tests in forked ranks, so that the test process never touches CUDA.
#pragma once

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tutti/catch2.hpp>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <source_location>
#include <string>
#include <thread>

#include "control.hpp"

namespace doubled::scenario {

using Site = std::source_location;

/// Ends this rank, saying where, unless `condition` holds.
inline void expect(bool condition, Site site = Site::current()) {
  if (condition) return;
  std::fprintf(stderr, "expectation failed at %s:%u\n", site.file_name(), site.line());
  _exit(1);
}
inline void ok(cudaError_t error, Site site = Site::current()) { expect(error == cudaSuccess, site); }
inline void ok(ncclResult_t result, Site site = Site::current()) { expect(result == ncclSuccess, site); }

template <class T>
concept Element = std::is_trivially_copyable_v<T>;

/// A copy of `values` in device memory, ready for use on any stream.
template <Element T = int>
T* upload(const std::vector<T>& values) {
  T* pointer = nullptr;
  ok(cudaMalloc(&pointer, values.size() * sizeof(T)));
  ok(cudaMemcpy(pointer, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
  ok(cudaStreamSynchronize(cudaStreamLegacy));
  return pointer;
}

/// The elements at `pointer`, once the work on `stream` is done.
template <Element T>
std::vector<T> download(const T* pointer, std::size_t count, cudaStream_t stream = cudaStreamLegacy) {
  std::vector<T> values(count);
  ok(cudaMemcpyAsync(values.data(), pointer, count * sizeof(T), cudaMemcpyDefault, stream));
  return values;
}

inline int read(const int* pointer, cudaStream_t stream = cudaStreamLegacy) {
  return download(pointer, 1, stream).front();
}

inline cudaStream_t new_stream(unsigned flags = cudaStreamNonBlocking) {
  cudaStream_t stream = nullptr;
  ok(cudaStreamCreateWithFlags(&stream, flags));
  return stream;
}

inline cudaEvent_t record(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  ok(cudaEventCreate(&event));
  ok(cudaEventRecord(event, stream));
  return event;
}

/// Whether `stream` is still busy after a pause, as one that hangs always is.
inline bool stuck(cudaStream_t stream) {
  std::this_thread::sleep_for(std::chrono::milliseconds{30});
  return cudaStreamQuery(stream) == cudaErrorNotReady;
}

/// Polls `comm` until it is no longer in progress.
inline ncclResult_t settle(ncclComm_t comm) {
  for (ncclResult_t state = ncclInProgress;; std::this_thread::sleep_for(std::chrono::microseconds{100})) {
    ok(ncclCommGetAsyncError(comm, &state));
    if (state != ncclInProgress) return state;
  }
}

struct Rank {
  int rank;
  int size;
  ncclUniqueId id;
  std::atomic<int>* arrivals = nullptr;  ///< shared by the ranks

  /// Waits, without NCCL, until all ranks have called it as often as this one now has.
  void meet() const {
    const int everyone = (arrivals->fetch_add(1) / size + 1) * size;
    while (*arrivals < everyone) usleep(500);
  }

  /// This rank's blocking communicator, on the device of its number.
  ncclComm_t connect() const {
    ncclComm_t comm = nullptr;
    ok(cudaSetDevice(rank));
    ok(ncclCommInitRank(&comm, size, id, rank));
    return comm;
  }
};

inline ncclComm_t start_non_blocking(const Rank& self, int size) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  ok(cudaSetDevice(self.rank));
  expect(ncclCommInitRankConfig(&comm, size, self.id, self.rank, &config) == ncclInProgress);
  return comm;
}

inline ncclResult_t sum(int* values, ncclComm_t comm, cudaStream_t stream = nullptr, std::size_t count = 1) {
  return ncclAllReduce(values, values, count, ncclInt, ncclSum, comm, stream);
}

/// Makes first contact for small collectives, so that later ones do not block the host.
inline ncclComm_t warmed_up(ncclComm_t comm) {
  int* const value = upload({0});
  ok(sum(value, comm));
  ok(cudaFree(value));
  return comm;
}

/// Sends one value to `peer` and receives one in a group, which connects both directions.
inline ncclResult_t send_recv(int* pair, int peer, ncclComm_t comm, cudaStream_t stream = nullptr) {
  ok(ncclGroupStart());
  ok(ncclSend(pair, 1, ncclInt, peer, comm, stream));
  ok(ncclRecv(pair + 1, 1, ncclInt, peer, comm, stream));
  return ncclGroupEnd();
}

/// Whether `call` blocks its thread until `comm` is aborted.
inline bool blocks(ncclComm_t comm, const std::function<ncclResult_t()>& call) {
  std::atomic<ncclResult_t> result = ncclInProgress;
  std::thread caller{[&] { result = call(); }};
  std::this_thread::sleep_for(std::chrono::milliseconds{100});
  const bool blocked = result == ncclInProgress;
  ok(ncclGroupStart());
  ok(ncclCommAbort(comm));
  caller.join();
  ok(ncclGroupEnd());
  return blocked && result != ncclSuccess;
}

/// What an int holds that nothing has written, or that NCCL has corrupted.
inline constexpr int garbage_int = 0x7b7b7b7b;

/// Runs `body` in `size` processes. Returns what they wrote to stderr, and the signals that ended any.
inline std::string run(int size, const std::function<void(const Rank&)>& body) {
  ncclUniqueId id;
  int log[2];
  if (ncclGetUniqueId(&id) != ncclSuccess || pipe(log) != 0) return "could not start";
  void* const shared = mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  std::vector<pid_t> ranks(static_cast<std::size_t>(size));
  for (int rank = 0; pid_t & pid : ranks) {
    const Rank self{rank++, size, id, static_cast<std::atomic<int>*>(shared)};
    pid = fork();
    if (pid != 0) continue;
    for (const int fatal : {SIGABRT, SIGSEGV}) std::signal(fatal, SIG_DFL);
    const rlimit no_core_file{};
    setrlimit(RLIMIT_CORE, &no_core_file);
    dup2(log[1], STDERR_FILENO);
    alarm(60);
    body(self);
    _exit(0);
  }
  close(log[1]);
  std::string report;
  for (char byte = 0; ::read(log[0], &byte, 1) == 1;) report += byte;
  close(log[0]);
  munmap(shared, sizeof(int));
  for (const pid_t pid : ranks) {
    int status = 0;
    if (pid < 0 || waitpid(pid, &status, 0) != pid) report += "lost a rank\n";
    if (WIFSIGNALED(status)) report += "signal " + std::to_string(WTERMSIG(status)) + "\n";
  }
  return report;
}

inline std::string run(const std::function<void()>& body) {
  return run(1, [&](const Rank&) { body(); });
}

/// Checks that every rank gets through `body` with nothing to report.
inline void passes(int size, const std::function<void(const Rank&)>& body) {
  const std::string report = run(size, body);
  INFO(size << " ranks reported:\n" << report);
  CHECK(report.empty());
}

inline void passes(const std::function<void()>& body) {
  passes(1, [&](const Rank&) { body(); });
}

/// Whether `report` is that of a rank that was aborted for a violation, whose line holds `words`.
inline bool violates(const std::string& report, const std::string& words) {
  const auto has = [&](const std::string& text) { return report.find(text) != std::string::npos; };
  return report.starts_with("violation") && has(words) && has("signal " + std::to_string(SIGABRT));
}

}  // namespace doubled::scenario
