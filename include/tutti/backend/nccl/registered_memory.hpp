#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/engine.hpp>

// Memory that NCCL uses directly: symmetric arrays, which are windows, and the user's registered buffers.
namespace tutti::detail::nccl {

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0)

/// Keeps memory registered with a communicator until either ends. Its destructor waits for the device first.
class Registration {
 public:
  Registration(std::shared_ptr<CommHandle> handle, const Registrations::Entry& entry)
      : handle_{std::move(handle)}, id_{entry.id} {}
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;

  ~Registration() {
    if (!call_when_idle(handle_->device(), &synchronize_by_freeing)) return;
    handle_->registrations.release(id_);
    const DeviceScope scope{handle_->device()};
    const RelaxedCapture relaxed;
    handle_->deregister_released();
  }

 private:
  std::shared_ptr<CommHandle> handle_;
  std::uint64_t id_;
};

TUTTI_INLINE Allocation Engine::allocate_symmetric(std::size_t bytes, const Site& site) {
  constexpr const char* what = "allocate_symmetric";
  constexpr std::size_t window_alignment = 4096;
  const std::size_t padded = (bytes + window_alignment - 1) / window_alignment * window_alignment;
  const DeviceScope scope{device()};
  const RelaxedCapture relaxed;
  const std::shared_ptr<CommHandle>& handle = comm_->handle;
  void* data = nullptr;
  comm_->complete(ncclMemAlloc(&data, padded), what, site);
  const Allocation memory{static_cast<std::byte*>(data), [device = device()](std::byte* owned) {
                            const DeviceScope owner{device};
                            const RelaxedCapture relaxed_again;
                            ncclMemFree(owned);
                          }};

  handle->keeps_registrations = true;
  const std::shared_ptr<void> resume{nullptr, [&](void*) { handle->keeps_registrations = false; }};
  align_windows(site);
  CommHandle::Lock lock = comm_->lock(what, site);
  // Another thread may have released a window since, but the other ranks keep theirs.
  handle->registrations.deregister_released(handle->get(), windows_);
  Registrations::Entry& entry =
      handle->registrations.add({memory.get(), padded}, windows_.emplace_back(++windows_made_), memory);
  // The entry has the memory too, until NCCL has let go of it.
  const auto owner = std::make_shared<std::pair<Allocation, Registration>>(
      std::piecewise_construct, std::tuple{memory}, std::tie(handle, entry));
  const auto registering = handle->detach(std::move(lock), [&handle = *handle, &entry](ncclComm_t comm) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
    return handle.complete(comm, ncclCommWindowRegister(comm, entry.region.data, entry.region.bytes,
                                                        &entry.window, NCCL_WIN_COLL_SYMMETRIC));
#else
    return handle.complete(comm, ncclCommRegister(comm, entry.region.data, entry.region.bytes, &entry.buffer));
#endif
  });
  comm_->complete(*registering, what, site);
  return {owner, memory.get()};
}

/// Collective. Each rank places a new window among its own, and NCCL needs the same offset on all. So a
/// window that any rank has freed is released on all, where its array stays as ordinary memory.
TUTTI_INLINE void Engine::align_windows(const Site& site) {
  Registrations& registrations = comm_->handle->registrations;
  std::vector<std::uint8_t> is_kept;
  for (const std::uint32_t number : windows_) is_kept.push_back(registrations.has_window(number) ? 1 : 0);
  const Region flags = region_of(is_kept);
  if (!windows_.empty()) {
    run_on_host({.kind = Kind::all_reduce,
                 .origin = origin_named<"allocate_symmetric">(),
                 .reduction = Reduction::min,
                 .dtype = DType::uint8,
                 .in = flags,
                 .out = flags,
                 .site = site});
  }
  std::vector<std::uint32_t> kept;
  for (std::size_t index = 0; index < windows_.size(); ++index) {
    if (is_kept[index] != 0) kept.push_back(windows_[index]);
  }
  windows_ = std::move(kept);
  registrations.release_windows_but(windows_);
}

TUTTI_INLINE std::shared_ptr<void> Engine::register_buffer(const Op& op) {
  const DeviceScope scope{device()};
  expect_on_device(info(), op, op.in, "buffer", device());
  const std::shared_ptr<CommHandle>& handle = comm_->handle;
  std::shared_ptr<void> registration;  // its destructor needs the lock
  const CommHandle::Lock lock = comm_->lock(op);
  Registrations::Entry& entry = handle->registrations.add(op.in, RegisteredOffsets::plain_buffer, nullptr);
  registration = std::make_shared<Registration>(handle, entry);
  comm_->complete(ncclCommRegister(handle->get(), op.in.data, op.in.bytes, &entry.buffer), name_of(op),
                  op.site);
  return registration;
}

#else

TUTTI_INLINE Allocation Engine::allocate_symmetric(std::size_t bytes, const Site& /*site*/) {
  return allocate(bytes, device());
}

TUTTI_INLINE std::shared_ptr<void> Engine::register_buffer(const Op& op) {
  expect_on_device(info(), op, op.in, "buffer", device());
  return nullptr;
}

#endif

}  // namespace tutti::detail::nccl
