#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

#include "../command_line.hpp"
#include "../rank_count.hpp"
#include "all_reduce.hpp"
#include "environment_check.hpp"
#include "gpu_check.hpp"
#include "shared_memory_check.hpp"

namespace tutti_run {

/// tutti-run --check: says whether a job would run on this machine.
class MachineCheck {
 public:
  explicit MachineCheck(const CommandLine& command) : command_{command} {}

  /// Returns the exit status: 0 if a job would run.
  int run() {
    check_launcher();
    const int earlier_problems = report_.problems();
    const int gpus = check_gpus();
    LaunchConfig job = command_.config;
    if (job.local_size == 0) job.local_size = gpus > 0 ? gpus : 2;
    if (gpus == 0 && command_.per == CommandLine::Per::gpu)
      report_.problem("GPUs", {"-n gpu asks for GPUs, and there are none"},
                      {"Mend what the lines above say of the driver, or use -n cpu."});
    if (gpus > 0 && job.local_size > gpus) {
      report_.problem("GPUs", {job.local_size, " ranks need a GPU each, but they see ", counted(gpus, "GPU")},
                      {"Use -n ", gpus, ". To check Host alone, set CUDA_VISIBLE_DEVICES to nothing."});
    }
    const bool gpus_fit = gpus > 0 && report_.problems() == earlier_problems;

    check_shared_memory(report_, gpus);
    const bool one_per_cpu =
        command_.per == CommandLine::Per::cpu || (command_.per == CommandLine::Per::either && gpus == 0);
    check_host(std::max(one_per_cpu ? count_cpus() : job.local_size, 2));
    const bool rendezvous_works = job.address.empty() || check_rendezvous(job);
    if (gpus_fit && rendezvous_works) check_nccl(job);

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
    // A name server can hang too. The probe gets this process's own variables back, in place of a rank's.
    std::vector<std::string> own;
    for (char** setting = environ; *setting != nullptr; ++setting) own.emplace_back(*setting);
    const std::string failure = run_probe({}, timeout_, [&](int, ProbeProgress& progress) {
      ::clearenv();
      for (std::string& setting : own) ::putenv(setting.data());
      progress.set({"the look-up of MASTER_ADDR"});
      check_environment(report_);
    });
    if (!failure.empty()) report_.problem("launcher", {failure}, {"Set MASTER_ADDR to a numeric address."});
  }

  int check_gpus() {
    const ForkSharedArray<int> gpus{1};
    const std::string failure = run_probe({}, timeout_, [&](int, ProbeProgress& progress) {
      GpuCheck check{report_, progress};
      gpus[0] = check.gpus();
      check.run();
    });
    if (!failure.empty())
      report_.problem("GPUs", {failure},
                      {"See whether nvidia-smi answers, and look for Xid errors in dmesg."});
    return gpus[0];
  }

  void check_host(int ranks) {
    const std::string failure = run_probe({.local_size = ranks}, timeout_, [&](int rank, ProbeProgress&) {
      all_reduce_on_host(options_, rank, ranks);
    });
    if (failure.empty()) return Report::ok("all-reduce", {"on Host, ", ranks, " ranks have the right sums"});
    report_.problem("all-reduce", {"on Host, ", failure},
                    {"Mend any problem above, try fewer ranks, and see the limits in ulimit -a."});
  }

  bool check_rendezvous(const LaunchConfig& job) {
    const std::string failure = run_probe(job, timeout_, [&](int, ProbeProgress&) {
      run_rendezvous(JobConfig{options_}, {}, {}, Site::current());
    });
    if (failure.empty()) {
      Report::ok("rendezvous", {counted(job.machines * job.local_size, "rank"), " met at ", job.address});
    } else {
      report_.problem("rendezvous", {failure},
                      {"Start the check on all machines together, with the same -n and TUTTI_TOKEN, and open "
                       "the port in machine 0's firewall."});
    }
    return failure.empty();
  }

  void check_nccl(const LaunchConfig& job) {
    const std::string failure = run_probe(job, timeout_, [&](int rank, ProbeProgress& progress) {
      all_reduce_on_nccl(options_, rank, progress);
    });
    if (failure.empty())
      return Report::ok("all-reduce", {"on NCCL, the sums over ",
                                       counted(job.machines * job.local_size, "GPU"), " are right"});
    report_.problem(
        "all-reduce", {"on NCCL, ", failure},
        {"Run it again with NCCL_DEBUG=WARN. If NCCL_P2P_DISABLE=1 mends it, turn PCIe ACS or the IOMMU off.",
         job.machines == 1 ? "" : "\n   Name the network between the machines in NCCL_SOCKET_IFNAME."});
  }

  const CommandLine& command_;
  Report report_;
  Milliseconds timeout_ = probe_timeout();
  Options options_{.timeout = timeout_};
};

}  // namespace tutti_run
