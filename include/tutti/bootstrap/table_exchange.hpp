#pragma once

#include <string>
#include <string_view>

#include <tutti/core/error.hpp>

namespace tutti::detail {

struct JobConfig;
struct PeerInfo;

/// A way for ranks to get the peer table that needs no address.
class TableExchange {
 public:
  /// Collective. Returns rank 0's `table_header`, followed by each rank's `own`.
  virtual std::string exchange(const JobConfig& job, const PeerInfo& own, std::string_view table_header,
                               const Site& site) = 0;

 protected:
  ~TableExchange() = default;
};

}  // namespace tutti::detail
