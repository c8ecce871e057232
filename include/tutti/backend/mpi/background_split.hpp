#pragma once

#include <future>
#include <system_error>
#include <thread>
#include <utility>

#include <tutti/backend/mpi/handles.hpp>

namespace tutti::detail::mpi {

/// MPI_Comm_split on a thread of its own, which needs MPI_THREAD_MULTIPLE. MPI has no non-blocking way to
/// make a smaller communicator, so only thus can its caller stop waiting. The thread then stays inside MPI.
class BackgroundSplit {
 public:
  BackgroundSplit(MPI_Comm whole, int color, int key) {
    std::packaged_task<MPI_Comm()> call{[=] { return split_comm(whole, color, key); }};
    part_ = call.get_future();
    try {
      thread_ = std::thread{std::move(call)};
    } catch (const std::system_error& error) {
      raise(ErrorKind::backend, {"cannot start a thread for MPI_Comm_split: ", error.what()});
    }
  }
  BackgroundSplit(const BackgroundSplit&) = delete;
  BackgroundSplit& operator=(const BackgroundSplit&) = delete;
  ~BackgroundSplit() {
    if (thread_.joinable()) thread_.detach();
  }

  [[nodiscard]] bool finishes_within(Milliseconds time) const {
    return part_.wait_for(time) == std::future_status::ready;
  }

  /// Once it has finished.
  MPI_Comm take() {
    thread_.join();
    return part_.get();
  }

 private:
  std::future<MPI_Comm> part_;
  std::thread thread_;
};

}  // namespace tutti::detail::mpi
