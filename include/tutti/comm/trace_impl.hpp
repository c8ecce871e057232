#pragma once

#include <algorithm>
#include <cstdio>
#include <exception>
#include <string>
#include <string_view>
#include <utility>

#include <fcntl.h>
#include <sys/file.h>

#include <tutti/comm/trace.hpp>
#include <tutti/core/signature.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/descriptor.hpp>
#include <tutti/os/environment.hpp>

namespace tutti::detail {

/// The length of the well-formed UTF-8 character that `bytes` start with, or 0.
inline std::size_t utf8_length(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  const std::size_t length = lead < 0x80   ? 1
                             : lead < 0xC2 ? 0
                             : lead < 0xE0 ? 2
                             : lead < 0xF0 ? 3
                             : lead < 0xF5 ? 4
                                           : 0;
  if (length > bytes.size()) return 0;
  for (std::size_t i = 1; i < length; ++i) {
    const int least = i == 1 && lead == 0xE0 ? 0xA0 : i == 1 && lead == 0xF0 ? 0x90 : 0x80;
    const int most = i == 1 && lead == 0xED ? 0x9F : i == 1 && lead == 0xF4 ? 0x8F : 0xBF;
    const auto next = static_cast<unsigned char>(bytes[i]);
    if (next < least || next > most) return 0;
  }
  return length;
}

/// JSON must be UTF-8, so any other byte becomes the replacement character.
[[gnu::cold]] inline std::string utf8_json_string(std::string_view bytes) {
  std::string characters;
  while (!bytes.empty()) {
    const std::size_t length = utf8_length(bytes);
    characters += length == 0 ? "\xEF\xBF\xBD" : bytes.substr(0, length);
    bytes.remove_prefix(length == 0 ? 1 : length);
  }
  return in_quotes(characters);
}

inline std::string as_microseconds(std::int64_t nanoseconds) {
  return text({nanoseconds / 1000, ".", nanoseconds / 100 % 10, nanoseconds / 10 % 10, nanoseconds % 10});
}

[[gnu::cold]] TUTTI_INLINE std::unique_ptr<Trace> Trace::open(const CommInfo& info) {
  const std::string_view path = env_string("TUTTI_TRACE").value_or("");
  return path.empty() ? nullptr : std::make_unique<Trace>(path, info);
}

[[gnu::cold]] TUTTI_INLINE Trace::Trace(std::string_view path, const CommInfo& info) : path_{path} {
  // The first communicator's id identifies the run. A file with another header is an earlier run's.
  static const std::uint64_t run = info.id;
  header_ = text({R"([{"ph":"M","name":"tutti_run","pid":0,"args":{"id":")", run, "\"}}"});
  const int world_rank = info.world_ranks[to_size(info.rank)];
  track_ = text({"\"pid\":", world_rank + 1, ",\"tid\":", mix(info.id, to_size(world_rank)) % 1'000'000'000});
  append(events_, {",\n", R"({"ph":"M","name":"process_name",)", track_, R"(,"args":{"name":"rank )",
                   world_rank, "\"}}", ",\n", R"({"ph":"M","name":"thread_name",)", track_,
                   R"(,"args":{"name":)", utf8_json_string(info.name), "}}"});
  if (!write()) raise_errno({"write to TUTTI_TRACE ", in_quotes(path_)});
}

TUTTI_INLINE Trace::~Trace() { flush(); }

[[gnu::cold]] TUTTI_INLINE void Trace::flush() {
  const std::lock_guard lock{mutex_};
  if (events_.empty() || write()) return;
  if (!std::exchange(warned_, true)) std::perror("tutti: TUTTI_TRACE is incomplete");
}

[[gnu::cold]] TUTTI_INLINE void Trace::add(const Span& span) {
  const std::int64_t end = now();
  const Op& op = span.first_;
  std::unique_lock lock{mutex_};
  append(events_, {",\n", R"({"ph":"X","name":")", span.calls_ == 1 ? name_of(op.kind) : "group", "\",",
                   track_, ",\"ts\":", as_microseconds(span.start_),
                   ",\"dur\":", as_microseconds(std::max<std::int64_t>(end - span.start_, 0)),
                   R"(,"args":{"call":")", describe(Signature{op, span.ranks_}), R"(","calls":)", span.calls_,
                   ",\"site\":", utf8_json_string(text({file_of(op.site), ":", op.site.line()})), "}}"});
  const bool due = events_.size() > 65'536 || next_write_.passed() || std::uncaught_exceptions() != 0;
  lock.unlock();
  if (due) flush();
}

[[gnu::cold]] TUTTI_INLINE bool Trace::write() {
  constexpr std::string_view closing = "\n]\n";
  const std::string events = std::exchange(events_, {});
  next_write_ = Deadline{std::chrono::seconds{1}};
  const Descriptor file{::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)};
  // A rank that is stopped while it holds the lock must not hold up the others.
  for (Backoff backoff; file && ::flock(file.get(), LOCK_EX | LOCK_NB) != 0; backoff.pause()) {
    if (errno != EWOULDBLOCK || next_write_.passed()) return false;
  }
  std::string found(header_.size(), '\0');
  if (!file || ::read(file.get(), found.data(), found.size()) < 0) return false;
  const bool begun = found == header_;
  if (!begun && ::ftruncate(file.get(), 0) != 0) return false;
  ::lseek(file.get(), begun ? -static_cast<off_t>(closing.size()) : 0, SEEK_END);
  return file.write(text({begun ? "" : header_, events, closing}));
}

}  // namespace tutti::detail
