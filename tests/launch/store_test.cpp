// The store at which ranks meet, with clients that behave and clients that do not.
#include <random>

#include <sys/resource.h>
#include <sys/syscall.h>

#include <tutti/bootstrap/store_server.hpp>
#include <tutti/os/random.hpp>

#include "fixtures.hpp"

using namespace support;
using namespace tutti::detail;

namespace {

struct Store {
  ReservedPort port;
  StoreServer server{listen_at(port.at), "ours"};

  [[nodiscard]] StoreClient client() const { return visit(port.at, "ours"); }
  [[nodiscard]] Descriptor stranger() const { return connect_to(port.at, Deadline{ample}); }
};

void send_bytes(const Descriptor& socket, std::string_view bytes) {
  REQUIRE(::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) ==
          static_cast<ssize_t>(bytes.size()));
}

bool is_dropped(const Descriptor& socket) {
  char byte = 0;
  return socket.wait_for(POLLIN, Deadline{ample}) && ::recv(socket.get(), &byte, 1, 0) <= 0;
}

std::string request(Opcode opcode, std::initializer_list<std::string_view> strings) {
  std::string bytes{bytes_of(opcode)};
  for (const std::string_view string : strings) put_string(bytes, string);
  return bytes;
}

}  // namespace

TEST_CASE("the store keeps, counts and tells", "[launch]") {
  Store store;
  StoreClient client = store.client();
  StoreClient waiter = store.client();
  const std::string binary{"a\0b", 3};

  waiter.begin_wait("key");
  CHECK_FALSE(client.has("key"));
  CHECK(client.propose("key", binary) == binary);
  CHECK(waiter.finish_wait("key") == binary);
  CHECK(client.propose("key", "later") == binary);
  client.set("key", "other");
  CHECK(client.get("key") == "other");
  client.erase("key");
  CHECK_FALSE(client.has("key"));
  CHECK(client.increment("count") == 1);
  CHECK(waiter.increment("count") == 2);

  for (int number = 0; number < 3000; ++number) client.set(text({"many/", number}), text({number}));
  for (int number = 0; number < 3000; ++number) CHECK(client.get(text({"many/", number})) == text({number}));
}

TEST_CASE("a will is carried out when its client goes, unless the key is set", "[launch]") {
  Store store;
  store.server.set("settled", "first");
  for (const char* key : {"settled", "open"}) store.client().leave_will(key, "gone");
  StoreClient heir = store.client();
  heir.begin_wait("open");
  CHECK(heir.finish_wait("open") == "gone");
  CHECK(heir.get("settled") == "first");
}

TEST_CASE("without the token nothing can be read or written", "[launch]") {
  Store store;
  store.server.set("key", "secret");
  for (const char* token : {"", "our", "ourS", "ours2"}) {
    StoreClient client = visit(store.port.at, token);
    CHECK(client.status() == StoreClient::Status::wrong_token);
  }
  for (const std::string& bytes : {request(Opcode::get, {"key"}), request(Opcode::set, {"key", "changed"})}) {
    const Descriptor stranger = store.stranger();
    send_bytes(stranger, bytes);
    CHECK(is_dropped(stranger));
  }
  CHECK(store.client().get("key") == "secret");
}

TEST_CASE("garbage and silence do not disturb the store", "[launch]") {
  Store store;
  StoreClient veteran = store.client();
  std::mt19937 random{1};
  for (int round = 0; round < 200; ++round) {
    std::string garbage = round % 2 == 0 ? request(Opcode::hello, {"ours"}) : "";
    for (auto count = random() % 64; count > 0; --count)
      garbage += static_cast<char>(random() % 3 == 0 ? random() : 0);
    send_bytes(store.stranger(), garbage);
  }
  std::vector<Descriptor> silent;
  for (std::size_t count = 0; count < StoreServer::max_strangers + 20; ++count)
    silent.push_back(store.stranger());
  CHECK(is_dropped(silent.front()));
  CHECK(veteran.increment("count") == 1);
  CHECK(store.client().increment("count") == 2);
}

TEST_CASE("silent connections cannot use up the store's descriptors", "[launch]") {
  const ReservedPort port;
  tutti::on_ranks(2, [&] {
    if (std::atoi(std::getenv("RANK")) == 0) {
      StoreServer server{listen_at(port.at), "ours"};
      const auto limit = static_cast<rlim_t>(::dup(STDERR_FILENO)) + 30;
      const rlimit few{limit, limit};
      REQUIRE(::setrlimit(RLIMIT_NOFILE, &few) == 0);
      server.set("limited", "yes");
      return wait_until([&] { return server.get("done") == "yes"; });
    }
    wait_until([&] { return visit(port.at, "ours").has("limited"); });
    Descriptor silent[200];
    for (Descriptor& socket : silent) socket = connect_to(port.at, Deadline{ample});
    CHECK(is_dropped(silent[0]));
    visit(port.at, "ours").set("done", "yes");
  });
}

TEST_CASE("a store with a local name is closed to other users", "[launch]") {
  const Endpoint at{text({"tutti-test-", random_u64()}), 0, true};
  tutti::on_ranks(1, [&] {
    const StoreServer server{listen_at(at), ""};
    CHECK(visit(at).is_open());
    // The server's thread keeps its user, as the raw call changes this thread's alone.
    constexpr uid_t nobody = 65'534;
    if (::geteuid() != 0 || ::syscall(SYS_setresuid, -1, nobody, -1) != 0) {
      std::puts("skipped: only root can act as another user");
      return;
    }
    CHECK(is_dropped(connect_to(at, Deadline{ample})));
    CHECK(StoreClient{at, Deadline{ample}}.status() == StoreClient::Status::foreign);
  });
}

TEST_CASE("a client that does not read holds up nobody, and loses nothing", "[launch]") {
  Store store;
  const std::string large(max_value_bytes, 'x');
  StoreClient client = store.client();
  client.set("large", large);
  REQUIRE(client.has("large"));
  const StoreClient slow = store.client();
  send_bytes(slow.socket(), request(Opcode::get, {"large"}) + request(Opcode::get, {"large"}));
  CHECK(client.increment("count") == 1);

  std::string room(1 << 20, '\0');
  for (std::size_t due = 2 * (8 + large.size()); due > 0;) {
    const ssize_t count = slow.socket().wait_for(POLLIN, Deadline{ample})
                              ? ::recv(slow.socket().get(), room.data(), room.size(), 0)
                              : 0;
    if (count <= 0) FAIL(due << " bytes never came");
    due -= static_cast<std::size_t>(count);
  }
}

TEST_CASE("the store refuses what is over its limits", "[launch]") {
  Store store;
  StoreClient client = store.client();
  CHECK(client.propose(std::string(max_key_bytes, 'k'), "fits") == "fits");
  CHECK(client.propose(std::string(max_key_bytes + 1, 'k'), "does not").empty());
  CHECK(client.status() == StoreClient::Status::closed);

  // The length alone is enough: the bytes are not waited for.
  client = store.client();
  std::string announcement = request(Opcode::set, {"key"});
  put<std::uint64_t>(announcement, max_value_bytes + 1);
  send_bytes(client.socket(), announcement);
  CHECK(is_dropped(client.socket()));

  StoreTable table{""};
  const std::string large(max_value_bytes, 'x');
  int stored = 0;
  while (stored < 20 && table.set(text({stored}), large)) ++stored;
  CHECK(stored == 15);
  table.erase("0");
  CHECK(table.set("again", large));
}
