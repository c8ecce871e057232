#pragma once

#include <atomic>
#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include <tutti/comm/backend.hpp>

// A transport connects one rank to its peers on one communicator. It decides how data moves, in which order
// ranks exchange it, and how they wait. A transfer is a send or a receive. Functions that the engine has too
// have the contracts in comm/backend.hpp. Its static `connect` takes what the engine's does.
namespace tutti::detail::cpu {

template <class T>
concept Transport =
    requires(T& transport, const Options& options, const CommInfo* child, int color, const Op& op,
             std::span<const Op* const> ops, bool flag, std::span<typename T::Transfer> transfers,
             typename T::TransferSet* set, const Failure& failure, std::string_view what, const Site& site) {
      { transport.split(child, color, options, site) } -> std::same_as<std::unique_ptr<T>>;
      { transport.info() } -> std::same_as<const CommInfo&>;
      { transport.checks_order() } -> std::same_as<bool>;  // the same on all ranks; see order_check.hpp

      // Collectives. A rank that only sends may return before its peers have begun the call.
      transport.run(op);
      transport.run(ops);               // in order
      transport.run_checked(op, flag);  // the ranks also compare whether more follow in the launch
      transport.begin_rounds(op);       // returns the RoundExchange in which the caller runs it
      transport.complete_round();       // waits until all ranks have begun the call that has just run
      { transport.try_complete_round(op) } -> std::same_as<bool>;  // false in place of a wait
      transport.synchronize(op);

      // Transfers. With the flag, a send finishes only once its receiver has taken all of it.
      { transport.begin_transfer(op, flag) } -> std::same_as<typename T::Transfer>;
      requires std::constructible_from<typename T::TransferSet, decltype(transfers)>;
      set->finish();
      transport.advance_while_waiting(set);  // in collectives, until it is called with null
      { transport.find_unreceived_send() } -> std::same_as<std::optional<Failure>>;  // after the last call

      // Failure. The word is 0 until the communicator fails.
      { transport.failure_word() } -> std::same_as<const std::atomic<std::uint32_t>&>;
      transport.check(what, site);
      transport.look_for_failure();
      transport.fail(failure);
      transport.leave();  // its destructor leaves too
    };

/// It moves data only while it is called, so each launch ends with a flush. Without this, what a rank has
/// posted reaches its peers by itself.
template <class T>
concept ManualProgressTransport =
    Transport<T> && requires(T& transport, const Op& op) { transport.flush(op); };

/// Not every thread may call it. Without this, any thread may.
template <class T>
concept ThreadBoundTransport = Transport<T> && requires(T& transport, const Op& op) {
  transport.expect_allowed_thread(op);  // throws ArgumentError
  { transport.allows_worker() } -> std::same_as<bool>;
};

}  // namespace tutti::detail::cpu
