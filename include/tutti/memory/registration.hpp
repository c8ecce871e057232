#pragma once

#include <memory>
#include <utility>

#include <tutti/comm/communicator.hpp>

namespace tutti {

/// Keeps a buffer registered with a communicator. It keeps a pooled buffer alive, and must end before any
/// other is freed. It waits for the device when it ends. It may outlive the communicator.
class [[nodiscard]] Registration {
 public:
  Registration() = default;
  explicit Registration(std::shared_ptr<void> owner) : owner_{std::move(owner)} {}
  Registration(Registration&&) noexcept = default;
  Registration& operator=(Registration&&) noexcept = default;

 private:
  std::shared_ptr<void> owner_;
};

/// Lets NCCL use a buffer of the caller's directly, in calls on this communicator. It waits for no other
/// rank, but in any one call either all ranks or none use registered buffers.
/// It does nothing on `Host` and `Mpi`, or with NCCL before 2.19.
template <Backend B, ReadableOn<Communicator<B>> T>
  requires detail::BorrowedBuffer<T>
Registration register_buffer(const Communicator<B>& comm, T&& buffer, Site site = Site::current()) {
  using namespace detail;
  CommState<B>& state = state_at(comm, site);
  Op op{.origin = origin_named<"register_buffer">(), .site = site};
  op.in = checked_region(state.info(), op, buffer);
  state.check(name_of(op), site);
  Validation{op, state.info()}.run();
  struct Owners {
    std::shared_ptr<void> block, registration;  // the second ends first
  };
  const auto owners = std::make_shared<Owners>();
  owners->block = keep_alive(op.in);
  if constexpr (RegisteringEngine<typename B::Engine>) {
    const typename CommState<B>::CallGuard guard{state, name_of(op), site};
    if (op.in.bytes != 0) owners->registration = process_owned(state.engine().register_buffer(op));
  }
  return Registration{owners};
}

}  // namespace tutti
