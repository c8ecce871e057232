#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/cross_check.hpp>
#include <tutti/backend/nccl/enqueue.hpp>
#include <tutti/backend/nccl/inspect.hpp>
#include <tutti/backend/nccl/link.hpp>
#include <tutti/backend/nccl/ranges.hpp>
#include <tutti/backend/nccl/settings.hpp>
#include <tutti/backend/nccl/staging.hpp>
#include <tutti/backend/nccl/survivors.hpp>
#include <tutti/backend/nccl/symmetric.hpp>
#include <tutti/launch/trace.hpp>

namespace tutti::detail::nccl {

/// One rank's end of a communicator over NCCL. See the Engine concept for its contracts.
class Engine {
 public:
  using Calls = std::span<const Call<Engine, cudaStream_t>>;
  class Task;

  /// The handle's device is the current one.
  Engine(Team team, const std::shared_ptr<Switchboard>& switchboard, std::shared_ptr<Handle> handle,
         const Settings& settings)
      : settings_{settings},
        staging_{handle->device(), team.size},
        link_{std::move(team), switchboard, std::move(handle)} {
    if (settings.checks && link_.mailbox) cross_check_.emplace(link_);
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { leave(); }

  static std::unique_ptr<Engine> connect(const Options& options, const Site& site);
  static std::unique_ptr<Engine> connect(const Job& job, const Options& options, const Site& site);
  static std::unique_ptr<Engine> borrow(ncclComm_t comm, const Options& options, const Site& site);
  std::unique_ptr<Engine> split(const Team* child, int color, const Options& options, const Site& site);
  std::unique_ptr<Engine> shrink(const Site& site);
  void leave() noexcept;

  [[nodiscard]] const Team& team() const { return link_.team; }
  [[nodiscard]] int device() const { return link_.handle->device(); }
  [[nodiscard]] ncclComm_t native_handle() const { return link_.handle->get(); }

  static int current_device() {
    int device = 0;
    expect(cudaGetDevice(&device), "find the current CUDA device");
    return device;
  }

  template <DType>
  static constexpr Kernel kernel() {
    return nullptr;
  }

  template <DType>
  static constexpr ScaledKernel scaled_kernel() {
    return nullptr;
  }

  void inspect(const Op& op) const {
    if (reduces(op.kind) && is_float8(op.dtype)) expect_float8_reductions(team(), op, device());
    if (settings_.checks) [[unlikely]] {
      expect_on_device(team(), op, op.in, "input", device());
      expect_on_device(team(), op, op.out, "output", device());
    }
  }

  void run(const Op& op, cudaStream_t stream) {
    if (Staging::is_needed_for(op) || team().size == 1) [[unlikely]] {
      const Call<Engine, cudaStream_t> call{this, stream, op};
      return run_all({&call, 1});
    }
    const Trace::Span span{trace_.get(), op, team().size};
    const Range range{names_.of(op.kind)};
    record(op, stream);
    verify_launch();
    // The call's name is made only if it fails.
    const Link::Use use{link_, op};
    if (const ncclResult_t result = enqueue(op, team(), use.comm, stream); result != ncclSuccess) [[unlikely]]
      link_.settle(result, name_of(op), op.site);
  }

  /// Counts, compares and traces `op` as `run` does, but leaves it to `launch` to enqueue it.
  template <std::invocable Launcher>
  void run_by(const Op& op, cudaStream_t stream, Launcher launch) {
    const Trace::Span span{trace_.get(), op, team().size};
    const Range range{names_.of(op.kind)};
    record(op, stream);
    verify_launch();
    launch();
  }

  static void run_all(Calls calls);
  void run_on_host(const Op& op);

  void copy(const Copy& copy, cudaStream_t stream, std::string_view /*what*/, const Site& /*site*/) {
    const DeviceScope scope{device()};
    note_use_of(stream);
    enqueue_copy(copy, stream);
  }

  void finish(cudaStream_t stream, std::string_view what, const Site& site) {
    const DeviceScope scope{device()};
    link_.await(what, site, [&] { return link_.has_finished(cudaStreamQuery(stream), what, site); });
  }

  void synchronize(const Site& site) {
    check("synchronize", site);
    const DeviceScope scope{device()};
    link_.await("synchronize", site, idleness(site));
  }

  void check(std::string_view what, const Site& site) const { link_.health.check(what, site); }
  void look_for_failure() { link_.health.read_mail(); }
  void fail(const Failure& failure) { link_.health.fail(failure); }

  void resign() {
    if (link_.mailbox) link_.mailbox->own().set(link_.mailbox->key({"resigned"}), "yes");
  }

  static Allocation allocate(std::size_t bytes, int device) { return allocate_on_device(bytes, device); }

  Allocation allocate_symmetric(std::size_t bytes, [[maybe_unused]] const Site& site) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0)
    constexpr std::size_t window_alignment = 4096;
    const std::size_t padded = (bytes + window_alignment - 1) / window_alignment * window_alignment;
    const DeviceScope scope{device()};
    const auto memory = std::make_shared<SymmetricMemory>(link_.handle);
    link_.settle(ncclMemAlloc(&memory->data, padded), "allocate_symmetric", site);
    const Link::Use use{link_, "allocate_symmetric", site};
    link_.settle(memory->registration.begin(memory->data, padded, Registration::Sort::window),
                 "allocate_symmetric", site);
    return {memory, static_cast<std::byte*>(memory->data)};
#else
    return allocate(bytes, device());
#endif
  }

