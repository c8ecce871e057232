#pragma once

// Makes the processes that `on_ranks` has forked the ranks of a real mpirun. They cannot be its children, as
// they share memory and the test's body with the test. So mpirun starts a proxy for each, which hands over
// all that mpirun gave it, and stays for as long as its rank does.

#include <cstdlib>
#include <string>
#include <vector>

#include <spawn.h>

#include <tutti/os/environment.hpp>
#include <tutti/os/socket.hpp>

namespace support {

/// Starts `$TUTTI_TEST_MPIRUN -n RANKS $TUTTI_TEST_RANK_PROXY SOCKET_PREFIX`. It ends once the ranks have.
inline void start_mpirun(const std::string& ranks, const std::string& socket_prefix) {
  const char* const words[] = {
      "sh",
      "-c",
      R"(exec $TUTTI_TEST_MPIRUN -n "$0" "$TUTTI_TEST_RANK_PROXY" "$1" </dev/null >/dev/null)",
      ranks.c_str(),
      socket_prefix.c_str(),
      nullptr};
  pid_t process = 0;
  errno = posix_spawnp(&process, "sh", nullptr, nullptr, const_cast<char* const*>(words), environ);
  if (errno != 0) tutti::detail::raise_errno({"start mpirun"});
}

/// Takes over the environment of the proxy at the other end, and MPICH's socket to its launcher.
inline void adopt_environment(int rank_proxy) {
  std::vector<char> variables(1 << 17);
  iovec payload{variables.data(), variables.size() - 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr message{nullptr, 0, &payload, 1, control, sizeof control, 0};
  if (recvmsg(rank_proxy, &message, 0) <= 0) tutti::detail::raise_errno({"hear from the proxy"});
  for (const char* entry = variables.data(); *entry != '\0'; entry += std::strlen(entry) + 1)
    putenv(strdup(entry));
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message)) {
    int pmi_socket = -1;
    std::memcpy(&pmi_socket, CMSG_DATA(header), sizeof pmi_socket);
    setenv("PMI_FD", std::to_string(pmi_socket).c_str(), 1);
  }
}

/// To be called by all ranks, before MPI is initialised. A second call does nothing.
inline void join_mpirun() {
  using namespace tutti::detail;
  if (!env_string("RANK")) return;
  if (!env_string("TUTTI_TEST_MPIRUN") || !env_string("TUTTI_TEST_RANK_PROXY"))
    raise(ErrorKind::argument,
          {"TUTTI_TEST_MPIRUN or TUTTI_TEST_RANK_PROXY is not set; run this through meson test"});
  const std::string rank{env_string("RANK").value_or("")};
  const std::string ranks{env_string("WORLD_SIZE").value_or("")};
  const std::string socket_prefix = text({"tutti-test-", env_string("TUTTI_JOB_ID").value_or(""), "-"});
  for (const char* name : {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}) unsetenv(name);

  const Descriptor listener{socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)};
  SocketAddress address = SocketAddress::abstract(socket_prefix + rank);
  if (bind(listener.get(), address.get(), address.length) != 0 || listen(listener.get(), 1) != 0)
    raise_errno({"listen for the proxy"});
  if (rank == "0") start_mpirun(ranks, socket_prefix);
  if (!listener.wait_for(POLLIN, Deadline{std::chrono::seconds{60}}))
    raise(ErrorKind::timeout, {"mpirun has started no proxy for rank ", rank});
  adopt_environment(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));  // open until this process ends
}

}  // namespace support
