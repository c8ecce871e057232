#pragma once

#include <cstdint>
#include <fstream>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ifaddrs.h>
#include <net/if.h>
#include <sys/stat.h>

#include <tutti/backend/mpi/engine.hpp>
#include <tutti/bootstrap/store_client.hpp>
#include <tutti/bootstrap/store_server.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail::mpi {

/// Settles over MPI where the ranks of another back end meet, so that they need no MASTER_ADDR.
template <Lazy Later = void>
class Introduction {
 public:
  Introduction(Engine<Later>& engine, const Site& site) : engine_{engine}, site_{site} {}

  /// Collective. The job of these ranks, which meets at an address of rank 0's that all of them reach.
  [[gnu::cold]] JobConfig job_for(Options options) {
    options.rank = engine_.info().rank;
    options.size = engine_.info().size;
    try {
      if (options.size != 1 && options.address.empty()) choose_address(options);
    } catch (const Error& error) {
      engine_.fail({ErrorKind::peer, text({"rank ", *options.rank, " cannot go on: ", reason_of(error)})});
      throw;
    }
    JobConfig job{options, site_};
    // The ranks may be only some of a machine's, and those of two communicators must not take the same
    // devices.
    if (const LauncherVariables* launcher = detect_launcher())
      job.local_rank = env_int(launcher->local_rank, 0);
    return job;
  }

 private:
  static constexpr int most_addresses = 16;

  /// Rank 0's.
  struct Offer {
    std::uint64_t network = 0;
    std::uint64_t password = 0;  ///< for the tries, which may reach a stranger
    std::uint64_t token[2]{};
    int port = 0;
    int count = 0;
    char addresses[most_addresses][INET6_ADDRSTRLEN]{};
  };

  /// Equal in processes that share a loopback interface.
  [[gnu::cold]] static std::uint64_t own_network() {
    std::string boot;
    std::getline(std::ifstream{"/proc/sys/kernel/random/boot_id"}, boot);
    struct stat space{};
    if (boot.empty() || ::stat("/proc/self/ns/net", &space) != 0) return random_u64();
    return mix(std::hash<std::string>{}(boot), space.st_ino);
  }

  /// IPv4's first. The machine's name would not do: it often resolves to loopback.
  [[gnu::cold]] static void list_addresses(Offer& offer) {
    ifaddrs* first = nullptr;
    if (::getifaddrs(&first) != 0) raise_errno({"list this machine's addresses"});
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list{first, ::freeifaddrs};
    for (const int family : {AF_INET, AF_INET6}) {
      for (const ifaddrs* entry = first; entry != nullptr && offer.count < most_addresses;
           entry = entry->ifa_next) {
        if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family ||
            (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP)
          continue;
        SocketAddress address{.length = family == AF_INET ? socklen_t{sizeof(sockaddr_in)}
                                                          : socklen_t{sizeof(sockaddr_in6)}};
        std::memcpy(&address.storage, entry->ifa_addr, address.length);
        const std::string host = address.numeric().host;
        if (host.find('%') == std::string::npos)
          host.copy(offer.addresses[offer.count++], INET6_ADDRSTRLEN - 1);
      }
    }
  }

  void share(Offer& offer) {
    const Region region{reinterpret_cast<std::byte*>(&offer), sizeof offer};
    engine_.run({.kind = Kind::broadcast,
                 .in = engine_.info().rank == 0 ? region : Region{},
                 .out = region,
                 .site = site_});
  }

  bool all_say(bool own) {
    std::vector<std::byte> answers(to_size(engine_.info().size));
    std::byte answer{own};
    engine_.run({.kind = Kind::all_gather, .in = {&answer, 1}, .out = region_of(answers), .site = site_});
    return std::ranges::count(answers, std::byte{0}) == 0;
  }

  [[gnu::cold]] void choose_address(Options& options) {
    const std::uint64_t network = own_network();
    Offer offer{network, random_u64(), {random_u64(), random_u64()}};
    share(offer);
    const bool one_machine = all_say(offer.network == network);

    std::optional<StoreServer> greeter;
    if (engine_.info().rank == 0) {
      Descriptor listener = listen_at({one_machine ? "127.0.0.1" : "::", options.port.value_or(0)});
      if (!listener) raise_errno({"listen for the other ranks"});
      offer.port = SocketAddress::local_of(listener).numeric().port;
      if (!one_machine) list_addresses(offer);
      greeter.emplace(std::move(listener), text({offer.password}));
    }
    share(offer);
    options.address = one_machine ? "127.0.0.1" : reachable_address(offer);
    options.port = offer.port;
    if (options.token.empty()) options.token = text({offer.token[0], offer.token[1]});
    greeter.reset();
    all_say(true);  // nobody must take the greeter for the job's store
  }

  [[gnu::cold]] std::string reachable_address(const Offer& offer) {
    std::string tried;
    for (const char* address : std::span{offer.addresses, to_size(offer.count)}) {
      StoreClient client{{address, offer.port},
                         Deadline{std::min(Milliseconds{3000}, engine_.info().timeout / 2)}};
      client.begin_auth(text({offer.password}));
      client.finish_auth();
      if (all_say(client.is_open())) return address;
      append(tried, {tried.empty() ? "" : ", ", address});
    }
    engine_.info().raise(
        ErrorKind::backend, "init", site_,
        {"no address of rank 0's (", tried, ") is in reach of all ranks on port ", offer.port,
         "; open a port and give it as Options::port, or give Options::address too"});
  }

  Engine<Later>& engine_;
  Site site_;
};

}  // namespace tutti::detail::mpi
