// The double's communicators and windows begin and end as NCCL's do.
#include <tutti/catch2.hpp>

#include <filesystem>

#include "scenario.hpp"

using namespace doubled::scenario;
using doubled::Hold;

namespace {

std::ptrdiff_t entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator{folder}, {});
}

}  // namespace

TEST_CASE("double: a failed or stuck communicator cannot be destroyed", "[double]") {
  const auto destroy_failed = [](const Rank& self) {
    ncclComm_t comm = self.connect();
    doubled::fail_next_nccl_call(ncclSystemError, 1);
    ok(sum(upload({1}), comm));
    expect(sum(upload({1}), comm) == ncclSystemError);
    doubled::inject_async_error();
    expect(settle(comm) == ncclRemoteError && sum(upload({1}), comm) == ncclRemoteError);
    ncclCommDestroy(comm);
  };
  CHECK(violates(run(1, destroy_failed), "must be aborted"));
  const auto destroy_stuck = [](const Rank& self) {
    setenv("TUTTI_DOUBLE_PATIENCE_MS", "1", 1);
    ncclComm_t comm = warmed_up(self.connect());
    if (self.rank == 0) ok(sum(upload({1}), comm));
    ncclCommDestroy(comm);
  };
  CHECK(violates(run(2, destroy_stuck), "stuck"));
}

TEST_CASE("double: windows need a new NCCL, and keep their memory from being freed", "[double]") {
  const auto free_a_window = [](const Rank& self) {
    ncclComm_t comm = self.connect();
    void* memory = nullptr;
    ncclWindow_t window = nullptr;
    ok(ncclMemAlloc(&memory, 64));
    setenv("TUTTI_DOUBLE_NCCL_VERSION", "22605", 1);
    expect(ncclCommWindowRegister(comm, memory, 64, &window, NCCL_WIN_COLL_SYMMETRIC) == ncclInvalidUsage);
    unsetenv("TUTTI_DOUBLE_NCCL_VERSION");
    ok(ncclCommWindowRegister(comm, memory, 64, &window, NCCL_WIN_COLL_SYMMETRIC));
    ncclMemFree(memory);
  };
  CHECK(violates(run(1, free_a_window), "still registered"));
}

TEST_CASE("double: aborted inits and splits leave no descriptor or thread behind", "[double]") {
  passes(2, [](const Rank& self) {
    const std::ptrdiff_t descriptors = entries("/proc/self/fd");
    ncclComm_t waiting = start_non_blocking(self, 3);
    int size = 0;
    expect(ncclCommCount(waiting, &size) == ncclInvalidArgument);
    ok(ncclCommAbort(waiting));

    Rank alone{0, 1, {}};
    ok(ncclGetUniqueId(&alone.id));
    ncclComm_t comm = alone.connect();
    ncclComm_t child = nullptr;
    ok(ncclCommSplit(comm, 0, 0, &child, nullptr));
    ok(ncclCommFinalize(child));
    for (ncclComm_t each : {child, comm}) ok(ncclCommDestroy(each));
    expect(doubled::live() == doubled::Live{} && entries("/proc/self/fd") == descriptors);
    while (entries("/proc/self/task") > 1) usleep(1000);
  });
}

