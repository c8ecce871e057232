#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include <tutti/backend/cpu/host_device.hpp>
#include <tutti/backend/cpu/runnable.hpp>
#include <tutti/comm/backend.hpp>

namespace tutti::detail {
struct JobConfig;
}

namespace tutti::detail::cpu {

class LaunchQueue;

/// Names a Transport and its optional capabilities, so that a file can use the engine without parsing the
/// transport. `NativeHandle` is void where there is none.
template <class Traits>
concept TransportTraits = requires {
  typename Traits::TransportType;
  typename Traits::NativeHandle;
  { Traits::can_probe } -> std::convertible_to<bool>;
  { Traits::can_shrink } -> std::convertible_to<bool>;
  { Traits::has_rendezvous } -> std::convertible_to<bool>;
  { Traits::has_symmetric_memory } -> std::convertible_to<bool>;
};

/// The engine of Host and Mpi: one rank's end of a communicator in host memory. comm/backend.hpp has its
/// contracts, and engine_impl.hpp its definitions. It derives from `Traits` for their `cannot_shrink`.
template <TransportTraits Traits>
class Engine : public HostDevice, public Traits {
 public:
  using TransportType = typename Traits::TransportType;
  using Calls = std::span<const Call<Engine, Stream>>;

  /// An asynchronous launch. Its errors stay with the communicators, which have all failed.
  class Task final : Runnable {
   public:
    void start(Calls calls);
    void order(Stream /*stream*/) { synchronize(); }
    void synchronize();
    [[nodiscard]] bool done() const;

   private:
    /// Runs the launch once those ahead of it have finished.
    void run() noexcept override;

    struct Ticket {
      LaunchQueue* queue;
      std::uint32_t number;
    };

    Calls calls_;
    std::vector<Ticket> tickets_;  // one for each communicator
    std::shared_ptr<LaunchQueue> first_transfers_;
    bool has_worker_ = false;
  };

  explicit Engine(std::unique_ptr<TransportType> transport);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  static std::unique_ptr<Engine> connect(const Options& options, const Site& site)
    requires(!Traits::has_rendezvous);
  static std::unique_ptr<Engine> connect(const JobConfig& job, const Options& options, const Site& site)
    requires Traits::has_rendezvous;
  std::unique_ptr<Engine> split(const CommInfo* child, int color, const Options& options, const Site& site);
  [[nodiscard]] const CommInfo& info() const { return info_; }

  void run(const Op& op, Stream stream = {});
  void run_on_host(const Op& op) { run(op); }
  static void run_all(Calls calls);
  void run_rounds(const Op& op, const std::function<void(Rounds&)>& algorithm);
  void synchronize(const Site& site);

  void check(std::string_view what, const Site& site) const {
    if (failure_word_.load(std::memory_order_relaxed) != 0) [[unlikely]]
      raise_failure(what, site);
  }
  void look_for_failure() const;
  void fail(const Failure& failure) const;
  std::string find_mismatch() noexcept;
  void leave();

  PeerStatus probe(int peer)
    requires Traits::can_probe;
  std::unique_ptr<Engine> shrink(const Site& site)
    requires Traits::can_shrink;
  void decline_shrink() const
    requires Traits::can_shrink;
  Allocation allocate_symmetric(std::size_t bytes, const Site& site)
    requires Traits::has_symmetric_memory;
  [[nodiscard]] typename Traits::NativeHandle native_handle() const
    requires(!std::is_void_v<typename Traits::NativeHandle>);

 private:
  class Scheduler;

  void raise_failure(std::string_view what, const Site& site) const;

  std::unique_ptr<TransportType> transport_;
  const CommInfo& info_;
  const std::atomic<std::uint32_t>& failure_word_;
  std::unique_ptr<Scheduler> scheduler_;
};

}  // namespace tutti::detail::cpu
