#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/bootstrap/table_exchange.hpp>
#include <tutti/core/config.hpp>

namespace tutti {

/// A table of strings that all ranks of a job can reach, such as PyTorch's store or Redis. `get` waits until
/// the key has been set, and returns its value.
template <class Store>
concept KeyValueStore = requires(Store& store, std::string key, std::string value) {
  store.set(std::move(key), std::move(value));
  { store.get(std::move(key)) } -> std::convertible_to<std::string>;
};

namespace detail {

/// A KeyValueStore without its type.
class CallerStore final : public TableExchange {
 public:
  template <KeyValueStore Store>
  explicit CallerStore(Store* store)
      : store_{const_cast<void*>(static_cast<const void*>(store))},
        set_{[](void* erased, std::string&& key, std::string&& value) {
          static_cast<void>(static_cast<Store*>(erased)->set(std::move(key), std::move(value)));
        }},
        get_{[](void* erased, std::string&& key) -> std::string {
          return static_cast<Store*>(erased)->get(std::move(key));
        }} {}

  void set(std::string key, std::string value) const { set_(store_, std::move(key), std::move(value)); }
  [[nodiscard]] std::string get(std::string key) const { return get_(store_, std::move(key)); }

  std::string exchange(const JobConfig& job, const PeerInfo& own, std::string_view table_header,
                       const Site& site) override {
    return run_exchange(job, own, table_header, site);
  }

 private:
  [[nodiscard]] TUTTI_INLINE std::string run_exchange(const JobConfig& job, const PeerInfo& given,
                                                      std::string_view table_header, const Site& site) const;

  void* store_;
  void (*set_)(void*, std::string&&, std::string&&);
  std::string (*get_)(void*, std::string&&);
};

}  // namespace detail
}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/bootstrap/caller_store_impl.hpp>
#endif
