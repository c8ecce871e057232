#pragma once

// Catch2 test bodies on several ranks. Include this in place of Catch2's header, version 3 or 2.13.

#if __has_include(<catch2/catch_test_macros.hpp>) && !defined(TWOBLUECUBES_SINGLE_INCLUDE_CATCH_HPP_INCLUDED)
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/catch_version_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#define TUTTI_CATCH_LISTENER Catch::EventListenerBase
#if CATCH_VERSION_MAJOR > 3 || CATCH_VERSION_MINOR >= 3
#define TUTTI_CATCH_SKIPS
#endif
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
#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/bootstrap/rank_processes.hpp>
#include <tutti/bootstrap/spawn.hpp>
#include <tutti/comm/communicator.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/exit_hooks.hpp>
#include <tutti/os/fork_shared_array.hpp>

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
  enum class Result { none, passed, skipped, failed, lost_a_peer };
  std::atomic<Result> result;
  char failure[8192];
};

/// This process's outcome, if it is a rank.
inline RankOutcome* own_outcome = nullptr;
inline bool listener_registered = false;

/// A rank ends at its first failure or skip. Its copy of Catch2's reporter must not write, or the report
/// would break.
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
#ifdef TUTTI_CATCH_SKIPS
    if (own_outcome != nullptr && result.getResultType() == Catch::ResultWas::ExplicitSkip)
      end_rank(RankOutcome::Result::skipped, std::string{result.getMessage()});
#endif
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

/// Forks the ranks of one test body, and collects their failures.
class TestRanks {
 public:
  TestRanks(int ranks, const TestOptions& options) : ranks_{ranks}, options_{options} {}

  /// Returns what went wrong on which ranks; nothing if all passed.
  std::string run(const std::function<void()>& body) {
    const LaunchConfig config{.local_size = ranks_};
    RankProcesses processes;
    std::cout.flush();
    for (int rank = 0; rank < ranks_; ++rank)
      processes.start(config, [&] { return run_rank(outcomes_[rank], body); });

    Deadline deadline{options_.deadline};
    const auto is_casualty = [this](int rank) { return std::ranges::count(options_.casualties, rank) != 0; };
    bool ended_early = false;
    for (Backoff backoff{Milliseconds{5}};
         !std::ranges::all_of(processes.running(), is_casualty) && !deadline.passed(); backoff.pause()) {
      while (const auto ended = processes.reap()) {
        const bool passed =
            ended->status() == 0 && outcomes_[ended->rank].result == RankOutcome::Result::passed;
        if (passed || (is_casualty(ended->rank) && WIFSIGNALED(ended->wait_status))) continue;
        if (outcomes_[ended->rank].result == RankOutcome::Result::skipped) {
          if (!skip_reason_) skip_reason_ = outcomes_[ended->rank].failure;
        } else {
          bad_exits_[to_size(ended->rank)] = ended->describe() + " before the end of the test";
        }
        ended_early = true;
        deadline = deadline.or_after(Milliseconds{500});  // others that fail alike are worth reporting too
      }
    }
    for (const int rank : processes.running()) {
      if (!ended_early && !is_casualty(rank))
        bad_exits_[to_size(rank)] = "was stuck for " + to_text(options_.deadline);
    }
    const std::string causes = report(false);
    return causes.empty() && !skip_reason_ ? report(true) : causes;
  }

  /// The message of the first rank that skipped, if one did. Its peers may have lost it, which is no failure.
  [[nodiscard]] const std::optional<std::string>& skip_reason() const { return skip_reason_; }

 private:
  static int run_rank(RankOutcome& outcome, const std::function<void()>& body) {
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

  /// Lists either the ranks that failed with a PeerError, which usually follows from another rank's failure,
  /// or those that failed otherwise.
  [[nodiscard]] std::string report(bool peer_errors) const {
    std::string lines;
    for (int rank = 0; rank < ranks_; ++rank) {
      const auto result = outcomes_[rank].result.load();
      if (result == (peer_errors ? RankOutcome::Result::lost_a_peer : RankOutcome::Result::failed)) {
        append(lines, {"rank ", rank, " of ", ranks_, " failed: ", outcomes_[rank].failure, "\n"});
      } else if (!bad_exits_[to_size(rank)].empty() && result != RankOutcome::Result::lost_a_peer) {
        append(lines, {"rank ", rank, " of ", ranks_, " ", bad_exits_[to_size(rank)], "\n"});
      }
    }
    return lines;
  }

  int ranks_;
  const TestOptions& options_;
  std::vector<std::string> bad_exits_{to_size(ranks_)};  // empty for ranks that ended as they should
  ForkSharedArray<RankOutcome> outcomes_{ranks_};
  std::optional<std::string> skip_reason_;
};

}  // namespace detail

/// Runs `body` in each of `ranks` forked processes, in which `init` finds the others. A failed assertion,
/// an exception, a crash or a stall on any rank fails the test and names the rank. Otherwise a SKIP on any
/// rank skips it. Put SECTION and GENERATE around this call, not in the body, and use CUDA only in the body.
inline void on_ranks(int ranks, const std::function<void()>& body, const TestOptions& options = {},
                     Site site = Site::current()) {
  if (ranks < 1 || ranks > detail::max_local_ranks)
    detail::refuse("on_ranks", site, {"cannot start ", ranks, " ranks"});
  if (!detail::listener_registered)
    detail::refuse("on_ranks", site, {"include <tutti/catch2.hpp> before <catch2/catch.hpp>"});
  detail::TestRanks test{ranks, options};
  std::string message = test.run(body);
  auto result = message.empty() ? Catch::ResultWas::Ok : Catch::ResultWas::ExplicitFailure;
#ifdef TUTTI_CATCH_SKIPS
#undef TUTTI_CATCH_SKIPS
  if (message.empty() && test.skip_reason()) {
    result = Catch::ResultWas::ExplicitSkip;
    message = *test.skip_reason();
  }
#endif
  Catch::AssertionHandler handler{
      "on_ranks", {site.file_name(), site.line()}, Catch::StringRef{}, Catch::ResultDisposition::Normal};
  handler.handleMessage(result, std::string{message});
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
