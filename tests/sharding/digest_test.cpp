#include <cstdint>
#include <string>

#include <tutti/core/hash.hpp>

#include "support/checks.hpp"

TEST_CASE("digests are those of libxxhash's XXH64") {
  const struct {
    std::size_t length;
    std::uint64_t unseeded, seeded;
  } rows[] = {{0, 0xEF46DB3751D8E999, 0xAC75FDA2929B17EF},  {1, 0x0249AC40CBC8F63E, 0x345B22794E2722A9},
              {4, 0x1D965DC8303FDB95, 0xAE747A1CF4BD4F9B},  {8, 0x4A564B9D4BDC6008, 0xFB5003E9E3BE74D7},
              {31, 0x100F362FAAE5BABC, 0xE3B59C23CECD66FF}, {32, 0x5AFFA255B2CBEAFF, 0xA9EFC30686012358},
              {33, 0xB6615F3425BF7335, 0xCA4021C761B14DD8}, {222, 0x5A9A9583126EE339, 0x8A839F8D579994A6}};
  for (const auto& row : rows) {
    std::string bytes;
    for (std::size_t i = 0; i < row.length; ++i) bytes += static_cast<char>(i * i + 3 * i + 200);
    CHECK(tutti::detail::digest_of(bytes) == row.unseeded);
    CHECK(tutti::detail::digest_of(bytes, 2'654'435'761) == row.seeded);
  }
}
