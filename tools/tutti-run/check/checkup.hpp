#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <span>
#include <string>
#include <vector>

#include <sched.h>

#include "tutti-run/check/gpus.hpp"
#include "tutti-run/check/machine.hpp"
#include "tutti-run/command_line.hpp"

namespace tutti::detail::check {

/// What the check takes from the program around it, since this folder may not include a back end.
struct Build {
  /// Joins a world of Host, and sums `values` over it in place.
  void (*sum_on_host)(const Options& options, std::span<int> values);
  /// The version code of the nccl.h that programs are compiled with, or 0 if that is not known.
  int nccl_header = 0;
};

/// How long one step may take. NCCL can need most of a minute to start on many GPUs.
inline Milliseconds step_patience() {
  constexpr Milliseconds longest = std::chrono::minutes{2};
  try {
    return std::min(timeout_of({}), longest);
  } catch (const ArgumentError&) {  // the launcher's line reports it
    return longest;
  }
}

/// The GPUs that a rank would see.
inline int count_gpus() {
  const SharedWithForks<int> count{1};
  const std::string failure =
      trial({}, step_patience(), [&](int, Progress& progress) { count[0] = Driver{progress}.gpus; });
  if (!failure.empty())
    raise(ErrorKind::backend, {"cannot count the GPUs: ", failure, "; see tutti-run --check"});
  return count[0];
}

/// The processors that a rank may run on.
inline int count_cpus() {
  cpu_set_t allowed[8]{};
  ::sched_getaffinity(0, sizeof allowed, allowed);
  return std::clamp(CPU_COUNT_S(sizeof allowed, allowed), 1, max_local_ranks);
}

/// tutti-run --check.
class Checkup {
 public:
  Checkup(const CommandLine& command, const Build& build) : command_{command}, build_{build} {}

  /// Returns the exit status: 0 if a job would run.
  int run() {
    check_launcher();
    const int earlier = report_.problems();
    const int gpus = survey_gpus();
    Placement job = command_.placement;
    if (job.local_size == 0) job.local_size = gpus > 0 ? gpus : 2;
    if (gpus == 0 && command_.per == CommandLine::Per::gpu)
      report_.problem("GPUs", {"-n gpu asks for GPUs, and there are none"},
                      {"Mend what the lines above say of the driver, or use -n cpu."});
    if (gpus > 0 && job.local_size > gpus) {
      report_.problem("GPUs", {job.local_size, " ranks need a GPU each, but they see ", counted(gpus, "GPU")},
                      {"Use -n ", gpus, ". To check Host alone, set CUDA_VISIBLE_DEVICES to nothing."});
    }
    const bool gpus_fit = gpus > 0 && report_.problems() == earlier;

    look_at_shared_memory(report_, gpus);
    const bool one_per_cpu =
        command_.per == CommandLine::Per::cpu || (command_.per == CommandLine::Per::either && gpus == 0);
    sum_on_host(std::max(one_per_cpu ? count_cpus() : job.local_size, 2));
    const bool can_meet = job.address.empty() || meet(job);
    if (gpus_fit && can_meet) sum_on_gpus(job);

    if (report_.problems() != 0) {
      std::printf("A job would not run: %s.\n", counted(report_.problems(), "problem").c_str());
      return 1;
    }
    std::puts(gpus > 0 ? "A job would run, on Nccl or on Host."
                       : "A job would run on Host, within this machine. There is no GPU for Nccl.");
    return 0;
  }

 private:
  void check_launcher() {
    // A name server can hang too. The trial's process must have this one's place, not a trial's.
    std::vector<std::string> own;
    for (char** setting = environ; *setting != nullptr; ++setting) own.emplace_back(*setting);
    const std::string failure = trial({}, patience_, [&](int, Progress& progress) {
      ::clearenv();
      for (std::string& setting : own) ::putenv(setting.data());
      progress.set({"the look-up of MASTER_ADDR"});
      look_at_launcher(report_);
    });
    if (!failure.empty()) report_.problem("launcher", {failure}, {"Set MASTER_ADDR to a numeric address."});
  }

  int survey_gpus() {
    const SharedWithForks<int> gpus{1};
    const std::string failure = trial({}, patience_, [&](int, Progress& progress) {
      Survey survey{report_, progress};
      gpus[0] = survey.gpus();
      survey.run(build_.nccl_header);
    });
    if (!failure.empty())
      report_.problem("GPUs", {failure},
                      {"See whether nvidia-smi answers, and look for Xid errors in dmesg."});
    return gpus[0];
  }

  void sum_on_host(int ranks) {
    const std::string failure = trial({.local_size = ranks}, patience_, [&](int rank, Progress&) {
      verify_sum(rank, ranks, [&](std::span<int> values) { build_.sum_on_host(options_, values); });
    });
    if (failure.empty())
      return Report::fine("all-reduce", {"on Host, ", ranks, " ranks have the right sums"});
    report_.problem("all-reduce", {"on Host, ", failure},
                    {"Mend any problem above, try fewer ranks, and see the limits in ulimit -a."});
  }

  bool meet(const Placement& job) {
    const std::string failure = trial(job, patience_, [&](int, Progress&) {
      Rendezvous{JobConfig{options_}, Site::current()}.meet({}, {});
    });
    if (failure.empty()) {
      Report::fine("meeting", {counted(job.machines * job.local_size, "rank"), " met at ", job.address});
    } else {
      report_.problem("meeting", {failure},
                      {"Start the check on all machines together, with the same -n and TUTTI_TOKEN, and open "
                       "the port in machine 0's firewall."});
    }
    return failure.empty();
  }

  void sum_on_gpus(const Placement& job) {
    const std::string failure =
        trial(job, patience_, [&](int rank, Progress& progress) { sum_on_gpu(options_, rank, progress); });
    if (failure.empty())
      return Report::fine("all-reduce", {"on NCCL, the sums over ",
                                         counted(job.machines * job.local_size, "GPU"), " are right"});
    report_.problem(
        "all-reduce", {"on NCCL, ", failure},
        {"Run it again with NCCL_DEBUG=WARN. If NCCL_P2P_DISABLE=1 mends it, turn PCIe ACS or the IOMMU off.",
         job.machines == 1 ? "" : "\n   Name the network between the machines in NCCL_SOCKET_IFNAME."});
  }

  const CommandLine& command_;
  Build build_;
  Report report_;
  Milliseconds patience_ = step_patience();
  Options options_{.timeout = patience_};
};

}  // namespace tutti::detail::check
