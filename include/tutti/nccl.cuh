#pragma once

// nccl.hpp, and tutti's own kernels: those of the calls that compute, and the FastPath for small and medium
// tensors within one machine. It needs nvcc, and compute capability 7. It changes nothing in nccl.hpp.

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <tutti/backend/nccl/fast_path/kernel.cuh>
#include <tutti/backend/nccl/fast_path/state.hpp>
#include <tutti/backend/nccl/kernels/launcher.cuh>
#include <tutti/nccl.hpp>

namespace tutti {

/// How to make a FastPath. All ranks give the same.
struct FastPathOptions {
  /// The largest call that the kernel runs, up to 1 GiB. Each rank allocates a little over twice as much.
  std::size_t max_bytes = std::size_t{4} << 20;
  /// The smallest all-reduce that is two-shot: none on 2 ranks, 512 KiB on up to 4, else 256 KiB.
  std::optional<std::size_t> two_pass_bytes{};
  /// Whether to use the kernel where NCCL should be faster: on over 2 ranks without NVLink, or on one GPU.
  bool any_topology = false;
};

/// A Target with a kernel in which the GPUs read each other's memory directly. The kernel runs `all_gather`,
/// and `all_reduce`, `all_reduce_coalesced` and `reduce_scatter` with `sum` or `avg` of float32, float16 or
/// bfloat16, which it adds in float32 and in rank order, and `all_reduce_rms_norm`. All other calls go to
/// NCCL, on all ranks alike, as do those in a Group and asynchronous ones. Its calls take their place in the
/// communicator's order, and its failures are the communicator's.
class FastPath {
 public:
  /// What `fast.on(stream)` returns: a Target that must not outlive the FastPath.
  class OnStream : public tutti::OnStream<Nccl> {
   public:
    OnStream(const FastPath& path, cudaStream_t stream, const Site& site = Site::current())
        : tutti::OnStream<Nccl>{path.state(site).comm(), stream}, state_{path.state_.get()} {}

   private:
    friend detail::Access;
    using Calls = std::span<const detail::Call<Nccl::Engine, cudaStream_t>>;

    [[nodiscard]] OnStream route(const Site& /*site*/) const { return *this; }
    [[nodiscard]] bool try_run(const detail::Op& op) const {
      return state_->try_run(std::span{&op, 1}, stream());
    }
    [[nodiscard]] bool try_run(Calls calls) const { return state_->try_run(calls, stream()); }
    template <detail::RowKernel Kernel>
    [[nodiscard]] bool try_run(const detail::WithEpilogue<Kernel, cudaStream_t>& call) const {
      return state_->try_run(call, detail::fast_path::kernel_address_with<Kernel>());
    }

    detail::fast_path::FastPathState<Nccl>* state_;
  };

  /// Collective, and so is its destruction, which waits for the communicator's calls. Graphs that hold its
  /// calls must not be launched after that.
  explicit FastPath(const Communicator<Nccl>& comm, const FastPathOptions& options = {},
                    Site site = Site::current()) {
    namespace fast_path = detail::fast_path;
    detail::CommState<Nccl>& parent = detail::state_at(comm, site);
    if (options.max_bytes > fast_path::max_bytes_limit) {
      parent.info().refuse(
          "FastPath", site,
          {"max_bytes is ", options.max_bytes, ", but the most is ", fast_path::max_bytes_limit});
    }
    const fast_path::ResolvedOptions resolved{
        options.max_bytes, options.two_pass_bytes.value_or(fast_path::default_two_shot_bytes(comm.size())),
        options.any_topology ? 1U : 0U};
    parent.collective_step("FastPath", site, [&] {
      state_.reset(new fast_path::FastPathState<Nccl>{parent, resolved, fast_path::kernel_address(),
                                                      fast_path::threads_per_block, site});
    });
  }

  /// This rank's number in the communicator.
  [[nodiscard]] int rank() const { return route(Site::current()).rank(); }
  /// The number of ranks in the communicator.
  [[nodiscard]] int size() const { return route(Site::current()).size(); }

  /// Whether the kernel can be used on these GPUs. It is the same on all ranks.
  [[nodiscard]] bool enabled() const { return why_disabled().empty(); }
  /// Why all calls go to NCCL; empty if it is enabled.
  [[nodiscard]] const std::string& why_disabled() const { return state(Site::current()).disabled_reason(); }

  /// Calls go on `stream`, not on the legacy default stream.
  [[nodiscard]] OnStream on(cudaStream_t stream, Site site = Site::current()) const {
    return {*this, stream, site};
  }

 private:
  friend detail::Access;

  [[nodiscard]] OnStream route(const Site& site) const { return on(Nccl::default_stream(), site); }

  [[nodiscard]] detail::fast_path::FastPathState<Nccl>& state(const Site& site) const {
    if (!state_) detail::refuse("a call", site, {"the FastPath has been moved from"});
    return *state_;
  }

  detail::ProcessOwned<detail::fast_path::FastPathState<Nccl>> state_;
};

/// A FastPath, or `fast.on(stream)`.
template <class To>
concept FastTarget = detail::OneOf<To, FastPath, FastPath::OnStream>;

}  // namespace tutti
