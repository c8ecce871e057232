// The MAC, sealed messages, and the handshake of tutti's stores.
#include <tutti/backend/nccl/watchdog/control_plane.hpp>

#include "fixtures.hpp"

using namespace support;
using namespace tutti::detail;

namespace {

std::string hmac(std::string_view key, std::string_view data) { return to_hex(Key{key}.mac({data})); }

Descriptor accept_one(const Descriptor& listener) {
  REQUIRE(listener.wait_for(POLLIN, Deadline{long_timeout}));
  return Descriptor{::accept(listener.get(), nullptr, nullptr)};
}

/// What arrives until the other side hangs up, or `most` bytes have.
std::string read_from(const Descriptor& socket, std::size_t most = SIZE_MAX) {
  std::string bytes;
  for (char byte = 0; bytes.size() < most && socket.wait_for(POLLIN, Deadline{long_timeout}) &&
                      ::recv(socket.get(), &byte, 1, 0) == 1;)
    bytes += byte;
  return bytes;
}

// The sizes of a handshake's messages. The first comes after `validate`.
constexpr std::size_t confirm_bytes = 1 + 8 + Key::mac_bytes;
constexpr std::size_t hello_bytes = 5 + 8 + nonce_bytes + confirm_bytes;
constexpr std::size_t reply_bytes = 4 + 8 + nonce_bytes + 8 + Key::mac_bytes;

}  // namespace

