#pragma once

#include <algorithm>
#include <climits>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tutti/bootstrap/options.hpp>
#include <tutti/bootstrap/process_ranks.hpp>
#include <tutti/comm/comm_state.hpp>
#include <tutti/comm/split.hpp>
#include <tutti/comm/submit.hpp>

namespace tutti {

/// A set of ranks that call collectives together. Every root and peer is one of its ranks, and calls match
/// across ranks in the order in which they are made. One thread calls it at a time; `check` and `abort` may
/// come from any.
template <Backend B>
class Communicator {
 public:
  /// What `on` takes: a `cudaStream_t` on `Nccl`.
  using Stream = typename B::Stream;

  explicit Communicator(std::unique_ptr<typename B::Engine> engine)
      : state_{std::make_shared<detail::CommState<B>>(std::move(engine))} {}
  Communicator(Communicator&&) noexcept = default;
  Communicator& operator=(Communicator&&) noexcept = default;

  /// This rank's number, from 0.
  [[nodiscard]] int rank() const { return info().rank; }
  /// The number of ranks.
  [[nodiscard]] int size() const { return info().size; }
  /// Its name in messages and traces.
  [[nodiscard]] const std::string& name() const { return info().name; }
  /// How long it waits for another rank.
  [[nodiscard]] std::chrono::milliseconds timeout() const { return info().timeout; }
  /// This rank's CUDA device; 0 on `Host` and `Mpi`.
  [[nodiscard]] int device() const { return state().engine().device(); }

  /// The `ncclComm_t` or `MPI_Comm` beneath. It stays this object's, and is null once NCCL's communicator has
  /// been aborted, or MPI finalised.
  [[nodiscard]] auto native_handle() const
    requires detail::NativeHandleEngine<typename B::Engine>
  {
    return state().engine().native_handle();
  }

  /// The world rank of each of its ranks, in their order.
  [[nodiscard]] const std::vector<int>& global_ranks() const { return info().world_ranks; }

  /// The world rank of one of its ranks.
  [[nodiscard]] int global_rank(int rank, Site site = Site::current()) const {
    if (!info().has(rank)) info().refuse("global_rank", site, {"there is no rank ", rank, " among ", size()});
    return global_ranks()[detail::to_size(rank)];
  }

  /// The rank here of a world rank, which must be a member.
  [[nodiscard]] int group_rank(int world_rank, Site site = Site::current()) const {
    const auto found = std::find(global_ranks().begin(), global_ranks().end(), world_rank);
    if (found == global_ranks().end())
      info().refuse("group_rank", site, {"world rank ", world_rank, " is not a member"});
    return static_cast<int>(found - global_ranks().begin());
  }

  /// Calls go on `stream`.
  [[nodiscard]] OnStream<B> on(Stream stream) const { return {state(), stream}; }

  /// Calls start after the work now on the default stream, run beside what follows, and return a Work.
  [[nodiscard]] Async<B> async() const { return {state(), B::default_stream()}; }

  /// Collective. The ranks that give one `color`, ordered by `key` and then by rank.
  [[nodiscard]] Communicator split(int color, int key = 0, const Options& options = {},
                                   Site site = Site::current()) const {
    if (color < 0)
      info().refuse("split", site,
                    {"the color is ", color, ", but must not be negative; new_group can leave ranks out"});
    return *create_child({.color = color, .key = key}, options, site);
  }

  /// Collective: every rank gives the same list. These ranks in this order; empty on the others.
  [[nodiscard]] std::optional<Communicator> new_group(std::span<const int> ranks, const Options& options = {},
                                                      Site site = Site::current()) const {
    return create_child(detail::new_group_request(info(), ranks, site), options, site);
  }

  [[nodiscard]] std::optional<Communicator> new_group(std::initializer_list<int> ranks,
                                                      const Options& options = {},
                                                      Site site = Site::current()) const {
    return new_group(std::span{ranks.begin(), ranks.size()}, options, site);
  }

  template <std::ranges::input_range Ranks>
    requires std::integral<std::ranges::range_value_t<Ranks>> &&
             (!std::convertible_to<const Ranks&, std::span<const int>>)
  [[nodiscard]] std::optional<Communicator> new_group(const Ranks& ranks, const Options& options = {},
                                                      Site site = Site::current()) const {
    std::vector<int> members;
    for (const auto member : ranks) {
      if (!std::in_range<int>(member))
        info().refuse("new_group", site, {"there is no rank ", member, " among ", size()});
      members.push_back(static_cast<int>(member));
    }
    return new_group(std::span<const int>{members}, options, site);
  }

