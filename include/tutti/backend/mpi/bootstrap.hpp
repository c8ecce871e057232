#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tutti/backend/mpi/message_transport.hpp>
#include <tutti/backend/mpi/network_id.hpp>
#include <tutti/bootstrap/peer_address.hpp>
#include <tutti/bootstrap/store_client.hpp>
#include <tutti/bootstrap/store_server.hpp>
#include <tutti/core/failure_texts.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail::mpi {

/// Agrees over MPI on the key and the rendezvous address for another back end, so that its ranks need no
/// setting. Rank 0 listens on a free port with a temporary store, and broadcasts its addresses. The first one
/// that all ranks can reach is chosen.
class MpiBootstrap {
 public:
  MpiBootstrap(MessageTransport& transport, const Site& site) : transport_{transport}, site_{site} {}

  /// Collective. The configuration of a job of these ranks.
  JobConfig job_config(Options options) {
    options.rank = transport_.info().rank;
    options.size = transport_.info().size;
    try {
      if (options.size != 1) {
        std::uint64_t token[] = {random_u64(), random_u64(), random_u64(), random_u64()};
        broadcast(token);
        if (options.token.empty()) options.token = bytes_of(token);
        if (options.address.empty()) choose_address(options);
      }
    } catch (const Error& error) {
      transport_.fail(failures::cannot_go_on(transport_.info(), reason_of(error)));
      throw;
    }
    JobConfig job{options, site_};
    job.job_id = {};  // the key keeps other jobs out, and one communicator can join several launches
    // The ranks may be only some of a machine's, and those of two communicators must not take the same
    // devices.
    if (const LauncherVariables* launcher = detect_launcher())
      job.local_rank = env_int(launcher->local_rank, 0);
    return job;
  }

 private:
  static constexpr int max_addresses = 16;

  /// What rank 0 broadcasts.
  struct RootAddresses {
    std::uint64_t network = 0;
    std::uint64_t password = 0;  ///< for the trial connections, which may reach another program
    int port = 0;
    int count = 0;
    char addresses[max_addresses][INET6_ADDRSTRLEN]{};
  };

  static void list_addresses(RootAddresses& root) {
    for (const std::string& host : local_addresses("^=lo")) {
      if (root.count < max_addresses) host.copy(root.addresses[root.count++], INET6_ADDRSTRLEN - 1);
    }
  }

  void run(const Op& op) {
    transport_.run(op);
    transport_.flush(op);
  }

  template <ByteCopyable T>
  void broadcast(T& value) {
    const Region region{reinterpret_cast<std::byte*>(&value), sizeof value};
    run({.kind = Kind::broadcast,
         .in = transport_.info().rank == 0 ? region : Region{},
         .out = region,
         .site = site_});
  }

  bool all_true(bool own) {
    std::vector<std::byte> answers(to_size(transport_.info().size));
    std::byte answer{own};
    run({.kind = Kind::all_gather, .in = {&answer, 1}, .out = region_of(answers), .site = site_});
    return std::ranges::count(answers, std::byte{0}) == 0;
  }

  void choose_address(Options& options) {
    const std::uint64_t network = network_id();
    RootAddresses root{network, random_u64()};
    broadcast(root);
    const bool one_machine = all_true(root.network == network);

    std::optional<StoreServer> temporary_store;
    if (transport_.info().rank == 0) {
      Descriptor listener = listen_at({one_machine ? "127.0.0.1" : "::", options.port.value_or(0)});
      if (!listener) raise_errno({"listen for the other ranks"});
      root.port = SocketAddress::local_of(listener).numeric().port;
      if (!one_machine) list_addresses(root);
      temporary_store.emplace(std::move(listener), Key{bytes_of(root.password)});
    }
    broadcast(root);
    options.address = one_machine ? "127.0.0.1" : reachable_address(root);
    options.port = root.port;
    temporary_store.reset();
    all_true(true);  // no rank may take the temporary store for the job's
  }

  std::string reachable_address(const RootAddresses& root) {
    std::string tried;
    for (const char* address : std::span{root.addresses, to_size(root.count)}) {
      StoreClient client{{address, root.port},
                         Deadline{std::min(Milliseconds{3000}, transport_.info().timeout / 2)}};
      client.begin_auth(Key{bytes_of(root.password)});
      client.finish_auth();
      if (all_true(client.is_open())) return address;
      append(tried, {tried.empty() ? "" : ", ", address});
    }
    transport_.info().raise(
        ErrorKind::backend, "init", site_,
        {"no address of rank 0's (", tried, ") is in reach of all ranks on port ", root.port,
         "; open a port and give it as Options::port, or give Options::address too"});
  }

  MessageTransport& transport_;
  Site site_;
};

}  // namespace tutti::detail::mpi