TEST_CASE("double: an abort in a group ends another thread's init or split before it frees", "[double]") {
  const auto abort_beneath = [](ncclComm_t& comm, const std::function<ncclResult_t()>& call) {
    std::thread caller{[&] { expect(call() != ncclSuccess); }};
    do usleep(30'000);
    while (doubled::live().communicators == 0);
    ok(ncclGroupStart());
    ok(ncclCommAbort(comm));
    caller.join();
    const std::size_t before = doubled::live().communicators;
    ok(ncclGroupEnd());
    expect(doubled::live().communicators == before - 1);
  };
  passes(1, [&](const Rank& self) {
    ncclComm_t comm = nullptr;
    abort_beneath(comm, [&] { return ncclCommInitRankConfig(&comm, 2, self.id, 0, nullptr); });
  });
  passes(2, [&](const Rank& self) {
    ncclComm_t comm = self.connect();
    ncclComm_t child = nullptr;
    if (self.rank == 0) abort_beneath(comm, [&] { return ncclCommSplit(comm, 0, 0, &child, nullptr); });
  });
}

TEST_CASE("double: an abort during another thread's call is a violation", "[double]") {
  const auto abort_beneath = [](const Rank& self) {
    ncclComm_t comm = self.connect();
    if (self.rank == 1) return;
    ok(ncclGroupStart());
    ok(sum(upload({1}), comm));
    std::thread{[&] { ncclCommAbort(comm); }}.join();
  };
  CHECK(violates(run(2, abort_beneath), "another thread's call"));
}

TEST_CASE("double: a failed split leaves a child, which is aborted after its parent", "[double]") {
  const auto abort_both = [](bool parent_first) {
    return run(2, [&](const Rank& self) {
      ncclComm_t parent = self.connect();
      if (self.rank == 1) return;
      ncclComm_t child = nullptr;
      const auto split = [&] {
        const ncclResult_t result = ncclCommSplit(parent, 0, 0, &child, nullptr);
        if (!parent_first) ok(ncclCommAbort(child));
        return result;
      };
      expect(blocks(parent, split) && child != nullptr);
      if (parent_first) ok(ncclCommAbort(child));
      expect(doubled::live() == doubled::Live{});
    });
  };
  CHECK(abort_both(true).empty());
  CHECK(violates(abort_both(false), "before its parent"));
}

TEST_CASE("double: two threads may not poll a non-blocking communicator's call by turns", "[double]") {
  const auto poll_twice = [](const Rank& self) {
    ncclComm_t comm = start_non_blocking(self, 2);
    ncclResult_t state = ncclSuccess;
    ok(ncclCommGetAsyncError(comm, &state));
    std::thread{[&] { ok(ncclCommGetAsyncError(comm, &state)); }}.join();
    ncclCommGetAsyncError(comm, &state);
  };
  CHECK(violates(run(1, poll_twice), "non-blocking"));
}

TEST_CASE("double: a non-blocking call in progress may be aborted, but not then finalized", "[double]") {
  passes(1, [](const Rank& self) { ok(ncclCommAbort(start_non_blocking(self, 2))); });
  const auto finalize = [](const Rank& self) {
    ncclComm_t comm = start_non_blocking(self, 2);
    ok(ncclGroupStart());
    ok(ncclCommAbort(comm));
    std::thread{[&] { ncclCommFinalize(comm); }}.join();
  };
  CHECK(violates(run(1, finalize), "in progress"));
}

TEST_CASE("double: during an abort, memory is deregistered only after a finalize", "[double]") {
  const auto deregister = [](bool finalizes) {
    return run(1, [&](const Rank& self) {
      ncclComm_t comm = self.connect();
      void* registration = nullptr;
      ok(ncclCommRegister(comm, upload({1}), sizeof(int), &registration));
      ok(ncclGroupStart());
      ok(ncclCommAbort(comm));
      if (finalizes) std::thread{[&] { ok(ncclCommFinalize(comm)); }}.join();
      ok(ncclCommDeregister(comm, registration));
      ok(ncclGroupEnd());
    });
  };
  CHECK(deregister(true).empty());
  CHECK(violates(deregister(false), "part of this request"));
}

TEST_CASE("double: a window's registration reports success early, and a live window leaks", "[double]") {
  passes(1, [](const Rank& self) {
    ncclComm_t comm = start_non_blocking(self, 1);
    ok(settle(comm));
    void* memory = nullptr;
    ncclWindow_t window = nullptr;
    ok(ncclMemAlloc(&memory, 64));
    ok(ncclCommWindowRegister(comm, memory, 64, &window, NCCL_WIN_COLL_SYMMETRIC));
    int size = 0;
    expect(window == nullptr && ncclCommCount(comm, &size) == ncclInvalidArgument);
    ok(settle(comm));
    expect(window != nullptr);
    ok(ncclCommDestroy(comm));
    ok(ncclMemFree(memory));
    expect(doubled::live() == doubled::Live{.registrations = 1});
  });
}

TEST_CASE("double: a destroy waits for the live peers on its host", "[double]") {
  enum class Peer { destroys, exits, is_elsewhere };
  for (const Peer peer : {Peer::destroys, Peer::exits, Peer::is_elsewhere}) {
    passes(2, [&](const Rank& self) {
      if (peer == Peer::is_elsewhere) setenv("NCCL_HOSTID", std::to_string(self.rank).c_str(), 1);
      ncclComm_t comm = self.connect();
      if (self.rank == 1) {
        self.meet();
        if (peer == Peer::destroys) ok(ncclCommDestroy(comm));
        return peer == Peer::exits ? void() : self.meet();
      }
      std::thread destroyer{[&] { ok(ncclCommDestroy(comm)); }};
      do usleep(50'000);
      while (peer == Peer::is_elsewhere && doubled::live().communicators == 1);
      expect(peer == Peer::is_elsewhere || doubled::live().communicators == 1);
      self.meet();
      destroyer.join();
      if (peer != Peer::exits) self.meet();
    });
  }
}

TEST_CASE("double: a destroy spoils another thread's capture, unless its own mode is relaxed", "[double]") {
  for (const cudaStreamCaptureMode mode : {cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed}) {
    passes(1, [&](const Rank& self) {
      ncclComm_t comm = self.connect();
      cudaStream_t stream = new_stream();
      ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
      std::thread{[comm, own = mode]() mutable {
        ok(cudaThreadExchangeStreamCaptureMode(&own));
        ok(ncclCommDestroy(comm));
      }}.join();
      cudaGraph_t graph = nullptr;
      expect((cudaStreamEndCapture(stream, &graph) == cudaSuccess) == (mode == cudaStreamCaptureModeRelaxed));
    });
  }
}

TEST_CASE("double: a small send ends early, and between hosts only a destroy waits for its delivery",
          "[double]") {
  const auto delivered = [](bool apart, bool destroys, bool expected) {
    passes(2, [&](const Rank& self) {
      if (apart) setenv("NCCL_HOSTID", std::to_string(self.rank).c_str(), 1);
      ncclComm_t comm = self.connect();
      int* const pair = upload({self.rank + 7, 0});
      ok(send_recv(pair, 1 - self.rank, comm));
      ok(cudaStreamSynchronize(nullptr));
      self.meet();
      if (self.rank == 0) {
        ok(ncclSend(pair, 1, ncclInt, 1, comm, nullptr));
        ok(cudaStreamSynchronize(nullptr));
        self.meet();
        if (destroys) ok(ncclCommDestroy(comm));
        return;
      }
      self.meet();
      usleep(300'000);
      ok(ncclRecv(pair, 1, ncclInt, 0, comm, nullptr));
      expect(expected ? read(pair) == 7 : stuck(nullptr));
    });
  };
  delivered(false, false, true);
  delivered(true, true, true);
  delivered(true, false, false);
}
