// The standard's mdspan, which needs C++23 and a library that has it. standard_mdspan.sh builds this with
// libc++.
#include <tutti/tutti.hpp>

#include "../mdspan_cases.hpp"

int main() {
  return tutti::spawn(2, [] {
    setenv("TUTTI_TIMEOUT", "62.5", 1);  // libc++ has no from_chars for it
    const auto world = tutti::init<tutti::Host>();
    tensors::expect(world.timeout().count() == 62'500);
    tensors::check_mdspan(world);
  });
}
