#include <algorithm>
#include <cstddef>
#include <random>
#include <vector>

#include <tutti/core/copy.hpp>

#include "support/checks.hpp"

TEST_CASE("a copy moves its bytes and no others, wherever they lie in their pages") {
  constexpr std::size_t pages = std::size_t{3} * 4096;
  std::vector<unsigned char> before(2 * pages);
  std::ranges::generate(
      before, [random = std::minstd_rand{1}]() mutable { return static_cast<unsigned char>(random()); });
  for (const std::size_t distance : {pages - 1, pages, pages + 1, pages + 16, pages + 31, pages + 32}) {
    for (const std::size_t bytes : {0U, 2048U, 2049U, 4096U, 4159U}) {
      CAPTURE(distance, bytes);
      std::vector<unsigned char> memory = before, expected = before;
      for (std::size_t index = 5; index < 5 + bytes; ++index) expected[index + distance] = before[index];
      tutti::detail::copy_bytes(&memory[5 + distance], &memory[5], bytes);
      CHECK(std::ranges::equal(memory, expected));
    }
  }
}
