// Forked children, and a process that has run out of threads or memory.
#include <functional>
#include <new>
#include <optional>

#include <pthread.h>
#include <sys/wait.h>

#include "faults/faults.hpp"

using namespace support;

namespace {

/// While it lives, no thread's stack fits in the address space, as under a tight `ulimit -v`.
class NoRoomForThreads {
 public:
  NoRoomForThreads() {
    REQUIRE(pthread_getattr_default_np(&usual_) == 0);
    pthread_attr_t huge;
    pthread_attr_init(&huge);
    pthread_attr_setstacksize(&huge, std::size_t{1} << 60);
    REQUIRE(pthread_setattr_default_np(&huge) == 0);
    pthread_attr_destroy(&huge);
  }
  NoRoomForThreads(const NoRoomForThreads&) = delete;
  NoRoomForThreads& operator=(const NoRoomForThreads&) = delete;
  ~NoRoomForThreads() {
    pthread_setattr_default_np(&usual_);
    pthread_attr_destroy(&usual_);
  }

 private:
  pthread_attr_t usual_{};
};

bool is_refused_as_forked(const std::function<void()>& call) {
  try {
    call();
  } catch (const tutti::ArgumentError& error) {
    return std::string_view{error.what()}.find("forked child") != std::string_view::npos;
  }
  return false;
}

}  // namespace

TEST_CASE("a forked child's calls are refused, and its destructors leave the job alone") {
  const faults::Gate child_ended;
  on_world(2, [&](Comm& world) {
    auto& pool = tutti::MemoryBuffer<Backend>::instance();
    auto values = upload(world, std::vector(4, 1));
    auto symmetric = tutti::allocate_symmetric<int>(world, 4);
    auto pooled = pool.get<int>("pooled", 4);
    tutti::copy(world, values, symmetric);
    tutti::all_reduce(world, values, pooled);
    std::optional registration = tutti::register_buffer(world, values);
    tutti::barrier(world);
    const auto target = world.on(Backend::default_stream());

    if (world.rank() == 1) child_ended.await(1);
    std::optional work = tutti::all_reduce(world.async(), values);
    pid_t child = -1;
    {
      tutti::Group group{world};
      tutti::all_reduce(group, symmetric);
      if (world.rank() == 0) child = ::fork();
      if (child > 0) {
        int status = -1;
        ::waitpid(child, &status, 0);
        child_ended.arrive();
        CHECK(WIFEXITED(status));
        CHECK(WEXITSTATUS(status) == 0);  // or the number of the call that was accepted
      }
      if (child == 0) ::alarm(60);
    }
    if (child == 0) {
      const std::function<void()> calls[] = {
          [&] { tutti::all_reduce(target, values); },
          [&] { tutti::all_reduce(world.async(), values).wait(); },
          [&] { tutti::barrier(world); },
          [&] { const tutti::Group group{world}; },
          [&] { tutti::copy(target, values, pooled); },
          [&] { work->wait(); },
          [&] { work->synchronize(); },
          [&] { static_cast<void>(work->done()); },
          [&] { world.synchronize(); },
          [&] { world.check(); },
          [&] { world.abort("from the child"); },
          [&] { static_cast<void>(world.split(0)); },
          [&] { static_cast<void>(pool.get_symmetric(world, "more", 4)); },
      };
      for (int number = 1; const auto& call : calls) {
        if (!is_refused_as_forked(call)) ::_exit(number);
        ++number;
      }
      work.reset();
      registration.reset();
      values = {};
      symmetric = {};
      pooled = {};
      pool.release();
      static_cast<void>(Comm{std::move(world)});
      tutti::detail::ExitHook::run_all();
      ::_exit(0);
    }
    work->wait();
    CHECK(download(world, values) == std::vector(4, 2));
    CHECK(download(world, symmetric) == std::vector(4, 2));
    CHECK(download(world, pooled) == std::vector(4, 2));
    CHECK(tutti::all_reduce_value(world, 1) == 2);
  });
}

TEST_CASE("a standard exception in a call is a BackendError that names it, and fails the peers", "[faults]") {
  const faults::Gate gate;
  on_world(2, [&](Comm& world) {
    faults::FreshCommunicators fresh{world, gate};
    auto values = upload(world, std::vector(4, 1));
    const auto check = [&](const char* call, const char* cause, const std::function<void(Comm&)>& fail) {
      Comm tp = fresh.next();
      if (world.rank() == 0) {
        check_throws<tutti::BackendError>([&] { fail(tp); }, {cause, call, "process_test.cpp"});
      } else {
        check_throws<tutti::PeerError>([&] { tutti::barrier(tp); }, {"rank 0", "cannot go on", cause});
      }
    };
    if (on_host) {  // Nccl starts no thread for it
      check("in all_reduce", "thread", [&](Comm& tp) {
        const NoRoomForThreads limit;
        tutti::all_reduce(tp.async(), values).wait();
      });
      check("in broadcast", "thread", [&](Comm& tp) {
        const NoRoomForThreads limit;
        tutti::Group group{tp.async()};
        tutti::broadcast(group, values, 0);
      });
    }
    check("in a step", "out of memory", [](Comm& tp) {
      const tutti::Site site = tutti::Site::current();
      tutti::detail::state_at(tp, site).collective_step("a step", site, [] { throw std::bad_alloc{}; });
    });
  });
}

TEST_CASE("a communicator can be destroyed when no thread can start") {
  on_world(1, [](Comm& world) {
    std::optional child = world.split(0);
    {
      const NoRoomForThreads limit;
      child.reset();
    }
    CHECK(tutti::all_reduce_value(world, 1) == 1);
  });
}

TEST_CASE("a thread can fork while another runs the exit hooks, and its child runs none") {
  tutti::on_ranks(1, [] {
    int status = -1;
    const auto fork_on_thread = [](void* result) {
      std::thread{[&] {
        const pid_t child = ::fork();
        if (child == 0) {
          tutti::detail::ExitHook::run_all();
          ::_exit(0);
        }
        ::waitpid(child, static_cast<int*>(result), 0);
      }}.join();
    };
    const tutti::detail::ExitHook hook{fork_on_thread, &status};
    tutti::detail::ExitHook::run_all();
    CHECK(status == 0);
  });
}
