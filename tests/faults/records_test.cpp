// The flight recorder and the trace.
#include <cstdlib>
#include <fstream>
#include <map>

#include <sys/resource.h>

#include <nlohmann/json.hpp>
#include <tutti/os/descriptor.hpp>

#include "faults.hpp"

using namespace faults;
using namespace support;

namespace {

/// An event's values as text, by their JSON pointers, such as "/args/name".
using TraceEvent = std::map<std::string, std::string>;

/// A file for the ranks to trace into, which starts with an earlier run's trace, cut short.
class TraceFile {
 public:
  explicit TraceFile(const char* contents = R"([{"ph":"M","name":"tutti_run","pid":0,"args":{"id":"1"}},)") {
    const tutti::detail::Descriptor file{mkstemp(path_.data())};
    REQUIRE(file.write(contents));
  }
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile() { unlink(path_.c_str()); }

  /// To be called in a rank.
  void ask_for() const { setenv("TUTTI_TRACE", path_.c_str(), 1); }

  [[nodiscard]] const char* path() const { return path_.c_str(); }

  [[nodiscard]] std::string contents() const {
    std::ostringstream bytes;
    bytes << std::ifstream{path_}.rdbuf();
    return bytes.str();
  }

  /// To be called in a rank, whose errors are then appended to this file.
  void take_errors() const {
    const tutti::detail::Descriptor file{open(path(), O_WRONLY | O_APPEND)};
    REQUIRE(dup2(file.get(), STDERR_FILENO) >= 0);
  }

  /// The events with this name, of one rank.
  [[nodiscard]] std::vector<TraceEvent> events(const char* name, int rank) const {
    std::vector<TraceEvent> found;
    for (const nlohmann::json& event : nlohmann::json::parse(std::ifstream{path_})) {
      if (event.at("name") != name || event.at("pid") != rank + 1) continue;
      TraceEvent& values = found.emplace_back();
      for (const auto& [path, value] : event.flatten().get<nlohmann::json::object_t>())
        values[path] = value.is_string() ? value.get<std::string>() : value.dump();
    }
    return found;
  }

 private:
  std::string path_ = P_tmpdir "/trace-XXXXXX";
};

}  // namespace

TEST_CASE("errors quote a rank's last calls, and no more", "[faults]") {
  const Gate met;
  const auto body = [&](Comm& world) {
    auto buffer = upload(world, std::vector<int>(100));
    const std::string site = at_line(__LINE__ + 2);
    for (std::size_t count = 1; count <= 100; ++count)
      tutti::broadcast(world, std::span{buffer.data(), count}, 0);
    world.synchronize();
    met.meet(2);
    if (world.rank() == 1) return;
    std::string history = "last called:";
    for (int count = 97; count <= 100; ++count)
      history += "\n    broadcast of " + std::to_string(count) + " int32 with root 0" + site;
    check_throws<tutti::PeerError>([&] { tutti::barrier(world); },
                                   {history + "\n  in barrier at records_test.cpp:"});
  };
  on_world(2, body, with_long_timeout());
}

TEST_CASE("a trace holds every rank's calls, and only the last run's", "[faults]") {
  const TraceFile file;
  const int line = __LINE__ + 6;
  const auto program = [&] {
    file.ask_for();
    Comm world = start(with_long_timeout());
    auto buffer = upload(world, std::vector<float>(6));
    tutti::barrier(world);
    tutti::all_reduce(world, buffer);
    for (int call = 0; call < 600; ++call) tutti::broadcast(world.async(), buffer, 0).wait();
    tutti::Group group{world};
    tutti::all_reduce(group, buffer);
    tutti::barrier(group);
  };
  tutti::on_ranks(3, program);
  tutti::on_ranks(3, program);  // which replaces the first run's events

  for (int rank = 0; rank < 3; ++rank) {
    CHECK(file.events("process_name", rank).at(0).at("/args/name") == "rank " + std::to_string(rank));
    CHECK(file.events("broadcast", rank).size() == 600);
    CHECK(file.events("group", rank).at(0).at("/args/calls") == "2");
    const auto reductions = file.events("all_reduce", rank);
    REQUIRE(reductions.size() == 1);
    CHECK(reductions[0].at("/args/call") == "all_reduce sum of 6 float32");
    CHECK(reductions[0].at("/args/site") == "records_test.cpp:" + std::to_string(line));
  }
}

TEST_CASE("a straggler's call starts after the others' in a trace", "[faults]") {
  const TraceFile file;
  const Gate called;
  tutti::on_ranks(2, [&] {
    file.ask_for();
    Comm world = start(with_long_timeout(false));
    auto buffer = upload(world, std::vector<float>(6));
    tutti::broadcast(world, buffer, 0);  // NCCL's first call connects the ranks, which blocks the host
    world.synchronize();
    if (world.rank() == 1) called.await(1);
    tutti::broadcast(world, buffer, 0);
    called.arrive();
  });
  const auto start_on = [&](int rank) { return std::stod(file.events("broadcast", rank).at(1).at("/ts")); };
  CHECK(start_on(0) < start_on(1));
}

