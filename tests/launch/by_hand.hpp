#pragma once

// Ranks that no launcher started, and the stores at which they meet.

#include <sstream>
#include <string>
#include <vector>

#include <tutti/bootstrap/rendezvous.hpp>

#include "fixtures.hpp"

namespace support {

/// Replaces the whole environment with "NAME=value|NAME=value". For a forked process only. The network is
/// trusted unless the settings say otherwise, so that no key file is made.
inline void set_environment(const std::string& settings) {
  ::clearenv();
  std::istringstream list{"TUTTI_TRUST_NETWORK=1|" + settings};
  for (std::string name, value; std::getline(list, name, '='); ::setenv(name.c_str(), value.c_str(), 1)) {
    value.clear();
    std::getline(list, value, '|');
  }
}

/// Runs `body` in `count` processes, numbered from 0, whose environments are empty.
inline void on_bare_processes(int count, const std::function<void(int)>& body,
                              const tutti::TestOptions& options = {}) {
  const auto numbered = [&] {
    const int number = std::atoi(std::getenv("RANK"));
    set_environment("");
    body(number);
  };
  tutti::on_ranks(count, numbered, options);
}

inline std::string variables_for(int rank, int size, const ReservedPort& port) {
  return tutti::detail::text(
      {"RANK=", rank, "|WORLD_SIZE=", size, "|MASTER_ADDR=", port.at.host, "|MASTER_PORT=", port.at.port});
}

inline void join(int rank, int size, const tutti::Options& options = {}) {
  Comm world = start(options);
  check_world(world, rank, size);
}

/// Returns once the store holds the key, such as "peer/1" when rank 1 has joined.
inline std::string wait_for_key(const ReservedPort& port, const std::string& key,
                                std::string_view token = "") {
  auto store = connect_client(port.at, token);
  store.begin_wait(key);
  return store.finish_wait(key);
}

/// Stands in for torchrun's agent, whose store asks for no key and lives through restarts. It copies all that
/// it is sent to `log`.
[[noreturn]] inline void serve_as_agent(const tutti::detail::Descriptor& listener,
                                        const tutti::detail::Descriptor& log = {}) {
  tutti::detail::StoreHandler handler{tutti::detail::Key{""}};
  std::vector<tutti::detail::StoreHandler::Client> clients;
  std::vector<int> sockets;
  for (;; ::usleep(200)) {
    if (const int socket = ::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK); socket >= 0) {
      sockets.push_back(socket);
      clients.push_back({.authenticated = true});
    }
    for (std::size_t i = 0; i < sockets.size(); ++i) {
      std::string input;
      for (char byte = 0; ::read(sockets[i], &byte, 1) == 1;) input += byte;
      if (log && !log.write(input)) ::_exit(1);
      clients[i].input += input;
      handler.serve(clients[i]);
      const std::string_view output = clients[i].unsent();
      ::send(sockets[i], output.data(), output.size(), MSG_NOSIGNAL);
      clients[i].mark_sent(output.size());
    }
  }
}

}  // namespace support
