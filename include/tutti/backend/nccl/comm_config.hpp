#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include <tutti/backend/nccl/cuda.hpp>
#include <tutti/backend/nccl/dtype.hpp>
#include <tutti/backend/nccl/watchdog/peer_details.hpp>
#include <tutti/bootstrap/rendezvous.hpp>

namespace tutti::detail::nccl {

/// The Options that concern NCCL, which a communicator passes on to those made from it.
struct CommConfig {
  std::optional<int> stream_priority{};
  std::optional<int> max_ctas{};
  bool checks = env_flag("TUTTI_CHECK");

  [[nodiscard]] CommConfig with(const Options& options) const {
    return {options.stream_priority ? options.stream_priority : stream_priority,
            options.max_ctas ? options.max_ctas : max_ctas, options.check.value_or(checks)};
  }

  /// Ranks must not differ in these, so any rank's check and the least limit hold for all.
  void merge(const PeerInfo& info) {
    const PeerDetails peer = details_of(info);
    checks |= peer.checks != 0;
    if (peer.max_ctas != 0) max_ctas = std::min(peer.max_ctas, max_ctas.value_or(peer.max_ctas));
  }

  [[nodiscard]] ncclConfig_t to_nccl() const {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    if (max_ctas) config.maxCTAs = *max_ctas;
    return config;
  }
};

inline int count_devices() {
  int devices = 0;
  expect(cudaGetDeviceCount(&devices), "find a CUDA device (without one, use tutti::Host)");
  return devices;
}

/// The device of a rank: the one asked for, else by its local rank, else by its place on its machine.
inline int choose_device(const Options& options, const JobConfig& job, std::span<const PeerInfo> peers,
                         const Site& site) {
  const int devices = count_devices();
  int place = 0;
  for (const PeerInfo& peer : peers.first(to_size(job.rank)))
    place += peer.machine == peers[to_size(job.rank)].machine ? 1 : 0;
  // A launcher may show each rank only its own device.
  const int device = options.device.value_or(devices == 1 ? 0 : job.local_rank.value_or(place));
  if (device < 0 || device >= devices) {
    refuse("init", site,
           {options.device ? "Options::device" : "this rank's number on its machine", " is ", device,
            ", but there are ", devices, " CUDA devices"});
  }
  return device;
}

}  // namespace tutti::detail::nccl
