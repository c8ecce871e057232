// Stands for an NCCL whose CUDA runtime has a function that the simulated GPU lacks.
#include <nccl.h>

#include <cstdio>

extern "C" [[gnu::visibility("hidden"), gnu::noinline]] void cudaInventedLater(int* result) {
  *result = std::puts("The simulator has not redirected this call.");
}

ncclResult_t ncclGetVersion(int* version) {
  cudaInventedLater(version);
  return ncclSuccess;
}
