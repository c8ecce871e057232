#include "rendezvous.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace doubled {
namespace {

class Address {
 public:
  explicit Address(std::uint64_t name) {
    address_.sun_family = AF_UNIX;
    const std::string text = "tutti-double-" + std::to_string(name);
    const char* const folder = std::getenv("TUTTI_DOUBLE_NETWORK");
    // A leading zero makes the name abstract. That leaves no file, but no other network namespace sees it.
    const std::string path = folder == nullptr ? '\0' + text : folder + ('/' + text);
    if (path.size() >= sizeof address_.sun_path) violation("TUTTI_DOUBLE_NETWORK is too long");
    std::ranges::copy(path, address_.sun_path);
  }

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }

 private:
  sockaddr_un address_{};
};

/// A message of one byte, with room for one descriptor.
struct FileMessage {
  FileMessage() {
    message.msg_iov = &payload;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof control;
  }
  FileMessage(const FileMessage&) = delete;
  FileMessage& operator=(const FileMessage&) = delete;

  char byte = 0;
  iovec payload{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr message{};
};

Descriptor open_socket() { return Descriptor{socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)}; }

void await_input(const Descriptor& socket, const AbortFlag& abort) {
  pollfd request{socket.get(), POLLIN, 0};
  while (poll(&request, 1, static_cast<int>(AbortFlag::interval.count())) <= 0) abort.check();
}

void send_file(const Descriptor& socket, const Descriptor& file) {
  FileMessage carrier;
  cmsghdr* const header = CMSG_FIRSTHDR(&carrier.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = file.get();
  std::memcpy(CMSG_DATA(header), &number, sizeof number);
  sendmsg(socket.get(), &carrier.message, MSG_NOSIGNAL);  // A dead peer shows later, as a hang.
}

Descriptor receive_file(const Descriptor& socket, const AbortFlag& abort) {
  await_input(socket, abort);
  FileMessage carrier;
  if (recvmsg(socket.get(), &carrier.message, MSG_CMSG_CLOEXEC) <= 0) abort.hang();
  const cmsghdr* const header = CMSG_FIRSTHDR(&carrier.message);
  if (header == nullptr) throw NcclError{ncclSystemError, "too many open files"};
  int number = -1;
  std::memcpy(&number, CMSG_DATA(header), sizeof number);
  return Descriptor{number};
}

Descriptor serve_file(const Address& address, std::size_t peers, std::size_t bytes, const AbortFlag& abort) {
  Descriptor file{memfd_create("tutti-double", MFD_CLOEXEC)};
  checked(ftruncate(file.get(), static_cast<off_t>(bytes)));
  const Descriptor listener = open_socket();
  checked(bind(listener.get(), address.get(), sizeof(sockaddr_un)));
  checked(listen(listener.get(), SOMAXCONN));
  for (std::size_t served = 0; served < peers; ++served) {
    await_input(listener, abort);
    send_file(Descriptor{accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)}, file);
  }
  return file;
}

Descriptor fetch_file(const Address& address, std::size_t bytes, const AbortFlag& abort) {
  const Descriptor socket = open_socket();
  std::chrono::microseconds pause{100};
  while (connect(socket.get(), address.get(), sizeof(sockaddr_un)) != 0) {
    abort.check();
    std::this_thread::sleep_for(pause);
    pause = std::min<std::chrono::microseconds>(pause * 3 / 2, AbortFlag::interval);
  }
  Descriptor file = receive_file(socket, abort);
  struct stat status{};
  checked(fstat(file.get(), &status));
  if (static_cast<std::size_t>(status.st_size) != bytes) {
    throw NcclError{ncclInvalidUsage, "the ranks disagree about how many they are"};
  }
  return file;
}

}  // namespace

Descriptor share_file(std::uint64_t name, std::size_t rank, std::size_t size, std::size_t bytes,
                      const AbortFlag& abort) {
  const Address address{name};
  return rank == 0 ? serve_file(address, size - 1, bytes, abort) : fetch_file(address, bytes, abort);
}

}  // namespace doubled
