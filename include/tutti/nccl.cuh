#pragma once

// nccl.hpp, and a kernel of tutti's own for small and medium tensors within one machine. It needs nvcc, and
// compute capability 7. It changes nothing in nccl.hpp: only calls on a FastPath use the kernel.

#include <concepts>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <tutti/backend/nccl/fast_path/kernel.cuh>
#include <tutti/backend/nccl/fast_path/session.hpp>
#include <tutti/nccl.hpp>

namespace tutti {

/// How to make a FastPath. All ranks give the same.
struct FastPathOptions {
  /// The largest call that the kernel runs, up to 1 GiB. Each rank allocates a little over twice as much.
  std::size_t max_bytes = std::size_t{4} << 20;
  /// The smallest all-reduce that takes two passes: none on 2 ranks, 512 KiB on up to 4, else 256 KiB.
  std::optional<std::size_t> two_pass_bytes{};
  /// Whether to use the kernel where NCCL should be faster: on over 2 ranks without NVLink, or on one GPU.
  bool any_topology = false;
};

/// A place for `all_reduce`, `all_reduce_coalesced`, `all_gather` and `reduce_scatter` to go, where the GPUs
/// read each other's memory directly. What does not suit that goes to NCCL, on all ranks alike. Its calls
/// take their place in the communicator's order, and its failures are the communicator's.
class FastPath {
 public:
  /// What `fast.on(stream)` returns. It must not outlive the FastPath.
  class OnStream {
   public:
    OnStream(const FastPath& path, cudaStream_t stream, const Site& site = Site::current())
        : session_{&path.session(site)}, stream_{stream} {}

   private:
    friend OnStream route_of(const OnStream& to, const Site& /*site*/) { return to; }
    friend tutti::OnStream<Nccl> nccl_of(const OnStream& to) { return {to.session_->comm(), to.stream_}; }
    friend bool try_run(const OnStream& to, std::span<detail::Op> ops) {
      return to.session_->try_run(ops, to.stream_);
    }

    detail::fast_path::Session<Nccl>* session_;
    cudaStream_t stream_;
  };

  /// Collective, and so is its destruction, which waits for the communicator's calls. Graphs that hold its
  /// calls must not be launched after that.
  explicit FastPath(const Communicator<Nccl>& comm, const FastPathOptions& options = {},
                    Site site = Site::current()) {
    namespace fast_path = detail::fast_path;
    detail::CommState<Nccl>& state = detail::state_at(comm, site);
    if (options.max_bytes > fast_path::largest_limit) {
      state.info().refuse(
          "FastPath", site,
          {"max_bytes is ", options.max_bytes, ", but the most is ", fast_path::largest_limit});
    }
    const fast_path::Terms terms{
        options.max_bytes, options.two_pass_bytes.value_or(fast_path::default_two_pass_bytes(comm.size())),
        options.any_topology ? 1U : 0U};
    session_ = std::make_unique<fast_path::Session<Nccl>>(state, terms, fast_path::kernel_address(),
                                                          fast_path::threads_per_block, site);
  }

  /// Whether the kernel can be used on these GPUs. It is the same on all ranks.
  [[nodiscard]] bool enabled() const { return why_disabled().empty(); }
  /// Why all calls go to NCCL; empty if it is enabled.
  [[nodiscard]] const std::string& why_disabled() const { return session(Site::current()).objection(); }

  /// Calls go on `stream`, not on the legacy default stream.
  [[nodiscard]] OnStream on(cudaStream_t stream, Site site = Site::current()) const {
    return {*this, stream, site};
  }

 private:
  friend OnStream route_of(const FastPath& path, const Site& site) {
    return path.on(Nccl::default_stream(), site);
  }

  [[nodiscard]] detail::fast_path::Session<Nccl>& session(const Site& site) const {
    if (!session_) detail::refuse("a call", site, {"the FastPath has been moved from"});
    return *session_;
  }

