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

const Key key{"ours"};

std::string answers_to(std::string_view bytes, std::size_t piece, bool authenticated) {
  StoreHandler handler{key};
  StoreHandler::Client client{.authenticated = authenticated};
  std::string answers;
  for (std::size_t start = 0; start < bytes.size(); start += piece) {
    client.input += bytes.substr(start, piece);
    for (handler.serve(client); !client.unsent().empty(); handler.serve(client)) {
      answers += client.unsent();
      client.mark_sent(client.unsent().size());
    }
  }
  handler.disconnect(client);
  if (!authenticated) require(handler.table.empty() && !client.authenticated);
  return answers;
}

/// Not even a valid hello, which anyone may have been sent, lets a client in.
void serve_after_hello(std::string_view bytes) {
  const Handshake handshake{std::string(nonce_bytes, 'n')};
  std::string hello{bytes_of(Opcode::hello)};
  put_string(hello, handshake.client_nonce);
  put_string(hello, handshake.hello(key));
  require(!answers_to(hello += bytes, 3, false).empty());
}

/// The answers do not depend on how TCP cuts the bytes.
void serve_requests(std::string_view bytes, bool authenticated) {
  require(answers_to(bytes, 3, authenticated) == answers_to(bytes, bytes.size(), authenticated));
}

void receive_replies(std::string_view bytes, bool with_handshake) {
  static const Endpoint at{text({"tutti-fuzzer-", random_u64()}), 0, true};
  static const Descriptor listener = listen_at(at);
  StoreClient client{at, Deadline{Milliseconds{10'000}}};
  const Descriptor server{::accept(listener.get(), nullptr, nullptr)};
  require(server.write(bytes.substr(0, 65'536)));
  ::shutdown(server.get(), SHUT_WR);

  if (with_handshake) client.begin_auth(key);
  client.has("key");
  require(!with_handshake || !client.is_open());
  client.increment("count");
  client.begin_wait("key");
  const std::string value = client.finish_wait("key");
  require(value.size() <= bytes.size() && (client.is_open() || value.empty()));
  require(client.set_if_absent("key", "value").size() <= bytes.size());
  require(client.status() != StoreClient::Status::timed_out);
}

void read_peer_table(std::string_view bytes, int ranks) {
  require(!key.unseal("table", bytes));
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
    case 0: data[0] < 128 ? serve_requests(bytes, false) : serve_after_hello(bytes); break;
    case 1: serve_requests(bytes, true); break;
    case 2: receive_replies(bytes, data[0] < 128); break;
    default: read_peer_table(bytes, data[0] / 64 + 1);
  }
  return 0;
}
