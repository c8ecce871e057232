// The code that the manual's pages on collectives and memory show.
#include "support/suite.hpp"

using namespace support;

TEST_CASE("the manual's collectives do what it says") {
  on_world(2, [](Comm& world) {
    const Stream own;
    const Backend::Stream stream = own.get();
    auto grads = upload(world, std::vector(8, 1.0F));
    auto logits = upload(world, counting(6, 0.0F));
    auto all_logits = tutti::allocate<float>(world, 12);

    tutti::all_reduce(world, grads, tutti::avg);
    tutti::all_gather(world, tutti::view(logits, {2, 3}), all_logits, tutti::Dim{-1});
    CHECK(download(world, all_logits) == std::vector<float>{0, 1, 2, 0, 1, 2, 3, 4, 5, 3, 4, 5});

    tutti::Work work = tutti::all_reduce(world.on(stream).async(), grads);
    // Work that is enqueued on `stream` here runs beside the all-reduce.
    work.wait();
    own.synchronize();

    auto received = tutti::allocate<float>(world, 8);
    {
      tutti::Group group{world};
      tutti::send(group, grads, (world.rank() + 1) % world.size());
      tutti::recv(group, received, (world.rank() + world.size() - 1) % world.size());
    }  // one launch here
    CHECK(download(world, received) == std::vector(8, 2.0F));

    const int batch = 2, vocab = 50;
    auto scratch =
        tutti::MemoryBuffer<Backend>::instance().get<float>(world.on(stream), "logits", {batch, vocab});
    CHECK(scratch.size() == 100);
  });
}
