#pragma once

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <tutti/bootstrap/launcher_choice.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/descriptor.hpp>

// The file that TUTTI_TRACE names is a JSON array: a header, the events of all ranks, and the closing
// bracket. A process appends events in place of the bracket, under the write lock. It also holds the presence
// lock, a shared one, from its first write to its end.
//
// A process's first write replaces the file, unless that is of the same run: another process holds the
// presence lock, or the header names this launch or this process's first communicator. A file that holds
// anything but a trace is refused, since it may be a log that a launcher writes.
namespace tutti::detail {

inline bool is_same_file(const struct stat& left, const struct stat& right) {
  return left.st_dev == right.st_dev && left.st_ino == right.st_ino;
}

inline bool is_null_device(const struct stat& file) {
  struct stat null{};
  return S_ISCHR(file.st_mode) && ::stat("/dev/null", &null) == 0 && file.st_rdev == null.st_rdev;
}

/// Why a trace must not go to this file; null if it may.
[[gnu::cold]] inline const char* reason_against_trace(const struct stat& file) {
  if (!S_ISREG(file.st_mode)) return is_null_device(file) ? nullptr : "it is not a regular file";
  for (const int output : {STDOUT_FILENO, STDERR_FILENO}) {
    if (struct stat log{}; ::fstat(output, &log) == 0 && is_same_file(file, log))
      return "the program's output goes there, and would be lost";
  }
  return nullptr;
}

/// One process's end of the file. All its threads may use it.
class TraceFile {
 public:
  /// Null for /dev/null, and where the disk has no room for a file.
  [[gnu::cold]] static std::shared_ptr<TraceFile> open(const std::string& path, std::uint64_t communicator) {
    const std::lock_guard lock{process().mutex};
    std::shared_ptr<TraceFile>& latest = process().latest;
    if (struct stat named{}, held{}; ::stat(path.c_str(), &named) == 0) {
      if (latest && ::fstat(latest->file_.get(), &held) == 0 && is_same_file(named, held)) return latest;
      if (const char* reason = reason_against_trace(named))
        raise(ErrorKind::argument, {"cannot write to TUTTI_TRACE ", in_quotes(path), ": ", reason});
      if (is_null_device(named)) return nullptr;
    }
    Descriptor file{::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)};
    if (!file && (errno == ENOSPC || errno == EDQUOT)) {
      warn(errno);
      return nullptr;
    }
    if (struct flock any = lock_of(write_lock, F_WRLCK); !file || ::fcntl(file.get(), F_GETLK, &any) != 0)
      raise_errno({"write to TUTTI_TRACE ", in_quotes(path)});
    if (const char* reason = reason_against_replacing(file))
      raise(ErrorKind::argument, {"cannot write to TUTTI_TRACE ", in_quotes(path), ": ", reason});
    return latest = std::make_shared<TraceFile>(std::move(file), communicator);
  }

  /// Null if the file is empty or a trace. What another process is writing may show in part.
  [[gnu::cold]] static const char* reason_against_replacing(const Descriptor& file) {
    const std::string_view signature = opening.substr(0, opening.find(R"("complete")"));
    if (signature.starts_with(read_start(file).substr(0, signature.size())) || is_another_present(file))
      return nullptr;
    return "it holds something other than a trace, which would be lost";
  }

