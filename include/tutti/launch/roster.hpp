#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/core/team.hpp>
#include <tutti/launch/wire.hpp>

namespace tutti::detail {

/// What a rank tells the others about itself.
struct Card {
  std::uint64_t machine = 0;
  std::uint64_t secret = 0;      ///< the token of the rank's own store, if it has one
  std::uint64_t nccl_host = 0;   ///< equal for ranks that NCCL joins without its network
  std::uint64_t shm_domain = 0;  ///< equal for ranks that can map each other's memory; 0 if it maps none
  std::int32_t max_ctas = 0;     ///< 0 if it gave none
  std::int32_t port = 0;         ///< and that store's port
  std::int32_t process = 0;
  std::uint8_t checks = 0;  ///< whether it asks for `Options::check`
  char host[59]{};          ///< numeric; rank 0's machine leaves it empty, and each reader fills it in
};

/// What every rank knows once all have met.
struct Meeting {
  Team team;
  std::vector<Card> cards;
  std::string gift;  ///< rank 0's bytes for everyone

  /// Takes in a roster: the team's id, the gift, and a card for each of the team's ranks. False if it is
  /// anything else.
  [[gnu::cold]] bool read(std::string_view roster) {
    Reader reader{roster};
    team.id = reader.take<std::uint64_t>();
    gift = reader.take_string(max_key_bytes);
    if (reader.rest().size() != to_size(team.size) * sizeof(Card)) return false;
    cards = std::vector<Card>(to_size(team.size));
    for (Card& card : cards) {
      card = reader.take<Card>();
      card.host[sizeof card.host - 1] = '\0';
      team.world_ranks.push_back(static_cast<int>(team.world_ranks.size()));
    }
    return reader.fine();
  }
};

}  // namespace tutti::detail
