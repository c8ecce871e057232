#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <tutti/backend/nccl/watchdog/digest_all_reduce.hpp>
#include <tutti/backend/nccl/watchdog/failure_state.hpp>
#include <tutti/backend/nccl/watchdog/last_calls.hpp>
#include <tutti/backend/nccl/watchdog/transfer_match.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::nccl {

/// Turns what a comparison of logs has found into a Failure, by asking the ranks what they called, and where.
class FailureDescriber {
 public:
  /// `mutex` guards the log's confirmed calls, and is not held when a member is called.
  FailureDescriber(const CommInfo& info, CommControlPlane& control, const FailureState& failure_state,
                   const LastCalls& last_calls, const CallLog& log, std::mutex& mutex)
      : info_{info},
        control_{control},
        failure_state_{failure_state},
        last_calls_{last_calls},
        log_{log},
        mutex_{mutex} {
    control.serve(Topic::collective_count, [this](int /*sender*/, ByteReader /*body*/) {
      return std::string{bytes_of(log_.collectives())};
    });
    control.serve(Topic::describe_collective, [this](int /*sender*/, ByteReader body) {
      return own_collective(body.take<std::uint64_t>());
    });
    control.serve(Topic::describe_transfer, [this](int /*sender*/, ByteReader body) {
      return own_transfer(body.take<LoggedTransfer>());
    });
  }

  /// Shows the first few ranks' calls, and those of the two that are known to differ.
  [[nodiscard]] Failure of(const DigestMismatch& mismatch) const {
    std::set ranks{mismatch.first, mismatch.second, info_.rank};
    for (int rank = 0; rank < std::min(info_.size, failures::listed_ranks); ++rank) ranks.insert(rank);
    const Deadline grace{failures::mismatch_grace};
    std::string calls;
    for (const int rank : ranks) {
      // The error says little without the two ranks that differ, so it waits longer for a slow one of those.
      const Deadline longer_grace{std::min<Milliseconds>(info_.timeout, std::chrono::seconds{5})};
      const bool differs = rank == mismatch.first || rank == mismatch.second;
      Reply reply{Reply::Status::answered};
      for (Backoff backoff; !failure_state_.has_failed(); backoff.pause()) {
        reply = control_.call_once(rank, Topic::describe_collective, bytes_of(mismatch.number));
        const Deadline& deadline = differs && reply.status == Reply::Status::silent ? longer_grace : grace;
        if (!reply.bytes.empty() || deadline.passed()) break;
      }
      calls += failures::call_line(rank, !reply.answered()     ? "does not answer"
                                         : reply.bytes.empty() ? failures::call_not_made
                                                               : reply.bytes);
    }
    return failures::collective_mismatch(info_, mismatch.number, calls);
  }

  [[nodiscard]] Failure of(const TransferMatch& match, int peer) const {
    std::string own = match.own_call ? own_transfer(*match.own_call) : "";
    std::string theirs =
        match.peer_call ? control_.call_once(peer, Topic::describe_transfer, bytes_of(*match.peer_call)).bytes
                        : "";
    if (match.peer_call && theirs.empty())
      theirs = failures::call_line(peer, describe(match.peer_call->signature));
    const std::string calls = peer < info_.rank ? theirs + own : own + theirs;
    if (match.conflict == TransferMatch::Conflict::payload) return failures::transfer_mismatch(info_, calls);
    return failures::deadlock(info_, calls + last_calls_.of(std::min(peer, info_.rank)) +
                                         last_calls_.of(std::max(peer, info_.rank)));
  }

  /// Names the ranks that have not logged the first unconfirmed collective; nothing if all have by now.
  [[nodiscard]] std::optional<Failure> of_late_collective() const {
    const std::uint64_t number = log_.confirmed() + 1;
    std::vector<int> absent;
    for (int rank = 0; rank < info_.size && !failure_state_.has_failed(); ++rank) {
      const Reply reply = control_.call_once(rank, Topic::collective_count);
      if (ByteReader{reply.bytes}.take<std::uint64_t>() < number) absent.push_back(rank);
    }
    const std::string call = own_collective(number);
    if (absent.empty() || call.empty()) return std::nullopt;
    return late(absent, failures::awaited_call(info_, number, call));
  }

  [[nodiscard]] Failure of_late_transfer(int peer) const {
    Failure failure = late({&peer, 1}, text({"a send or a recv of rank ", info_.rank}));
    failure.message += last_calls_.own();
    return failure;
  }

  /// For a rank that has not made its end of the communicator.
  [[nodiscard]] Failure of_late_rank(int rank, std::string_view call, Milliseconds timeout) const {
    return failures::late(info_, {&rank, 1}, timeout, call, {});
  }

  /// `how` ends in words that this rank's name follows.
  [[nodiscard]] Failure of_lost(int rank, const char* how, std::string_view its_last_calls) const {
    return failures::lost(info_, rank, {how, "rank ", info_.rank, its_last_calls});
  }

 private:
  [[nodiscard]] Failure late(std::span<const int> ranks, std::string_view awaited) const {
    return failures::late(info_, ranks, info_.timeout, awaited, last_calls_.of(ranks));
  }

  static std::string at(const Site& site) { return text({" at ", file_of(site), ":", site.line()}); }

  /// Empty unless it is logged and unconfirmed.
  [[nodiscard]] std::string own_collective(std::uint64_t number) const {
    const std::lock_guard lock{mutex_};
    if (number <= log_.confirmed() || number > log_.collectives()) return {};
    const LoggedCollective& call = log_.collective(number);
    if (call.signature.origin_id() == origin_named<"all_to_all_v">().id) {
      const std::uint64_t tag = PackedShape{call.signature.shape}.tag();
      return text({"all_to_all_v of ", name_of(call.signature.dtype()),
                   tag == 0 ? "" : text({" with tag ", tag}), at(call.site)});
    }
    std::string line = describe(call.signature) + at(call.site);
    for (const std::size_t side : {0U, 1U}) {
      const std::uint32_t region = call.placement.regions[side];
      if (region == 0) continue;
      append(line, {side == 0 ? ", input" : ", output", " at byte ", call.placement.offsets[side], " of ",
                    region == RegisteredOffsets::plain_buffer ? "a registered buffer"
                                                              : text({"symmetric array ", region})});
    }
    return line;
  }

  [[nodiscard]] std::string own_transfer(const LoggedTransfer& wanted) const {
    const std::lock_guard lock{mutex_};
    for (std::uint64_t index = log_.counters().retired; index < log_.counters().transfers; ++index) {
      const LoggedTransfer& transfer = log_.transfer(index);
      if (transfer.signature == wanted.signature && transfer.position == wanted.position)
        return failures::call_line(info_.rank,
                                   describe(transfer.signature) + at(log_.site_of_transfer(index)));
    }
    return {};
  }

  const CommInfo& info_;
  const CommControlPlane& control_;
  const FailureState& failure_state_;
  const LastCalls& last_calls_;
  const CallLog& log_;
  std::mutex& mutex_;
};

}  // namespace tutti::detail::nccl
