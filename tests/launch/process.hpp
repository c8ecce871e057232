#pragma once

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include <tutti/bootstrap/rank_processes.hpp>

#include "fixtures.hpp"

namespace support {

/// A process in a session of its own, whose output is kept.
class Process {
 public:
  explicit Process(const std::function<int()>& body) {
    std::fflush(nullptr);
    id = ::fork();
    REQUIRE(id >= 0);
    if (id != 0) return;
    ::setsid();
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int signal = 1; signal < SIGRTMIN; ++signal) std::signal(signal, SIG_DFL);
    ::dup2(::open("/dev/null", O_RDONLY), STDIN_FILENO);
    for (const tutti::detail::Descriptor* file : {&out_, &err_}) ::fcntl(file->get(), F_SETFL, O_APPEND);
    ::dup2(out_.get(), STDOUT_FILENO);
    ::dup2(err_.get(), STDERR_FILENO);
    ::_exit(body());
  }

  /// A shell command, in which $TUTTI_RUN is the launcher and $SELF this program.
  explicit Process(const std::string& command) : Process{[&] { return exec_shell(command); }} {}

  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    if (ended_) return;
    ::kill(-id, SIGKILL);
    ::waitpid(id, nullptr, 0);
  }

  static int exec_shell(const std::string& command) {
    ::setenv("SELF", std::filesystem::read_symlink("/proc/self/exe").c_str(), 1);
    ::execl("/bin/sh", "sh", "-c", command.c_str(), nullptr);
    return 99;
  }

  int status() {
    wait_until([&] { return ended_ = ended_ || ::waitpid(id, &wait_status_, WNOHANG) == id; });
    return tutti::detail::RankExit{0, wait_status_}.status();
  }

  [[nodiscard]] std::string out() const { return contents(out_); }
  [[nodiscard]] std::string err() const { return contents(err_); }

  /// The lines of standard output, sorted, once there are `count`.
  [[nodiscard]] std::vector<std::string> lines(std::size_t count) const {
    std::vector<std::string> found;
    wait_until([&] {
      found.clear();
      std::istringstream stream{out()};
      for (std::string line; std::getline(stream, line);) found.push_back(line);
      return found.size() >= count;
    });
    std::sort(found.begin(), found.end());
    return found;
  }

  pid_t id;

 private:
  static std::string contents(const tutti::detail::Descriptor& file) {
    std::ostringstream bytes;
    bytes << std::ifstream{tutti::detail::text({"/proc/self/fd/", file.get()})}.rdbuf();
    return bytes.str();
  }

  tutti::detail::Descriptor out_{::memfd_create("out", MFD_CLOEXEC)};
  tutti::detail::Descriptor err_{::memfd_create("err", MFD_CLOEXEC)};
  int wait_status_ = 0;
  bool ended_ = false;
};

using Lines = std::vector<std::string>;

inline std::string launcher_command(const std::string& arguments) {
  REQUIRE(std::getenv("TUTTI_RUN") != nullptr);
  return "exec \"$TUTTI_RUN\" " + arguments;
}

}  // namespace support
