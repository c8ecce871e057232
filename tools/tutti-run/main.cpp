#include <csignal>
#include <cstdio>
#include <exception>
#include <span>

#include <fcntl.h>

#include <tutti/comm/trace_file.hpp>
#include "check/machine_check.hpp"
#include "command_line.hpp"
#include "launcher.hpp"
#include "rank_count.hpp"

namespace tutti_run {
namespace {

/// Undoes what a parent can leave behind that would break a launcher.
void reset_inherited_state() {
  std::signal(SIGCHLD, SIG_DFL);
  // If a standard descriptor is closed, a pipe must not take its number.
  for (int number = STDIN_FILENO; number <= STDERR_FILENO; ++number) {
    if (::fcntl(number, F_GETFD) < 0 && ::open("/dev/null", O_RDWR) < 0) raise_errno({"open /dev/null"});
  }
}

/// The ranks refuse a trace in their own output, but cannot see where tutti-run's goes.
void expect_trace_apart_from_output() {
  const std::string path{env_string("TUTTI_TRACE").value_or("")};
  struct stat file{};
  if (::stat(path.c_str(), &file) != 0) return;
  if (const char* reason = reason_against_trace(file))
    raise(ErrorKind::backend, {"cannot write to TUTTI_TRACE ", in_quotes(path), ": ", reason});
}

int run(std::span<const char* const> words) {
  CommandLine command{words.subspan(words.empty() ? 0 : 1)};
  if (command.help) return std::fputs(usage, stdout) < 0 ? 1 : 0;
  reset_inherited_state();
  if (command.check) return MachineCheck{command}.run();
  if (command.config.local_size == 0) command.set_local_size(count_ranks(command.per));
  expect_trace_apart_from_output();
  return launch(command);
}

}  // namespace
}  // namespace tutti_run

int main(int argc, char** argv) {
  try {
    return tutti_run::run({argv, argv + argc});
  } catch (const tutti::ArgumentError& error) {
    std::fprintf(stderr, "tutti-run: %s\nSee tutti-run --help.\n", tutti::detail::reason_of(error));
    return 2;
  } catch (const tutti::Error& error) {
    std::fprintf(stderr, "tutti-run: %s\n", tutti::detail::reason_of(error));
    return 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tutti-run: %s\n", error.what());
    return 1;
  }
}
