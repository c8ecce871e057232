#pragma once

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>

#include <sys/mman.h>
#include <sys/statvfs.h>

#include <tutti/os/descriptor.hpp>
#include "report.hpp"

namespace tutti_run {

inline void check_shared_memory(Report& report, int gpus) {
  constexpr const char* topic = "shared memory";
  const Descriptor file{::memfd_create("tutti", MFD_CLOEXEC)};
  if (!file) {
    return report.problem(topic, {"memfd_create fails: ", std::strerror(errno)},
                          {"Host needs that system call. Allow it in the container's seccomp profile."});
  }
  struct statvfs space{};
  const bool usable = ::access("/dev/shm", W_OK) == 0 && ::statvfs("/dev/shm", &space) == 0;
  const std::uint64_t free = space.f_bavail * space.f_frsize;
  const std::string finding = text({"Host's works; /dev/shm, which only NCCL uses, ",
                                    usable ? "has " + mebibytes(free) + " free" : "is not writable"});
  if (gpus < 2 || free >= std::uint64_t{512} << 20) return Report::ok(topic, {finding});
  Report::note(topic, {finding}, {"NCCL can run out of it. Start a container with --shm-size=1g or more."});
}

}  // namespace tutti_run
