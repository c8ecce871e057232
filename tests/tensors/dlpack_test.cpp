// DLPack's tensors, whose dtype, memory and layout are checked at run time.
#include <array>
#include <cstdint>
#include <vector>

#include <tutti/dlpack.hpp>

#include "support/suite.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::Dim;

namespace {

constexpr DLDataType float32{kDLFloat, 32, 1};
using Floats = std::vector<float>;

/// A DLTensor in the back end's memory, which starts 16 bytes into its allocation.
struct Tensor {
  static constexpr std::size_t offset = 16;
  std::vector<std::int64_t> shape;
  Array<std::byte> memory;
  DLTensor dl{};

  Tensor(const Comm& comm, std::vector<std::int64_t> extents, DLDataType type = float32)
      : shape{std::move(extents)},
        memory{tutti::allocate<std::byte>(
            comm, offset + tutti::element_count(tutti::Shape{shape}) * type.bits * type.lanes / 8)},
        dl{memory.data(),
           {on_host ? kDLCPU : kDLCUDA, comm.device()},
           static_cast<int>(shape.size()),
           type,
           shape.data(),
           nullptr,
           offset} {}

  template <tutti::Transferable T>
  Tensor(const Comm& comm, std::vector<std::int64_t> extents, DLDataType type, const std::vector<T>& values)
      : Tensor{comm, std::move(extents), type} {
    tutti::copy(comm, std::as_bytes(std::span{values}), bytes());
  }

  [[nodiscard]] std::span<std::byte> bytes() { return {memory.data() + offset, memory.size() - offset}; }

  template <tutti::Transferable T = float>
  std::vector<T> values(const Comm& comm) {
    std::vector<T> found(bytes().size() / sizeof(T));
    tutti::copy(comm, bytes(), std::as_writable_bytes(std::span{found}));
    return found;
  }
};

/// The values are such that a kernel of another dtype of that size gives another sum or maximum.
template <tutti::Reducible T>
void check_reduces(const Comm& comm, DLDataType type) {
  const auto number = [](int value) {
    if constexpr (std::integral<T>)
      return static_cast<T>(value);
    else
      return static_cast<T>(static_cast<float>(value));
  };
  const std::vector<T> own =
      comm.rank() == 0 ? std::vector{number(1), number(-2)} : std::vector{number(2), number(1)};
  Tensor sums{comm, {2}, type, own}, maxima{comm, {2}, type, own};
  tutti::all_reduce(comm, sums.dl);
  tutti::all_reduce(comm, maxima.dl, tutti::max);
  INFO(tutti::name_of(tutti::dtype_v<T>));
  CHECK(tutti::view(sums.dl).dtype() == tutti::dtype_v<T>);
  CHECK((sums.values<T>(comm) == std::vector{number(3), number(-1)}));
  CHECK((maxima.values<T>(comm) == std::vector{number(2), number(std::is_unsigned_v<T> ? -2 : 1)}));
}

}  // namespace

TEST_CASE("a DLPack tensor is reduced in the dtype that it states") {
  on_world(2, [](Comm& comm) {
    check_reduces<std::int8_t>(comm, {kDLInt, 8, 1});
    check_reduces<std::uint8_t>(comm, {kDLUInt, 8, 1});
    check_reduces<std::int32_t>(comm, {kDLInt, 32, 1});
    check_reduces<std::uint32_t>(comm, {kDLUInt, 32, 1});
    check_reduces<std::int64_t>(comm, {kDLInt, 64, 1});
    check_reduces<std::uint64_t>(comm, {kDLUInt, 64, 1});
    check_reduces<tutti::float16>(comm, {kDLFloat, 16, 1});
    check_reduces<float>(comm, float32);
    check_reduces<double>(comm, {kDLFloat, 64, 1});
    check_reduces<tutti::bfloat16>(comm, {kDLBfloat, 16, 1});

    Tensor lanes{comm, {2}, {kDLFloat, 32, 3}, counting(6, 0.0F)};
    Tensor scalar{comm, {}, float32, Floats{4}};
    Tensor integers{comm, {1}, {kDLInt, 64, 1}, std::vector<std::int64_t>{-3}};
    Tensor empty{comm, {3, 0}};
    empty.dl.data = nullptr;
    tutti::all_reduce_coalesced(comm, std::array{lanes.dl, scalar.dl, integers.dl, empty.dl});
    CHECK(lanes.values(comm) == Floats{0, 2, 4, 6, 8, 10});
    CHECK(scalar.values(comm) == Floats{8});
    CHECK(integers.values<std::int64_t>(comm)[0] == -6);
    CHECK(tutti::shape_of(scalar.dl).empty());
  });
}

