#include <tutti/tutti.hpp>
#include "tutti-run/launcher.hpp"

// The build defines it where it has found NCCL.
#ifndef TUTTI_NCCL_HEADER_VERSION
#define TUTTI_NCCL_HEADER_VERSION 0
#endif

int main(int argc, char** argv) {
  const auto sum_on_host = [](const tutti::Options& options, std::span<int> values) {
    auto world = tutti::init<tutti::Host>(options);
    tutti::all_reduce(world, values);
  };
  return tutti::detail::launcher_main({argv, argv + argc}, {sum_on_host, TUTTI_NCCL_HEADER_VERSION});
}
