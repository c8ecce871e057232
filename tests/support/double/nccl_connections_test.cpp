// First contact blocks the host on the double, as it does in NCCL.
#include <tutti/catch2.hpp>

#include "scenario.hpp"

using namespace doubled::scenario;
using doubled::Hold;

TEST_CASE("double: the first collective of an algorithm blocks until all ranks call it", "[double]") {
  const auto alone = [](bool warm, std::size_t count, bool expected) {
    passes(2, [&](const Rank& self) {
      ncclComm_t comm = warm ? warmed_up(self.connect()) : self.connect();
      int* const values = upload(std::vector(count, 1));
      if (self.rank == 0 && expected) expect(blocks(comm, [&] { return sum(values, comm, nullptr, count); }));
      if (self.rank == 0 && !expected) ok(sum(values, comm, nullptr, count));
    });
  };
  alone(false, 1, true);
  alone(true, 1, false);
  alone(true, std::size_t{1} << 18, true);
  passes(2, [](const Rank& self) {
    setenv("NCCL_CUMEM_ENABLE", "0", 1);
    ncclComm_t comm = self.connect();
    if (self.rank == 0) ok(sum(upload({1}), comm));
  });
}

TEST_CASE("double: two ranks' first sends and receives must mirror each other", "[double]") {
  for (const int size : {2, 3}) {
    passes(size, [](const Rank& self) {
      ncclComm_t comm = self.connect();
      int* const pair = upload({1, 1});
      if (self.rank == 0) expect(blocks(comm, [&] { return send_recv(pair, 1, comm); }));
      const auto receive = [&] { return ncclRecv(pair, 1, ncclInt, 0, comm, nullptr); };
      if (self.rank == 1 && self.size == 3) expect(blocks(comm, receive));
      if (self.rank == 1 && self.size == 2) {
        expect(receive() == ncclInternalError);
        expect(std::string{ncclGetLastError(comm)}.find("Message truncated") != std::string::npos);
      }
    });
    passes(size, [](const Rank& self) {
      ncclComm_t comm = self.connect();
      int* const value = upload({1});
      const auto send = [&] { return ncclSend(value, 1, ncclInt, 1 - self.rank, comm, nullptr); };
      if (self.rank < 2) expect(self.size == 2 ? send() == ncclUnhandledCudaError : blocks(comm, send));
    });
  }
}

TEST_CASE("double: a captured launch connects, though its graph never runs", "[double]") {
  passes(2, [](const Rank& self) {
    ncclComm_t comm = self.connect();
    int* const pair = upload({self.rank + 1, 0});
    cudaStream_t stream = new_stream();
    cudaGraph_t graph = nullptr;
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    ok(send_recv(pair, 1 - self.rank, comm, stream));
    ok(cudaStreamEndCapture(stream, &graph));
    ok(cudaGraphDestroy(graph));
    expect(read(pair + 1) == 0);
    if (self.rank == 0) ok(send_recv(pair, 1, comm));
    self.meet();
    if (self.rank == 1) {
      ok(ncclRecv(pair + 1, 1, ncclInt, 0, comm, nullptr));
      ok(ncclSend(pair, 1, ncclInt, 0, comm, nullptr));
    }
    expect(read(pair + 1) == 2 - self.rank);
  });
}

TEST_CASE("double: a gather, a scatter and an all-to-all connect as sends and receives", "[double]") {
  using Call = ncclResult_t (*)(int*, ncclComm_t);
  const std::initializer_list<Call> calls = {
      [](int* v, ncclComm_t comm) { return ncclGather(v, v + 2, 1, ncclInt, 1, comm, nullptr); },
      [](int* v, ncclComm_t comm) { return ncclScatter(v, v + 2, 1, ncclInt, 1, comm, nullptr); },
      [](int* v, ncclComm_t comm) { return ncclAlltoAll(v, v + 2, 1, ncclInt, comm, nullptr); }};
  for (const Call call : calls) {
    passes(2, [&](const Rank& self) {
      ncclComm_t comm = warmed_up(self.connect());
      int* const values = upload({1, 1, 1, 1});
      if (self.rank == 0) expect(blocks(comm, [&] { return call(values, comm); }));
    });
  }
}
