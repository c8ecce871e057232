#pragma once

#include <atomic>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include <tutti/checkpoint/collective_steps.hpp>
#include <tutti/checkpoint/folder_draft.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/exit_hooks.hpp>
#include <tutti/os/host_memory.hpp>

namespace tutti::detail {

/// One rank's part of a save that a thread writes from a snapshot. The program goes on using its
/// communicators, so the threads use the file system instead: each leaves a *marker* beside the draft, which
/// says that it has written or has failed, and rank 0's commits once it has seen them all.
class BackgroundSave {
 public:
  /// Takes the snapshot.
  BackgroundSave(SetAccess set, FolderDraft folder) : set_{std::move(set)}, folder_{std::move(folder)} {
    std::size_t total = 0;
    for (const OutputFile& file : folder_.files) {
      for (const Region& region : file.data) total += region.bytes;
    }
    snapshot_ = allocate_on_host(total);
    for (std::byte* next = snapshot_.get(); OutputFile & file : folder_.files) {
      for (Region& region : file.data) {
        const Copy copy{next, region.data, region.bytes};
        set_.backend_copy ? set_.backend_copy(copy) : copy_on_host(copy);
        region.data = std::exchange(next, next + region.bytes);
      }
    }
    thread_ = std::thread{[this] { run(); }};
  }
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;
  ~BackgroundSave() { report(); }

  /// Collective. Lets the thread write once all ranks have their snapshots, so that it takes no CPU from
  /// those.
  void start() {
    or_cancel([&] { throw_first_failure(set_, subject, {}); });
    release_thread();
  }

  /// Collective.
  void wait(const Site& site) {
    if (!process_.is_current()) set_.world.refuse("PendingSave::wait", site, {in_forked_child});
    if (set_.has_ended()) set_.world.refuse("PendingSave::wait", site, {"its world has been destroyed"});
    set_.call.site = site;
    has_written_.wait(false);
    or_cancel([&] { throw_first_failure(set_, subject, write_failure_); });
    is_reported_ = have_all_written_ = true;
    join();
    throw_first_failure(set_, subject, commit_failure_);
  }

  /// Returns once this rank's thread has ended. Rank 0 gives the others the timeout, or a few seconds once
  /// one is known to be lost. Returns its failure, unless that has been reported.
  Failure finish() {
    if (!process_.is_current()) return {};
    release_thread();
    has_written_.wait(false);
    Deadline deadline{set_.world.timeout};
    for (Backoff backoff; !has_ended_ && !deadline.passed(); backoff.pause()) {
      if (set_.has_failed()) deadline = deadline.or_after(std::chrono::seconds{5});
    }
    is_cancelled_ = true;
    join();
    if (is_reported_.exchange(true)) return {};
    return write_failure_.message.empty() ? commit_failure_ : write_failure_;
  }

 private:
  static constexpr const char* subject = "the save";
  static constexpr const char* written = "written-";
  static constexpr const char* failed = "failed-";

  [[nodiscard]] fs::path marker(const char* outcome, std::size_t rank) const {
    return folder_.draft.parent_path() / text({outcome, rank});
  }

  void release_thread() {
    may_write_ = true;
    may_write_.notify_all();
  }

  void run() noexcept {
    may_write_.wait(false);
    write_failure_ = any_failure_of([&] {
      if (is_cancelled_) throw Failure{ErrorKind::peer, "another rank could not begin it"};
      folder_.write({});
      const File mark{marker(written, set_.rank()), O_WRONLY | O_CREAT};
    });
    snapshot_.reset();
    const bool is_written = write_failure_.message.empty();
    if (!is_written)
      any_failure_of([&] { const File mark{marker(failed, set_.rank()), O_WRONLY | O_CREAT}; });
    has_written_ = true;
    has_written_.notify_all();
    if (is_written && folder_.replace) {
      commit_failure_ = any_failure_of([&] {
        await_markers();
        folder_.commit();
      });
    }
    folder_.replace.reset();
    has_ended_ = true;
  }

  void await_markers() const {
    Backoff backoff;
    for (std::size_t rank = 0; rank < to_size(set_.world.size) && !have_all_written_;) {
      if (fs::exists(marker(written, rank))) {
        ++rank;
        continue;
      }
      use_draft(folder_.draft, [&] {
        if (fs::exists(marker(failed, rank)) || !fs::exists(folder_.draft))
          throw Failure{ErrorKind::peer, text({"rank ", rank, " could not write its files"})};
      });
      if (is_cancelled_)
        throw Failure{ErrorKind::timeout, text({"rank ", rank, " did not finish its files"})};
      backoff.pause();
    }
  }

  template <std::invocable Step>
  void or_cancel(Step step) {
    try {
      step();
    } catch (const std::exception&) {
      is_reported_ = is_cancelled_ = true;
      release_thread();
      join();
      throw;
    }
  }

  void join() {
    const std::lock_guard lock{joining_};
    if (thread_.joinable()) thread_.join();
  }

  /// No call is left to throw its failure.
  void report() noexcept {
    const Failure failure = finish();
    if (failure.message.empty()) return;
    std::fprintf(stderr, "tutti: the save at %s:%u failed on rank %d: %s\n", file_of(set_.call.site),
                 static_cast<unsigned>(set_.call.site.line()), set_.world.rank, failure.message.c_str());
  }

  SetAccess set_;  // of which only the world's members and functions outlast the constructor
  OwningProcess process_;
  FolderDraft folder_;
  Allocation snapshot_;
  Failure write_failure_;   // set before `has_written_`
  Failure commit_failure_;  // set before the thread ends
  std::atomic<bool> may_write_{false}, has_written_{false}, has_ended_{false};
  std::atomic<bool> have_all_written_{false}, is_cancelled_{false}, is_reported_{false};
  std::mutex joining_;
  std::thread thread_;
  ExitHook exit_hook_{[](void* self) { static_cast<BackgroundSave*>(self)->report(); }, this};
};

}  // namespace tutti::detail
