#pragma once

#include <atomic>
#include <concepts>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/bootstrap/job_config.hpp>
#include <tutti/bootstrap/local_world.hpp>
#include <tutti/bootstrap/peer_info.hpp>
#include <tutti/os/thread.hpp>

namespace tutti::detail {

/// The rendezvous of threads, in memory that only they know of.
class LocalExchange final : public TableExchange {
 public:
  explicit LocalExchange(int ranks) : peers_(to_size(ranks)), missing_{ranks} {}

  std::string exchange(const JobConfig& job, const PeerInfo& own, std::string_view table_header,
                       const Site& site) override {
    std::unique_lock lock{mutex_};
    peers_[to_size(job.rank)] = own;
    if (job.rank == 0) table_header_ = table_header;
    if (--missing_ == 0) changed_.notify_all();
    changed_.wait(lock, [this] { return missing_ == 0 || error_; });
    if (missing_ != 0) fail_rendezvous(job, site, ErrorKind::peer, {"another rank could not start"});
    std::string table = table_header_;
    for (const PeerInfo& peer : peers_) put(table, peer);
    return table;
  }

  /// Runs `step`. If it throws, the ranks that wait are released.
  template <std::invocable Step>
  void attempt(Step step) noexcept try {
    step();
  } catch (const PeerError&) {
    record_error(false);
  } catch (...) {
    record_error(true);
  }

  [[nodiscard]] std::exception_ptr error() {
    const std::lock_guard lock{mutex_};
    return error_;
  }

 private:
  void record_error(bool is_cause) {
    const std::lock_guard lock{mutex_};
    if (!error_ || (is_cause && !has_cause_)) error_ = std::current_exception();
    has_cause_ = has_cause_ || is_cause;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::string table_header_;
  std::vector<PeerInfo> peers_;
  int missing_;
  std::exception_ptr error_;
  bool has_cause_ = false;
};

TUTTI_INLINE void connect_local_world(int ranks, const Options& options, ConnectRank connect, void* engines,
                                      const Site& site) {
  LocalExchange exchange{ranks};
  std::atomic<int> next_rank{0};
  auto connect_next = [&] {
    exchange.attempt([&] {
      const int rank = next_rank++;
      Options own = options;
      own.device = rank;
      connect(engines, JobConfig{rank, ranks, options, exchange}, own, site);
    });
  };
  const auto run = [](void* body) -> void* {
    (*static_cast<decltype(connect_next)*>(body))();
    return nullptr;
  };
  std::vector<Thread> threads(to_size(ranks));
  for (Thread& thread : threads) {
    if (!exchange.error()) exchange.attempt([&] { thread.start(run, &connect_next); });
  }
  for (Thread& thread : threads) thread.join();
  if (const std::exception_ptr error = exchange.error()) std::rethrow_exception(error);
}

}  // namespace tutti::detail
