// For Catch2 programs on the simulator: a warning from NCCL fails any test that is not tagged [faults], and a
// rank that meets something unsupported makes the whole run a skip.
#include <tutti/catch2.hpp>

#ifndef TWOBLUECUBES_SINGLE_INCLUDE_CATCH_HPP_INCLUDED
#include <catch2/catch_test_case_info.hpp>
#endif

#include <unistd.h>

#include <cstdio>

#include "control.hpp"

namespace {

#ifdef TWOBLUECUBES_SINGLE_INCLUDE_CATCH_HPP_INCLUDED
using ListenerBase = Catch::TestEventListenerBase;
#else
using ListenerBase = Catch::EventListenerBase;
#endif

/// Ends the process that NCCL warned in, which no test of its ranks can overlook.
void fail_on_warning(std::string_view line) {
  const std::string failure = "NCCL warned in a test that is not tagged [faults]: " + std::string{line};
  if (tutti::detail::own_outcome != nullptr)
    tutti::detail::end_rank(tutti::detail::RankOutcome::Result::failed, failure);
  std::fputs(failure.c_str(), stderr);
  _exit(1);
}

class SimulatorListener : public ListenerBase {
 public:
  using ListenerBase::ListenerBase;

  void testCaseStarting(const Catch::TestCaseInfo& test) override {  // NOLINT(readability-identifier-naming)
    ListenerBase::testCaseStarting(test);
    const bool has_faults = test.tagsAsString().find("[faults]") != std::string::npos;
    simulator::observe_warnings(has_faults ? nullptr : fail_on_warning);
  }

  void testCaseEnded(const Catch::TestCaseStats& stats) override {  // NOLINT(readability-identifier-naming)
    ListenerBase::testCaseEnded(stats);
    if (simulator::met_unsupported()) simulator::unsupported("a rank met something that is not simulated");
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(SimulatorListener)