TEST_CASE("names stay text in a trace and in messages", "[faults]") {
  const TraceFile file;
  const std::string awkward = "a\"}],\\ %s\n\t\x01 <b>é\xF0\x9F\x8E\xBB";
  tutti::on_ranks(2, [&] {
    file.ask_for();
    const Comm world = start({.name = awkward});
    const Comm child = world.split(0, 0, {.name = "\xFF \xC3 \xED\xA0\x80 \xE2\x82"});
    check_throws<tutti::ArgumentError>([&] { static_cast<void>(world.global_rank(2)); },
                                       {R"(communicator "a\"}],\\ %s\u000a\u0009\u0001 <b>é)"});
  });
  const auto tracks = file.events("thread_name", 1);
  REQUIRE(tracks.size() == 2);
  CHECK(tracks[0].at("/args/name") == awkward);
  CHECK(tracks[1].at("/args/name") == "\uFFFD \uFFFD \uFFFD\uFFFD\uFFFD \uFFFD\uFFFD");
  CHECK(tracks[0].at("/tid") != tracks[1].at("/tid"));
}

TEST_CASE("a trace is whole after a rank is killed", "[faults]") {
  SKIP_UNLESS(survives_losses, "MPI ends the job when a rank dies");
  const TraceFile file;
  const Gate met;
  const auto program = [&] {
    file.ask_for();
    Comm world = start(with_long_timeout());
    tutti::barrier(world);
    met.meet(2);
    if (world.rank() == 1) std::raise(SIGKILL);
    check_throws<tutti::PeerError>([&] { tutti::barrier(world); });
  };
  tutti::on_ranks(2, program, {.casualties = {1}});
  CHECK(!file.events("barrier", 0).empty());
  CHECK(file.events("process_name", 1).size() == 1);
}

TEST_CASE("a trace keeps the events of a world that one rank makes first, and the other ranks'", "[faults]") {
  SKIP_UNLESS(!on_mpi, "MPI decides which ranks init gives");
  const TraceFile file;
  tutti::on_ranks(2, [&] {
    file.ask_for();
    if (const std::string job = getenv("TUTTI_JOB_ID"); tutti::detail::env_string("RANK") == "0") {
      setenv("TUTTI_JOB_ID", "another", 1);  // as by hand, where no launcher names the run
      tutti::barrier(start({.rank = 0, .size = 1}));
      setenv("TUTTI_JOB_ID", job.c_str(), 1);
    }
    tutti::barrier(start(with_long_timeout()));
  });
  CHECK(file.events("barrier", 0).size() == 2);
  CHECK(file.events("barrier", 1).size() == 1);
}

TEST_CASE("a trace that fills its disk stays valid, with one warning, and the job goes on", "[faults]") {
  SKIP_UNLESS(on_host, "NCCL's own files would meet the limit that stands for the disk");
  const TraceFile file;
  const TraceFile log;
  const Gate gate;
  tutti::on_ranks(2, [&] {
    file.ask_for();
    const Comm world = start(with_long_timeout());
    tutti::barrier(world.split(0));  // whose events are written as it ends
    gate.meet(2);
    log.take_errors();
    const rlim_t room = file.contents().size() + 1000;
    const rlimit full{room, room};
    REQUIRE(setrlimit(RLIMIT_FSIZE, &full) == 0);
    for (int call = 0; call < 1000; ++call) CHECK(tutti::all_reduce_value(world, 1) == 2);
  });
  for (int rank = 0; rank < 2; ++rank) CHECK(file.events("barrier", rank).size() == 1);
  CHECK(file.events("tutti_run", -1).at(0).at("/args/complete") == "0");
  const std::string errors = log.contents();
  check_mentions(errors, {"tutti: TUTTI_TRACE is incomplete: File too large"});
  CHECK(errors.find("TUTTI_TRACE") == errors.rfind("TUTTI_TRACE"));
}

TEST_CASE("a trace that cannot be written is an error at the start", "[faults]") {
  const TraceFile log{"left over from an earlier run"};
  tutti::on_ranks(1, [&] {
    int ends[2]{};
    REQUIRE(pipe(ends) == 0);
    setenv("TUTTI_TRACE", ("/dev/fd/" + std::to_string(ends[1])).c_str(), 1);
    check_throws<tutti::ArgumentError>([] { start(); }, {"TUTTI_TRACE", "not a regular file"});

    log.ask_for();
    check_throws<tutti::ArgumentError>([] { start(); }, {log.path(), "something other than a trace"});
    log.take_errors();
    for (const char* path : {"/dev/stderr", log.path()}) {
      setenv("TUTTI_TRACE", path, 1);
      check_throws<tutti::ArgumentError>([] { start(); }, {path, "the program's output goes there"});
    }
    CHECK(log.contents().starts_with("left over"));

    setenv("TUTTI_TRACE", "/dev/null", 1);
    tutti::barrier(start());

    setenv("TUTTI_TRACE", "/dev/null/trace.json", 1);
    check_throws<tutti::BackendError>([] { start(); }, {"TUTTI_TRACE \"/dev/null/trace.json\""});
  });
}