TEST_CASE("SHA-256 and its HMAC give the published values", "[launch]") {
  // NIST's examples for FIPS 180.
  const auto sha256 = [](std::string_view data) { return to_hex(Sha256{}.add(data).finish()); };
  CHECK(sha256("") == "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  CHECK(sha256("abc") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  CHECK(sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq") ==
        "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  CHECK(sha256(std::string(1'000'000, 'a')) ==
        "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");

  // RFC 4231, cases 1 to 7. The fifth is cut to 128 bits.
  std::string rising;
  for (char byte = 1; byte <= 25; ++byte) rising += byte;
  const std::string long_key(131, '\xaa');
  CHECK(hmac(std::string(20, '\x0b'), "Hi There") ==
        "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
  CHECK(hmac("Jefe", "what do ya want for nothing?") ==
        "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  CHECK(hmac(std::string(20, '\xaa'), std::string(50, '\xdd')) ==
        "773ea91e36800e46854db8ebd09181a72959098b3ef8c122d9635514ced565fe");
  CHECK(hmac(rising, std::string(50, '\xcd')) ==
        "82558a389a443c0ea4cc819899f2083a85f0faa3e578f8077a2e3ff46729665b");
  CHECK(
      hmac(std::string(20, '\x0c'), "Test With Truncation").starts_with("a3b6167473100ee06e0c796c2955552b"));
  CHECK(hmac(long_key, "Test Using Larger Than Block-Size Key - Hash Key First") ==
        "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
  CHECK(hmac(long_key,
             "This is a test using a larger than block-size key and a larger than block-size data. The key "
             "needs to be hashed before being used by the HMAC algorithm.") ==
        "9b09ffa71b942fcb27635fbcd5b0e944bfdc63644f0713938a7f51535c3a35e2");

  // Every length of key and of padding, chained. Python's hmac module gave the value.
  std::string chain;
  for (std::size_t length = 0; length < 200; ++length)
    chain = Key{std::string(length, 'k')}.mac({chain, std::string(length, 'm')});
  CHECK(to_hex(chain) == "7561fdb690406fedaa079ce217adf9cd8918547e6eff1509648f13b237735841");
}

TEST_CASE("a sealed message opens only unchanged, with its key and context", "[launch]") {
  const Key key{"ours"};
  for (const std::size_t length : {0U, 1U, 32U, 100U}) {
    const std::string message(length, 'm');
    const std::string sealed = key.seal("context", message);
    CHECK((key.unseal("context", sealed) == message));
    CHECK(sealed != key.seal("context", message));
    CHECK(sealed.find("mmmmmm") == std::string::npos);
    CHECK_FALSE(key.unseal("another", sealed).has_value());
    CHECK_FALSE(Key{"theirs"}.unseal("context", sealed).has_value());
    for (std::size_t i = 0; i < sealed.size(); ++i) {
      std::string changed = sealed;
      changed[i] ^= 1;
      CHECK_FALSE(key.unseal("context", changed).has_value());
      CHECK_FALSE(key.unseal("context", sealed.substr(0, i)).has_value());
    }
  }
  const std::string zeros = key.seal("", std::string(64, '\0'));
  CHECK(zeros.substr(nonce_bytes, 32) != zeros.substr(nonce_bytes + 32, 32));
}

TEST_CASE("a handshake shows no key, and neither half of it can be repeated", "[launch]") {
  const std::string token = "the job's own token";
  const ReservedPort real, held;
  StoreServer server{listen_at(real.at), Key{token}};
  server.set("key", "value");
  const Descriptor listener = listen_at(held.at);

  // A program that holds the port passes one handshake on, and keeps what it saw.
  StoreClient client{held.at, Deadline{long_timeout}};
  client.begin_auth(Key{token});
  const Descriptor to_client = accept_one(listener);
  const Descriptor to_server = connect_to(real.at, Deadline{long_timeout});
  const std::string hello = read_from(to_client, hello_bytes);
  REQUIRE(to_server.write(hello));
  const std::string reply = read_from(to_server, reply_bytes);
  REQUIRE(to_client.write(reply));
  client.finish_auth();
  REQUIRE(client.is_open());
  client.begin_get("key");
  client = {};
  const std::string rest = read_from(to_client);
  REQUIRE(to_server.write(rest));
  CHECK(read_from(to_server, 13).ends_with("value"));
  CHECK((hello + reply + rest).find(token) == std::string::npos);

  for (const std::string& bytes : {hello + rest, hello + rest.substr(confirm_bytes)}) {
    const Descriptor again = connect_to(real.at, Deadline{long_timeout});
    REQUIRE(again.write(bytes));
    CHECK(read_from(again, reply_bytes + 1).size() == reply_bytes);
  }
  client = {held.at, Deadline{long_timeout}};
  client.begin_auth(Key{token});
  const Descriptor pretender = accept_one(listener);
  REQUIRE(pretender.write(reply));
  client.finish_auth();
  CHECK(client.status() == StoreClient::Status::foreign);
}

TEST_CASE("Nccl's control plane serves only the job, and tells nothing to a program on a dead rank's port",
          "[launch]") {
  using nccl::Topic;
  const std::string id = "NCCL's id for the survivors";
  std::vector<PeerInfo> peers(3);
  nccl::ControlPlane sender{true, peers[0]}, receiver{true, peers[1]};
  const ReservedPort port;
  const Descriptor listener = listen_at(port.at);
  peers[2].store_port = port.at.port;
  peers[2].store_secret = {random_u64(), random_u64()};
  for (PeerInfo& peer : peers) port.at.host.copy(peer.host, sizeof peer.host - 1);
  sender.peers = peers;
  receiver.attach(7, [](const nccl::RequestHeader&, std::string_view body) { return std::string{body}; });

  wait_until([&] { return sender.call_once(1, {7, Topic::survivors, 0}, id).bytes == id; });
  for (const std::string_view guess : {std::string_view{}, bytes_of(peers[0].store_secret)})
    CHECK(connect_client({port.at.host, peers[1].store_port}, guess).status() ==
          StoreClient::Status::wrong_key);

  sender.call_all(std::vector{2}, {7, Topic::survivors, 0}, id);
  const std::string seen = read_from(accept_one(listener));
  CHECK(seen.size() > hello_bytes + id.size());
  CHECK(seen.find(id) == std::string::npos);
  CHECK(seen.find(bytes_of(peers[2].store_secret[0])) == std::string::npos);
}
