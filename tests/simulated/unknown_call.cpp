// Stands for an NCCL whose CUDA runtime has a function that the simulated GPU lacks.
#include <cstdio>

extern "C" {

[[gnu::visibility("hidden"), gnu::noinline]] int cudaInventedLater(int* result) {
  return *result = std::printf("The simulator has not redirected this call, with %p.\n",
                               static_cast<void*>(result));
}

int ncclGetVersion(int* version) { return cudaInventedLater(version); }
}
