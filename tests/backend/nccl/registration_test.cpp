// Also built against NCCL 2.18, which cannot register.
#include <span>

#include "faults/faults.hpp"
#include "support/double/control.hpp"

using namespace support;

TEST_CASE("a buffer is registered for a scope") {
  constexpr std::size_t one = NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0) ? 1 : 0;
  tutti::on_ranks(2, [&] {
    std::optional<Comm> started = start();
    const Comm& world = *started;
    auto gradients = upload(world, std::vector(8, world.rank() + 1));
    {
      const tutti::Registration registered = tutti::register_buffer(world, gradients);
      tutti::all_reduce(world, gradients);
      CHECK(doubled::live().registrations == one);
    }
    CHECK(doubled::live().registrations == 0);
    CHECK(download(world, gradients) == std::vector(8, 3));

    tutti::Registration kept = tutti::register_buffer(world, gradients.subview(0, 0));
    CHECK(doubled::live().registrations == 0);
    kept = tutti::register_buffer(world, gradients.subview(0, 4));
    kept = tutti::register_buffer(world, gradients.subview(4, 4));
    CHECK(doubled::live().registrations == one);

    std::vector<int> on_the_host(4);
    check_throws<tutti::ArgumentError>([&] { kept = tutti::register_buffer(world, std::span{on_the_host}); },
                                       {"host memory", "in register_buffer"});
    tutti::barrier(world);
    started.reset();
    kept = {};
    gradients = {};
    CHECK(faults::eventually([] { return doubled::live() == doubled::Live{}; }));
  });
}

TEST_CASE("a symmetric array that outlives its communicator is given back, with its window", "[faults]") {
  const bool aborts = GENERATE(false, true);
  const faults::Gate idle;
  tutti::on_ranks(2, [&] {
    Array<int> symmetric;
    {
      const Comm world = start();
      symmetric = tutti::allocate_symmetric<int>(world, 8);
      tutti::all_reduce(world, symmetric);
      world.synchronize();
      idle.meet(2);
      if (aborts) world.abort("enough");
    }
    REQUIRE(faults::eventually([] { return doubled::live().communicators == 0; }));
    CHECK(doubled::live().registrations == 0);
    CHECK(cudaMemsetAsync(symmetric.data(), 0, 8 * sizeof(int)) == cudaSuccess);
    symmetric = {};
    CHECK(faults::eventually([] { return doubled::live() == doubled::Live{}; }));
  });
}

TEST_CASE("a window that is released after the ranks have agreed to keep it stays registered") {
  tutti::detail::nccl::Registrations registrations;
  const tutti::detail::Allocation memory[] = {std::make_shared<std::byte>(), std::make_shared<std::byte>()};
  for (const std::uint32_t number : {1U, 2U})
    registrations.release(registrations.add({}, number, memory[number - 1]).id);
  registrations.deregister_released(nullptr, std::vector<std::uint32_t>{2});
  CHECK(memory[0].use_count() == 1);
  CHECK(memory[1].use_count() == 2);
  registrations.deregister_released(nullptr);
  CHECK(registrations.empty());
}
