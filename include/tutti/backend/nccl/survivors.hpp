#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/handle.hpp>
#include <tutti/backend/nccl/switchboard.hpp>

namespace tutti::detail::nccl {

/// The ranks that go on after a failure, and where they meet. The lowest rank that is still there decides,
/// and tells all, the dropped ranks too.
class Survivors {
 public:
  Survivors(const Team& team, const Mailbox& mailbox, std::size_t attempt)
      : team_{team}, mailbox_{mailbox}, attempt_{attempt}, deadline_{team.timeout} {
    mailbox.own().set(mailbox.key({"shrinking/", attempt}), "yes");
    for (int leader = 0; verdict().empty() && leader != team.rank; ++leader) follow(leader);
    if (verdict().empty()) lead();
    const std::string told = verdict();
    Reader in{told};
    id = in.take<ncclUniqueId>();
    while (in.fine() && !in.rest().empty()) ranks.push_back(in.take<int>());
  }

  ncclUniqueId id{};
  std::vector<int> ranks;

 private:
  /// One slow answer must not cost a rank its place, or have two ranks lead.
  static constexpr Milliseconds longest_silence{1000};

  enum class Standing { undecided, shrinking, out };

  [[nodiscard]] std::string verdict() const {
    return mailbox_.own().get(mailbox_.key({"survivors/", attempt_}));
  }

  Standing standing_of(int rank) {
    StoreClient& line = lines_.to(mailbox_, rank);
    const bool shrinking = line.has(mailbox_.key({"shrinking/", attempt_}));
    const bool out = line.has(mailbox_.key({"resigned"})) || !line.has(mailbox_.key({"report"}));
    if (std::exchange(asked_, rank) != rank || line.is_open()) silence_ = Deadline{longest_silence};
    if (line.is_open() ? out : is_gone(line)) return Standing::out;
    if (shrinking && line.is_open()) return Standing::shrinking;
    return deadline_.passed() && (line.is_open() || silence_.passed()) ? Standing::out : Standing::undecided;
  }

  /// A leader that is shrinking has a deadline of its own, and one that stops answering is out.
  void follow(int leader) {
    for (Naps naps; verdict().empty() && standing_of(leader) != Standing::out;) naps.take();
  }

  void lead() {
    std::string decided;
    put(decided, make_unique_id());
    for (int rank = team_.rank; rank < team_.size; ++rank) {
      Standing standing = standing_of(rank);
      for (Naps naps; standing == Standing::undecided && verdict().empty(); standing = standing_of(rank))
        naps.take();
      if (standing == Standing::shrinking) put(decided, rank);
      lines_ = {};
    }
    if (!verdict().empty()) return;  // this rank came late, and another has led
    for (int rank = 0; rank < team_.size; ++rank) mailbox_.deliver(rank, {"survivors/", attempt_}, decided);
  }

  const Team& team_;
  const Mailbox& mailbox_;
  std::size_t attempt_;
  Deadline deadline_;
  int asked_ = -1;
  Deadline silence_{longest_silence};
  Lines lines_;
};

}  // namespace tutti::detail::nccl
