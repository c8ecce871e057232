// Says which NCCL it was compiled with and which it has loaded, for a fraction of the time that
// all_reduce.cpp takes.
#include <cstdio>

#include <dlfcn.h>
#include <nccl.h>

#ifndef NCCL_PLACE
#define NCCL_PLACE "no test's folder"
#endif

int main() {
  int version = 0;
  Dl_info library{};
  if (ncclGetVersion(&version) != ncclSuccess || dladdr(dlsym(RTLD_NEXT, "ncclGetVersion"), &library) == 0)
    return 1;
  std::printf("nccl.h is from %s\nthe library is %s\n", NCCL_PLACE, library.dli_fname);
}
