#pragma once

#include <algorithm>
#include <climits>
#include <cstddef>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include <fcntl.h>

#include "pipe.hpp"

namespace tutti_run {

/// Copies the ranks' output to this process's own, in whole lines. It never blocks, so a reader that has
/// stalled holds up the ranks but not the launcher.
class OutputRelay {
 public:
  static constexpr std::size_t longest_line = std::size_t{1} << 20;

  explicit OutputRelay(bool labels) : labels_{labels} {}

  /// What `rank` writes to the result comes out of `target`: standard output or standard error.
  Descriptor connect(int rank, int target) {
    Pipe pipe = Pipe::open_like(target);
    ::fcntl(pipe.reader.get(), F_SETFL, O_NONBLOCK);
    sources_.push_back({std::move(pipe.reader), rank, target, ::isatty(target) == 1});
    return std::move(pipe.writer);
  }

  /// A line of the launcher's own.
  void print(TextParts words) {
    if (unfinished_ != nullptr) enqueue(std::exchange(unfinished_, nullptr)->target, "\n");
    enqueue(STDERR_FILENO, text({"tutti-run: ", text(words), "\n"}));
  }

  /// Reads and writes what is ready, waiting at most until `deadline` or until `wakeup` is readable.
  void poll(const Descriptor& wakeup, Deadline deadline) {
    std::vector<pollfd> watched{{wakeup.get(), POLLIN, 0}, {idle() ? -1 : queue_.front().target, POLLOUT, 0}};
    for (const Source& source : sources_) {
      watched.push_back({queued_bytes_ < longest_line ? source.pipe.get() : -1, POLLIN, 0});
      if (source.has_prompt()) deadline = deadline.or_after(prompt_delay);
    }
    ::poll(watched.data(), watched.size(), deadline.milliseconds_left());
    const pollfd* next = watched.data() + 2;
    for (Source& source : sources_) {
      if ((next++)->revents != 0) read(source);
      if (source.has_prompt() && source.prompt_due.passed()) forward(source, source.partial_line.size());
    }
    write_some();
  }

  /// Reads what a rank that has ended left in its pipes.
  void drain(int rank) {
    for (Source& source : sources_) {
      if (source.rank == rank) drain(source);
    }
  }

  /// Reads the rest, once nobody is left to write.
  void close() {
    for (Source& source : sources_) {
      drain(source);
      close(source);
    }
  }

  /// Whether the rank has printed a PeerError: its failure then follows from another's.
  [[nodiscard]] bool lost_a_peer(int rank) const {
    return std::ranges::any_of(
        sources_, [rank](const Source& source) { return source.rank == rank && source.lost_a_peer; });
  }

  [[nodiscard]] bool idle() const { return queue_.empty(); }
  /// Whether output was lost, other than to a reader that left.
  [[nodiscard]] bool failed() const { return failed_; }

 private:
  static constexpr Milliseconds prompt_delay{100};

  struct Source {
    Descriptor pipe;
    int rank;
    int target;
    bool on_terminal;
    std::string partial_line{};
    Deadline prompt_due{prompt_delay};
    bool lost_a_peer = false;

    /// A person should see a question or a progress bar without waiting for the end of its line.
    [[nodiscard]] bool has_prompt() const { return on_terminal && !partial_line.empty(); }
  };

  struct Chunk {
    int target;
    std::string bytes;
  };

  std::size_t read(Source& source) {
    char bytes[65'536];
    const ssize_t count = source.pipe ? ::read(source.pipe.get(), bytes, sizeof bytes) : 0;
    if (count <= 0) {
      if (count == 0 || errno != EAGAIN) close(source);
      return 0;
    }
    if (source.partial_line.empty()) source.prompt_due = Deadline{prompt_delay};
    source.partial_line.append(bytes, static_cast<std::size_t>(count));
    forward(source, source.partial_line.rfind('\n') + 1);
    if (source.partial_line.size() > longest_line) forward(source, source.partial_line.size());
    return static_cast<std::size_t>(count);
  }

  void drain(Source& source) {
    // Bounded, as a child of the rank may still be writing.
    for (std::size_t total = 0, count = 1; count != 0 && total < longest_line; total += count)
      count = read(source);
  }

  void close(Source& source) {
    forward(source, source.partial_line.size());
    if (unfinished_ == &source) enqueue(std::exchange(unfinished_, nullptr)->target, "\n");
    source.pipe = {};
  }

  void forward(Source& source, std::size_t count) {
    std::string_view rest{source.partial_line.data(), count};
    if (rest.find("tutti::PeerError") != std::string_view::npos) source.lost_a_peer = true;
    const std::string label = text({"[", source.rank, "] "});
    while (!rest.empty()) {
      const std::string_view line = rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1);
      rest.remove_prefix(line.size());
      if (unfinished_ != nullptr && unfinished_ != &source) enqueue(unfinished_->target, "\n");
      enqueue(source.target, labels_ && unfinished_ != &source ? text({label, line}) : line);
      unfinished_ = labels_ && !line.ends_with('\n') ? &source : nullptr;
    }
    source.partial_line.erase(0, count);
  }

  /// A pipe that polls as writable takes PIPE_BUF bytes without blocking, so no chunk is longer.
  void enqueue(int target, std::string_view bytes) {
    queued_bytes_ += bytes.size();
    while (!bytes.empty()) {
      const std::string_view part = bytes.substr(0, PIPE_BUF);
      if (idle() || queue_.back().target != target || queue_.back().bytes.size() + part.size() > PIPE_BUF)
        queue_.push_back({target, {}});
      queue_.back().bytes += part;
      bytes.remove_prefix(part.size());
    }
  }

  void write_some() {
    while (!idle()) {
      Chunk& chunk = queue_.front();
      if (pollfd target{chunk.target, POLLOUT, 0}; ::poll(&target, 1, 0) <= 0) return;
      const ssize_t written = ::write(chunk.target, chunk.bytes.data(), chunk.bytes.size());
      if (written < 0 && (errno == EAGAIN || errno == EINTR)) return;
      if (written < 0) close_target(chunk.target, errno);
      const std::size_t gone = written < 0 ? chunk.bytes.size() : static_cast<std::size_t>(written);
      queued_bytes_ -= gone;
      if (chunk.bytes.erase(0, gone).empty()) queue_.pop_front();
    }
  }

  /// The ranks then get a broken pipe, as they would without a launcher.
  void close_target(int target, int error) {
    for (Source& source : sources_) {
      if (source.target == target) source.pipe = {};
    }
    if (error != EPIPE && !std::exchange(failed_, true))
      print({"cannot write the ranks' output: ", std::strerror(error)});
  }

  bool labels_;
  bool failed_ = false;
  std::deque<Source> sources_;
  const Source* unfinished_ = nullptr;  // whose last line was written without its newline
  std::deque<Chunk> queue_;
  std::size_t queued_bytes_ = 0;
};

}  // namespace tutti_run