TEST_CASE("DLPack's 8-bit floats are reduced") {
  SKIP_UNLESS(reduces_float8(), "this NCCL or this GPU cannot reduce 8-bit floats");
  on_world(2, [](Comm& comm) {
    check_reduces<tutti::float8_e4m3>(comm, {10, 8, 1});
    check_reduces<tutti::float8_e5m2>(comm, {12, 8, 1});
  });
}

TEST_CASE("every collective takes DLPack tensors, with their shapes") {
  on_world(2, [](Comm& world) {
    const bool first = world.rank() == 0;
    const int peer = 1 - world.rank();
    Tensor part{world, {2, 2}, float32, counting(4, first ? 0.0F : 10.0F)};
    Tensor whole{world, {2, 4}}, out{world, {2, 2}}, none{world, {0}};
    const Floats joined{0, 1, 10, 11, 2, 3, 12, 13};

    DLManagedTensor managed{part.dl, nullptr, [](DLManagedTensor*) { FAIL("the deleter was called"); }};
    DLManagedTensor* activations = &managed;
    DLTensor& gathered = whole.dl;
    tutti::all_gather(world, activations, gathered, tutti::Dim{1});
    auto doubled = tutti::reduce_scatter(world, tutti::view<float>(gathered), tutti::Dim{1});
    CHECK(whole.values(world) == joined);
    CHECK(download(world, doubled) == (first ? Floats{0, 2, 4, 6} : Floats{20, 22, 24, 26}));

    tutti::reduce_scatter(world, whole.dl, out.dl, Dim{-1});
    CHECK(out.values(world) == download(world, doubled));
    tutti::scatter(world, first ? whole.dl : none.dl, out.dl, 0, Dim{1});
    CHECK(out.values(world) == part.values(world));
    tutti::all_to_all(world, managed, out.dl);
    CHECK(out.values(world) == (first ? Floats{0, 1, 10, 11} : Floats{2, 3, 12, 13}));
    tutti::broadcast(world.async(), out.dl, 1).wait();
    CHECK(out.values(world) == Floats{2, 3, 12, 13});
    tutti::reduce(world, part.dl, doubled, 0, tutti::max);
    if (first) CHECK(download(world, doubled) == counting(4, 10.0F));
    tutti::gather(world, tutti::view(activations, {4}), first ? tutti::view(whole.dl, {8}) : tutti::AnyView{},
                  0, Dim{0});
    if (first) CHECK(whole.values(world) == Floats{0, 1, 2, 3, 10, 11, 12, 13});
    tutti::scatter(world, first ? tutti::view(whole.dl, {4, 2}) : tutti::AnyView{}, out.dl, 0);
    CHECK(out.values(world) == part.values(world));
    {
      tutti::Group group{world};
      tutti::send(group, DLTensor{part.dl}, peer);
      tutti::recv(group, &out.dl, peer);
    }
    CHECK(out.values(world) == counting(4, first ? 10.0F : 0.0F));

    Tensor share{world, {first ? 1 : 3}};
    tutti::reduce_scatter_v(world, part.dl, share.dl);
    tutti::all_gather_v(world, share.dl, out.dl, {1, 3});
    CHECK(out.values(world) == Floats{10, 12, 14, 16});
    tutti::all_to_all_v(world, part.dl, out.dl, {2, 2}, {2, 2});
    Floats copied(4);
    tutti::copy(world, out.dl, copied);
    CHECK(copied == (first ? Floats{0, 1, 10, 11} : Floats{2, 3, 12, 13}));

    // A type without a dtype moves, and pairs with any such C++ type of its size.
    Tensor shorts{world, {2}, {kDLInt, 16, 1}, std::vector<short>{7, -8}};
    auto typed = tutti::allocate<short>(world, 2);
    tutti::broadcast(world, shorts.dl, typed, 0);
    CHECK(download(world, typed) == std::vector<short>{7, -8});
  });
}

