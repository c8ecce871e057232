#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "call.hpp"

namespace tutti_torch {

/// Who the ranks of a process group are.
struct GroupInfo {
  std::string name;
  int rank = 0;
  int size = 1;
  std::vector<std::int64_t> global_ranks;  ///< empty if they are the group's own
};

/// A `tutti::KeyValueStore`.
struct Store {
  std::function<void(std::string, std::string)> set;
  std::function<std::string(std::string)> get;
};

/// The fields of `tutti::PeerStatus` that messages need.
struct PeerStatus {
  std::size_t incoming_bytes = 0;
  std::size_t free_bytes = 0;
  bool has_left = false;
};

/// tutti's calls on buffers whose dtype is known only at run time. Its source file alone includes tutti, so
/// that file and PyTorch's headers compile apart. Sends and receives have a communicator of their own, so one
/// thread may make them while another is in a collective. Errors are GroupErrors.
class Communicator {
 public:
  using Counts = std::span<const std::int64_t>;  ///< the bytes for each rank

  Communicator(GroupInfo info, const Store& store, Milliseconds timeout);
  ~Communicator();

  [[nodiscard]] const GroupInfo& info() const { return info_; }

  /// Runs `calls`, which makes the collectives below.
  void run(const WaitOptions& options, const std::function<void(Communicator&)>& calls);

  void all_reduce(Buffer buffer, Reduction reduction);
  void reduce(Buffer buffer, int root, Reduction reduction);
  void reduce_scatter(Buffer in, Buffer out, Reduction reduction);
  void reduce_scatter_v(Buffer in, Buffer out, Counts counts, Reduction reduction);
  void broadcast(Buffer buffer, int root);
  void all_gather(Buffer in, Buffer out);
  void all_gather_v(Buffer in, Buffer out, Counts counts);
  void gather(Buffer in, Buffer out, int root);
  void scatter(Buffer in, Buffer out, int root);
  void all_to_all(Buffer in, Buffer out);
  void all_to_all_v(Buffer in, Buffer out, Counts in_counts, Counts out_counts);
  void barrier();
  /// For a call that is made of several collectives: fails the group unless all ranks describe it alike.
  void expect_same_call(const std::string& description);

  PeerStatus probe(int peer);
  void send(std::span<const std::byte> bytes, int peer);
  void recv(std::span<std::byte> bytes, int peer);

  /// Throws if the group has failed, or a rank has died. Any thread may call this and the next two.
  void check() const;
  /// Fails the group on all ranks.
  void abort(const std::string& reason) const;
  /// The same, and throws `reason`.
  [[noreturn]] void fail(const std::string& reason) const;

 private:
  struct Comms;

  GroupInfo info_;
  std::unique_ptr<Comms> comms_;
};

}  // namespace tutti_torch
