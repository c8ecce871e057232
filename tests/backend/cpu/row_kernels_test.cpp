// The arithmetic of row kernels at each vector width, compiled with optimisation.
#include "row_kernel_checks.hpp"
#include "support/suite.hpp"

TEST_CASE("row kernels give the same bits at every vector width, and exp is within two units") {
  using namespace kernel_checks;
  for (const auto width : {cpu::VectorWidth::portable, cpu::VectorWidth::avx2, cpu::VectorWidth::avx512}) {
    if (width > cpu::widest_vectors()) continue;
    CAPTURE(width);
    const std::string wrong = check_row_kernels(row_kernels(), width);
    INFO(wrong);
    CHECK(wrong.empty());
  }
}
