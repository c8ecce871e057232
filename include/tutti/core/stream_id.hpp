#pragma once

#include <compare>
#include <concepts>
#include <cstdint>
#include <string_view>

namespace tutti::detail {

/// Each back end specialises this for its stream type, with a name that no other stream type has.
template <std::semiregular Stream>
inline constexpr std::string_view stream_type_name{};

/// The stream type of one of the program's back ends.
template <class Stream>
concept BackendStream = std::semiregular<Stream> && !stream_type_name<Stream>.empty();

/// Equal for two uses of a device only if their work runs in one order.
struct StreamId {
  std::uintptr_t handle = 0;
  std::uint64_t thread = 0;   ///< where the handle means another stream on each thread
  std::uint64_t capture = 0;  ///< 1 + the id of the graph capture that the stream is in; or 0

  auto operator<=>(const StreamId&) const = default;  // as a friend, nvcc leaves the implied == undefined
};

}  // namespace tutti::detail