TEST_CASE("a DLPack tensor that a call cannot use is refused, and the communicator goes on") {
  on_world(2,
           [](Comm& comm) {
             Tensor good{comm, {2, 1, 3}, float32, Floats(6, 1)};
             const auto refused = [&](const std::function<void(DLTensor&)>& spoil, std::string_view reason) {
               DLTensor bad = good.dl;
               spoil(bad);
               check_throws<ArgumentError>([&] { tutti::all_reduce(comm, bad); },
                                           {reason, "in all_reduce at dlpack_test.cpp", "on rank"});
             };
             std::int64_t transposed[] = {1, 1, 2}, repeated[] = {0, 3, 1}, negative[] = {2, -1, 3},
                          huge[] = {1L << 31, 1L << 31, 1};
             refused([&](DLTensor& t) { t.strides = transposed; },
                     "the shape [2, 1, 3] and the strides [1, 1, 2]");
             refused([&](DLTensor& t) { t.strides = repeated; }, "strided or transposed");
             refused([&](DLTensor& t) { t.shape = negative; }, "[2, -1, 3], with a negative extent");
             refused([&](DLTensor& t) { t.shape = huge; }, "too large");
             refused([](DLTensor& t) { t.shape = nullptr; }, "its shape is null");
             refused([](DLTensor& t) { t.ndim = 9; }, "9 dimensions");
             refused([](DLTensor& t) { t.ndim = -1; }, "-1 dimensions");
             refused([](DLTensor& t) { t.data = nullptr; }, "its pointer is null");
             refused([](DLTensor& t) { t.byte_offset = UINT64_MAX - 3; }, "past the end of memory");
             refused([](DLTensor& t) { t.byte_offset = 2; }, "not aligned to the 4 bytes");
             refused([](DLTensor& t) { t.dtype = {kDLInt, 16, 1}; },
                     "16-bit int, which can be moved but not reduced");
             refused([](DLTensor& t) { t.dtype = {8, 8, 1}; }, "moved but not reduced");
             refused([](DLTensor& t) { t.dtype = {kDLInt, 4, 1}; }, "1 x 4 bits");
             refused([](DLTensor& t) { t.dtype.lanes = 0; }, "0 x 32 bits");
             refused([](DLTensor& t) { t.dtype = {kDLOpaqueHandle, 64, 1}; }, "holds handles");
             refused([](DLTensor& t) { t.dtype.code = 200; }, "type code 200");
             refused([](DLTensor& t) { t.device.device_type = kDLOpenCL; }, "device type 4");
             refused([](DLTensor& t) { t.device.device_type = on_host ? kDLCUDA : kDLCPU; },
                     on_host ? "is in device memory" : "is in host memory");
             if (!on_host) {
               refused([](DLTensor& t) { t.device.device_type = kDLCUDAHost; }, "is in host memory");
               refused([](DLTensor& t) { t.device.device_id = 77; }, "is on device 77");
             }

             Tensor ints{comm, {6}, {kDLInt, 32, 1}}, half{comm, {3}, {kDLInt, 32, 1}};
             Tensor shorts{comm, {2}, {kDLInt, 16, 1}}, words{comm, {2}, {kDLUInt, 16, 1}};
             check_throws<ArgumentError>([&] { tutti::all_reduce(comm, good.dl, ints.dl); },
                                         {"output holds int32, but must hold float32"});
             check_throws<ArgumentError>([&] { tutti::broadcast(comm, shorts.dl, words.dl, 0); },
                                         {"16-bit uint", "16-bit int"});
             check_throws<ArgumentError>([&] { tutti::copy(comm, ints.dl, Floats(6)); },
                                         {"holds float32", "int32"});
             check_throws<ArgumentError>([&] { tutti::copy(comm, good.dl, Floats(5)); },
                                         {"6 elements and the destination 5"});
             check_throws<ArgumentError>([&] { tutti::view<int>(good.dl); }, {"holds float32, not int32"});
             check_throws<ArgumentError>(
                 [&] { tutti::view<float, on_host ? tutti::Memory::device : tutti::Memory::host>(good.dl); },
                 {"is not in"});
             check_throws<ArgumentError>([&] { tutti::view(good.dl, {7}); }, {"[7] has 7", "has 6"});
             check_throws<ArgumentError>([&] { tutti::all_reduce(comm, static_cast<DLTensor*>(nullptr)); },
                                         {"null pointer"});
             // Only one rank is refused, so a call that had talked to the other first would leave them apart.
             if (comm.rank() == 0)
               check_throws<ArgumentError>([&] { tutti::reduce_scatter_v(comm, good.dl, half.dl); },
                                           {"holds int32"});

             std::int64_t dense[] = {3, 99, 1};
             good.dl.strides = dense;
             good.dl.device.device_type = kDLCUDAManaged;
             tutti::all_reduce(comm, good.dl);
             CHECK(good.values(comm) == Floats(6, 2));

             // Ranks whose dtypes differ are found as with typed buffers.
             check_throws<tutti::MismatchError>(
                 [&] {
                   tutti::all_reduce(comm, comm.rank() == 0 ? good.dl : ints.dl);
                   comm.synchronize();
                 },
                 {"6 float32", "6 int32"});
           },
           {.check = true});
}

