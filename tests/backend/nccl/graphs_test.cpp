// What Nccl offers beyond the suite that all back ends pass, on the double and on real GPUs alike.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda/std/span>

#include <optional>

#include "fixtures.hpp"

using namespace support;

static_assert(tutti::nccl_dtype_v<long> == ncclInt64 && tutti::nccl_dtype_v<long long> == ncclInt64 &&
              tutti::nccl_dtype_v<unsigned char> == ncclUint8);
static_assert(tutti::nccl_dtype_v<__half> == ncclFloat16 &&
              tutti::nccl_dtype_v<tutti::float16> == ncclFloat16);
static_assert(tutti::nccl_dtype_v<__nv_bfloat16> == ncclBfloat16 &&
              tutti::nccl_dtype_v<const double> == ncclFloat64);
static_assert(tutti::Transferable<__half2> && tutti::Transferable<float4> && !tutti::Reducible<__half2>);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 24, 0)
static_assert(tutti::nccl_dtype_v<__nv_fp8_e4m3> == ncclFloat8e4m3 &&
              tutti::nccl_dtype_v<__nv_fp8_e5m2> == ncclFloat8e5m2);
#endif

TEST_CASE("a captured call follows the unwaited calls inside and outside its graph", "[stream-order]") {
  on_world(1, [](Comm& world) {
    const Stream stream;
    const auto on_stream = world.on(stream.get());
    const auto source = upload(world, std::vector(8, 5));
    auto middle = upload(world, std::vector(8, 0));
    auto result = upload(world, std::vector(8, 0));
    const Stream other;
    other.delay();
    const tutti::Work eager = tutti::all_reduce(world.on(other.get()).async(), result, middle);
    tutti::Work captured;
    const CapturedGraph graph{stream.get(), [&] {
                                captured = tutti::all_reduce(world.on(stream.get()).async(), source, middle);
                                tutti::copy(on_stream, middle, result);
                                captured.wait(stream.get());
                              }};
    CHECK(eager.done());
    graph.launch(stream.get());
    stream.synchronize();
    CHECK(download(world, result) == std::vector(8, 5));
  });
}

TEST_CASE("calls of every sort are captured in a graph and replayed", "[stream-order]") {
  on_world(GENERATE(1, 2), [](Comm& world) {
    const int ranks = world.size();
    const Stream stream;
    const auto on_stream = world.on(stream.get());
    auto plain = upload(world, std::vector(8, 0));
    auto beside = upload(world, std::vector(8, 0));
    auto columns = tutti::allocate<int>(world, {8, ranks});
    const auto step = [&] {
      tutti::all_reduce(on_stream, plain);
      tutti::Work work = tutti::all_reduce(on_stream.async(), beside);
      work.wait();
      tutti::Group group{on_stream};
      tutti::all_gather(group, tutti::view(beside, {8, 1}), columns, tutti::Dim{1});
      tutti::barrier(group);
    };
    step();
    stream.synchronize();
    tutti::copy(world, std::vector(8, 1), plain);
    tutti::copy(world, counting(8, 0), beside);

    const CapturedGraph graph{stream.get(), step};
    CHECK(download(world, plain) == std::vector(8, 1));

    for (int replays = 0; replays < 3; ++replays) graph.launch(stream.get());
    world.synchronize();
    const int factor = ranks * ranks * ranks;
    CHECK(download(world, plain) == std::vector(8, factor));
    CHECK(download(world, columns.subview(7 * ranks_of(world), ranks_of(world))) ==
          std::vector(ranks_of(world), 7 * factor));
  });
}

// A graph tells NCCL of its end by writing to the communicator.
TEST_CASE("a graph outlives its failed communicator", "[faults]") {
  const bool is_symmetric = GENERATE(false, true);
  const bool fails_in_a_call = GENERATE(false, true);
  CAPTURE(is_symmetric, fails_in_a_call);
  const faults::Gate captured;
  on_world(2, [&](Comm& world) {
    const Stream stream;
    std::optional<CapturedGraph> graph;
    {
      auto values = is_symmetric ? tutti::allocate_symmetric<int>(world, 8) : tutti::allocate<int>(world, 8);
      const auto step = [&] { tutti::all_reduce(world.on(stream.get()), values); };
      step();
      world.synchronize();
      graph.emplace(stream.get(), step);
      captured.meet(2);
      if (world.rank() == 1) {
        std::this_thread::sleep_for(std::chrono::milliseconds{100});
        world.abort("enough");
      } else if (fails_in_a_call) {  // a first one waits inside NCCL, to connect
        check_throws<tutti::PeerError>([&] {
          tutti::all_to_all(world, values);
          world.synchronize();
        });
      }
      check_fails_soon<tutti::Error>(world, {"enough"});
    }
    if (world.rank() == 1) return;
    world = world.shrink();
    graph.reset();
    CHECK(tutti::all_reduce_value(world, 1) == 1);
  });
}

TEST_CASE("an ncclComm_t can be read back and borrowed") {
  on_world(3, [](Comm& world) {
    auto values = upload(world, std::vector(5, 1));
    {
      const Comm borrowed = tutti::borrow(world.native_handle());
      CHECK((borrowed.rank() == world.rank() && borrowed.size() == 3 && borrowed.device() == world.device()));
      CHECK(borrowed.native_handle() == world.native_handle());
      tutti::all_reduce(borrowed, values);
      CHECK(tutti::all_reduce_value(borrowed.split(world.rank() / 2), 1) == (world.rank() < 2 ? 2 : 1));
    }
    REQUIRE(completed(world, ncclAllReduce(values.data(), values.data(), 5, ncclInt32, ncclSum,
                                           world.native_handle(), cudaStreamLegacy)) == ncclSuccess);
    CHECK(download(world, values) == std::vector(5, 9));
    check_throws<tutti::ArgumentError>([] { static_cast<void>(tutti::borrow(nullptr)); }, {"null"});
  });
}

TEST_CASE("CUDA's element types and spans mix with tutti's") {
  on_world(2, [](Comm& world) {
    const auto in = upload(world, std::vector<__nv_bfloat16>(3, __float2bfloat16(1.5F)));
    auto out = tutti::allocate<tutti::bfloat16>(world, 3);
    tutti::all_reduce(world, in, cuda::std::span{out.data(), out.size()});
    CHECK(download(world, out) == std::vector<tutti::bfloat16>(3, 3));
    CHECK(tutti::float16{__float2half(0.1F)}.bits == tutti::float16{0.1F}.bits);
  });
}
