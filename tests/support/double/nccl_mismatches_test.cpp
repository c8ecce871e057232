// Where ranks disagree, or one aborts, the double corrupts data or hangs as NCCL does.
#include <tutti/catch2.hpp>

#include "scenario.hpp"

using namespace doubled::scenario;
using doubled::Hold;

namespace {

using RankCall = std::function<void(int rank, ncclComm_t comm, int* values)>;

/// Has two connected ranks make `call` on a mebibyte of ones, and then `check` the first of them.
void after_call(const RankCall& call, const RankCall& check) {
  passes(2, [&](const Rank& self) {
    ncclComm_t comm = warmed_up(self.connect());
    ok(send_recv(upload({1, 1}), 1 - self.rank, comm));
    int* const values = upload(std::vector(std::size_t{1} << 18, 1));
    call(self.rank, comm, values);
    check(self.rank, comm, values);
    self.meet();
  });
}

void corrupts(const RankCall& call) {
  after_call(call, [](int, ncclComm_t, int* values) { expect(read(values) == garbage_int); });
}

void hangs(const RankCall& call) {
  after_call(call, [](int, ncclComm_t, int*) { expect(stuck(nullptr)); });
}

/// A window of ones.
int* add_window(ncclComm_t comm, ncclWindow_t* window) {
  void* memory = nullptr;
  ok(ncclMemAlloc(&memory, 64));
  ok(cudaMemcpy(memory, std::vector(16, 1).data(), 64, cudaMemcpyDefault));
  ok(ncclCommWindowRegister(comm, memory, 64, window, NCCL_WIN_COLL_SYMMETRIC));
  return static_cast<int*>(memory);
}

}  // namespace

TEST_CASE("double: collectives that differ in reduction, type, count, root or grouping give garbage",
          "[double]") {
  corrupts([](int rank, ncclComm_t comm, int* v) {
    ok(ncclAllReduce(v, v, 1, ncclInt, rank == 0 ? ncclSum : ncclMax, comm, nullptr));
  });
  corrupts([](int rank, ncclComm_t comm, int* v) {
    ok(ncclAllReduce(v, v, 1, rank == 0 ? ncclInt : ncclDouble, ncclSum, comm, nullptr));
  });
  corrupts([](int rank, ncclComm_t comm, int* v) { ok(sum(v, comm, nullptr, rank == 0 ? 1 : 2)); });
  corrupts(
      [](int rank, ncclComm_t comm, int* v) { ok(ncclBroadcast(v, v, 1, ncclInt, rank, comm, nullptr)); });
  corrupts([](int rank, ncclComm_t comm, int* v) {
    if (rank == 0) ok(ncclGroupStart());
    for (int i = 0; i < 2; ++i) ok(sum(v + i, comm));
    if (rank == 0) ok(ncclGroupEnd());
  });
  corrupts([](int rank, ncclComm_t comm, int* v) {
    ok(ncclAlltoAll(v + 8, v, rank == 0 ? 1 : 2, ncclInt, comm, nullptr));
    if (rank == 0) ok(cudaMemcpy(v, v + 1, sizeof(int), cudaMemcpyDefault));
  });
}

TEST_CASE("double: other collectives, large sends and a lone receive hang", "[double]") {
  hangs([](int rank, ncclComm_t comm, int* v) {
    ok(rank == 0 ? sum(v, comm) : ncclBroadcast(v, v, 1, ncclInt, 0, comm, nullptr));
  });
  hangs([](int rank, ncclComm_t comm, int* v) {
    ok(ncclSend(v, std::size_t{1} << 18, ncclInt, 1 - rank, comm, nullptr));
  });
  hangs([](int rank, ncclComm_t comm, int* v) { ok(ncclRecv(v, 0, ncclInt, 1 - rank, comm, nullptr)); });
}

TEST_CASE("double: an empty collective is dropped, and a broadcast counts only bytes", "[double]") {
  const auto call = [](int rank, ncclComm_t comm, int* v) {
    if (rank == 0) ok(sum(nullptr, comm, nullptr, 0));
    ok(ncclBroadcast(v, v, rank == 0 ? 1 : 4, rank == 0 ? ncclInt : ncclChar, 0, comm, nullptr));
  };
  after_call(call, [](int, ncclComm_t, int* values) { expect(read(values) == 1); });
}

TEST_CASE("double: a group runs its collectives before its sends", "[double]") {
  hangs([](int rank, ncclComm_t comm, int* v) {
    if (rank == 0) ok(ncclGroupStart());
    ok(rank == 0 ? ncclSend(v, 1, ncclInt, 1, comm, nullptr) : ncclRecv(v, 1, ncclInt, 0, comm, nullptr));
    ok(sum(v + 1, comm));
    if (rank == 0) ok(ncclGroupEnd());
  });
}

TEST_CASE("double: a group launches its communicators in series, and sorts them from 2.26", "[double]") {
  for (const bool sorts : {true, false}) {
    const auto call = [&](int rank, ncclComm_t comm, int* v) {
      ncclComm_t other = nullptr;
      ok(ncclCommSplit(comm, 0, 0, &other, nullptr));
      warmed_up(other);
      if (!sorts) setenv("TUTTI_DOUBLE_NCCL_VERSION", "22501", 1);
      ok(ncclGroupStart());
      ok(sum(v, rank == 0 ? comm : other));
      ok(sum(v + 1, rank == 0 ? other : comm));
      ok(ncclGroupEnd());
    };
    after_call(call,
               [&](int, ncclComm_t, int* values) { expect(sorts ? read(values) == 2 : stuck(nullptr)); });
  }
}

TEST_CASE("double: an abort releases its stream with garbage, and those of the peers in the same step",
          "[double]") {
  passes(3, [](const Rank& self) {
    ncclComm_t comm = warmed_up(self.connect());
    int* const value = upload({1});
    if (self.rank < 2) {
      ok(sum(value, comm));
      usleep(100'000);
      expect(stuck(nullptr));
    }
    self.meet();
    if (self.rank == 0) ok(ncclCommAbort(comm));
    expect(read(value) == (self.rank < 2 ? garbage_int : 1));
    self.meet();
  });
}

TEST_CASE("double: windows and registered buffers that differ among ranks give garbage", "[double]") {
  passes(2, [](const Rank& self) {
    ncclComm_t comm = warmed_up(self.connect());
    const auto summed = [&](int* value) {
      ok(sum(value, comm));
      return read(value);
    };
    ncclWindow_t first = nullptr;
    ncclWindow_t second = nullptr;
    int* const values = add_window(comm, &first);
    expect(summed(values + 1) == 2 && summed(values + 2 + self.rank) == garbage_int);
    ok(ncclAllGather(values + 8 + self.rank, values + 8, 1, ncclInt, comm, nullptr));
    expect(download(values + 8, 2) == std::vector{1, 1});

    if (self.rank == 0) ok(ncclCommWindowDeregister(comm, first));
    expect(summed(add_window(comm, &second)) == garbage_int);
    ok(ncclCommWindowDeregister(comm, second));
    if (self.rank == 1) ok(ncclCommWindowDeregister(comm, first));
    expect(summed(add_window(comm, &second)) == 2);

    int* const plain = upload({1, 1});
    void* registration = nullptr;
    if (self.rank == 0) ok(ncclCommRegister(comm, plain, 8, &registration));
    expect(summed(plain) == garbage_int);
    if (self.rank == 1) ok(ncclCommRegister(comm, plain, 8, &registration));
    expect(summed(plain + 1) == 2);
  });
}
