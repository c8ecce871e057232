#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/comm/communicator.hpp>
#include <tutti/core/hash.hpp>

// All-gathers of metadata in host memory, with which ranks compare their meshes and parameters.
namespace tutti::detail {

/// The public function that is running, and where it was called.
struct UserCall {
  Origin origin;
  Site site;

  [[nodiscard]] const char* name() const { return origin.name; }
};

template <Backend B, Transferable T>
std::vector<T> gather_lists(const Communicator<B>& comm, std::span<const T> own, const UserCall& call) {
  return gather_lists(state_at(comm, call.site), own, call.origin, call.site);
}

/// Every rank's number.
template <Backend B>
std::vector<std::uint64_t> gather_numbers(const Communicator<B>& comm, std::uint64_t own,
                                          const UserCall& call) {
  return gather_values(state_at(comm, call.site), own, call.origin, call.site);
}

/// Every rank's text, of any length.
template <Backend B>
std::vector<std::string> gather_texts(const Communicator<B>& comm, std::string own, const UserCall& call) {
  const std::vector<std::uint64_t> lengths = gather_numbers(comm, own.size(), call);
  own.resize(*std::max_element(lengths.begin(), lengths.end()));
  std::vector<std::string> texts(lengths.size());
  if (own.empty()) return texts;
  const std::vector<char> all = gather_lists(comm, std::span<const char>{own}, call);
  for (std::size_t rank = 0; rank < texts.size(); ++rank)
    texts[rank].assign(all.data() + rank * own.size(), lengths[rank]);
  return texts;
}

/// Collective. The text of the first rank that gives one; empty if none does.
template <Backend B>
std::string first_text(const Communicator<B>& comm, const std::string& own, const UserCall& call) {
  const std::vector<std::uint64_t> lengths = gather_numbers(comm, own.size(), call);
  std::size_t first = 0;
  while (first < lengths.size() && lengths[first] == 0) ++first;
  if (first == lengths.size()) return {};
  return std::move(gather_texts(comm, first == to_size(comm.rank()) ? own : "", call)[first]);
}

/// Collective. Empty if all ranks give one `digest`; otherwise a message, the same on all, with the first of
/// their lines that differs. `lines` makes the text that the digest stands for, and only then is called.
template <Backend B, std::invocable Lines>
std::string disagreement_about(const char* subject, const Communicator<B>& comm, std::uint64_t digest,
                               Lines lines, const UserCall& call) {
  const std::vector<std::uint64_t> digests = gather_numbers(comm, digest, call);
  std::size_t other = 0;
  while (other < digests.size() && digests[other] == digests[0]) ++other;
  if (other == digests.size()) return {};

  const bool is_reported = comm.rank() == 0 || to_size(comm.rank()) == other;
  const std::vector<std::string> texts = gather_texts(comm, is_reported ? lines() : std::string{}, call);
  const std::string_view first = texts[0];
  const std::string_view second = texts[other];
  std::size_t start = 0;
  for (std::size_t at = 0; at < first.size() && at < second.size() && first[at] == second[at]; ++at) {
    if (first[at] == '\n') start = at + 1;
  }
  const auto line_of = [start](std::string_view all) -> std::string_view {
    return start == all.size() ? "nothing more" : all.substr(start, all.find('\n', start) - start);
  };
  const std::string details =
      text({"\n  rank 0: ", line_of(first), "\n  rank ", other, ": ", line_of(second)});
  return failures::disagreement(state_at(comm, call.site).info(), subject, details).message;
}

/// Collective. Unless all ranks give the same lines, fails with the first line that differs.
template <Backend B>
void expect_same_lines(const Communicator<B>& comm, const std::string& lines, const char* subject,
                       const UserCall& call) {
  const std::string error = disagreement_about(subject, comm, digest_of(lines), [&] { return lines; }, call);
  if (!error.empty()) state_at(comm, call.site).fail_for_mismatch(call.name(), call.site, {error});
}

}  // namespace tutti::detail
