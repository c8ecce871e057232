// The double of CUDA is as strict as it claims.
#include <cuda.h>

#include <tutti/catch2.hpp>

#include <atomic>

#include "double/scenario.hpp"

using namespace doubled::scenario;
using doubled::Hold;

namespace {

cudaError_t clear(int* value, cudaStream_t stream) { return cudaMemsetAsync(value, 0, sizeof(int), stream); }

}  // namespace

TEST_CASE("double: device memory is poisoned, bounded and out of the host's reach", "[double]") {
  CHECK(run([] { *static_cast<volatile int*>(upload({1})) = 2; }) ==
        "signal " + std::to_string(SIGSEGV) + "\n");
  passes([] {
    int* huge = nullptr;
    ok(cudaMalloc(&huge, std::size_t{40} << 30));
    expect(read(huge) != 0 && read(huge + (std::size_t{9} << 30)) != 0);
    expect(cudaMalloc(&huge, SIZE_MAX) == cudaErrorMemoryAllocation);
    expect(cudaGetLastError() == cudaErrorMemoryAllocation);
    ok(cudaGetLastError());
    expect(cudaMemsetAsync(upload({1}), 0, 5) == cudaErrorInvalidValue);
  });
  const auto use_after_free = [] {
    int* const value = upload({1});
    ok(cudaFree(value));
    upload({2});
    read(value);
  };
  CHECK(violates(run(use_after_free), "freed"));
  CHECK(violates(run([] { cudaMemcpy(upload({1}), upload({2}), 4, cudaMemcpyHostToDevice); }), "direction"));
}

TEST_CASE("double: only an event or the legacy stream orders two streams", "[double]") {
  passes([] {
    int* const value = upload({7});
    cudaStream_t writer = new_stream(cudaStreamDefault);
    cudaStream_t waiter = new_stream();
    Hold hold{writer};
    ok(clear(value, writer));
    expect(read(value, new_stream()) == 7 && read(value, cudaStreamPerThread) == 7);
    cudaEvent_t written = record(writer);
    ok(cudaStreamWaitEvent(waiter, written));
    expect(cudaEventQuery(written) == cudaErrorNotReady);
    ok(cudaEventDestroy(written));
    ok(cudaStreamDestroy(writer));
    expect(stuck(waiter) && stuck(cudaStreamLegacy));
    hold.release();
    expect(read(value, waiter) == 0);
  });
  passes([] {
    int* const value = upload({7});
    const Hold hold{new_stream()};
    expect(read(value) == 7);
    const Hold legacy{nullptr};
    cudaStream_t blocking = new_stream(cudaStreamDefault);
    ok(clear(value, blocking));
    expect(stuck(blocking) && read(value, new_stream()) == 7);
  });
}

TEST_CASE("double: a copy stages a pageable source, but reads a pinned one late", "[double]") {
  passes([] {
    int* const values = upload({0, 0, 0, 0});
    int* pinned = nullptr;
    ok(cudaMallocHost(&pinned, sizeof(int)));
    int pageable[2] = {1, 2};
    Hold hold{nullptr};
    ok(cudaMemcpy2DAsync(values, 8, pageable, 4, 4, 2, cudaMemcpyHostToDevice));
    ok(cudaMemcpyAsync(values + 3, pinned, 4, cudaMemcpyDefault));
    pageable[0] = *pinned = 9;
    hold.release();
    expect(download(values, 4) == std::vector{1, 0, 2, 9});
  });
}

