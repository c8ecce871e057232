// The variables, files and addresses that real NCCL uses. The program's own environment stays as it is.
#include <netinet/in.h>
#include <strings.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>

#include "functions.hpp"
#include "machine.hpp"

namespace simulator {
namespace {

constexpr const char* log_path = "the simulator's log";
constexpr const char* topology_path = "the simulator's topology";

struct Variable {
  std::string_view name;
  const char* value;
};

/// These hold whatever is set. Most keep NCCL on loopback, and away from the machine's real devices.
constexpr Variable fixed_variables[] = {
    {"NCCL_SOCKET_IFNAME", "=lo"}, {"NCCL_COMM_ID", nullptr},   {"NCCL_NET", "Socket"},
    {"NCCL_NET_PLUGIN", "none"},   {"NCCL_IB_DISABLE", "1"},    {"NCCL_OOB_NET_ENABLE", "0"},
    {"NCCL_RAS_ENABLE", "0"},      {"NCCL_ENV_PLUGIN", "none"}, {"NCCL_TOPO_FILE", topology_path},
    {"NCCL_DEBUG_FILE", log_path},
};

/// Each channel is connected by itself, which takes time. NCCL clears a connection's buffers, which carry no
/// data here.
constexpr Variable default_variables[] = {
    {"NCCL_MAX_NCHANNELS", "2"},   {"NCCL_MAX_P2P_NCHANNELS", "2"},   {"NCCL_BUFFSIZE", "262144"},
    {"NCCL_LL_BUFFSIZE", "65536"}, {"NCCL_LL128_BUFFSIZE", "153600"},
};

const char* read_variable(const char* name) {
  for (const Variable& variable : fixed_variables) {
    if (variable.name == name) return variable.value;
  }
  const char* const value = std::getenv(name);
  if (std::string_view{name} == "NCCL_DEBUG") {
    const bool verbose =
        value != nullptr && (strcasecmp(value, "INFO") == 0 || strcasecmp(value, "TRACE") == 0);
    return verbose ? value : "WARN";
  }
  for (const Variable& variable : default_variables) {
    if (value == nullptr && variable.name == name) return variable.value;
  }
  return value;
}

/// NCCL's log is line-buffered, so this gets whole lines.
ssize_t write_log(void* /*cookie*/, const char* data, std::size_t size) {
  thread_local bool reporting = false;  // An observer that flushes all files gets here again.
  std::string_view text{data, size};
  text.remove_prefix(std::min(text.find_first_not_of('\n'), size));
  if (reporting || text.empty() || text.starts_with("NCCL version")) return static_cast<ssize_t>(size);
  std::fwrite(text.data(), 1, text.size(), stderr);
  reporting = true;
  if (text.find("NCCL WARN") != text.npos) report_warning(text);
  reporting = false;
  return static_cast<ssize_t>(size);
}

FILE* open_topology() {
  const std::string xml = topology_xml();
  FILE* const file = fmemopen(nullptr, xml.size() + 1, "w+");
  if (file == nullptr) return nullptr;
  std::fputs(xml.c_str(), file);
  std::fseek(file, 0, SEEK_SET);
  return file;
}

FILE* open_file(const char* path, const char* mode) {
  if (std::string_view{path} == log_path)
    return fopencookie(nullptr, "w", {nullptr, write_log, nullptr, nullptr});
  return std::string_view{path} == topology_path ? open_topology() : std::fopen(path, mode);
}

/// Gives each listener its own address in 127.0.0.0/8. Survivors keep connecting to a dead rank's ports,
/// which the kernel may by then have given to another job, and one such connection hangs NCCL's proxy thread
/// there.
int bind_to_own_address(int socket, const sockaddr* address, socklen_t size) {
  if (address->sa_family != AF_INET) return bind(socket, address, size);
  sockaddr_in own{};
  std::memcpy(&own, address, sizeof own);
  std::random_device random;
  own.sin_addr.s_addr = htonl(std::uniform_int_distribution<in_addr_t>{0x7F010000, 0x7FFEFFFF}(random));
  return bind(socket, reinterpret_cast<const sockaddr*>(&own), sizeof own);
}

}  // namespace

void add_environment_functions(Functions& imports) {
  imports.add("getenv", [](const char* name) { return read_variable(name); });
  imports.add("fopen", [](const char* path, const char* mode) { return open_file(path, mode); });
  imports.add_alias("fopen64", "fopen");
  imports.add("bind", [](int socket, const sockaddr* address, socklen_t size) {
    return bind_to_own_address(socket, address, size);
  });
}

}  // namespace simulator
