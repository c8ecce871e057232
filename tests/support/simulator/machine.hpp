// The simulated machine: the double's devices, all on one NVSwitch.
#pragma once

#include <string>

namespace simulator {

/// The machine's devices, of which this process may see only the later ones (TUTTI_DOUBLE_FIRST_DEVICE).
int machine_device_count();

/// The machine's number for this process's `device`.
int machine_device(int device);

/// As 90 for sm_90.
int compute_capability();

std::string bus_id_of(int machine_device);
int machine_device_at(const char* bus_id);

/// The machine as NCCL's topology files describe one.
std::string topology_xml();

}  // namespace simulator
