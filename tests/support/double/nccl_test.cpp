// The double of NCCL is as strict as it claims.
#include <tutti/catch2.hpp>

#include <array>

#include "scenario.hpp"

using namespace doubled::scenario;
using doubled::Hold;

namespace {

template <Element T>
T reduced(T mine, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm) {
  T* const value = upload<T>({mine});
  ok(ncclAllReduce(value, value, 1, type, op, comm, nullptr));
  return download(value, 1).front();
}

/// `parts` runs of `count` elements, where element `i` of a run is `value(run, i)`.
std::vector<int> table(int parts, int count, const std::function<int(int, int)>& value) {
  std::vector<int> values;
  for (int part = 0; part < parts; ++part) {
    for (int i = 0; i < count; ++i) values.push_back(value(part, i));
  }
  return values;
}

void check_every_collective(const Rank& self, ncclComm_t comm, int count) {
  const int n = self.size;
  const int root = n - 1;
  const auto elements = static_cast<std::size_t>(count);
  const auto input = [](int rank, int part, int i) { return rank * 1000 + part * 100 + i; };
  const auto total = [&](int part, int i) { return n * input(0, part, i) + 1000 * n * (n - 1) / 2; };
  const int* const in = upload(table(n, count, [&](int part, int i) { return input(self.rank, part, i); }));
  int* const out = upload(table(n, count, [](int, int) { return -1; }));
  const auto holds = [&](int parts, const std::function<int(int, int)>& value) {
    return download(out, elements * static_cast<std::size_t>(parts)) == table(parts, count, value);
  };
  ok(ncclReduce(in, out, elements, ncclInt, ncclSum, root, comm, nullptr));
  expect(holds(1, [&](int, int i) { return self.rank == root ? total(0, i) : -1; }));
  ok(ncclGather(in, out, elements, ncclInt, root, comm, nullptr));
  expect(holds(n, [&](int peer, int i) { return self.rank == root ? input(peer, 0, i) : -1; }));
  ok(ncclAllReduce(in, out, elements, ncclInt, ncclSum, comm, nullptr));
  expect(holds(1, total));
  ok(ncclBroadcast(in, out, elements, ncclInt, root, comm, nullptr));
  expect(holds(1, [&](int, int i) { return input(root, 0, i); }));
  ok(ncclReduceScatter(in, out, elements, ncclInt, ncclSum, comm, nullptr));
  expect(holds(1, [&](int, int i) { return total(self.rank, i); }));
  ok(ncclScatter(in, out, elements, ncclInt, root, comm, nullptr));
  expect(holds(1, [&](int, int i) { return input(root, self.rank, i); }));
  ok(ncclAlltoAll(in, out, elements, ncclInt, comm, nullptr));
  expect(holds(n, [&](int peer, int i) { return input(peer, self.rank, i); }));
  ok(ncclAllGather(out + self.rank * count, out, elements, ncclInt, comm, nullptr));
  expect(holds(n, [&](int peer, int i) { return input(peer, peer, i); }));
  ok(ncclGroupStart());
  ok(ncclSend(in, elements, ncclInt, (self.rank + 1) % n, comm, nullptr));
  ok(ncclRecv(out, elements, ncclInt, (self.rank + n - 1) % n, comm, nullptr));
  ok(ncclGroupEnd());
  expect(holds(1, [&](int, int i) { return input((self.rank + n - 1) % n, 0, i); }));
}

}  // namespace

