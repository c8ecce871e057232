// Each mistake, with the reason that its error must open with, beside a twin that compiles.
// check.py compiles this file with WRONG defined, and without.
#include <array>
#include <list>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <tutti/layers.hpp>
#include <tutti/tutti.hpp>

#ifdef WITH_CUDA
#include <thrust/device_vector.h>

#include <tutti/nccl.hpp>

#include "../tensors/mdspan_cases.hpp"

using tensors::EveryOther;
template <std::semiregular Accessor>
using Vector = cuda::std::mdspan<float, cuda::std::dextents<int, 1>, cuda::std::layout_right, Accessor>;
#endif

struct GpuFloats {
  float* start;
  int length;
};

template <>
struct tutti::buffer_traits<GpuFloats> {
  static constexpr Memory memory = Memory::device;
  static float* data(const GpuFloats& floats) { return floats.start; }
  static int size(const GpuFloats& floats) { return floats.length; }
};

template <std::semiregular Name>
struct Request {
  int steps;
  Name name;
};

template <tutti::detail::Object T>
T& some();

// clang-format off
void on_host(tutti::Communicator<tutti::Host>& comm, std::vector<float>& floats, std::span<bool> flags) {
  tutti::Group group{comm};
  [[maybe_unused]] const std::vector<float>& constant = floats;
#ifdef WRONG
  tutti::all_reduce(comm, constant);                              // the_output_buffer_is_const
  tutti::all_gather(comm, floats, std::span<const float>{});      // the_output_buffer_is_const
  tutti::recv(comm, constant, 0);                                 // the_output_buffer_is_const
  tutti::all_reduce(comm, floats, std::span<double>{});           // the_buffers_have_different_element_types
  tutti::all_to_all(comm, std::span<int>{}, std::span<unsigned>{});  // the_buffers_have_different_element_types
  tutti::all_reduce(comm, flags);                                 // bool_has_no_dtype
  tutti::reduce(comm, std::span<short>{}, 0);                     // the_element_type_has_no_dtype
  tutti::broadcast(comm, std::span<float*>{}, 0);                 // the_elements_are_pointers
  tutti::broadcast(comm, std::span<std::span<int>>{}, 0);         // the_elements_are_pointers
  tutti::send(comm, std::list<float>{}, 0);                       // the_argument_is_not_a_contiguous_buffer
  tutti::all_reduce(comm, floats.data(), floats.size());          // the_argument_is_not_a_contiguous_buffer
  tutti::all_reduce(comm, GpuFloats{});                           // the_buffer_is_in_device_memory
  tutti::send(group, std::vector<float>(4), 0);                   // a_temporary_buffer_would_be_destroyed
  tutti::all_reduce(comm.async(), std::vector<float>(4)).wait();  // a_temporary_buffer_would_be_destroyed
  tutti::all_reduce(group, floats).wait();                        // void
  tutti::all_reduce(comm.async(), floats).wait(floats.data());    // wait
  tutti::all_reduce(comm.async(), floats).wait(some<void*>());    // wait
  tutti::broadcast(comm, std::span<Request<const char*>>{}, 0);   // the_elements_are_pointers
  tutti::broadcast_object(comm, some<std::optional<std::string_view>>(), 0);  // broadcast_object
  tutti::broadcast_object(comm, some<std::array<const char*, 2>>(), 0);       // broadcast_object
  constexpr auto rows = tutti::shard_of({}, {10}, 0, 4);                             // a_chunk_does_not_divide_among_the_ranks
  constexpr auto heads = tutti::shard_of({.granule = 128}, {256}, 0, 4);             // a_chunk_does_not_divide_among_the_ranks
  constexpr auto chunks = tutti::shard_of({.contiguous_chunks = {4, 2}}, {8}, 0, 2);  // the_chunks_do_not_add_up_to_the_shape
  constexpr auto dim = tutti::shard_of({.split_dim = 1}, {8}, 0, 2);                 // the_shape_has_no_such_split_dim
  constexpr auto few = tutti::shard_heads({9, 3, 64}, 0, 10);       // the_ranks_are_more_than_the_query_heads
  tutti::scale(comm, std::span<int>{}, 2);                          // scale
  tutti::vocab_argmax(comm, floats, {0, 4}, std::span<float>{});    // vocab_argmax
#else
  tutti::all_reduce(comm, floats);
  tutti::all_gather(comm, constant, std::span<float>{});
  tutti::recv(comm, floats, 0);
  tutti::all_reduce(comm, floats, std::span<float>{});
  tutti::all_to_all(comm, std::span<long>{}, std::span<long long>{});
  tutti::broadcast(comm, flags, 0);
  tutti::broadcast(comm, std::span<short>{}, 0);
  tutti::broadcast(comm, std::span<float>{}, 0);
  tutti::broadcast(comm, std::span<std::array<int, 2>>{}, 0);
  tutti::send(comm, std::vector<float>{}, 0);
  tutti::all_reduce(comm, tutti::view(floats.data(), floats.size()));
  static_assert(tutti::Writable<GpuFloats>);
  tutti::send(group, std::span{floats}, 0);
  tutti::all_reduce(comm.async(), floats).wait();
  tutti::all_reduce(group, floats);
  tutti::all_reduce(comm.async(), floats).wait(tutti::Host::Stream{});
  tutti::all_reduce(comm.async(), floats).wait(some<tutti::Host::Stream>());
  tutti::broadcast(comm, std::span<Request<std::array<char, 8>>>{}, 0);
  tutti::broadcast_object(comm, some<std::optional<double>>(), 0);
  tutti::broadcast_object(comm, some<std::array<char, 2>>(), 0);
  static_assert(tutti::shard_of({}, {12}, 0, 4).local_shape[0] == 3);
  static_assert(tutti::shard_of({.granule = 128}, {512}, 0, 4).local_shape[0] == 128);
  static_assert(tutti::shard_of({.contiguous_chunks = {4, 4}}, {8}, 0, 2).local_shape[0] == 4);
  static_assert(tutti::shard_of({.split_dim = -1}, {8}, 0, 2).local_shape[0] == 4);
  static_assert(tutti::shard_heads({9, 3, 64}, 0, 9).query.stop == 1);
  tutti::scale(comm, std::span<float>{}, 2);
  tutti::vocab_argmax(comm, floats, {0, 4}, std::span<int>{});
#endif
}

