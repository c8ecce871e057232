// tutti-run and spawn, as a user runs them.
#include <csignal>
#include <fstream>

#include "tutti-run/pipe.hpp"

#include "process.hpp"

using namespace support;
using tutti::detail::Descriptor;
using tutti::detail::text;

namespace {

bool is_alive(const std::string& process) {
  std::string status;
  std::getline(std::ifstream{"/proc/" + process + "/stat"}, status);
  return !status.empty() && status.find(") Z ") == std::string::npos;
}

/// Each rank prints its own id, a child's, and that of an orphan in another session.
const std::string start_descendants = "echo $$; sleep 100 & echo $!; (setsid sleep 100 & echo $!); ";
const std::string rank_program = "\"$SELF\" 'a rank'";

}  // namespace

// The program that the tests below launch.
TEST_CASE("a rank", "[.]") {
  Comm world = start({.timeout = long_timeout});
  std::printf("rank %d of %d has %d\n", world.rank(), world.size(),
              tutti::all_reduce_value(world, world.rank()));
}

TEST_CASE("tutti-run labels whole lines and gives its input to rank 0", "[launch]") {
  Process job{"echo words | " +
              launcher_command("-n 3 sh -c 'printf $RANK/$WORLD_SIZE; sleep 0.1; echo \":$(cat)\"; "
                               "printf \"no end\" >&2'")};
  CHECK(job.status() == 0);
  CHECK(job.lines(3) == Lines{"[0] 0/3:words", "[1] 1/3:", "[2] 2/3:"});
  check_mentions(job.err(), {"[0] no end\n", "[1] no end\n", "[2] no end\n"});
}

