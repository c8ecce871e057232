// The rendezvous' store, with clients that behave and clients that do not.
#include <random>

#include <malloc.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <tutti/bootstrap/store_server.hpp>
#include <tutti/os/random.hpp>

#include "fixtures.hpp"

using namespace support;
using namespace tutti::detail;

namespace {

struct Store {
  ReservedPort port;
  StoreServer server{listen_at(port.at), Key{"ours"}};

  [[nodiscard]] StoreClient client() const { return connect_client(port.at, "ours"); }
  [[nodiscard]] Descriptor raw_connection() const { return connect_to(port.at, Deadline{long_timeout}); }
};

void send_bytes(const Descriptor& socket, std::string_view bytes) {
  REQUIRE(::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) ==
          static_cast<ssize_t>(bytes.size()));
}

bool is_dropped(const Descriptor& socket) {
  char byte = 0;
  return socket.wait_for(POLLIN, Deadline{long_timeout}) && ::recv(socket.get(), &byte, 1, 0) <= 0;
}

/// Root cannot either, in a user namespace that does not map `user`.
bool can_become(uid_t user) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(::geteuid() == 0 && ::seteuid(user) == 0 ? 0 : 1);
  int status = 1;
  return ::waitpid(child, &status, 0) == child && status == 0;
}

std::string request(Opcode opcode, std::initializer_list<std::string_view> strings) {
  std::string bytes{bytes_of(opcode)};
  for (const std::string_view string : strings) put_string(bytes, string);
  return bytes;
}

}  // namespace

TEST_CASE("the store sets, gets, counts and wakes waiters", "[launch]") {
  Store store;
  StoreClient client = store.client();
  StoreClient waiter = store.client();
  const std::string binary{"a\0b", 3};

  waiter.begin_wait("key");
  CHECK_FALSE(client.has("key"));
  CHECK(client.set_if_absent("key", binary) == binary);
  CHECK(waiter.finish_wait("key") == binary);
  CHECK(client.set_if_absent("key", "later") == binary);
  client.set("key", "other");
  CHECK(client.get("key") == "other");
  client.erase("key");
  CHECK_FALSE(client.has("key"));
  CHECK(client.increment("count") == 1);
  CHECK(waiter.increment("count") == 2);

  for (int number = 0; number < 3000; ++number) client.set(text({"many/", number}), text({number}));
  for (int number = 0; number < 3000; ++number) CHECK(client.get(text({"many/", number})) == text({number}));
}

TEST_CASE("set_on_disconnect sets a key that has no value", "[launch]") {
  Store store;
  store.server.set("set", "first");
  for (const char* key : {"set", "open"}) store.client().set_on_disconnect(key, "gone");
  StoreClient waiter = store.client();
  waiter.begin_wait("open");
  CHECK(waiter.finish_wait("open") == "gone");
  CHECK(waiter.get("set") == "first");
}

TEST_CASE("without the key nothing can be read or written", "[launch]") {
  Store store;
  store.server.set("key", "secret");
  for (const char* token : {"", "our", "ourS", "ours2"}) {
    StoreClient client = connect_client(store.port.at, token);
    CHECK(client.status() == StoreClient::Status::wrong_key);
  }
  for (const std::string& bytes : {request(Opcode::get, {"key"}), request(Opcode::set, {"key", "changed"})}) {
    const Descriptor socket = store.raw_connection();
    send_bytes(socket, bytes);
    CHECK(is_dropped(socket));
  }
  CHECK(store.client().get("key") == "secret");
}

TEST_CASE("garbage and silence do not disturb the store", "[launch]") {
  Store store;
  StoreClient established = store.client();
  std::mt19937 random{1};
  for (int round = 0; round < 200; ++round) {
    std::string garbage;
    for (auto count = random() % 64; count > 0; --count)
      garbage += static_cast<char>(random() % 3 == 0 ? random() : 0);
    round % 2 == 0 ? send_bytes(store.client().socket(), garbage)
                   : send_bytes(store.raw_connection(), garbage);
  }
  std::vector<Descriptor> silent;
  for (std::size_t count = 0; count < StoreServer::max_unauthenticated + 20; ++count)
    silent.push_back(store.raw_connection());
  CHECK(is_dropped(silent.front()));
  CHECK(established.increment("count") == 1);
  CHECK(store.client().increment("count") == 2);
}

