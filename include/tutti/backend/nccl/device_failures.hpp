#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>

#include <tutti/backend/nccl/monitored_comm.hpp>

// How a failure passes between the communicators of one device. MonitoredComm's comment has the reason.
namespace tutti::detail::nccl {

TUTTI_INLINE MonitoredComm::Registry& MonitoredComm::registry() {
  static Registry& comms = *new Registry;
  return comms;
}

TUTTI_INLINE MonitoredComm::List MonitoredComm::all(std::optional<int> device) {
  List found;
  {
    const std::lock_guard lock{registry().mutex};
    for (const auto& known : registry().all) found.push_back(known.lock());
  }
  std::erase_if(found, [&, process = ::getpid()](const auto& other) {
    return !other || other->process_ != process || (device && other->device() != *device);
  });
  return found;
}

TUTTI_INLINE void MonitoredComm::compare_now(MonitoredComm& other, std::string_view what, const Site& site) {
  if (other.failure_state.has_failed() || other.has_confirmed(UINT64_MAX)) return;
  const MismatchChecker::Watermark watermark = other.checker->take_watermark();
  await(what, site,
        [&] { return other.checker->is_consistent(watermark) || other.failure_state.has_failed(); });
}

TUTTI_INLINE void MonitoredComm::verify_device(std::string_view what, const Site& site) {
  for (const auto& other : all(device())) {
    compare_now(*other, what, site);
    if (!other->try_report_assertion()) await(what, site, [&] { return other->try_report_assertion(); });
    inherit_failure_of(*other);
  }
  failure_state.check(what, site);
}

TUTTI_INLINE void MonitoredComm::compare_device_briefly() {
  const Deadline deadline{ControlPlane::request_timeout};
  for (const auto& other : failure_state.has_failed() ? List{} : all(device())) {
    if (other->failure_state.has_failed() || other->has_confirmed(UINT64_MAX)) continue;
    const MismatchChecker::Watermark watermark = other->checker->take_watermark();
    for (Backoff backoff; !other->checker->is_consistent(watermark) && !other->failure_state.has_failed() &&
                          !deadline.passed();)
      backoff.pause();
  }
  try_report_assertion();
  inherit_failures();
}

TUTTI_INLINE bool MonitoredComm::try_report_assertion() {
  const std::optional<AssertionRecord> record = assertions.find_failure();
  if (!record || failure_state.has_failed()) return true;
  const AssertionSource& source = record->source;
  if (!has_confirmed(source.launch)) return false;
  Failure failure = source.describe(record->values, info);
  append(failure.message, {"\n  found by a kernel of ", source.call, " at ", source.file, ":", source.line});
  failure.is_common = true;
  failure_state.fail_locally(failure);
  return true;
}

TUTTI_INLINE void MonitoredComm::inherit_failures() {
  for (const auto& other : all(device())) inherit_failure_of(*other);
}

TUTTI_INLINE void MonitoredComm::fail_device() const {
  for (const auto& other : all(device())) other->inherit_failure_of(*this);
}

TUTTI_INLINE void MonitoredComm::spread_failure() {
  if (has_left_ || !launches.may_be_unfinished()) return;
  const auto in_background = [](auto call) {
    try {
      std::thread{std::move(call)}.detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the watchdog does it later
    }
  };
  in_background([self = shared_from_this(), in_background] {
    for (const auto& other : all(self->device())) {
      if (!other->failure_state.has_cause())
        in_background([self, other] { other->inherit_failure_of(*self); });
    }
  });
}

TUTTI_INLINE void MonitoredComm::inherit_failure_of(const MonitoredComm& other) {
  if (failure_state.has_failed() || !other.failure_state.has_cause() || other.has_left_ ||
      !other.launches.may_be_unfinished() || other.failure_state.failed_at() < created_at_)
    return;
  const Failure& cause = other.failure_state.failure();
  failure_state.fail({cause.kind,
                      text({cause.message, "\n  so ", info.label(), " has failed too: ", info.who(info.rank),
                            " had unfinished calls of ", in_quotes(other.info.name), " on the same device"}),
                      true});
}

}  // namespace tutti::detail::nccl
