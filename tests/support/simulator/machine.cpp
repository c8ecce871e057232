#include "machine.hpp"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "../double/process.hpp"

namespace simulator {

int machine_device_count() { return machine_device(doubled::device_count()); }
int machine_device(int device) { return doubled::setting("TUTTI_DOUBLE_FIRST_DEVICE", 0) + device; }
int compute_capability() { return doubled::compute_capability(); }

// The PCI domain is one that real machines do not use, so NCCL finds nothing about it in /sys.
std::string bus_id_of(int machine_device) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "7e57:%02x:00.0", static_cast<unsigned>(machine_device + 1));
  return text.data();
}

int machine_device_at(const char* bus_id) {
  return static_cast<int>(std::strtol(std::strchr(bus_id, ':') + 1, nullptr, 16)) - 1;
}

// With 18 links, as on a real GPU, NCCL would spend a fifth of its time searching for channels.
std::string topology_xml() {
  std::string xml = R"(<system version="1"><cpu numaid="-1" arch="x86_64" vendor="AuthenticAMD">)";
  for (int device = 0; device < machine_device_count(); ++device) {
    xml += R"(<pci busid=")" + bus_id_of(device) + R"(" class="0x030200" link_speed="32.0 GT/s PCIe" )";
    xml += R"(link_width="16"><gpu dev=")" + std::to_string(device);
    xml += R"(" sm=")" + std::to_string(compute_capability()) + R"(">)";
    xml += R"(<nvlink target="7e57:00:00.0" count="6" tclass="0x068000"/></gpu></pci>)";
  }
  return xml + "</cpu></system>\n";
}

}  // namespace simulator
