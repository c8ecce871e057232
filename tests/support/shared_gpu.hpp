#pragma once

#include <cstdlib>
#include <string>

#include <tutti/nccl.hpp>

namespace support {

/// NCCL refuses two ranks on one device of one host. Where ranks outnumber devices, each therefore claims
/// to be a host of its own, and they talk over loopback. That tests correctness, and says nothing of speed.
inline tutti::Options share_gpus_if_few(tutti::Options options) {
  const tutti::detail::JobConfig job{options};
  setenv("CUDA_MODULE_LOADING", "EAGER",
         0);  // loading a kernel waits for those that run, which wait for a peer
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices >= job.size) return options;
  setenv("NCCL_HOSTID", ("rank-" + std::to_string(job.rank)).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_NET_PLUGIN", "none", 1);
  setenv("NCCL_MAX_CTAS", "2", 1);
  for (const char* name : {"NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"}) setenv(name, "1", 1);
  for (const char* name : {"NCCL_MNNVL_ENABLE", "NCCL_NVLS_ENABLE", "NCCL_RAS_ENABLE"}) setenv(name, "0", 1);
  options.device = job.rank % devices;
  return options;
}

}  // namespace support
