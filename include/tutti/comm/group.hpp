#pragma once

#include <concepts>
#include <cstddef>
#include <exception>
#include <utility>

#include <tutti/comm/batch.hpp>
#include <tutti/comm/submit.hpp>

namespace tutti {

/// Records calls, and launches them as one when its scope ends. They run in any order, so none may touch
/// what another writes. Its sends and receives all progress together, so a ring of them cannot deadlock.
/// If an exception unwinds it, it launches nothing. A Group of a Group adds its calls to the outer one.
template <Backend B, detail::Mode mode = detail::Mode::ordered>
class Group {
 public:
  template <Target To>
    requires std::same_as<BackendOf<To>, B> && (detail::mode_of<To> == mode)
  explicit Group(const To& to, Site site = Site::current())
      : target_{detail::Access::route(to, site)}, site_{site}, batch_{open()} {}
  explicit Group(const Group& outer, Site site = Site::current())
    requires(mode == detail::Mode::recorded)
      : Group{outer.route(site), site} {}
  Group(Group&&) = delete;
  static void* operator new(std::size_t) = delete;  // its destructor throws, so it is a local variable

  ~Group() noexcept(false) {
    if (!batch_->empty() && std::uncaught_exceptions() == exceptions_ && state_of(target_).is_own_process())
      static_cast<void>(launch());
  }

  /// This rank's number in the target's communicator.
  [[nodiscard]] int rank() const { return target_.rank(); }
  /// The number of ranks in the target's communicator.
  [[nodiscard]] int size() const { return target_.size(); }

  /// Records a call for another communicator or stream in this group.
  template <OrderedTarget Other>
    requires std::same_as<BackendOf<Other>, B>
  [[nodiscard]] detail::Route<B, detail::Mode::recorded> with(const Other& other,
                                                              Site site = Site::current()) {
    const auto route = detail::Access::route(other, site);
    return {state_of(route), route.stream(), &batch_};
  }

  /// Launches what has been recorded, and returns what a call on the group's target returns.
  /// The group is then empty, and can record again.
  auto launch() {
    auto batch = std::exchange(batch_, open());
    if constexpr (mode == detail::Mode::overlapped) {
      return batch->empty() ? Work{} : detail::Batch<B>::start(std::move(batch), target_.stream());
    } else if constexpr (mode == detail::Mode::recorded) {
      state_of(target_).collective_step("a group", site_, [&] { batch_of(target_).absorb(*batch); });
    } else {
      if (!batch->empty()) batch->run();
    }
  }

 private:
  friend detail::Access;
  [[nodiscard]] detail::Route<B, detail::Mode::recorded> route(const Site& /*site*/) const {
    return {state_of(target_), target_.stream(), &batch_};
  }

  [[nodiscard]] typename detail::Batch<B>::Owner open() const {
    detail::CommState<B>& comm = state_of(target_);
    return comm.collective_step("a group", site_, [&] { return detail::Batch<B>::open(comm); });
  }

  detail::Route<B, mode> target_;
  Site site_;
  typename detail::Batch<B>::Owner batch_;
  int exceptions_ = std::uncaught_exceptions();
};

template <Target To>
Group(const To&, Site = Site::current()) -> Group<BackendOf<To>, detail::mode_of<To>>;

template <Backend B, detail::Mode mode>
Group(const Group<B, mode>&, Site = Site::current()) -> Group<B, detail::Mode::recorded>;

}  // namespace tutti
