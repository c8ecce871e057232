// What arrives over the network. The first byte picks the parser: requests, replies or the peer table.
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include <tutti/bootstrap/peer_info.hpp>
#include <tutti/bootstrap/store_client.hpp>
#include <tutti/bootstrap/store_handler.hpp>
#include <tutti/os/random.hpp>

using namespace tutti::detail;

namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

std::string answers_to(std::string_view bytes, std::size_t piece, bool authenticated) {
  StoreHandler handler{"ours"};
  StoreHandler::Client client{.authenticated = authenticated};
  for (std::size_t start = 0; start < bytes.size(); start += piece) {
    client.input += bytes.substr(start, piece);
    handler.serve(client);
  }
  handler.disconnect(client);
  if (!authenticated && bytes.find("ours") == std::string_view::npos) require(handler.table.empty());
  return client.output;
}

/// The answers do not depend on how TCP cuts the bytes.
void serve_requests(std::string_view bytes, bool authenticated) {
  require(answers_to(bytes, 3, authenticated) == answers_to(bytes, bytes.size(), authenticated));
}

void receive_replies(std::string_view bytes) {
  static const Endpoint at{text({"tutti-fuzzer-", random_u64()}), 0, true};
  static const Descriptor listener = listen_at(at);
  StoreClient client{at, Deadline{Milliseconds{10'000}}};
  const Descriptor server{::accept(listener.get(), nullptr, nullptr)};
  require(server.write(bytes.substr(0, 65'536)));
  ::shutdown(server.get(), SHUT_WR);

  client.begin_auth("ours");
  client.has("key");
  client.increment("count");
  client.begin_wait("key");
  const std::string value = client.finish_wait("key");
  require(value.size() <= bytes.size() && (client.is_open() || value.empty()));
  require(client.set_if_absent("key", "value").size() <= bytes.size());
  require(client.status() != StoreClient::Status::timed_out);
}

void read_peer_table(std::string_view bytes, int ranks) {
  RendezvousResult rendezvous{{.size = ranks}, {}, {}};
  if (!rendezvous.read(bytes)) return;
  require(rendezvous.peers.size() == to_size(ranks) && rendezvous.info.world_ranks.size() == to_size(ranks));
  for (const PeerInfo& peer : rendezvous.peers) require(std::strlen(peer.host) < sizeof peer.host);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::string_view bytes{reinterpret_cast<const char*>(data) + 1, size - 1};
  switch (data[0] % 4) {
    case 0: serve_requests(bytes, false); break;
    case 1: serve_requests(bytes, true); break;
    case 2: receive_replies(bytes); break;
    default: read_peer_table(bytes, data[0] / 64 + 1);
  }
  return 0;
}