#ifdef DLPACK_MAJOR_VERSION
TEST_CASE("a versioned DLPack tensor's version and flags are honoured") {
  on_world(2, [](Comm& comm) {
    Tensor in{comm, {2}, float32, Floats{1, 2}}, out{comm, {2}};
    DLManagedTensorVersioned constant{{1, 99}, nullptr, nullptr, DLPACK_FLAG_BITMASK_READ_ONLY, in.dl};
    check_throws<ArgumentError>([&] { tutti::all_reduce(comm, constant); }, {"the tensor is read-only"});
    check_throws<ArgumentError>([&] { tutti::recv(comm, tutti::view(&constant), 1 - comm.rank()); },
                                {"read-only"});
    check_throws<ArgumentError>([&] { tutti::copy(comm, out.dl, constant); }, {"destination is read-only"});
    check_throws<ArgumentError>([&] { tutti::view<float>(constant); }, {"const element type"});
    CHECK(tutti::view<const float>(constant).size() == 2);
    tutti::all_reduce(comm, &constant, out.dl);
    CHECK(out.values(comm) == Floats{2, 4});
    if (comm.rank() == 0)
      tutti::send(comm, constant, 1);
    else
      tutti::recv(comm, out.dl, 0);
    CHECK(out.values(comm)[1] == (comm.rank() == 0 ? 4 : 2));

    DLManagedTensorVersioned narrow{{1, 1}, nullptr, nullptr, 0, in.dl};
    narrow.dl_tensor.dtype = {kDLFloat4_e2m1fn, 4, 2};
    const tutti::AnyView packed = tutti::view(narrow);
    CHECK(packed.element_bytes() == 1);
    narrow.dl_tensor.dtype.lanes = 1;
    check_throws<ArgumentError>([&] { tutti::view(narrow); }, {"1 x 4 bits"});
    narrow.flags = DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED;
    CHECK(tutti::view(narrow).element_bytes() == 1);
    check_throws<ArgumentError>([&] { tutti::copy(comm, packed, narrow); },
                                {"holds 8-bit float4_e2m1fn, but must hold 4-bit float4_e2m1fn x 2"});
    narrow.version = {2, 0};
    check_throws<ArgumentError>([&] { tutti::view(narrow); }, {"DLPack 2.0"});
  });
}
#else
TEST_CASE("a versioned DLPack tensor's version and flags are honoured") {
  SKIP_UNLESS(false, "DLPack before 1.0 has no versioned tensors");
}
#endif