#ifdef WITH_CUDA
void on_gpu(tutti::Communicator<tutti::Nccl>& gpu, tutti::Communicator<tutti::Host>& host, std::vector<float>& floats,
            thrust::device_vector<float>& on_device) {
#ifdef WRONG
  tutti::all_reduce(gpu, floats);                          // the_buffer_is_in_host_memory
  tutti::all_reduce(gpu, on_device, tutti::view(floats));  // the_buffer_is_in_host_memory
  tutti::all_reduce(host, on_device);                      // the_buffer_is_in_device_memory
  tutti::all_reduce(gpu, cuda::std::array<float, 2>{});    // the_buffer_is_in_host_memory
  tutti::all_reduce(gpu, Vector<EveryOther>{});            // the_mdspan_has_an_accessor
  tutti::all_reduce(gpu, on_device, Vector<EveryOther>{}); // the_mdspan_has_an_accessor
  tutti::all_reduce(gpu, std::span<__half2>{});            // the_element_type_has_no_dtype
  tutti::all_reduce(gpu.async(), on_device).wait(cudaEvent_t{});  // wait
#else
  tutti::all_reduce(host, floats);
  tutti::all_reduce(gpu, on_device, tutti::view(on_device));
  tutti::all_reduce(gpu, on_device);
  tutti::all_reduce(host, cuda::std::array<float, 2>{});
  tutti::all_reduce(gpu, Vector<cuda::std::default_accessor<float>>{});
  tutti::all_reduce(gpu, on_device, Vector<cuda::std::default_accessor<float>>{});
  tutti::broadcast(gpu, std::span<__half2>{}, 0);
  tutti::all_reduce(gpu.async(), on_device).wait(cudaStream_t{});
#endif
}
#endif
// clang-format on
