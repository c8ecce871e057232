#pragma once

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>

#include <tutti/bootstrap/job_config.hpp>
#include "tutti-run/check/report.hpp"

namespace tutti::detail::check {

inline std::string launcher_name(const LauncherVariables& launcher) {
  if (std::strcmp(launcher.rank, "RANK") != 0) return launcher.name;
  // They share their variables. torchrun inherits tutti-run's mark, but tutti-run clears torchrun's.
  if (env_string("TORCHELASTIC_USE_AGENT_STORE")) return "torchrun";
  return env_string("TUTTI_JOB_ID") ? "tutti-run" : launcher.name;
}

/// Whether a job could write its timeline there, found without touching an earlier one. If not, sets `errno`.
inline bool can_write_trace(const std::string& path) {
  if (Descriptor{::open(path.c_str(), O_RDWR | O_CLOEXEC)}) return true;
  const std::string folder = path.substr(0, path.rfind('/') + 1) + ".";
  return errno == ENOENT && ::access(folder.c_str(), W_OK | X_OK) == 0;
}

/// Reports what `init` would make of this process's environment. It dials nobody.
inline void look_at_launcher(Report& report) {
  constexpr const char* topic = "launcher";
  if (const std::string trace{env_string("TUTTI_TRACE").value_or("")};
      !trace.empty() && !can_write_trace(trace)) {
    const char* reason = std::strerror(errno);
    report.problem(topic, {"cannot write to TUTTI_TRACE ", in_quotes(trace), ": ", reason},
                   {"Name a file in a folder that you may write to, or unset it."});
  }
  const LauncherVariables* launcher = detect_launcher();
  const std::string source = launcher == nullptr ? "" : launcher_name(*launcher) + ": ";
  try {
    env_flag("TUTTI_CHECK");
    env_nonempty("TUTTI_TOKEN");  // which a job of one rank does not read
    const JobConfig job{Options{}};
    if (launcher == nullptr) return Report::fine(topic, {"none: a program that starts here is one rank"});
    const Endpoint& master = job.master;
    const std::string finding = text({source, "rank ", job.rank, " of ", job.size,
                                      job.local_rank ? text({", local rank ", *job.local_rank}) : "",
                                      job.size == 1  ? ""
                                      : master.named ? ", meeting on this machine"
                                                     : ", meeting at " + master.label()});
    if (job.size == 1 || master.named) return Report::fine(topic, {finding});
    if (const char* error = Addresses{master}.error()) {
      report.problem(topic, {finding, ", which does not resolve: ", error},
                     {"Set MASTER_ADDR to the name or the address of rank 0's machine."});
    } else if (job.rank == 0 && !job.agent_hosts && !listen_at({"127.0.0.1", master.port})) {
      report.problem(topic, {finding, ", where it cannot listen: ", std::strerror(errno)},
                     {"Set MASTER_PORT to a free port, from 1024 up."});
    } else if (job.kept_to_loopback) {
      Report::note(topic, {finding, ", which no other machine can reach"},
                   {"Unless all ranks run here, set MASTER_ADDR to the name of rank 0's machine."});
    } else {
      Report::fine(topic, {finding});
    }
  } catch (const ArgumentError& error) {
    const std::string_view reason = reason_of(error);
    report.problem(topic, {source, reason.substr(0, reason.find('\n'))},
                   {"Correct the variable, or unset it if it is left over from another job."});
  }
}

inline void look_at_shared_memory(Report& report, int gpus) {
  constexpr const char* topic = "shared memory";
  const Descriptor file{::memfd_create("tutti", MFD_CLOEXEC)};
  if (!file) {
    return report.problem(topic, {"memfd_create fails: ", std::strerror(errno)},
                          {"Host needs that system call. Allow it in the container's seccomp profile."});
  }
  const std::string path = text({"/proc/", ::getpid(), "/fd/", file.get()});
  if (!Descriptor{::open(path.c_str(), O_RDWR | O_CLOEXEC)}) {
    return report.problem(
        topic, {"cannot open ", path, ": ", std::strerror(errno)},
        {"Host's ranks reach each other's memory there. Mount this process namespace's /proc."});
  }
  struct statvfs facts{};
  const bool usable = ::access("/dev/shm", W_OK) == 0 && ::statvfs("/dev/shm", &facts) == 0;
  const std::uint64_t free = facts.f_bavail * facts.f_frsize;
  const std::string finding = text({"Host's works; /dev/shm, which only NCCL uses, ",
                                    usable ? "has " + mebibytes(free) + " free" : "is not writable"});
  if (gpus < 2 || free >= std::uint64_t{512} << 20) return Report::fine(topic, {finding});
  Report::note(topic, {finding}, {"NCCL can run out of it. Start a container with --shm-size=1g or more."});
}

}  // namespace tutti::detail::check