  /// Blocks the host until all of its calls have finished, on any stream, and are known to match on all
  /// ranks.
  void synchronize(Site site = Site::current()) const {
    const typename detail::CommState<B>::CallGuard guard{state(site), "synchronize", site};
    state_->collective_step("synchronize", site, [&] { state_->engine().synchronize(site); });
  }

  /// Throws if the communicator has failed, or the calls made so far disagree. It waits for no call.
  void check(Site site = Site::current()) const {
    state(site).look_for_failure();
    state_->check("check", site);
  }

  /// Fails the communicator. Its peers here, and in the communicators split from this one, get a PeerError
  /// with `reason`.
  void abort(std::string_view reason, Site site = Site::current()) const {
    constexpr std::size_t longest_reason = 1000;
    state(site).expect_own_process("abort", site);
    const std::string message =
        detail::text({info().who(rank()), " of ", info().label(), " aborted at ", detail::file_of(site), ":",
                      site.line(), ": ", reason.substr(0, longest_reason)});
    state_->fail_with_children({detail::ErrorKind::peer, message}, true);
  }

  /// A communicator of the ranks that survived a failure, in their order; all of them call it. Ranks that
  /// died, left or aborted are dropped at once, and the others if they do not call it within the timeout.
  /// This communicator and those split from it are failed afterwards. `Mpi` refuses it.
  [[nodiscard]] Communicator shrink(Site site = Site::current()) const {
    if constexpr (detail::ShrinkingEngine<typename B::Engine>) {
      const typename detail::CommState<B>::CallGuard guard{state(site), "shrink", site};
      state_->look_for_failure();
      const std::string message = detail::text({info().who(rank()), " has begun to shrink ", info().label()});
      state_->fail_with_children({detail::ErrorKind::peer, message}, false);
      return state_->collective_step("shrink", site, [&] {
        Communicator shrunk{state_->engine().shrink(site)};
        shrunk.state_->inherit_rank(*state_);
        return shrunk;
      });
    } else {
      state(site).info().refuse("shrink", site, {B::Engine::cannot_shrink});
    }
  }

 private:
  friend detail::Access;

  [[nodiscard]] detail::CommState<B>& state(const Site& site = Site::current()) const {
    if (!state_) [[unlikely]]
      detail::refuse("a call", site, {"the communicator has been moved from"});
    return *state_;
  }
  [[nodiscard]] const detail::CommInfo& info() const { return state().info(); }
  [[nodiscard]] OnStream<B> route(const Site& site) const { return {state(site), B::default_stream()}; }

  [[nodiscard]] std::optional<Communicator> create_child(const detail::SplitRequest& own,
                                                         const Options& options, const Site& site) const {
    detail::expect_valid(options, "split", site);
    return state(site).collective_step("split", site, [&] { return join_child(own, options, site); });
  }

  [[nodiscard]] std::optional<Communicator> join_child(detail::SplitRequest own, Options options,
                                                       const Site& site) const {
    if (options.check) own.check = *options.check ? 1 : 0;
    own.max_ctas = options.max_ctas.value_or(INT_MAX);
    const std::vector<detail::SplitRequest> requests =
        detail::gather_values(state(site), own, detail::origin_named<"split or new_group">(), site);
    const typename detail::CommState<B>::CallGuard guard{*state_, "split", site};
    for (int member = 1; member < size(); ++member) {
      if (requests[detail::to_size(member)].ranks_digest != requests[0].ranks_digest) {
        state_->fail_for_mismatch(
            "new_group", site,
            {"ranks 0 and ", member, " of ", info().label(), " gave new_group different lists of ranks"});
      }
    }
    const detail::CommInfo child = detail::child_info(info(), requests, state_->next_salt(), options);
    auto engine = state_->engine().split(own.color < 0 ? nullptr : &child, own.color, options, site);
    if (!engine) return std::nullopt;
    Communicator joined{std::move(engine)};
    state_->add_child(joined.state_);
    return joined;
  }

  std::shared_ptr<detail::CommState<B>> state_;
};

namespace detail {

/// A bare communicator, on which `copy` and `barrier` block the host.
template <class To>
concept Blocking = std::same_as<std::remove_cvref_t<To>, Communicator<BackendOf<To>>>;

}  // namespace detail

/// Joins the job and returns the communicator of all its ranks. With no launcher, that is one rank.
template <Backend B>
[[nodiscard]] Communicator<B> init(const Options& options = {}, Site site = Site::current()) {
  detail::expect_valid(options, "init", site);
  return detail::local_step("init", site, [&] {
    if constexpr (detail::RendezvousEngine<typename B::Engine>) {
      return Communicator<B>{B::Engine::connect(detail::job_of_caller(options, site), options, site)};
    } else {
      return Communicator<B>{B::Engine::connect(options, site)};
    }
  });
}

}  // namespace tutti