TEST_CASE("double: collectives give the right result, in one piece or many", "[double]") {
  for (const int size : {1, 2, 3, 8}) {
    passes(size, [](const Rank& self) {
      ncclComm_t comm = self.connect();
      for (const int count : {1, 70'001}) check_every_collective(self, comm, count);
    });
  }
}

TEST_CASE("double: ranks can be threads of one process", "[double]") {
  passes(1, [](const Rank& process) {
    std::array<std::jthread, 3> threads;
    for (int rank = 0; std::jthread & thread : threads) {
      thread = std::jthread{
          [self = Rank{rank++, 3, process.id}] { check_every_collective(self, self.connect(), 5); }};
    }
  });
}

TEST_CASE("double: reductions wrap, round and lose data as NCCL's do", "[double]") {
  passes(3, [](const Rank& self) {
    ncclComm_t comm = self.connect();
    const auto bf16 = [&](float mine, ncclRedOp_t op) {
      return static_cast<float>(reduced(__nv_bfloat16{mine}, ncclBfloat16, op, comm));
    };
    expect(reduced<std::int8_t>(50, ncclInt8, ncclAvg, comm) == -35);
    expect(bf16(self.rank == 0 ? 256 : 1, ncclSum) == 256);
    expect(bf16(7, ncclAvg) == 7.03125F);
    setenv("TUTTI_DOUBLE_SM", "80", 1);
    int* const value = upload({1});
    expect(ncclAllReduce(value, value, 1, ncclFloat8e4m3, ncclSum, comm, nullptr) == ncclInvalidArgument);
  });
  passes(1, [](const Rank& self) {
    float* const out = upload(std::vector(4097, 0.0F));
    ok(ncclAllReduce(upload(std::vector(4097, 1.0F)), out, 4097, ncclFloat, ncclAvg, self.connect(),
                     nullptr));
    expect(download(out + 4095, 2) == std::vector{1.0F, 0.0F});
  });
}

TEST_CASE("double: a bad buffer is a violation", "[double]") {
  const auto reduce_into = [](const std::function<int*(int*)>& choose_out) {
    return run(1, [&](const Rank& self) {
      int* const in = upload({1, 2, 3});
      ncclComm_t comm = self.connect();
      ncclAllReduce(in, choose_out(in), 2, ncclInt, ncclSum, comm, nullptr);
    });
  };
  int host[2] = {};
  CHECK(reduce_into([](int* in) { return in; }).empty());
  CHECK(violates(reduce_into([](int* in) { return in + 1; }), "overlap"));
  CHECK(violates(reduce_into([](int* in) { return in + 2; }), "past the end"));
  CHECK(violates(reduce_into([&](int*) { return host; }), "host memory"));
  const auto elsewhere = [](int*) {
    ok(cudaSetDevice(1));
    return upload({1, 2});
  };
  CHECK(violates(reduce_into(elsewhere), "another device"));
}

TEST_CASE("double: a group launches at its outermost end, shuffled, or not at all", "[double]") {
  passes(2, [](const Rank& self) {
    ncclComm_t comm = self.connect();
    int* const value = upload({1});
    ok(ncclGroupStart());
    ok(ncclGroupStart());
    ok(sum(value, comm));
    ok(ncclGroupEnd());
    expect(read(value) == 1);
    ok(ncclGroupEnd());
    expect(read(value) == 2 && doubled::counters().group_launches == 1);

    ok(ncclGroupStart());
    ok(sum(value, comm));
    expect(ncclBroadcast(value, value, 1, ncclInt, 2, comm, nullptr) == ncclInvalidArgument);
    expect(ncclGroupEnd() == ncclInvalidArgument && read(value) == 2);

    int* const chain = upload(table(1, 17, [](int, int i) { return i == 0; }));
    ok(ncclGroupStart());
    for (int i = 0; i < 16; ++i) ok(ncclBroadcast(chain + i, chain + i + 1, 1, ncclInt, 0, comm, nullptr));
    ok(ncclGroupEnd());
    expect(read(chain + 16) == 0);
  });
}

TEST_CASE("double: one communicator's calls keep their order across streams", "[double]") {
  passes(2, [](const Rank& self) {
    ncclComm_t comm = self.connect();
    int* const value = upload({1});
    cudaStream_t first = new_stream();
    cudaStream_t second = new_stream();
    Hold hold{first};
    ok(sum(value, comm, first));
    ok(sum(value, comm, second));
    expect(stuck(second));
    hold.release();
    expect(read(value, second) == 4);
    ok(cudaSetDevice(self.rank + 1));
    expect(sum(value, comm, new_stream()) == ncclUnhandledCudaError);
  });
}

TEST_CASE("double: a non-blocking communicator does nothing until it is polled", "[double]") {
  passes(2, [](const Rank& self) {
    ncclComm_t comm = start_non_blocking(self, 2);
    ok(settle(comm));
    int* const value = upload({1});
    expect(sum(value, comm) == ncclInProgress && read(value) == 1);
    ok(settle(comm));
    expect(read(value) == 2);

    ncclComm_t child = nullptr;
    expect(ncclCommSplit(comm, 0, -self.rank, &child, nullptr) == ncclSuccess && child == nullptr);
    ok(settle(comm));
    int rank = -1;
    ok(ncclCommUserRank(child, &rank));
    expect(rank == 1 - self.rank);
    expect(sum(value, child) == ncclInProgress);
    expect(sum(value, child) == ncclInvalidArgument && settle(child) == ncclInvalidArgument);
  });
  passes(1, [](const Rank& self) {
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    ncclComm_t comm = nullptr;
    expect(ncclCommInitRank(&comm, 1, self.id, 0) == ncclInProgress);
  });
}

TEST_CASE("double: two ranks share a device only if they claim different hosts", "[double]") {
  for (const bool apart : {false, true}) {
    passes(2, [&](const Rank& self) {
      if (apart) setenv("NCCL_HOSTID", std::to_string(self.rank).c_str(), 1);
      ncclComm_t comm = nullptr;
      expect(ncclCommInitRank(&comm, 2, self.id, self.rank) == (apart ? ncclSuccess : ncclInvalidUsage));
    });
  }
}

TEST_CASE("double: NCCL_CHECK_POINTERS refuses even the buffers that a gather does not use", "[double]") {
  passes(2, [](const Rank& self) {
    setenv("NCCL_CHECK_POINTERS", "1", 1);
    ncclComm_t comm = self.connect();
    int* const value = upload({1});
    ok(ncclReduce(value, self.rank == 0 ? value : nullptr, 1, ncclInt, ncclSum, 0, comm, nullptr));
    expect(read(value) == 2 - self.rank);
    expect(ncclGather(value, nullptr, 1, ncclInt, 1 - self.rank, comm, nullptr) == ncclInvalidArgument);
    expect(ncclScatter(nullptr, value, 1, ncclInt, 1 - self.rank, comm, nullptr) == ncclInvalidArgument);
  });
}
