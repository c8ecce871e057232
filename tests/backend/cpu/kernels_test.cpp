// Each vector width against a plain loop, bit for bit, on values that do round. This file is optimised.
#include "kernel_checks.hpp"
#include "run_kernel.hpp"
#include "support/suite.hpp"

TEST_CASE("every vector width equals a plain loop, in any FPU mode") {
  using namespace kernel_checks;
  const auto width = GENERATE(cpu::VectorWidth::portable, cpu::VectorWidth::avx2, cpu::VectorWidth::avx512);
  CAPTURE(width);
  SKIP_UNLESS(width <= cpu::widest_vectors(), "this processor lacks vectors of that width");
  const std::string wrong = check_kernels(kernels(), width);
  INFO(wrong);
  CHECK(wrong.empty());
}

TEST_CASE("the narrow floats convert alike in any FPU mode") {
  using namespace kernel_checks;
  // Volatile, so that the conversions run while the mode is set.
  const volatile std::uint16_t least = 1;
  const volatile double tiny = 0x1p-133;
  const volatile double above_tie = 1 + 0x1p-8 + 0x1p-40;
  enter_hostile_mode();
  const volatile float widened[] = {with_bits<tutti::float16>(least), with_bits<tutti::float8_e4m3>(least),
                                    with_bits<tutti::float8_e5m2>(least), with_bits<tutti::bfloat16>(least)};
  const volatile std::uint16_t narrowed[] = {tutti::bfloat16{+tiny}.bits, tutti::bfloat16{+above_tie}.bits};
  std::fesetenv(FE_DFL_ENV);
  CHECK(std::vector<float>{widened[0], widened[1], widened[2], widened[3]} ==
        std::vector{0x1p-24F, 0x1p-9F, 0x1p-16F, 0x1p-133F});
  CHECK(std::vector<int>{narrowed[0], narrowed[1]} == std::vector{0x0001, 0x3F81});
}