TEST_CASE("double: cudaFree waits for the device", "[double]") {
  passes([] {
    int* const value = upload({1});
    cudaStream_t stream = new_stream();
    ok(cudaLaunchHostFunc(stream, [](void*) { usleep(20'000); }, nullptr));
    const doubled::Counters before = doubled::counters();
    ok(cudaFree(value));
    ok(cudaStreamQuery(stream));
    expect(doubled::counters().host_syncs == before.host_syncs + 1 && doubled::live().allocations == 0);
  });
}

TEST_CASE("double: calls fail on the wrong device, after a fork and after unloading", "[double]") {
  passes([] {
    cudaEvent_t event = record(nullptr);
    expect(cudaSetDevice(8) == cudaErrorInvalidDevice);
    ok(cudaSetDevice(1));
    expect(cudaEventRecord(event, new_stream()) == cudaErrorInvalidResourceHandle);
    std::thread{[&] { ok(cudaEventRecord(event, new_stream())); }}.join();
    expect(run([] { expect(cudaSetDevice(0) == cudaErrorInitializationError); }).empty());
    doubled::unload_runtime();
    expect(cudaEventDestroy(event) == cudaErrorCudartUnloading);
  });
  const auto destroy_twice = [] {
    cudaStream_t stream = new_stream();
    ok(cudaStreamDestroy(stream));
    cudaStreamDestroy(stream);
  };
  CHECK(violates(run(destroy_twice), "destroyed"));
}

TEST_CASE("double: a capture refuses what CUDA's does", "[double]") {
  passes([] {
    int* value = upload({1});
    cudaStream_t stream = new_stream(cudaStreamDefault);
    cudaEvent_t uncaptured = record(stream);
    cudaGraph_t graph = nullptr;
    const auto spoils = [&](cudaError_t error, const std::function<cudaError_t()>& call) {
      ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
      return call() == error && cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureInvalidated;
    };
    expect(spoils(cudaErrorStreamCaptureUnsupported, [&] { return cudaStreamSynchronize(stream); }));
    expect(spoils(cudaErrorStreamCaptureUnsupported, [&] { return cudaEventQuery(uncaptured); }));
    expect(spoils(cudaErrorStreamCaptureUnsupported, [&] { return cudaFree(value); }));
    expect(spoils(cudaErrorCapturedEvent, [&] { return cudaEventQuery(record(stream)); }));
    expect(spoils(cudaErrorStreamCaptureImplicit, [&] { return clear(value, nullptr); }));
    expect(spoils(cudaErrorStreamCaptureIsolation, [&] { return cudaStreamWaitEvent(stream, uncaptured); }));

    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    std::thread{[&] { ok(cudaEventSynchronize(uncaptured)); }}.join();
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    ok(cudaThreadExchangeStreamCaptureMode(&mode));
    ok(cudaMalloc(&value, sizeof(int)));
    cudaStream_t side = new_stream();
    ok(cudaStreamWaitEvent(side, record(stream)));
    ok(clear(value, side));
    expect(cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureUnjoined);
  });
}

TEST_CASE("double: a graph replays a forked collective, and outlives no communicator", "[double]") {
  const auto replay_then_destroy = [](const Rank& self) {
    ncclComm_t comm = self.connect();
    int* const value = upload({1});
    cudaStream_t stream = new_stream();
    cudaStream_t side = new_stream();
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    ok(cudaStreamWaitEvent(side, record(stream)));
    ok(ncclAllReduce(value, value, 1, ncclInt, ncclSum, comm, side));
    ok(cudaStreamWaitEvent(stream, record(side)));
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    ok(cudaStreamEndCapture(stream, &graph));
    ok(cudaGraphInstantiate(&executable, graph));
    ok(cudaGraphDestroy(graph));
    for (int i = 0; i < 3; ++i) ok(cudaGraphLaunch(executable, stream));
    expect(read(value, stream) == 8);
    setenv("TUTTI_DOUBLE_PATIENCE_MS", "1", 1);
    if (self.rank == 0) ok(cudaGraphExecDestroy(executable));
    ok(ncclCommDestroy(comm));
  };
  const std::string report = run(2, replay_then_destroy);
  CHECK(violates(report, "CUDA graph"));
  CHECK(std::ranges::count(report, '\n') == 2);  // One violation and its signal: rank 0 passed.
}

TEST_CASE("double: each replay records an external event, and keeps the graph's user objects", "[double]") {
  passes([] {
    cudaStream_t stream = new_stream();
    cudaEvent_t event = record(stream);
    expect(cudaEventRecordWithFlags(event, stream, cudaEventRecordExternal) == cudaErrorIllegalState);
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    ok(cudaEventRecordWithFlags(event, stream, cudaEventRecordExternal));
    cudaStreamCaptureStatus status{};
    cudaGraph_t growing = nullptr;
    ok(cudaStreamGetCaptureInfo(stream, &status, nullptr, &growing));
    static std::atomic<bool> released = false;
    cudaUserObject_t object = nullptr;
    ok(cudaUserObjectCreate(
        &object, nullptr, [](void*) { released = true; }, 2, cudaUserObjectNoDestructorSync));
    ok(cudaGraphRetainUserObject(growing, object, 1, cudaGraphUserObjectMove));
    ok(cudaUserObjectRelease(object));
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    ok(cudaStreamEndCapture(stream, &graph));
    expect(graph == growing);
    ok(cudaGraphInstantiate(&executable, graph));
    ok(cudaGraphDestroy(graph));

    Hold hold{stream};
    ok(cudaEventQuery(event));
    ok(cudaGraphLaunch(executable, stream));
    ok(cudaGraphExecDestroy(executable));
    expect(stuck(stream) && cudaEventQuery(event) == cudaErrorNotReady && !released);
    hold.release();
    ok(cudaEventSynchronize(event));
    while (!released) usleep(1000);
  });
}

TEST_CASE("double: most calls create a context, and so does the end of NCCL's group", "[double]") {
  passes(1, [](const Rank& self) {
    void* function = nullptr;
    ok(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, CUDART_VERSION, cudaEnableDefault));
    const auto has_context = [&] {
      CUcontext context = nullptr;
      expect(reinterpret_cast<decltype(&cuCtxGetCurrent)>(function)(&context) == CUDA_SUCCESS);
      return context != nullptr;
    };
    int number = 0;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    ok(cudaGetDevice(&number));
    ok(cudaGetDeviceCount(&number));
    ok(cudaThreadExchangeStreamCaptureMode(&mode));
    expect(!has_context() && doubled::devices_with_context().empty());

    ok(cudaSetDevice(3));
    ncclComm_t comm = nullptr;
    ok(ncclCommInitRank(&comm, 1, self.id, 0));
    int* const value = upload({1, 2});
    cudaStream_t stream = new_stream();
    expect(has_context() && doubled::devices_with_context() == std::vector{3});
    std::thread{[&] {
      expect(!has_context());
      ok(ncclGroupStart());
      ok(ncclSend(value, 1, ncclInt, 0, comm, stream));
      ok(ncclRecv(value + 1, 1, ncclInt, 0, comm, stream));
      ok(ncclGroupEnd());
      expect(has_context() && doubled::devices_with_context() == std::vector{0, 3});
    }}.join();
  });
}

TEST_CASE("double: a kernel's first launch waits for the device, unless loading is eager", "[double]") {
  for (const bool eager : {false, true}) {
    passes([&] {
      setenv("CUDA_MODULE_LOADING", eager ? "EAGER" : "LAZY", 1);
      const doubled::HostKernel kernel = [](dim3, dim3, void**) -> std::function<void()> { return [] {}; };
      const auto launch = [&] {
        ok(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), {}, {}, nullptr, 0, new_stream()));
      };
      if (!eager) {
        cudaStream_t busy = new_stream();
        ok(cudaLaunchHostFunc(busy, [](void*) { usleep(50'000); }, nullptr));
        launch();
        ok(cudaStreamQuery(busy));
      }
      const Hold hold{new_stream()};
      launch();
    });
  }
}
