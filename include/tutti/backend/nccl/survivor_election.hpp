#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/library.hpp>
#include <tutti/backend/nccl/watchdog/comm_control_plane.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::nccl {

/// The ranks that go on after a failure, and NCCL's id for their new communicator.
struct Survivors {
  ncclUniqueId id{};
  std::vector<int> ranks;
  std::uint64_t attempt = 0;  ///< from 1
};

/// Agrees on the Survivors. The lowest rank that is still there leads: it decides, and tells all, the dropped
/// ranks too.
class SurvivorElection {
 public:
  SurvivorElection(const CommInfo& info, CommControlPlane& control) : info_{info}, control_{control} {
    control.serve(Topic::shrink_state, [this](int /*sender*/, ByteReader /*body*/) {
      return std::string{bytes_of(has_declined_ ? declined : attempt_.load())};
    });
    control.serve(Topic::survivors, [this](int /*sender*/, ByteReader body) {
      const auto attempt = body.take<std::uint64_t>();
      const std::lock_guard lock{mutex_};
      decisions_.emplace(attempt, body.rest());
      return std::string{};
    });
  }

  /// This rank will not take part.
  void decline_shrink() { has_declined_ = true; }
  [[nodiscard]] bool has_declined() const { return has_declined_; }

  Survivors run() {
    Survivors survivors{.ranks = {}, .attempt = ++attempt_};
    deadline_ = Deadline{info_.timeout};
    for (int leader = 0; decision().empty() && leader != info_.rank; ++leader) follow(leader);
    if (decision().empty()) lead();
    const std::string decided = decision();
    ByteReader in{decided};
    survivors.id = in.take<ncclUniqueId>();
    while (in.ok() && !in.rest().empty()) survivors.ranks.push_back(in.take<int>());
    return survivors;
  }

 private:
  /// One slow answer must not cost a rank its place, or have two ranks lead.
  static constexpr Milliseconds longest_silence{1000};
  static constexpr std::uint64_t declined = UINT64_MAX;

  enum class Participation { undecided, shrinking, out };

  [[nodiscard]] std::string decision() {
    const std::lock_guard lock{mutex_};
    return decisions_.contains(attempt_) ? decisions_.at(attempt_) : "";
  }

  Participation status_of(int rank) {
    // After silence, a new connection may be answered sooner than the one that owes a reply.
    const Reply reply = was_silent_ ? control_.call_once(rank, Topic::shrink_state)
                                    : control_.call(rank, Topic::shrink_state);
    was_silent_ = reply.status == Reply::Status::silent;
    const auto attempt = ByteReader{reply.bytes}.take<std::uint64_t>();
    if (std::exchange(asked_, rank) != rank || reply.answered()) silence_ = Deadline{longest_silence};
    if (reply.is_absent() || attempt == declined) return Participation::out;
    if (attempt >= attempt_) return Participation::shrinking;
    return deadline_.passed() && (reply.answered() || silence_.passed()) ? Participation::out
                                                                         : Participation::undecided;
  }

  /// A leader that is shrinking has a deadline of its own, and one that stops answering is out.
  void follow(int leader) {
    for (Backoff backoff; decision().empty() && status_of(leader) != Participation::out;) backoff.pause();
  }

  void lead() {
    std::string message{bytes_of(attempt_.load())};
    put(message, make_unique_id());
    for (int rank = info_.rank; rank < info_.size; ++rank) {
      Participation status = status_of(rank);
      for (Backoff backoff; status == Participation::undecided && decision().empty();
           status = status_of(rank))
        backoff.pause();
      if (status == Participation::shrinking) put(message, rank);
    }
    if (!decision().empty()) return;  // this rank came late, and another has led
    control_.call_others(Topic::survivors, message);
    const std::lock_guard lock{mutex_};
    decisions_.emplace(attempt_, message.substr(sizeof(std::uint64_t)));
  }

  const CommInfo& info_;
  const CommControlPlane& control_;
  std::atomic<std::uint64_t> attempt_{0};
  std::atomic<bool> has_declined_{false};
  std::mutex mutex_;
  std::map<std::uint64_t, std::string> decisions_;  // by attempt
  Deadline deadline_{Milliseconds{0}};
  int asked_ = -1;
  bool was_silent_ = false;
  Deadline silence_{longest_silence};
};

}  // namespace tutti::detail::nccl
