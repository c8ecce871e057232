#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/comm/trace.hpp>
#include <tutti/comm/trace_file.hpp>
#include <tutti/core/signature.hpp>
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
  const std::string path{env_string("TUTTI_TRACE").value_or("")};
  std::shared_ptr<TraceFile> file = path.empty() ? nullptr : TraceFile::open(path, info.id);
  return file ? std::make_unique<Trace>(std::move(file), info) : nullptr;
}

[[gnu::cold]] TUTTI_INLINE Trace::Trace(std::shared_ptr<TraceFile> file, const CommInfo& info)
    : file_{std::move(file)} {
  const int world_rank = info.world_ranks[to_size(info.rank)];
  track_ = text({"\"pid\":", world_rank + 1, ",\"tid\":", mix(info.id, to_size(world_rank)) % 1'000'000'000});
  append(events_, {",\n", R"({"ph":"M","name":"process_name",)", track_, R"(,"args":{"name":"rank )",
                   world_rank, "\"}}", ",\n", R"({"ph":"M","name":"thread_name",)", track_,
                   R"(,"args":{"name":)", utf8_json_string(info.name), "}}"});
  write(false);
}

TUTTI_INLINE Trace::~Trace() { flush(); }

[[gnu::cold]] TUTTI_INLINE void Trace::flush() {
  const std::lock_guard lock{mutex_};
  if (!events_.empty()) write(true);
}

[[gnu::cold]] TUTTI_INLINE void Trace::add(const Span& span) {
  const Op& op = span.first_;
  add_slice(span.calls_ == 1 ? name_of(op.kind) : "group", span.start_,
            {R"("call":")", describe(Signature{op, span.ranks_}), R"(","calls":)", span.calls_,
             ",\"site\":", utf8_json_string(text({file_of(op.site), ":", op.site.line()}))});
}

[[gnu::cold]] TUTTI_INLINE void Trace::add_slice(const char* name, std::int64_t start, TextParts arguments) {
  const std::int64_t duration = std::max<std::int64_t>(now() - start, 0);
  const std::lock_guard lock{mutex_};
  append(events_, {",\n", R"({"ph":"X","name":")", name, "\",", track_, ",\"ts\":", as_microseconds(start),
                   ",\"dur\":", as_microseconds(duration), R"(,"args":{)", text(arguments), "}}"});
  if (events_.size() > write_at_bytes_ || Clock::now() >= next_write_ || std::uncaught_exceptions() != 0)
    write(false);
}

[[gnu::cold]] TUTTI_INLINE void Trace::write(bool last) {
  constexpr std::size_t batch_bytes = 65'536;
  constexpr std::size_t most_bytes = std::size_t{64} << 20;
  if (file_->append(events_, !last && events_.size() < most_bytes)) events_.clear();
  write_at_bytes_ = 2 * events_.size() + batch_bytes;
  next_write_ = Clock::now() + std::chrono::seconds{1};
}

}  // namespace tutti::detail
