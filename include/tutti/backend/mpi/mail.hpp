#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/backend/mpi/api.hpp>
#include <tutti/backend/mpi/parcel.hpp>
#include <tutti/core/comm_info.hpp>

namespace tutti::detail::mpi {

enum class Tag {
  round,   ///< of a collective
  piece,   ///< of a send
  notice,  ///< about the communicator
  query,   ///< in search of a deadlock, which must not count as a sign of life
};

/// The messages on an MPI communicator that nobody else uses. Whatever comes is taken in at once, so a rank's
/// messages are seen in the order in which it sent them, whatever their tags. No call blocks, and MPI's
/// errors are kept rather than thrown. The caller holds the communicator's mutex.
class Mail {
 public:
  /// What has passed between this rank and another. The counts leave out queries.
  struct Correspondence {
    Tray trays[4];
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    int sending = 0;
  };

  Mail(MPI_Comm comm, int ranks) : comm_{comm}, peers_(to_size(ranks)) {}

  Parcels parcels;
  /// MPI's first error.
  std::string error;
  /// The notices and queries in the trays.
  int unread = 0;

  [[nodiscard]] MPI_Comm comm() const { return comm_; }
  [[nodiscard]] const Correspondence& with(int peer) const { return peers_[to_size(peer)]; }
  Tray& tray(int peer, Tag tag) { return peers_[to_size(peer)].trays[static_cast<int>(tag)]; }

  /// Changes whenever a message other than a query starts or ends.
  [[nodiscard]] std::uint64_t activity() const { return activity_; }
  [[nodiscard]] bool is_idle() const { return flights_.empty(); }
  [[nodiscard]] bool is_quiet() const {
    return std::ranges::all_of(flights_, [](const Flight& flight) { return flight.tag == Tag::query; });
  }

  void send(int peer, Tag tag, Parcel* parcel) {
    MPI_Request request = MPI_REQUEST_NULL;
    if (!succeeds(MPI_Isend(parcel->memory.get(), static_cast<int>(parcel->bytes), MPI_BYTE, peer,
                            static_cast<int>(tag), comm_, &request),
                  "MPI_Isend"))
      return;
    ++parcel->holders;
    follow(request, {parcel, peer, tag, true});
  }

  [[gnu::cold]] Parcel* wrap(std::string_view words) {
    Parcel* parcel = parcels.take(words.size());
    std::memcpy(parcel->memory.get(), words.data(), words.size());
    return parcel;
  }

  void send(int peer, Tag tag, std::string_view words) {
    Parcel* parcel = wrap(words);
    send(peer, tag, parcel);
    parcels.drop(parcel);
  }

  /// Takes in what has come, and notes what has finished.
  void poll() {
    while (take_in()) {
    }
    if (flights_.empty()) return;
    int count = 0;
    finished_.resize(requests_.size());
    if (!succeeds(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count, finished_.data(),
                               MPI_STATUSES_IGNORE),
                  "MPI_Testsome") ||
        count <= 0)
      return;
    std::size_t kept = 0;
    for (std::size_t index = 0; index < flights_.size(); ++index) {
      if (requests_[index] == MPI_REQUEST_NULL) {
        land(flights_[index]);
      } else {
        requests_[kept] = requests_[index];
        flights_[kept++] = flights_[index];
      }
    }
    requests_.resize(kept);
    flights_.resize(kept);
  }

 private:
  struct Flight {
    Parcel* parcel = nullptr;
    int peer = 0;
    Tag tag = Tag::round;
    bool outward = false;
  };

  bool succeeds(int code, const char* function) {
    if (code != MPI_SUCCESS && error.empty()) [[unlikely]]
      error = explain(code, function);
    return code == MPI_SUCCESS;
  }

  bool take_in() {
    int found = 0;
    int bytes = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    if (!succeeds(MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &found, &message, &status),
                  "MPI_Improbe") ||
        found == 0)
      return false;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    Parcel* parcel = parcels.take(to_size(bytes));
    MPI_Request request = MPI_REQUEST_NULL;
    if (!succeeds(MPI_Imrecv(parcel->memory.get(), bytes, MPI_BYTE, &message, &request), "MPI_Imrecv"))
      return false;
    const auto tag = static_cast<Tag>(status.MPI_TAG);
    parcel->arriving = true;
    tray(status.MPI_SOURCE, tag).push(parcel);
    if (tag >= Tag::notice) ++unread;
    follow(request, {parcel, status.MPI_SOURCE, tag, false});
    return true;
  }

  void follow(MPI_Request request, const Flight& flight) {
    requests_.push_back(request);
    flights_.push_back(flight);
    if (flight.tag == Tag::query) return;
    Correspondence& peer = peers_[to_size(flight.peer)];
    ++activity_;
    ++(flight.outward ? peer.sent : peer.received);
    if (flight.outward) ++peer.sending;
  }

  void land(const Flight& flight) {
    flight.parcel->arriving = false;
    if (flight.outward) parcels.drop(flight.parcel);
    if (flight.tag == Tag::query) return;
    ++activity_;
    if (flight.outward) --peers_[to_size(flight.peer)].sending;
  }

  MPI_Comm comm_;
  std::vector<Correspondence> peers_;
  std::vector<Flight> flights_;
  std::vector<MPI_Request> requests_;  // one for each flight
  std::vector<int> finished_;
  std::uint64_t activity_ = 0;
};

}  // namespace tutti::detail::mpi
