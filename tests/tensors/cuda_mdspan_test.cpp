// CUDA's mdspan and array, under the host compiler.
#include "mdspan_cases.hpp"
#include "support/suite.hpp"

#if CCCL_VERSION >= 3000000
#include <cuda/mdspan>

static_assert(tutti::Writable<cuda::restrict_mdspan<float, tensors::Extents>>);
static_assert(tutti::Writable<cuda::std::mdspan<float, tensors::Extents, cuda::std::layout_right,
                                                cuda::std::aligned_accessor<float, 16>>>);
#endif

TEST_CASE("CUDA's mdspan goes in with its shape, unless it is strided") {
  support::on_world(2, tensors::check_mdspan<support::Backend>);
}
