// What mpirun starts in place of a test's rank. See mpirun.hpp.
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int main(int count, char** words) {
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  if (rank == nullptr) rank = std::getenv("PMI_RANK");
  if (count != 2 || rank == nullptr) return 2;

  std::signal(SIGUSR1, SIG_IGN);  // how MPICH tells that another has ended

  sockaddr_un address{AF_UNIX, {}};
  const int letters =
      std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s%s", words[1], rank);
  const auto length =
      static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1) + static_cast<socklen_t>(letters);
  const int connection = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  for (int tries = 0; connect(connection, reinterpret_cast<sockaddr*>(&address), length) != 0; ++tries) {
    if (tries == 3000) return 1;
    usleep(10'000);
  }

  static iovec variables[1024];
  msghdr message{nullptr, 0, variables, 0, nullptr, 0, 0};
  for (char** entry = environ; *entry != nullptr && message.msg_iovlen < 1024; ++entry)
    variables[message.msg_iovlen++] = {*entry, std::strlen(*entry) + 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  if (const char* number = std::getenv("PMI_FD")) {
    const int descriptor = std::atoi(number);
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof descriptor);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  }
  if (sendmsg(connection, &message, MSG_NOSIGNAL) < 0) return 1;
  for (char none = 0; read(connection, &none, 1) < 0 && errno == EINTR;) {
  }
}
