#pragma once

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include <fcntl.h>
#include <unistd.h>

#include <tutti/core/text.hpp>
#include <tutti/os/descriptor.hpp>

namespace tutti::detail::shm {

enum class ProcessState { running, stopped, dead };

/// What /proc says about a process.
struct ProcessStatus {
  ProcessState state = ProcessState::running;
  std::uint64_t start_time = 0;  ///< tells a process from a later one with its id; 0 if it is unknown
};

[[gnu::cold]] inline ProcessStatus read_process_status(int process) {
  const Descriptor file{::open(text({"/proc/", process, "/stat"}).c_str(), O_RDONLY | O_CLOEXEC)};
  char line[1024]{};
  if (!file || ::read(file.get(), line, sizeof line - 1) < 0)
    return {errno == ENOENT || errno == ESRCH ? ProcessState::dead : ProcessState::running};
  const char* field = std::strrchr(line, ')');  // the second field, the program's name, may hold anything
  if (field == nullptr || field[1] == '\0') return {};
  const char state = field[2];
  const auto number_after = [&field](int fields) {
    for (; fields > 0 && field != nullptr; --fields) field = std::strchr(field + 1, ' ');
    return field == nullptr ? 0 : std::strtoull(field, nullptr, 10);
  };
  const auto threads = number_after(18);
  const auto start_time = number_after(2);
  // A process whose first thread has ended shows as a zombie while its other threads run on.
  if ((state == 'Z' && threads <= 1) || state == 'X') return {ProcessState::dead, start_time};
  return {state == 'T' || state == 't' ? ProcessState::stopped : ProcessState::running, start_time};
}

}  // namespace tutti::detail::shm
