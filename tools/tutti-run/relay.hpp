#pragma once

#include <climits>
#include <cstddef>
#include <cstdlib>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <tutti/os/descriptor.hpp>

namespace tutti::detail {

struct Pipe {
  Descriptor reader;
  Descriptor writer;

  static Pipe open() {
    int ends[2];
    if (::pipe2(ends, O_CLOEXEC) != 0) raise_errno({"create a pipe"});
    return {Descriptor{ends[0]}, Descriptor{ends[1]}};
  }

  /// A pseudo-terminal if `outlet` is a terminal, so that the writer's stdio does not hold lines back.
  static Pipe open_like(int outlet) {
    termios modes{};
    if (::tcgetattr(outlet, &modes) != 0) return open();
    constexpr int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    Descriptor reader{::posix_openpt(flags)};
    if (!reader || ::unlockpt(reader.get()) != 0) return open();
    Descriptor writer{::open(::ptsname(reader.get()), flags)};
    ::cfmakeraw(&modes);
    if (!writer || ::tcsetattr(writer.get(), TCSANOW, &modes) != 0) return open();
    if (winsize size{}; ::ioctl(outlet, TIOCGWINSZ, &size) == 0) ::ioctl(writer.get(), TIOCSWINSZ, &size);
    return {std::move(reader), std::move(writer)};
  }
};

/// Copies the ranks' output to this process's own, in whole lines. It never blocks, so a reader that has
/// stalled holds up the ranks but not the launcher.
class Relay {
 public:
  static constexpr std::size_t longest_line = std::size_t{1} << 20;

  explicit Relay(bool labels) : labels_{labels} {}

  /// What `rank` writes to the result comes out of `outlet`: standard output or standard error.
  Descriptor connect(int rank, int outlet) {
    Pipe pipe = Pipe::open_like(outlet);
    ::fcntl(pipe.reader.get(), F_SETFL, O_NONBLOCK);
    sources_.push_back({std::move(pipe.reader), rank, outlet, ::isatty(outlet) == 1});
    return std::move(pipe.writer);
  }

  /// A line of the launcher's own.
  void say(TextParts words) {
    if (unfinished_ != nullptr) enqueue(std::exchange(unfinished_, nullptr)->outlet, "\n");
    enqueue(STDERR_FILENO, text({"tutti-run: ", text(words), "\n"}));
  }

  /// Moves some output along, waiting at most until `deadline` or until `bell` is readable.
  void pump(const Descriptor& bell, Deadline deadline) {
    std::vector<pollfd> watched{{bell.get(), POLLIN, 0}, {idle() ? -1 : queue_.front().outlet, POLLOUT, 0}};
    for (const Source& source : sources_) {
      watched.push_back({queued_bytes_ < longest_line ? source.pipe.get() : -1, POLLIN, 0});
      if (source.has_prompt()) deadline = deadline.or_after(prompt_patience);
    }
    ::poll(watched.data(), watched.size(), deadline.milliseconds_left());
    const pollfd* next = watched.data() + 2;
    for (Source& source : sources_) {
      if ((next++)->revents != 0) read(source);
      if (source.has_prompt() && source.prompt_due.passed()) pass_on(source, source.held.size());
    }
    write_some();
  }

  /// Takes in what a rank that has ended left in its pipes.
  void drain(int rank) {
    for (Source& source : sources_) {
      if (source.rank == rank) drain(source);
    }
  }

  /// Takes in the rest, once nobody is left to write.
  void close() {
    for (Source& source : sources_) {
      drain(source);
      close(source);
    }
  }

  /// Whether the rank has printed a PeerError: its failure is then the echo of another's.
  [[nodiscard]] bool lost_a_peer(int rank) const {
    return std::ranges::any_of(
        sources_, [rank](const Source& source) { return source.rank == rank && source.lost_a_peer; });
  }

  [[nodiscard]] bool idle() const { return queue_.empty(); }
  /// Whether output was lost, other than to a reader that left.
  [[nodiscard]] bool failed() const { return failed_; }

 private:
  static constexpr Milliseconds prompt_patience{100};

