#pragma once

// Catch2 test bodies on several ranks. Include this in place of Catch2's header, version 3 or 2.13.

#if __has_include(<catch2/catch_test_macros.hpp>) && !defined(TWOBLUECUBES_SINGLE_INCLUDE_CATCH_HPP_INCLUDED)
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#define TUTTI_CATCH_LISTENER Catch::EventListenerBase
#else
#if !defined(TWOBLUECUBES_SINGLE_INCLUDE_CATCH_HPP_INCLUDED) && !defined(CATCH_CONFIG_EXTERNAL_INTERFACES)
#define CATCH_CONFIG_EXTERNAL_INTERFACES
#endif
#include <catch2/catch.hpp>
#ifdef CATCH_REGISTER_LISTENER
#define TUTTI_CATCH_LISTENER Catch::TestEventListenerBase
#endif
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <concepts>
#include <csignal>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <sys/mman.h>

#include <tutti/bootstrap/spawn.hpp>
#include <tutti/comm/communicator.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti {

/// How `on_ranks` runs a test body.
struct TestOptions {
  /// Ranks that are still running after this long are killed, and fail the test.
  std::chrono::milliseconds deadline = std::chrono::minutes{2};
  /// Ranks that the test kills or stops on purpose. They are not waited for, and may end by a signal.
  std::vector<int> casualties{};
};

namespace detail {

/// What one rank tells the test's own process, through memory that they share.
struct RankOutcome {
  enum class Result { none, passed, failed, lost_a_peer };
  std::atomic<Result> result;
  char failure[8192];
};

/// This process's outcome, if it is a rank.
inline RankOutcome* own_outcome = nullptr;
inline bool listener_registered = false;

/// A rank ends at its first failure. Its copy of Catch2's reporter must not write, or the report would break.
[[noreturn]] inline void end_rank(RankOutcome::Result result, std::string_view failure) {
  failure.copy(own_outcome->failure, sizeof own_outcome->failure - 1);
  own_outcome->result = result;
  std::fflush(nullptr);
  ::_exit(1);
}

#ifdef TUTTI_CATCH_LISTENER
class RankListener : public TUTTI_CATCH_LISTENER {
  using Base = TUTTI_CATCH_LISTENER;

 public:
  using Base::Base;

  auto assertionEnded(const Catch::AssertionStats& stats)  // NOLINT(readability-identifier-naming)
      -> decltype(std::declval<Base>().assertionEnded(stats)) override {
    const Catch::AssertionResult& result = stats.assertionResult;
    if (own_outcome != nullptr && !result.isOk()) {
      std::string failure = text({result.getSourceInfo().file, ":", result.getSourceInfo().line, ": ",
                                  result.getExpressionInMacro()});
      if (result.hasExpandedExpression())
        append(failure, {"\nwith expansion: ", result.getExpandedExpression()});
      for (const Catch::MessageInfo& info : stats.infoMessages) append(failure, {"\n", info.message});
      end_rank(RankOutcome::Result::failed, failure);
    }
    return Base::assertionEnded(stats);
  }
};

inline const Catch::ListenerRegistrar<RankListener> rank_listener_registrar = [] {
  listener_registered = true;
#ifdef TWOBLUECUBES_SINGLE_INCLUDE_CATCH_HPP_INCLUDED
  return Catch::ListenerRegistrar<RankListener>{};
#else
  return Catch::ListenerRegistrar<RankListener>{"tutti ranks"};
#endif
}();
#undef TUTTI_CATCH_LISTENER
#endif

/// One run of a body on its ranks.
class RankedRun {
 public:
  RankedRun(int ranks, const TestOptions& options) : options_{options}, endings_(to_size(ranks)) {
    void* shared = ::mmap(nullptr, endings_.size() * sizeof(RankOutcome), PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED) raise_errno({"map memory for the ranks' outcomes"});
    outcomes_ = {static_cast<RankOutcome*>(shared), endings_.size()};
  }
  RankedRun(const RankedRun&) = delete;
  RankedRun& operator=(const RankedRun&) = delete;
  ~RankedRun() { ::munmap(outcomes_.data(), outcomes_.size_bytes()); }