  std::unique_ptr<detail::fast_path::Session<Nccl>> session_;
};

/// A FastPath, or `fast.on(stream)`.
template <class To>
concept FastTarget = detail::OneOf<To, FastPath, FastPath::OnStream>;

namespace detail {

/// Runs `op` with the kernel or with NCCL.
inline void submit_fast(const FastPath::OnStream& to, Op op) {
  if (!try_run(to, std::span{&op, 1})) submit(nccl_of(to), op);
}

/// Whether no Op writes what another reads or writes.
inline bool are_independent(std::span<const Op> ops) {
  for (std::size_t later = 1; later < ops.size(); ++later) {
    const Op& op = ops[later];
    for (const Op& other : ops.first(later)) {
      if (op.out.overlaps(other.out) || op.out.overlaps(other.in) || op.in.overlaps(other.out)) return false;
    }
  }
  return true;
}

}  // namespace detail

/// `all_reduce` on a FastPath. The kernel takes `sum` and `avg` of float32, float16 and bfloat16. It adds in
/// float32, in rank order.
template <FastTarget To, ReadableOn<OnStream<Nccl>> In, WritableOn<OnStream<Nccl>> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
void all_reduce(const To& to, In&& in, Out&& out, Reduction op = sum, Site site = Site::current()) {
  using namespace detail;
  const FastPath::OnStream route = route_of(to, site);
  submit_fast(route, with_buffers(nccl_of(route), {.kind = Kind::all_reduce, .reduction = op, .site = site},
                                  in, out));
}

/// The same in place.
template <FastTarget To, WritableOn<OnStream<Nccl>> InOut>
  requires Reducible<ElementOf<InOut>>
void all_reduce(const To& to, InOut&& buffer, Reduction op = sum, Site site = Site::current()) {
  all_reduce(to, buffer, buffer, op, site);
}

/// `all_reduce_coalesced` on a FastPath. One kernel packs, reduces and unpacks up to 64 tensors.
template <FastTarget To, ReadableListOn<OnStream<Nccl>> Ins, WritableListOn<OnStream<Nccl>> Outs>
  requires SameElement<detail::ItemOf<Ins>, detail::ItemOf<Outs>> && Reducible<ElementOf<detail::ItemOf<Ins>>>
void all_reduce_coalesced(const To& to, Ins&& ins, Outs&& outs, Reduction op = sum,
                          Site site = Site::current()) {
  using namespace detail;
  const FastPath::OnStream route = route_of(to, site);
  if (const std::size_t count = length_of(ins); count <= fast_path::max_tensors && count == length_of(outs)) {
    const Op call{.kind = Kind::all_reduce,
                  .origin = origin_named<"all_reduce_coalesced">(),
                  .reduction = op,
                  .site = site};
    Op storage[fast_path::max_tensors];
    const std::span ops{storage, count};
    auto next_out = std::ranges::begin(outs);
    for (std::size_t index = 0; auto&& in : ins) {
      auto&& out = *next_out;
      ops[index++] = with_buffers(nccl_of(route), call, in, out);
      ++next_out;
    }
    if (are_independent(ops) && try_run(route, ops)) return;
  }
  // This also refuses lists that do not pair up or that overlap.
  all_reduce_coalesced(nccl_of(route), ins, outs, op, site);
}

/// The same in place.
template <FastTarget To, WritableListOn<OnStream<Nccl>> Buffers>
  requires Reducible<ElementOf<detail::ItemOf<Buffers>>>
void all_reduce_coalesced(const To& to, Buffers&& buffers, Reduction op = sum, Site site = Site::current()) {
  all_reduce_coalesced(to, buffers, buffers, op, site);
}

/// `all_gather` on a FastPath, of any element type.
template <FastTarget To, ReadableOn<OnStream<Nccl>> In, WritableOn<OnStream<Nccl>> Out>
  requires SameElement<In, Out>
void all_gather(const To& to, In&& in, Out&& out, Site site = Site::current()) {
  using namespace detail;
  const FastPath::OnStream route = route_of(to, site);
  submit_fast(route, with_buffers(nccl_of(route), {.kind = Kind::all_gather, .site = site}, in, out));
}

/// The same along a dimension. The kernel writes each rank's part straight to its rows.
template <FastTarget To, ReadableOn<OnStream<Nccl>> In, WritableOn<OnStream<Nccl>> Out>
  requires SameElement<In, Out>
void all_gather(const To& to, In&& in, Out&& out, Dim dim, Site site = Site::current()) {
  using namespace detail;
  const FastPath::OnStream route = route_of(to, site);
  const Op op = with_buffers(nccl_of(route), {.kind = Kind::all_gather, .site = site}, in, out);
  submit_fast(route, Along{nccl_of(route), "all_gather", site}.joining(op, shape_of(in), shape_of(out), dim));
}

/// `reduce_scatter` on a FastPath. The kernel takes what it takes for `all_reduce`.
template <FastTarget To, ReadableOn<OnStream<Nccl>> In, WritableOn<OnStream<Nccl>> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
void reduce_scatter(const To& to, In&& in, Out&& out, Reduction op = sum, Site site = Site::current()) {
  using namespace detail;
  const FastPath::OnStream route = route_of(to, site);
  submit_fast(route, with_buffers(nccl_of(route),
                                  {.kind = Kind::reduce_scatter, .reduction = op, .site = site}, in, out));
}

/// The same along a dimension. The kernel reads each rank's part straight from its rows.
template <FastTarget To, ReadableOn<OnStream<Nccl>> In, WritableOn<OnStream<Nccl>> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
void reduce_scatter(const To& to, In&& in, Out&& out, Reduction op, Dim dim, Site site = Site::current()) {
  using namespace detail;
  const FastPath::OnStream route = route_of(to, site);
  const Op call =
      with_buffers(nccl_of(route), {.kind = Kind::reduce_scatter, .reduction = op, .site = site}, in, out);
  submit_fast(route,
              Along{nccl_of(route), "reduce_scatter", site}.cutting(call, shape_of(in), shape_of(out), dim));
}

/// The same for a sum.
template <FastTarget To, ReadableOn<OnStream<Nccl>> In, WritableOn<OnStream<Nccl>> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
void reduce_scatter(const To& to, In&& in, Out&& out, Dim dim, Site site = Site::current()) {
  reduce_scatter(to, in, out, sum, dim, site);
}

}  // namespace tutti
