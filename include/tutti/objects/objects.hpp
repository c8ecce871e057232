#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <tutti/collectives/host_broadcast.hpp>
#include <tutti/comm/communicator.hpp>
#include <tutti/objects/codec.hpp>

namespace tutti {
namespace detail {

/// `value` is a `T`, or a tuple of references to its items. It changes only once all has arrived.
template <Serializable T, Backend B, Object Value>
void send_or_receive(CommState<B>& comm, Value& value, int root, Origin origin, const Site& site) {
  const HostBroadcast broadcast{comm, root, origin, site};
  const bool is_root = comm.info().rank == root;
  if (UnwaitedLaunch::any()) {
    for (const Region& region : regions_of<T>(value))
      comm.await_unwaited(is_root ? Footprint{.read = region} : Footprint{.written = region}, origin.name,
                          site);
  }
  const std::string bytes = broadcast.run(Codec<T>::name(), [&] {
    if (const std::size_t size = encoded_size<T>(value); size > max_object_bytes) {
      comm.info().refuse(origin.name, site,
                         {"the ", Codec<T>::name(), " takes ", size, " bytes, but the limit is ",
                          max_object_bytes, "; broadcast large data as a buffer"});
    }
    return encode<T>(value);
  });
  if (is_root) return;
  const auto received = std::make_unique<T>();  // it may be larger than the stack
  if (!decode(bytes, *received)) broadcast.fail_as_malformed();
  value = std::move(*received);
}

template <Serializable T, Backend B, Object Value>
void broadcast_as(CommState<B>& comm, Value& value, int root, Origin origin, const Site& site) {
  comm.collective_step(origin.name, site, [&] { send_or_receive<T>(comm, value, root, origin, site); });
}

}  // namespace detail

/// Makes `value`, in host memory, equal to that of `root` on all ranks. It takes two launches, and blocks the
/// host. If the root's is larger than `max_object_bytes`, every rank gets the ArgumentError.
template <Backend B, Serializable T>
void broadcast_object(const Communicator<B>& comm, T& value, int root, Site site = Site::current()) {
  using namespace detail;
  broadcast_as<T>(state_at(comm, site), value, root, origin_named<"broadcast_object">(), site);
}

/// The same for a list, whose length only `root` knows, in the same two launches.
template <Backend B, Serializable T>
void broadcast_objects(const Communicator<B>& comm, std::vector<T>& values, int root,
                       Site site = Site::current()) {
  using namespace detail;
  broadcast_as<std::vector<T>>(state_at(comm, site), values, root, origin_named<"broadcast_objects">(), site);
}

/// The same for objects of different types, given as `std::tie(a, b, c)`.
template <Backend B, Serializable... Ts>
  requires Serializable<std::tuple<Ts...>>
void broadcast_objects(const Communicator<B>& comm, std::tuple<Ts&...> values, int root,
                       Site site = Site::current()) {
  using namespace detail;
  broadcast_as<std::tuple<Ts...>>(state_at(comm, site), values, root, origin_named<"broadcast_objects">(),
                                  site);
}

}  // namespace tutti