  struct Source {
    Descriptor pipe;
    int rank;
    int outlet;
    bool on_terminal;
    std::string held{};  // the start of a line
    Deadline prompt_due{prompt_patience};
    bool lost_a_peer = false;

    /// A person should see a question or a progress bar without waiting for the end of its line.
    [[nodiscard]] bool has_prompt() const { return on_terminal && !held.empty(); }
  };

  struct Chunk {
    int outlet;
    std::string bytes;
  };

  std::size_t read(Source& source) {
    char bytes[65'536];
    const ssize_t count = source.pipe ? ::read(source.pipe.get(), bytes, sizeof bytes) : 0;
    if (count <= 0) {
      if (count == 0 || errno != EAGAIN) close(source);
      return 0;
    }
    if (source.held.empty()) source.prompt_due = Deadline{prompt_patience};
    source.held.append(bytes, static_cast<std::size_t>(count));
    pass_on(source, source.held.rfind('\n') + 1);
    if (source.held.size() > longest_line) pass_on(source, source.held.size());
    return static_cast<std::size_t>(count);
  }

  void drain(Source& source) {
    // Bounded, as a child of the rank may still be writing.
    for (std::size_t total = 0, count = 1; count != 0 && total < longest_line; total += count)
      count = read(source);
  }

  void close(Source& source) {
    pass_on(source, source.held.size());
    if (unfinished_ == &source) enqueue(std::exchange(unfinished_, nullptr)->outlet, "\n");
    source.pipe = {};
  }

  void pass_on(Source& source, std::size_t count) {
    std::string_view rest{source.held.data(), count};
    if (rest.find("tutti::PeerError") != std::string_view::npos) source.lost_a_peer = true;
    const std::string label = text({"[", source.rank, "] "});
    while (!rest.empty()) {
      const std::string_view line = rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1);
      rest.remove_prefix(line.size());
      if (unfinished_ != nullptr && unfinished_ != &source) enqueue(unfinished_->outlet, "\n");
      enqueue(source.outlet, labels_ && unfinished_ != &source ? text({label, line}) : line);
      unfinished_ = labels_ && !line.ends_with('\n') ? &source : nullptr;
    }
    source.held.erase(0, count);
  }

  /// A pipe that polls as writable takes PIPE_BUF bytes without blocking, so no chunk is longer.
  void enqueue(int outlet, std::string_view bytes) {
    queued_bytes_ += bytes.size();
    while (!bytes.empty()) {
      const std::string_view part = bytes.substr(0, PIPE_BUF);
      if (idle() || queue_.back().outlet != outlet || queue_.back().bytes.size() + part.size() > PIPE_BUF)
        queue_.push_back({outlet, {}});
      queue_.back().bytes += part;
      bytes.remove_prefix(part.size());
    }
  }

  void write_some() {
    while (!idle()) {
      Chunk& chunk = queue_.front();
      if (pollfd outlet{chunk.outlet, POLLOUT, 0}; ::poll(&outlet, 1, 0) <= 0) return;
      const ssize_t written = ::write(chunk.outlet, chunk.bytes.data(), chunk.bytes.size());
      if (written < 0 && (errno == EAGAIN || errno == EINTR)) return;
      if (written < 0) give_up_on(chunk.outlet, errno);
      const std::size_t gone = written < 0 ? chunk.bytes.size() : static_cast<std::size_t>(written);
      queued_bytes_ -= gone;
      if (chunk.bytes.erase(0, gone).empty()) queue_.pop_front();
    }
  }

  /// The ranks then meet a broken pipe, as they would without a launcher.
  void give_up_on(int outlet, int error) {
    for (Source& source : sources_) {
      if (source.outlet == outlet) source.pipe = {};
    }
    if (error != EPIPE && !std::exchange(failed_, true))
      say({"cannot write the ranks' output: ", std::strerror(error)});
  }

  bool labels_;
  bool failed_ = false;
  std::deque<Source> sources_;
  const Source* unfinished_ = nullptr;  // whose line is out without its end
  std::deque<Chunk> queue_;
  std::size_t queued_bytes_ = 0;
};

}  // namespace tutti::detail
