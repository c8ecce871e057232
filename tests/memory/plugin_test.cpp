// Built header-only, as the shared library is.
#include <tutti/catch2.hpp>
#include <tutti/tutti.hpp>

extern float* scratch_in_plugin();

TEST_CASE("a shared library with hidden visibility has the same pool, and sees what calls hold") {
  tutti::on_ranks<tutti::Host>(1, [](tutti::Communicator<tutti::Host>& world) {
    const auto scratch = tutti::MemoryBuffer<tutti::Host>::instance().get<float>("shared", {8});
    CHECK(scratch_in_plugin() == scratch.data());
    tutti::Group group{world};
    tutti::broadcast(group, scratch, 0);
    float* another = scratch_in_plugin();
    CHECK(another != scratch.data());
    tutti::broadcast(group, tutti::view(another, 8), 0);
    CHECK(scratch_in_plugin() != another);
  });
}
