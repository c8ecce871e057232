#pragma once

#include <csignal>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <sys/prctl.h>
#include <sys/wait.h>

#include <tutti/os/backoff.hpp>
#include <tutti/os/parse.hpp>
#include "namespace.hpp"

namespace tutti_run {

/// From now on an orphan among this process's descendants becomes its child, so that it can still be found.
inline void adopt_orphans() { ::prctl(PR_SET_CHILD_SUBREAPER, 1); }

/// The children of every process. Empty if /proc is missing, or shows another namespace's numbers.
inline std::map<pid_t, std::vector<pid_t>> process_tree() {
  std::map<pid_t, std::vector<pid_t>> children;
  std::error_code error;
  if (std::filesystem::read_symlink("/proc/self", error) != text({::getpid()})) return children;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc", error}) {
    const auto process = parse_int(entry.path().filename().native());
    if (!process) continue;
    std::string line;
    std::getline(std::ifstream{entry.path() / "stat"}, line, '\0');
    // The program's name comes first, in parentheses, and may hold any character.
    std::istringstream fields{line.substr(line.rfind(')') + 1)};
    char state = 0;
    if (pid_t parent = 0; fields >> state >> parent) children[parent].push_back(*process);
  }
  return children;
}

/// False if none was found.
inline bool signal_descendants(int signal) {
  auto children = process_tree();
  std::vector<pid_t> found = std::exchange(children[::getpid()], {});
  for (std::size_t next = 0; next < found.size(); ++next) {
    ::kill(found[next], signal);
    for (const pid_t child : std::exchange(children[found[next]], {})) found.push_back(child);
  }
  return !found.empty();
}

/// Kills and reaps all descendants. False if some cannot be ended, as in a driver that is stuck.
inline bool end_descendants() {
  const Deadline deadline{std::chrono::seconds{30}};
  // One may fork just before it is killed, so it can take several rounds.
  for (Backoff backoff; !deadline.passed(); backoff.pause()) {
    pid_t reaped = 1;
    while (reaped > 0) reaped = ::waitpid(-1, nullptr, WNOHANG);
    if (reaped < 0 || !signal_descendants(SIGKILL)) return true;
  }
  return false;
}

}  // namespace tutti_run
