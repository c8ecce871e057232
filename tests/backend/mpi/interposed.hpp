#pragma once

// MPI's profiling interface lets a test stand between tutti and MPI.

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>

#include <tutti/backend/mpi/api.hpp>

namespace support {

inline std::atomic<int> largest_send{0};
inline std::atomic<bool> next_send_fails{false};
inline std::atomic<int> freed_comms{0};
/// Unless it is null, it counts the bytes for each receiver.
inline std::map<int, std::size_t>* bytes_sent = nullptr;
/// The name of the MPI function at whose next call this process stops.
inline std::atomic<const char*> stops_in{nullptr};

inline void stop_if_asked(std::string_view function) {
  if (const char* asked = stops_in; asked != nullptr && asked == function) {
    stops_in = nullptr;
    std::raise(SIGSTOP);
  }
}

}  // namespace support

// Only one translation unit of a program includes this.
// NOLINTBEGIN(misc-definitions-in-headers, readability-identifier-naming)
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
                         MPI_Request* request) {
  using namespace support;
  stop_if_asked("MPI_Isend");
  largest_send = std::max(largest_send.load(), count);
  if (bytes_sent != nullptr) (*bytes_sent)[peer] += static_cast<std::size_t>(count);
  return PMPI_Isend(data, next_send_fails.exchange(false) ? -1 : count, type, peer, tag, comm, request);
}

extern "C" int MPI_Comm_split(MPI_Comm comm, int color, int key, MPI_Comm* part) {
  support::stop_if_asked("MPI_Comm_split");
  return PMPI_Comm_split(comm, color, key, part);
}

extern "C" int MPI_Comm_idup(MPI_Comm comm, MPI_Comm* copy, MPI_Request* request) {
  support::stop_if_asked("MPI_Comm_idup");
  return PMPI_Comm_idup(comm, copy, request);
}

extern "C" int MPI_Comm_free(MPI_Comm* comm) {
  ++support::freed_comms;
  return PMPI_Comm_free(comm);
}

/// TUTTI_TEST_MACHINES has a letter for each rank, and repeats. Ranks with one letter claim to be one
/// machine.
extern "C" int MPI_Get_processor_name(char* name, int* length) {
  const char* const machines = std::getenv("TUTTI_TEST_MACHINES");
  if (machines == nullptr) return PMPI_Get_processor_name(name, length);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  *length = std::snprintf(name, 2, "%c", machines[static_cast<std::size_t>(rank) % std::strlen(machines)]);
  return MPI_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
// NOLINTEND(misc-definitions-in-headers, readability-identifier-naming)