  TraceFile(Descriptor file, std::uint64_t communicator)
      : file_{std::move(file)}, communicator_field_{text({R"("id":")", communicator, "\""})} {
    const std::string launch = launch_id();
    launch_field_ =
        text({R"("launch":")", launch.empty() ? communicator : std::hash<std::string>{}(launch), "\""});
  }

  /// `events` each begin with a comma. If they cannot be written, they are dropped with the job's one
  /// warning. False if another process keeps the write lock and the caller `can_retry`.
  [[gnu::cold]] bool append(std::string_view events, bool can_retry) {
    const std::lock_guard lock{process().mutex};
    // A rank that is stopped while it holds the lock must not hold up the others.
    const Deadline deadline{std::chrono::seconds{1}};
    for (Backoff backoff; !set_lock(write_lock, F_WRLCK); backoff.pause()) {
      const int error = errno;
      const bool is_held = error == EAGAIN || error == EACCES;
      if (is_held && !deadline.passed()) continue;
      if (is_held && can_retry) return false;
      warn(error);
      return true;
    }
    if (!join_run() || !extend(events)) {
      const int error = errno;
      if (mark_incomplete()) warn(error);
    }
    set_lock(write_lock, F_UNLCK);
    return true;
  }

 private:
  // The bytes that stand for the two locks.
  static constexpr off_t write_lock = 0;
  static constexpr off_t presence_lock = 1;
  /// The header goes on with 1, or with 0 once events have been dropped.
  static constexpr std::string_view opening = R"([{"ph":"M","name":"tutti_run","pid":0,"args":{"complete":)";
  static constexpr std::string_view closing = "\n]\n";

  struct ProcessState {
    std::mutex mutex;                   ///< file locks do not keep a process's threads apart
    std::shared_ptr<TraceFile> latest;  ///< keeps the presence lock while there is no communicator
    bool has_warned = false;
  };

  /// One for all shared libraries. It is never destroyed, since static objects may own communicators.
  [[gnu::visibility("default")]] static ProcessState& process() {
    static ProcessState& state = *new ProcessState;
    [[maybe_unused]] static const int registered =
        ::pthread_atfork([] { state.mutex.lock(); }, [] { state.mutex.unlock(); },
                         [] {
                           state.latest.reset();  // a child has none of its parent's locks
                           state.mutex.unlock();
                         });
    return state;
  }

  static void warn(int error) {
    if (std::exchange(process().has_warned, true)) return;
    std::fprintf(stderr, "tutti: TUTTI_TRACE is incomplete: %s\n", std::strerror(error));
  }

  static struct flock lock_of(off_t byte, short type) {
    struct flock lock{};
    lock.l_type = type;
    lock.l_start = byte;
    lock.l_len = 1;
    return lock;
  }

  bool set_lock(off_t byte, short type) const {
    struct flock lock = lock_of(byte, type);
    return ::fcntl(file_.get(), F_SETLK, &lock) == 0;
  }

  /// The file's first bytes, which take in the header.
  static std::string read_start(const Descriptor& file) {
    std::string start(256, '\0');
    const ssize_t bytes = ::pread(file.get(), start.data(), start.size(), 0);
    start.resize(bytes < 0 ? 0 : static_cast<std::size_t>(bytes));
    return start;
  }

  static bool is_another_present(const Descriptor& file) {
    struct flock other = lock_of(presence_lock, F_WRLCK);
    return ::fcntl(file.get(), F_GETLK, &other) == 0 && other.l_type != F_UNLCK;
  }

  /// This and the next two return false on an error, with `errno` set.
  [[nodiscard]] bool write_at(off_t offset, std::string_view bytes) const {
    // A write past the limit would end the process with SIGXFSZ.
    if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
                        static_cast<rlim_t>(offset) + bytes.size() > limit.rlim_cur) {
      errno = EFBIG;
      return false;
    }
    return ::lseek(file_.get(), offset, SEEK_SET) >= 0 && file_.write(bytes);
  }

  /// Replaces the file's contents, unless they are this run's.
  [[gnu::cold]] bool join_run() {
    const std::string start = read_start(file_);
    const bool is_this_run = has_joined_ || start.find(launch_field_) != std::string::npos ||
                             start.find(communicator_field_) != std::string::npos ||
                             is_another_present(file_);
    set_lock(presence_lock, F_RDLCK);
    has_joined_ = true;
    if (is_this_run && start.starts_with(opening)) return true;
    return ::ftruncate(file_.get(), 0) == 0 &&
           add_at_end(0, text({opening, "1,", launch_field_, ",", communicator_field_, "}}", closing}));
  }

  /// All of `bytes` or none.
  [[nodiscard]] bool add_at_end(off_t end, std::string_view bytes) const {
    if (write_at(end, bytes)) return true;
    const int error = errno;
    if (::ftruncate(file_.get(), end) == 0) errno = error;
    return false;
  }

  /// The old bracket is overwritten last, once the disk has taken all the rest.
  [[nodiscard, gnu::cold]] bool extend(std::string_view events) const {
    const std::string tail = text({events, closing});
    const std::string_view bytes = tail;
    const off_t end = ::lseek(file_.get(), 0, SEEK_END);
    return add_at_end(end, bytes.substr(closing.size())) &&
           write_at(end - static_cast<off_t>(closing.size()), bytes.substr(0, closing.size()));
  }

  /// False if another process has.
  [[nodiscard, gnu::cold]] bool mark_incomplete() const {
    const std::string start = read_start(file_);
    if (start.starts_with(text({opening, "0"}))) return false;
    if (start.starts_with(opening)) static_cast<void>(write_at(static_cast<off_t>(opening.size()), "0"));
    return true;
  }

  Descriptor file_;
  std::string communicator_field_;
  std::string launch_field_;
  bool has_joined_ = false;
};

}  // namespace tutti::detail
