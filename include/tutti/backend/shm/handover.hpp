#pragma once

#include <chrono>
#include <cstddef>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/backend/shm/context.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/descriptor_passing.hpp>

// A handover gives new shared memory to all ranks of a communicator. Rank 0 creates it, and tells the others
// the locator of a DescriptorServer, in a way that only they can read. Each fetches the file, maps it, and
// sends a note with its rank and, if it failed, the reason. Rank 0 serves until it has all notes, even after
// a failure: it writes that into the memory, where the others then find the cause.
//
// `parent` is the communicator on which the call was made. It is null in `init` and `shrink`.
namespace tutti::detail::shm {

/// How long a handover goes on after a failure, for ranks that are silent.
inline constexpr Milliseconds handover_grace{1000};

/// New memory, on rank 0; on the others it is empty.
struct OfferedMemory {
  SharedMemory memory;
  std::optional<DescriptorServer> server;

  [[gnu::cold]] void create(std::size_t bytes, int ranks) {
    memory = SharedMemory::create(bytes);
    if (ranks > 1) server.emplace();
  }
  [[nodiscard]] DescriptorLocator locator() const { return server ? server->locator() : DescriptorLocator{}; }
};

/// The failure for a rank whose socket is not there.
[[gnu::cold]] inline Failure unreachable(const CommInfo& info, int rank, const Op& op) {
  const bool is_init = op.origin == origin_named<"init">();
  return failures::lost(
      info, rank,
      {" died or left during ", name_of(op),
       is_init ? ", or is in another network namespace; the ranks of tutti::Host must share one" : ""});
}

/// Rank 0's part. A peer's failure is not thrown, but fails `context`.
[[gnu::cold]] inline void serve_memory(const ShmContext& context, const ShmContext* parent,
                                       const DescriptorServer& server, const Descriptor& file, const Op& op) {
  const CommInfo& info = context.info;
  std::vector<int> missing(to_size(info.size - 1));
  std::iota(missing.begin(), missing.end(), 1);
  const Deadline deadline{info.timeout};
  for (Deadline silence{handover_grace}, next_check{WaitClock::period}; !missing.empty();) {
    static_cast<void>(server.socket().descriptor().wait_for(POLLIN, next_check));
    while (const std::optional<std::string> note = server.serve(file)) {
      ByteReader reader{*note};
      const int rank = reader.take<int>();
      if (std::erase(missing, rank) != 0 && !reader.rest().empty())
        context.fail(failures::cannot_go_on(info, rank, reader.rest()));
      silence = Deadline{handover_grace};
    }
    if (!next_check.passed()) continue;
    next_check = Deadline{WaitClock::period};
    std::erase_if(missing, [&](int rank) {
      if (!context.has_died(rank)) return context.has_left(rank);
      context.fail(unreachable(info, rank, op));
      return true;
    });
    if (missing.empty()) return;
    if (deadline.passed()) context.fail(failures::late(info, missing, info.timeout, name_of(op), {}));
    if (!silence.passed()) continue;
    if (parent != nullptr && parent->has_failed()) context.fail(parent->failure());
    if (context.has_failed()) return;
  }
}

/// The other ranks' part.
[[gnu::cold]] inline SharedMemory fetch_memory(const Members& members, const ShmContext* parent,
                                               const DescriptorLocator& server, std::size_t bytes,
                                               const Op& op) {
  const CommInfo& info = members.info;
  const LocalSocket& socket = *members.own_socket;
  const Deadline deadline{info.timeout};
  const auto check_server = [&] {
    const bool exists = socket.probe(server.socket);
    if (exists && !deadline.passed()) return;
    constexpr int late[] = {0};
    const Failure failure =
        exists ? failures::late(info, late, info.timeout, name_of(op), {}) : unreachable(info, 0, op);
    if (parent != nullptr) parent->fail_in(op, failure);
    info.raise(failure.kind, name_of(op), op.site, {failure.message});
  };
  const auto send_note = [&](std::string_view error) {
    const std::string note = text({bytes_of(info.rank), error});
    for (Backoff backoff; !send_to_server(socket, server, note); backoff.pause()) {
      if (!socket.probe(server.socket) || deadline.passed()) return;
    }
  };

  try {
    for (Backoff backoff;; backoff.pause()) {
      const DescriptorRequest request{socket, server};
      while (!request.wait(Deadline{WaitClock::period})) check_server();
      if (const Descriptor file = request.take()) {
        SharedMemory memory{file, bytes};
        send_note({});
        return memory;
      }
      check_server();
    }
  } catch (const BackendError& error) {
    send_note(reason_of(error));
    // Or the others might find this rank gone before rank 0 has read why.
    const Deadline grace{handover_grace};
    for (Backoff backoff; socket.probe(server.socket) && !grace.passed();) backoff.pause();
    throw;
  }
}

}  // namespace tutti::detail::shm
