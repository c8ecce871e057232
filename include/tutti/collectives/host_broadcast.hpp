#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

#include <tutti/comm/submit.hpp>
#include <tutti/memory/allocating_step.hpp>
#include <tutti/os/environment.hpp>

namespace tutti {

/// The most bytes that an object, a list of objects, or a dictionary without its tensors, takes on its way.
inline constexpr std::size_t max_object_bytes = std::size_t{64} << 20;

namespace detail {

/// Broadcasts host bytes whose length only the root knows, in two launches: an all-gather of headers, and a
/// broadcast. If an ArgumentError keeps the root from making the bytes, all ranks throw it.
template <Backend B>
class HostBroadcast {
 public:
  HostBroadcast(CommState<B>& comm, int root, Origin origin, const Site& site)
      : comm_{comm}, info_{comm.info()}, root_{root}, origin_{origin}, site_{site} {
    Op call = broadcast_of({});
    Validation{call, info_}.run();
  }

  /// The bytes that `prepare` returns on the root. `type` says what this rank takes them for.
  template <std::invocable Prepare>
  std::string run(std::string_view type, Prepare prepare) const {
    std::string bytes;
    std::exception_ptr refusal;
    if (info_.rank == root_) {
      allocating_step(comm_, origin_.name, site_, [&] {
        try {
          bytes = prepare();
        } catch (const ArgumentError& error) {
          refusal = std::current_exception();
          bytes = std::string_view{reason_of(error)}.substr(0, longest_refusal);
        }
      });
    }
    const Header from_root = agree_on(type, bytes.size(), refusal != nullptr);
    allocating_step(comm_, origin_.name, site_, [&] { bytes.resize(from_root.bytes); });
    run_on_host(comm_, broadcast_of(region_of(bytes)));
    if (refusal) std::rethrow_exception(refusal);
    if (from_root.refused != 0) info_.refuse(origin_.name, site_, {"the root's input is bad: ", bytes});
    return bytes;
  }

  /// Fails the communicator, because the root's message cannot be parsed.
  void fail_as_malformed() const {
    comm_.fail_for_mismatch(origin_.name, site_,
                            {info_.who(info_.rank), " of ", info_.label(), " cannot read what ",
                             info_.who(root_), " sent; do they run the same program?"});
  }

 private:
  static constexpr std::size_t longest_refusal = 4000;

  struct Header {
    std::uint64_t bytes;
    std::uint64_t type_digest;
    std::int32_t root;
    std::uint32_t refused;
    char type[104];  // the start of its name, for messages

    [[nodiscard]] std::string describe() const {
      const std::string_view name{type, sizeof type};
      return text({name.substr(0, name.find('\0')), " with root ", root});
    }
  };

  [[nodiscard]] Op broadcast_of(Region bytes) const {
    return {
        .kind = Kind::broadcast, .origin = origin_, .root = root_, .in = bytes, .out = bytes, .site = site_};
  }

  /// Checks that all ranks expect one type from one root, and returns the root's header.
  [[nodiscard]] Header agree_on(std::string_view type, std::size_t bytes, bool refused) const {
    Header own{.bytes = bytes, .type_digest = 0, .root = root_, .refused = refused, .type = {}};
    type.copy(own.type, sizeof own.type);
    for (const char letter : type) own.type_digest = mix(own.type_digest, static_cast<unsigned char>(letter));
    const auto headers = gather_values(comm_, own, origin_, site_);
    for (int rank = 0; const Header& header : headers) {
      if (header.type_digest != headers[0].type_digest || header.root != headers[0].root) {
        comm_.fail_for_disagreement(origin_.name, site_, origin_.name, headers[0].describe(), rank,
                                    header.describe());
      }
      ++rank;
    }
    if (headers[to_size(root_)].bytes > max_object_bytes) fail_as_malformed();
    return headers[to_size(root_)];
  }

  CommState<B>& comm_;
  const CommInfo& info_;
  int root_;
  Origin origin_;
  Site site_;
};

}  // namespace detail
}  // namespace tutti
