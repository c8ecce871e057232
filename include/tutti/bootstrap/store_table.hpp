#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/bootstrap/chain.hpp>
#include <tutti/bootstrap/store_protocol.hpp>
#include <tutti/core/text.hpp>

namespace tutti::detail {

/// Handles a store's `call` and `post` requests, on the store's thread. It must not block.
class StoreService {
 public:
  virtual std::string handle(std::string_view key, std::string_view value) = 0;

 protected:
  ~StoreService() = default;
};

/// A store's contents, and its side of the protocol. It knows nothing of sockets.
class StoreTable {
 public:
  static constexpr std::size_t max_stored_bytes = std::size_t{256} << 20;

  /// What has passed between the store and one client.
  struct Session {
    std::string input{};
    std::string output{};
    std::string will_key{};
    std::string will{};
    bool admitted = false;
    bool broken = false;  ///< it sent what no rank would; it gets its output, and is dropped
  };

  explicit StoreTable(std::string token, StoreService* service = nullptr)
      : token_{std::move(token)}, service_{service} {}

  /// Answers the complete requests in the session's input. A wait for an absent key stays there.
  [[gnu::cold]] void serve(Session& session) {
    std::string_view rest = session.input;
    while (!session.broken && session.output.size() < max_value_bytes) {
      ByteReader request{rest};
      const bool answered = answer(request, session);
      if (request.oversized()) session.broken = true;
      if (!answered) break;
      rest = request.rest();
    }
    session.input.erase(0, session.input.size() - rest.size());
    if (session.input.size() > 3 * max_value_bytes) session.broken = true;
  }

  /// For a session that has ended. True if a key was set.
  [[gnu::cold]] bool carry_out_will(const Session& session) {
    return !session.will_key.empty() && find(session.will_key) == nullptr &&
           set(session.will_key, session.will);
  }

  /// False if the store is full.
  [[gnu::cold]] bool set(std::string_view key, std::string_view value) {
    if (stored_bytes_ + cost_of(key, value) > max_stored_bytes) return false;
    erase(key);
    stored_bytes_ += cost_of(key, value);
    Entry& entry = buckets_[bucket_of(key)].add();
    entry.key = key;
    entry.value = value;
    return true;
  }

  /// The key's value, which is empty if the key is absent.
  [[gnu::cold]] [[nodiscard]] std::string_view get(std::string_view key) const {
    const Entry* entry = find(key);
    return entry == nullptr ? std::string_view{} : entry->value;
  }

  [[gnu::cold]] std::int64_t erase(std::string_view key) {
    const Entry* found = find(key);
    if (found == nullptr) return 0;
    stored_bytes_ -= cost_of(key, found->value);
    buckets_[bucket_of(key)].erase_if([key](const Entry& entry) { return key == entry.key; });
    return 1;
  }

  template <std::invocable<const std::string&> Visit>
  void for_each_key(Visit visit) const {
    for (const Chain<Entry>& bucket : buckets_) {
      for (const Entry* entry = bucket.first(); entry != nullptr; entry = entry->next) visit(entry->key);
    }
  }

 private:
  struct Entry {
    std::string key;
    std::string value;
    Entry* next;
  };

  static constexpr std::size_t bucket_count = 1024;

  static std::size_t bucket_of(std::string_view key) {
    return std::hash<std::string_view>{}(key) % bucket_count;
  }

  [[gnu::cold]] [[nodiscard]] const Entry* find(std::string_view key) const {
    const Entry* entry = buckets_[bucket_of(key)].first();
    while (entry != nullptr && key != entry->key) entry = entry->next;
    return entry;
  }

  static std::size_t cost_of(std::string_view key, std::string_view value) {
    return 128 + key.size() + value.size();
  }

  [[gnu::cold]] bool answer(ByteReader& request, Session& session) {
    const auto opcode = request.take<Opcode>();
    if (!request.ok()) return false;
    if (opcode == Opcode::validate || opcode == Opcode::hello) return greet(opcode, request, session);
    if (!session.admitted) return refuse(session);

    // tutti asks for one key at a time.
    const bool counted = opcode == Opcode::check || opcode == Opcode::wait;
    if (counted && request.take<std::uint64_t>() != 1 && request.ok()) return refuse(session);
    const std::string_view key = request.take_string(max_key_bytes);
    const auto expected = opcode == Opcode::compare_set ? request.take_string(max_value_bytes) : "";
    const bool writes = opcode == Opcode::set || opcode == Opcode::compare_set || opcode >= Opcode::will;
    const auto value = writes ? request.take_string(max_value_bytes) : "";
    const auto addend = opcode == Opcode::add ? request.take<std::uint64_t>() : 0;
    if (!request.ok()) return false;

    switch (opcode) {
      case Opcode::set: return set(key, value) || refuse(session);
      case Opcode::compare_set:
        if (get(key) == expected && !set(key, value)) return refuse(session);
        [[fallthrough]];
      case Opcode::get: put_string(session.output, get(key)); break;
      case Opcode::add: put(session.output, add(key, addend)); break;
      case Opcode::wait:
        if (find(key) == nullptr) return false;
        [[fallthrough]];
      case Opcode::check: session.output += find(key) != nullptr ? '\0' : '\1'; break;
      case Opcode::erase: put(session.output, erase(key)); break;
      case Opcode::will:
        session.will_key = key;
        session.will = value;
        break;
      case Opcode::call:
      case Opcode::post:
        if (service_ == nullptr) return refuse(session);
        if (const std::string reply = service_->handle(key, value); opcode == Opcode::call)
          put_string(session.output, reply);
        break;
      default: return refuse(session);
    }
    return true;
  }

  [[gnu::cold]] bool greet(Opcode opcode, ByteReader& request, Session& session) const {
    if (opcode == Opcode::validate) {
      const bool valid = request.take<std::uint32_t>() == validation_word;
      return request.ok() && (valid || refuse(session));
    }
    const std::string_view shown = request.take_string(max_key_bytes);
    if (!request.ok()) return false;
    // Every byte is compared, so that the time taken does not tell how much was right.
    int difference = shown.size() == token_.size() ? 0 : 1;
    for (std::size_t i = 0; i < shown.size() && i < token_.size(); ++i) difference |= shown[i] ^ token_[i];
    session.admitted = difference == 0;
    put(session.output, session.admitted ? Greeting::welcome : Greeting::wrong_token);
    return session.admitted || refuse(session);
  }

  [[gnu::cold]] std::uint64_t add(std::string_view key, std::uint64_t addend) {
    const std::uint64_t total = std::strtoull(text({get(key)}).c_str(), nullptr, 10) + addend;
    set(key, text({total}));
    return total;
  }

  static bool refuse(Session& session) {
    session.broken = true;
    return false;
  }

  std::string token_;
  StoreService* service_;
  Chain<Entry> buckets_[bucket_count];
  std::size_t stored_bytes_ = 0;
};

}  // namespace tutti::detail
