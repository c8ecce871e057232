// The cost of many parameters. A step that is quadratic in them takes longer than the limit of a test.
#include <string>

#include <malloc.h>

#include "support/suite.hpp"

using namespace support;

TEST_CASE("40,000 parameters are marked and reduced in a kilobyte each", "[layout]") {
  on_world(2, [](Comm& world) {
    constexpr std::size_t count = 40'000;
    const tutti::ParallelContext ctx{world, {.tp = 2}};
    std::vector<float> values(count, static_cast<float>(world.rank()));
    std::vector<float> gradients(count, 1);
    const std::size_t before = mallinfo2().uordblks;
    tutti::Parameters parameters{ctx};
    for (std::size_t index = count; index-- > 0;) {
      const std::string name = "w" + std::to_string(index);
      parameters.add(name, std::span{&values[index], 1}, std::span{&gradients[index], 1});
      if (index % 4 == 0) parameters.mark_sharded(name, ctx.tp(), {.split_dim = 0});
      parameters.mark_tied(name, index % 4 == 0 ? ctx.pp() : ctx.tp(),
                           {.key = std::to_string(count - index)});
    }
    CHECK(mallinfo2().uordblks - before < count * 1024);
    reduce_gradients(parameters);
    CHECK(std::accumulate(gradients.begin(), gradients.end(), 0.0) == 10'000 + 2 * 30'000);
  });
}