  /// Registers the input of `op` for as long as the result lives.
  std::shared_ptr<void> register_buffer(const Op& op) {
    expect_on_device(team(), op, op.in, "buffer", device());
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0)
    const DeviceScope scope{device()};
    auto registration = std::make_shared<Registration>(link_.handle);
    const Link::Use use{link_, name_of(op), op.site};
    link_.settle(registration->begin(op.in.data, op.in.bytes, Registration::Sort::buffer), name_of(op),
                 op.site);
    return registration;
#else
    return nullptr;
#endif
  }

 private:
  class Launch;

  static std::unique_ptr<Engine> create(Team team, const std::shared_ptr<Switchboard>& switchboard,
                                        int device, const Settings& settings, const ncclUniqueId& id,
                                        const Site& site);

  [[gnu::always_inline]] void record(const Op& op, cudaStream_t stream) {
    const Signature signature{op, team().size};
    const std::uint64_t number = link_.progress.record(signature, op.site);
    note_use_of(stream);
    if (cross_check_) [[unlikely]]
      cross_check_->note(op, signature, number);
  }

  void verify_launch() {
    if (cross_check_) [[unlikely]]
      cross_check_->verify();
  }

  void note_use_of(cudaStream_t stream) {
    used_users_stream_ |= stream != cudaStreamLegacy && stream != side_stream_.get();
  }

  /// A predicate for whether all calls so far have finished. A user's stream may have been destroyed since,
  /// and an event for each call would cost more than the call, so after one it waits for the whole device.
  /// That mark is never cleared, because a graph captured there can be replayed.
  std::function<bool()> idleness(const Site& site) {
    if (used_users_stream_) {
      const auto waiter = std::make_shared<Sideline>(device_synchronization(device()));
      return [=, this] {
        return waiter->done() &&
               link_.has_finished(static_cast<cudaError_t>(waiter->result()), "synchronize", site);
      };
    }
    return [=, this] {
      return link_.has_finished(cudaStreamQuery(side_stream_.get()), "synchronize", site) &&
             link_.has_finished(cudaStreamQuery(cudaStreamLegacy), "synchronize", site);
    };
  }

  Settings settings_;
  // Before the link, so that they go after it: freeing memory waits for kernels that only an abort may end.
  Staging staging_;
  OwnedStream side_stream_ = make_stream(settings_.stream_priority);
  Event fork_ = make_event();
  Link link_;
  std::optional<CrossCheck> cross_check_;
  std::unique_ptr<Trace> trace_ = Trace::open(link_.team);
  RangeNames names_{link_.team.name};
  bool used_users_stream_ = false;
  bool has_left_ = false;
  std::size_t shrinks_ = 0;
  int exceptions_ = std::uncaught_exceptions();
  pid_t process_ = ::getpid();

  // The launch under way. They are members so that their storage serves the next.
  std::vector<Engine*> engines_;
  std::vector<Op> staged_;
};

}  // namespace tutti::detail::nccl
