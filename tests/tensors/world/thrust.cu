// Thrust's vectors under nvcc, on the double of CUDA and NCCL. The double runs no kernels, so the vectors are
// filled by copies.
#include <thrust/device_vector.h>
#include <thrust/host_vector.h>
#include <thrust/universal_vector.h>

#include <cuda/std/array>

#include <tutti/nccl.hpp>
#include <tutti/tutti.hpp>

#include "../mdspan_cases.hpp"

using OnGpu = tutti::Communicator<tutti::Nccl>;
using OnCpu = tutti::Communicator<tutti::Host>;
using tutti::WritableOn;

static_assert(WritableOn<thrust::device_vector<float>&, OnGpu> &&
              !WritableOn<thrust::device_vector<float>&, OnCpu>);
static_assert(!WritableOn<thrust::host_vector<float>&, OnGpu> &&
              WritableOn<thrust::host_vector<float>&, OnCpu>);
static_assert(WritableOn<thrust::universal_vector<float>&, OnGpu> &&
              WritableOn<thrust::universal_vector<float>&, OnCpu>);
static_assert(!WritableOn<cuda::std::array<float, 2>&, OnGpu> &&
              WritableOn<cuda::std::array<float, 2>&, OnCpu>);
static_assert(!WritableOn<const thrust::device_vector<float>&, OnGpu> &&
              tutti::ReadableOn<const thrust::device_vector<float>&, OnGpu>);
static_assert(!WritableOn<thrust::device_vector<float>, tutti::Async<tutti::Nccl>> &&
              !WritableOn<thrust::universal_vector<float>, tutti::Async<tutti::Nccl>>);
static_assert(!WritableOn<decltype(tutti::view(thrust::device_ptr<float>{}, 0)), OnCpu>);

// The double has no managed memory, and only the device touches it here.
cudaError_t cudaMallocManaged(void** pointer, size_t bytes, unsigned /*flags*/) {
  return cudaMalloc(pointer, bytes);
}

int main() {
  using tensors::expect;
  using tensors::Floats;
  return tutti::spawn(2, [] {
    const auto world = tutti::init<tutti::Nccl>();
    const Floats own = world.rank() == 0 ? Floats{0, 1, 2, 3} : Floats{10, 11, 12, 13};
    const Floats zeros(8);
    thrust::device_vector<float> part(own.begin(), own.end());
    thrust::universal_vector<float> whole(zeros.begin(), zeros.end());
    thrust::host_vector<float> result(8);

    tutti::all_gather(world, tutti::view(part, {2, 2}), whole, tutti::Dim{1});
    tutti::copy(world, whole, result);
    expect(Floats(result.begin(), result.end()) == Floats{0, 1, 10, 11, 2, 3, 12, 13});

    tutti::all_reduce(world, part);
    tutti::all_reduce(world, tutti::view(part.data() + 2, 2));
    expect(tensors::values_of(world, part) == Floats{10, 12, 28, 32});
    tensors::check_mdspan(world);
  });
}
