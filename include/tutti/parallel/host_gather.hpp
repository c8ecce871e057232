#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/comm/communicator.hpp>

// All-gathers of metadata in host memory, with which ranks compare their meshes and parameters.
namespace tutti::detail {

/// The public function that is running, and where it was called.
struct UserCall {
  Origin origin;
  Site site;

  [[nodiscard]] const char* name() const { return origin.name; }
};

/// Hashes `bytes` into `seed`. Inputs that differ in one word always get different digests.
inline std::uint64_t digest_of(std::string_view bytes, std::uint64_t seed = 0) {
  for (std::size_t offset = 0; offset < bytes.size(); offset += sizeof seed) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + offset, std::min(sizeof word, bytes.size() - offset));
    seed = mix(seed, word);
  }
  return mix(seed, bytes.size());
}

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

/// Collective. Unless all ranks give the same lines, fails with the first line that differs.
template <Backend B>
void expect_same_lines(const Communicator<B>& comm, const std::string& lines, const char* subject,
                       const UserCall& call) {
  const std::vector<std::uint64_t> digests = gather_numbers(comm, digest_of(lines), call);
  std::size_t other = 0;
  while (other < digests.size() && digests[other] == digests[0]) ++other;
  if (other == digests.size()) return;

  const bool is_reported = comm.rank() == 0 || to_size(comm.rank()) == other;
  const std::vector<std::string> texts = gather_texts(comm, is_reported ? lines : std::string{}, call);
  const std::string_view first = texts[0];
  const std::string_view second = texts[other];
  std::size_t start = 0;
  for (std::size_t at = 0; at < first.size() && at < second.size() && first[at] == second[at]; ++at) {
    if (first[at] == '\n') start = at + 1;
  }
  const auto line_of = [start](std::string_view all) -> std::string_view {
    return start == all.size() ? "nothing more" : all.substr(start, all.find('\n', start) - start);
  };
  state_at(comm, call.site)
      .fail_for_disagreement(call.name(), call.site, subject, line_of(first), other, line_of(second));
}

}  // namespace tutti::detail