  /// Returns what went wrong on which ranks; nothing if all passed.
  std::string run(const std::function<void()>& body) {
    const Placement placement{.local_size = static_cast<int>(outcomes_.size())};
    Processes processes;
    std::cout.flush();
    for (RankOutcome& outcome : outcomes_) processes.start(placement, [&] { return play(outcome, body); });

    Deadline deadline{options_.deadline};
    const auto is_casualty = [this](int rank) { return std::ranges::count(options_.casualties, rank) != 0; };
    bool failed = false;
    for (Backoff backoff{Milliseconds{5}};
         !std::ranges::all_of(processes.running(), is_casualty) && !deadline.passed(); backoff.pause()) {
      while (const auto ending = processes.reap()) {
        const bool passed =
            ending->status() == 0 && outcomes_[to_size(ending->rank)].result == RankOutcome::Result::passed;
        if (passed || (is_casualty(ending->rank) && WIFSIGNALED(ending->wait_status))) continue;
        endings_[to_size(ending->rank)] = ending->describe() + " before the end of the test";
        failed = true;
        deadline = deadline.or_after(Milliseconds{500});  // others that fail alike are worth reporting too
      }
    }
    for (const int rank : processes.running()) {
      if (!failed && !is_casualty(rank))
        endings_[to_size(rank)] = "was stuck for " + to_text(options_.deadline);
    }
    const std::string causes = report(false);
    return causes.empty() ? report(true) : causes;
  }

 private:
  static int play(RankOutcome& outcome, const std::function<void()>& body) {
    own_outcome = &outcome;
    // Catch2's handlers would report a crash as if this process were the whole test run.
    for (const int signal : {SIGINT, SIGILL, SIGFPE, SIGSEGV, SIGTERM, SIGABRT}) std::signal(signal, SIG_DFL);
    try {
      body();
    } catch (const PeerError& error) {
      end_rank(RankOutcome::Result::lost_a_peer, error.what());
    } catch (const std::exception& error) {
      end_rank(RankOutcome::Result::failed, text({"unexpected exception: ", error.what()}));
    } catch (...) {
      end_rank(RankOutcome::Result::failed, "unexpected exception");
    }
    ExitHook::run_all();
    std::cout.flush();
    outcome.result = RankOutcome::Result::passed;
    return 0;
  }

  /// A PeerError is usually the echo of another rank's failure, and is then left out.
  [[nodiscard]] std::string report(bool echoes) const {
    std::string lines;
    for (std::size_t rank = 0; rank < outcomes_.size(); ++rank) {
      const auto result = outcomes_[rank].result.load();
      if (result == (echoes ? RankOutcome::Result::lost_a_peer : RankOutcome::Result::failed)) {
        append(lines, {"rank ", rank, " of ", outcomes_.size(), " failed: ", outcomes_[rank].failure, "\n"});
      } else if (!endings_[rank].empty() && result != RankOutcome::Result::lost_a_peer) {
        append(lines, {"rank ", rank, " of ", outcomes_.size(), " ", endings_[rank], "\n"});
      }
    }
    return lines;
  }

  const TestOptions& options_;
  std::vector<std::string> endings_;
  std::span<RankOutcome> outcomes_;
};

}  // namespace detail

/// Runs `body` in each of `ranks` forked processes, in which `init` finds the others. A failed assertion,
/// an exception, a crash or a stall on any rank fails the test and names the rank. Put SECTION and GENERATE
/// around this call, not in the body, and use CUDA only in the body.
inline void on_ranks(int ranks, const std::function<void()>& body, const TestOptions& options = {},
                     Site site = Site::current()) {
  if (ranks < 1 || ranks > detail::max_local_ranks)
    detail::refuse("on_ranks", site, {"cannot start ", ranks, " ranks"});
  if (!detail::listener_registered)
    detail::refuse("on_ranks", site, {"include <tutti/catch2.hpp> before <catch2/catch.hpp>"});
  const std::string failures = detail::RankedRun{ranks, options}.run(body);
  Catch::AssertionHandler handler{
      "on_ranks", {site.file_name(), site.line()}, Catch::StringRef{}, Catch::ResultDisposition::Normal};
  handler.handleMessage(failures.empty() ? Catch::ResultWas::Ok : Catch::ResultWas::ExplicitFailure,
                        std::string{failures});
  handler.complete();
}

/// The same, handing `body` the world's communicator.
template <Backend B, std::invocable<Communicator<B>&> Body>
void on_ranks(int ranks, Body&& body, const TestOptions& options = {}, Site site = Site::current()) {
  const auto with_world = [&] {
    Communicator<B> world = init<B>({}, site);
    body(world);
  };
  on_ranks(ranks, with_world, options, site);
}

}  // namespace tutti