TEST_CASE("tutti-run loses and mixes nothing of much output", "[launch]") {
  Process job{launcher_command("-n 2 sh -c 'seq 20000; head -c 200000 /dev/zero | tr \"\\0\" $RANK' | cat")};
  CHECK(job.status() == 0);
  Lines expected;
  for (const char rank : {'0', '1'}) {
    const std::string label{'[', rank, ']', ' '};
    for (int number = 1; number <= 20'000; ++number) expected.push_back(text({label, number}));
    expected.push_back(label + std::string(200'000, rank));
  }
  std::sort(expected.begin(), expected.end());
  CHECK((job.lines(expected.size()) == expected));

  Process endless_line{launcher_command("-n 1 head -c 3000000 /dev/zero")};
  CHECK(endless_line.status() == 0);
  CHECK((endless_line.out() == "[0] " + std::string(3'000'000, '\0') + "\n"));
}

TEST_CASE("tutti-run passes arguments and unlabelled output as they are", "[launch]") {
  Process job{launcher_command("--no-label -n1 -- printf '%s|' -n 'a  b' '' '$HOME' --help")};
  CHECK(job.status() == 0);
  CHECK(job.out() == "-n|a  b||$HOME|--help|");
}

TEST_CASE("tutti-run sets torchrun's variables", "[launch]") {
  const std::string show =
      " sh -c 'echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT'";
  CHECK(Process{launcher_command(
                    "--nproc_per_node=2 --nnodes 3 --node-rank 2 --master-addr ::1 --master-port=7" + show)}
            .lines(2) == Lines{"[4] 4 6 0 2 ::1 7", "[5] 5 6 1 2 ::1 7"});
  CHECK(Process{"export MASTER_ADDR=::1 MASTER_PORT=7 RANK=9; " + launcher_command("-n 1" + show)}.lines(1) ==
        Lines{"[0] 0 1 0 1"});

  const std::string tokens = "unset TUTTI_TOKEN; " + launcher_command("-n 2 --no-label printenv TUTTI_TOKEN");
  const Lines first = Process{tokens}.lines(2);
  CHECK(first[0] == first[1]);
  CHECK(first[0] != Process{tokens}.lines(2)[0]);
}

TEST_CASE("tutti-run explains a wrong command in one message", "[launch]") {
  const auto check_refused = [](const char* arguments, int status, std::string_view reason) {
    Process job{launcher_command(arguments)};
    CHECK(job.status() == status);
    check_mentions(job.err(), {reason});
    CHECK(job.err().rfind("tutti-run: ") == 0);
  };
  check_refused("-n 4 ./no-such-program", 127, "cannot run \"./no-such-program\": No such file");
  check_refused("-n 4 /dev/null", 126, "Permission denied");
  check_refused("-n 2", 2, "name a program");
  check_refused("true", 2, "with -n");
  check_refused("-n", 2, "-n needs a value");
  check_refused("-n 0 true", 2, "-n is \"0\", but must be a whole number from 1 to 1024");
  check_refused("-n 4294967298 true", 2, "from 1 to 1024");
  check_refused("-n 2 --fast true", 2, "no option \"--fast\"");
  check_refused("-n 2 --keep-going=no true", 2, "takes no value");
  check_refused("-n 2 --nnodes 2 true", 2, "needs --master-addr and --node-rank");
  check_refused("-n 2 --node-rank 1 true", 2, "--node-rank is 1, but --nnodes is 1");
  check_refused("-n 1000 --nnodes 101 --node-rank 0 --master-addr ::1 true", 2, "at most 100000");

  Process help{launcher_command("--help")};
  CHECK(help.status() == 0);
  check_mentions(help.out(), {"usage: tutti-run", "--keep-going"});
}

TEST_CASE("after a failure tutti-run lets the others print their errors, then ends them", "[launch]") {
  // Rank 0 has last words, rank 2 heeds SIGTERM, and rank 3 does not.
  const std::string script =
      "sh -c 'case $RANK in 0) sleep 1; echo last words; exit 1;; 1) exit 7;; 2) trap \"echo term; exit\" "
      "TERM;; "
      "3) trap \"\" TERM;; esac; sleep 100 & wait'";
  Process job{launcher_command("-n 4 --grace 1 " + script)};
  Process keeps_going{
      launcher_command("-n 2 --keep-going sh -c '[ $RANK = 1 ] && kill -KILL $$; sleep 4; echo done'")};

  CHECK(job.status() == 7);
  CHECK(job.lines(2) == Lines{"[0] last words", "[2] term"});
  check_mentions(job.err(), {"SIGTERM to ranks 2,3\n", "SIGKILL to rank 3\n"});
  CHECK(job.err().ends_with("tutti-run: rank 1 failed first: it exited with status 7\n"));

  CHECK(keeps_going.status() == 128 + SIGKILL);
  CHECK(keeps_going.out() == "[0] done\n");
  check_mentions(keeps_going.err(), {"rank 1 failed first: it was killed by signal 9"});
}

TEST_CASE("the launchers name the rank that failed first, though its peers end before it", "[launch]") {
  Process job{launcher_command(
      "-n 2 sh -c '[ $RANK = 1 ] && sleep 0.3 && exit 7; echo tutti::PeerError: left >&2; exit 1'")};
  Process spawned{[] {
    return tutti::spawn(3, [] {
      if (Comm world = start(); world.rank() != 2) tutti::barrier(world);
      ::usleep(300'000);
      return 7;
    });
  }};
  CHECK(job.status() == 7);
  check_mentions(job.err(), {"rank 1 failed first"});
  CHECK(spawned.status() == 7);
  check_mentions(spawned.err(), {"[0] tutti::PeerError", "rank 2 failed first: it exited with status 7"});
}

TEST_CASE("spawn returns what its ranks do", "[launch]") {
  const auto status_of = [](int (*body)()) {
    return Process{[body] { return tutti::spawn(2, body); }}.status();
  };
  CHECK(status_of([] {
          Comm world = start();
          return tutti::all_reduce_value(world, world.rank() + 1) - 3;
        }) == 0);
  CHECK(status_of([] { return 256; }) == 1);
  CHECK(status_of([]() -> int { throw 1; }) == 1);
  CHECK(status_of([] { return std::raise(SIGKILL); }) == 128 + SIGKILL);
  check_throws<tutti::ArgumentError>([] { tutti::spawn(0, [] {}); }, {"cannot start 0 ranks"});
}

TEST_CASE("spawn's ranks die with it", "[launch]") {
  Process job{[] {
    return tutti::spawn(2, [] {
      ::dprintf(STDOUT_FILENO, "%d\n", ::getpid());
      ::pause();
    });
  }};
  const Lines ranks = job.lines(2);
  ::kill(job.id, SIGKILL);
  for (const std::string& rank : ranks) wait_until([&] { return !is_alive(rank); });
  CHECK(job.status() == 128 + SIGKILL);
}

TEST_CASE("tutti-run forwards signals", "[launch]") {
  const int signal = GENERATE(SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2);
  Process job{launcher_command(text(
      {"-n 2 sh -c 'trap \"echo caught; kill \\$!; exit 5\" ", signal, "; sleep 100 & echo ready; wait'"}))};
  CHECK(job.lines(2).size() == 2);
  ::kill(job.id, signal);
  CHECK(job.status() == 5);
  check_mentions(job.out(), {"[0] caught", "[1] caught"});
}

TEST_CASE("tutti-run leaves no process behind", "[launch]") {
  const std::string end =
      GENERATE("exit", "SIGTERM", "SIGKILL", "SIGKILL to the group", "SIGKILL to the supervisor");
  CAPTURE(end);
  Process job{launcher_command("-n 2 --no-label sh -c 'echo $PPID; " + start_descendants +
                               (end == "exit" ? "'" : "wait'"))};
  const Lines processes = job.lines(8);
  const pid_t supervisor = std::stoi(job.out());
  if (end == "SIGTERM") ::kill(job.id, SIGTERM);
  if (end == "SIGKILL") ::kill(job.id, SIGKILL);
  if (end == "SIGKILL to the group") {
    wait_until([&] { return ::getpgid(supervisor) == supervisor; });
    ::kill(-job.id, SIGKILL);
  }
  if (end == "SIGKILL to the supervisor") ::kill(supervisor, SIGKILL);
  CHECK(job.status() == (end == "exit" ? 0 : end == "SIGTERM" ? 128 + SIGTERM : 128 + SIGKILL));
  for (const std::string& process : processes) {
    if (end == "SIGKILL" || end == "SIGKILL to the group") wait_until([&] { return !is_alive(process); });
    CHECK_FALSE(is_alive(process));
  }
}

TEST_CASE("tutti-run copes with a reader that stalls, leaves or fails", "[launch]") {
  const auto unread = tutti_run::Pipe::open();
  const std::string command = launcher_command("-n 2 yes");
  Process stalled{[&] { return ::dup2(unread.writer.get(), STDOUT_FILENO) + Process::exec_shell(command); }};
  wait_until([&] { return !unread.writer.wait_for(POLLOUT, tutti::detail::Deadline{{}}); });
  ::kill(stalled.id, SIGTERM);
  CHECK(stalled.status() == 128 + SIGTERM);

  Process left{launcher_command("-n 1 yes | head -n 1")};
  CHECK(left.status() == 0);
  check_mentions(left.err(), {"Broken pipe"});

  Process full{launcher_command("-n 1 echo words > /dev/full")};
  CHECK(full.status() == 1);
  check_mentions(full.err(), {"No space left"});

  CHECK(Process{launcher_command("-n 2 sh -c 'cat; echo words' <&- >&- 2>&-")}.status() == 0);
}

TEST_CASE("at a terminal, a rank can ask a question, and Ctrl-C stops the job", "[launch]") {
  const Descriptor terminal{::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK)};
  REQUIRE(::unlockpt(terminal.get()) == 0);
  const std::string command = launcher_command(
      "-n 1 sh -c 'test -t 1 && printf \"name? \"; read name; echo hello $name; exec sleep 100'");
  const Descriptor held_open{::open(::ptsname(terminal.get()), O_RDWR | O_NOCTTY | O_CLOEXEC)};
  Process job{[&] {
    ::ioctl(held_open.get(), TIOCSCTTY, 0);
    for (const int number : {0, 1, 2}) ::dup2(held_open.get(), number);
    return Process::exec_shell(command);
  }};
  std::string screen;
  const auto wait_for_output = [&](const char* words) {
    wait_until([&] {
      for (char letter = 0; ::read(terminal.get(), &letter, 1) == 1;) screen += letter;
      return screen.find(words) != std::string::npos;
    });
  };
  wait_for_output("[0] name? ");
  REQUIRE(terminal.write("you\n"));
  wait_for_output("hello you");
  REQUIRE(terminal.write("\x03"));
  wait_for_output("rank 0 failed first: it was killed by signal 2");
  CHECK(job.status() == 128 + SIGINT);
}

TEST_CASE("jobs of tutti-run start side by side", "[launch]") {
  const ReservedPort port;
  const ReservedPort shared_port;
  const auto machine = [&](int number) {
    return "export TUTTI_TOKEN=ours; " +
           launcher_command(text({"-n 2 --nnodes 2 --master-addr 127.0.0.1 --master-port ",
                                  shared_port.number(), " --node-rank ", number, " ", rank_program}));
  };
  Process jobs[] = {Process{launcher_command("-n 3 " + rank_program)},
                    Process{launcher_command("-n 3 --master-port " + port.number() + " " + rank_program)},
                    Process{machine(1)}, Process{machine(0)}};
  for (Process& job : jobs) CHECK(job.status() == 0);
  for (const int job : {0, 1})
    check_mentions(jobs[job].out(), {"[0] rank 0 of 3 has 3", "[2] rank 2 of 3 has 3"});
  check_mentions(jobs[2].out(), {"[3] rank 3 of 4 has 6"});
}
