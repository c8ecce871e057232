#pragma once

#include <cerrno>
#include <cstring>
#include <string>

#include <fcntl.h>

#include <tutti/bootstrap/job_config.hpp>
#include <tutti/comm/trace_file.hpp>
#include "report.hpp"

namespace tutti_run {

inline std::string launcher_name(const LauncherVariables& launcher) {
  if (!launcher.is_plain()) return launcher.name;
  // They share their variables. torchrun inherits tutti-run's job id, but tutti-run clears torchrun's
  // variable.
  if (env_string("TORCHELASTIC_USE_AGENT_STORE")) return "torchrun";
  return env_string("TUTTI_JOB_ID") ? "tutti-run" : launcher.name;
}

/// Why a job could not write its timeline there, found without touching an earlier one. Null if it could.
inline const char* trace_problem(const std::string& path) {
  if (struct stat file{}; ::stat(path.c_str(), &file) == 0) {
    if (const char* reason = reason_against_trace(file)) return reason;
  }
  if (const Descriptor file{::open(path.c_str(), O_RDWR | O_CLOEXEC)})
    return TraceFile::reason_against_replacing(file);
  const std::string folder = path.substr(0, path.rfind('/') + 1) + ".";
  return errno == ENOENT && ::access(folder.c_str(), W_OK | X_OK) == 0 ? nullptr : std::strerror(errno);
}

/// Reports what `init` would make of this process's environment. It connects to nobody.
inline void check_environment(Report& report) {
  constexpr const char* topic = "launcher";
  const std::string trace{env_string("TUTTI_TRACE").value_or("")};
  if (const char* reason = trace.empty() ? nullptr : trace_problem(trace)) {
    report.problem(topic, {"cannot write to TUTTI_TRACE ", in_quotes(trace), ": ", reason},
                   {"Name a file in a folder that you may write to, or unset it."});
  }
  const LauncherVariables* launcher = detect_launcher();
  const std::string source = launcher == nullptr ? "" : launcher_name(*launcher) + ": ";
  try {
    env_flag("TUTTI_CHECK");
    env_nonempty("TUTTI_TOKEN");  // which a job of one rank does not read
    const JobConfig job{Options{}};
    if (launcher == nullptr) return Report::ok(topic, {"none: a program that starts here is one rank"});
    const Endpoint& master = job.master;
    const std::string finding = text({source, "rank ", job.rank, " of ", job.size,
                                      job.local_rank ? text({", local rank ", *job.local_rank}) : "",
                                      job.size == 1    ? ""
                                      : master.is_unix ? ", rendezvous on this machine"
                                                       : ", rendezvous at " + master.label()});
    if (!job.overruled.empty()) {
      Report::note(topic, {job.overruled.substr(job.overruled.find_first_not_of("\n "))},
                   {"Unless each process has its own rank from them, the rendezvous will fail."});
    }
    if (job.size == 1 || master.is_unix) return Report::ok(topic, {finding});
    if (const char* error = ResolvedAddresses{master}.error()) {
      report.problem(topic, {finding, ", which does not resolve: ", error},
                     {"Set MASTER_ADDR to the name or the address of rank 0's machine."});
    } else if (job.rank == 0 && !job.uses_agent_store && !listen_at({"127.0.0.1", master.port})) {
      report.problem(topic, {finding, ", where it cannot listen: ", std::strerror(errno)},
                     {"Set MASTER_PORT to a free port, from 1024 up."});
    } else if (job.kept_to_loopback) {
      Report::note(topic, {finding, ", which no other machine can reach"},
                   {"Unless all ranks run here, set MASTER_ADDR to the name of rank 0's machine."});
    } else {
      Report::ok(topic, {finding});
    }
  } catch (const ArgumentError& error) {
    const std::string_view reason = reason_of(error);
    report.problem(topic, {source, reason.substr(0, reason.find('\n'))},
                   {"Correct the variable, or unset it if it is left over from another job."});
  }
}

}  // namespace tutti_run
