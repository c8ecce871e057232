#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include <tutti/core/comm_info.hpp>
#include <tutti/core/config.hpp>
#include <tutti/core/op.hpp>

namespace tutti::detail {

class TraceFile;

/// One rank's calls on one communicator, as a track of the timeline that `TUTTI_TRACE` names.
/// All ranks append to one file of Chrome's trace events, which is valid JSON after every write.
class Trace {
 public:
  /// Null unless a trace is asked for.
  TUTTI_INLINE static std::unique_ptr<Trace> open(const CommInfo& info);

  TUTTI_INLINE Trace(std::shared_ptr<TraceFile> file, const CommInfo& info);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  TUTTI_INLINE ~Trace();

  TUTTI_INLINE void flush();

  /// The wall clock in nanoseconds, which is what machines have in common.
  static std::int64_t now() {
    return std::chrono::nanoseconds{std::chrono::system_clock::now().time_since_epoch()}.count();
  }

  /// Adds a slice that ends now. `name` needs no escaping, and `arguments` are the members of a JSON object.
  TUTTI_INLINE void add_slice(const char* name, std::int64_t start, TextParts arguments);

  /// Times the calls of one launch, from its construction to its destruction.
  class Span {
   public:
    Span(Trace* trace, const Op& first, int ranks, std::size_t calls = 1)
        : trace_{trace}, first_{first}, ranks_{ranks}, calls_{calls}, start_{trace != nullptr ? now() : 0} {}
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span() {
      if (trace_ != nullptr) [[unlikely]]
        trace_->add(*this);
    }

   private:
    friend Trace;
    Trace* trace_;
    const Op& first_;
    int ranks_;
    std::size_t calls_;
    std::int64_t start_;
  };

 private:
  TUTTI_INLINE void add(const Span& span);
  /// Appends the buffered events to the file. They may stay buffered if this is not the `last` time.
  TUTTI_INLINE void write(bool last);

  std::mutex mutex_;
  std::shared_ptr<TraceFile> file_;
  std::string track_;
  std::string events_;
  std::size_t write_at_bytes_ = 0;  // of events, or at `next_write_` if that is sooner
  Clock::time_point next_write_{};
};

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/comm/trace_impl.hpp>
#endif
