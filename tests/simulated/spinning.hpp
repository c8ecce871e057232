#pragma once

#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <thread>

#include "support/simulator/control.hpp"

namespace simulated {

/// The ids of this process's other threads that are running, or waiting for a core.
inline std::set<std::string> runnable_threads() {
  std::set<std::string> ids;
  for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task"}) {
    std::string status;
    std::getline(std::ifstream{task.path() / "stat"}, status);
    if (status.find(") R ") != status.npos) ids.insert(task.path().filename());
  }
  ids.erase(std::to_string(gettid()));
  return ids;
}

/// Watches for a moment. A thread spins if it polls inside NCCL, where the simulator makes it sleep, or if it
/// is runnable at every look. Neither depends on how much of a core it gets.
inline bool has_spinning_thread() {
  const std::uint64_t polls = simulator::idle_polls();
  std::set<std::string> always_runnable = runnable_threads();
  for (int look = 0; look < 4; ++look) {
    std::this_thread::sleep_for(std::chrono::milliseconds{10});
    const std::set<std::string> runnable = runnable_threads();
    std::erase_if(always_runnable, [&](const std::string& id) { return !runnable.contains(id); });
  }
  return !always_runnable.empty() || simulator::idle_polls() != polls;
}

}  // namespace simulated