TEST_CASE("silent connections cannot use up the store's descriptors", "[launch]") {
  const ReservedPort port;
  tutti::on_ranks(2, [&] {
    if (std::atoi(std::getenv("RANK")) == 0) {
      StoreServer server{listen_at(port.at), Key{"ours"}};
      const auto limit = static_cast<rlim_t>(::dup(STDERR_FILENO)) + 30;
      const rlimit few{limit, limit};
      REQUIRE(::setrlimit(RLIMIT_NOFILE, &few) == 0);
      server.set("limited", "yes");
      return wait_until([&] { return server.get("done") == "yes"; });
    }
    wait_until([&] { return connect_client(port.at, "ours").has("limited"); });
    Descriptor silent[200];
    for (Descriptor& socket : silent) socket = connect_to(port.at, Deadline{long_timeout});
    CHECK(is_dropped(silent[0]));
    connect_client(port.at, "ours").set("done", "yes");
  });
}

TEST_CASE("a store on a Unix socket is closed to other users", "[launch]") {
  constexpr uid_t nobody = 65'534;
  SKIP_UNLESS(can_become(nobody), "only root can act as another user");
  const Endpoint at{text({"tutti-test-", random_u64()}), 0, true};
  tutti::on_ranks(1, [&] {
    const StoreServer server{listen_at(at), Key{""}};
    CHECK(connect_client(at).is_open());
    // The server's thread keeps its user, as the raw call changes this thread's alone.
    REQUIRE(::syscall(SYS_setresuid, -1, nobody, -1) == 0);
    CHECK(is_dropped(connect_to(at, Deadline{long_timeout})));
    CHECK(StoreClient{at, Deadline{long_timeout}}.status() == StoreClient::Status::foreign);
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

  std::string buffer(1 << 20, '\0');
  for (std::size_t remaining = 2 * (8 + large.size()); remaining > 0;) {
    const ssize_t count = slow.socket().wait_for(POLLIN, Deadline{long_timeout})
                              ? ::recv(slow.socket().get(), buffer.data(), buffer.size(), 0)
                              : 0;
    if (count <= 0) FAIL(remaining << " bytes never came");
    remaining -= static_cast<std::size_t>(count);
  }
}

TEST_CASE("one cap holds for all clients' unfinished requests and unread replies", "[launch]") {
  const auto heap_bytes = [] { return ::mallinfo2().uordblks + ::mallinfo2().hblkhd; };
  Store store;
  const std::string large(max_value_bytes, 'x');
  store.server.set("large", large);
  std::string unfinished = request(Opcode::set, {"key", large});
  unfinished.pop_back();
  const std::size_t before = heap_bytes();
  std::vector<StoreClient> readers, writers;
  for (int count = 0; count < 20; ++count) {
    readers.emplace_back(store.client()).begin_get("large");
    const Descriptor& socket = writers.emplace_back(store.client()).socket();
    for (std::string_view rest = unfinished;
         !rest.empty() && socket.wait_for(POLLOUT, Deadline{long_timeout});) {
      const ssize_t sent = ::send(socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
      rest.remove_prefix(sent < 0 ? rest.size() : static_cast<std::size_t>(sent));
    }
  }
  CHECK(store.client().increment("count") == 1);
  CHECK(heap_bytes() <= before + StoreTable::max_stored_bytes + 2 * max_value_bytes);
  const auto was_dropped = [](const StoreClient& client) {
    return client.socket().wait_for(POLLIN, Deadline{Milliseconds{0}});
  };
  wait_until([&] { return std::ranges::count_if(writers, was_dropped) >= 5; });
  CHECK(readers.back().finish_get().size() == large.size());
}

TEST_CASE("the store refuses what is over its limits", "[launch]") {
  Store store;
  StoreClient client = store.client();
  CHECK(client.set_if_absent(std::string(max_key_bytes, 'k'), "fits") == "fits");
  CHECK(client.set_if_absent(std::string(max_key_bytes + 1, 'k'), "does not").empty());
  CHECK(client.status() == StoreClient::Status::closed);

  // The length alone is enough: the bytes are not waited for.
  client = store.client();
  std::string header = request(Opcode::set, {"key"});
  put<std::uint64_t>(header, max_value_bytes + 1);
  send_bytes(client.socket(), header);
  CHECK(is_dropped(client.socket()));

  StoreTable table;
  const std::string large(max_value_bytes, 'x');
  int stored = 0;
  while (stored < 20 && table.set(text({stored}), large)) ++stored;
  CHECK(stored == 15);
  table.erase("0");
  CHECK(table.set("again", large));
}
