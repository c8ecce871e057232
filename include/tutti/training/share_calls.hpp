#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>

#include <tutti/training/share_plan.hpp>

namespace tutti::detail {

/// Launches the kernels and makes the Ops of one call on sharded optimizer state.
template <Backend B>
struct ShareCall {
  OnStream<B> world;
  UserCall call;

  /// Writes the chunk of `tensor` times `factor` to `flat`, or adds it.
  void pack(const ShareChunk& chunk, const UntypedBuffer& tensor, float* flat, float factor = 1,
            bool adds = false) const {
    visit_floats(tensor.dtype, tensor.region.data, [&]<KernelFloat T>(const T* from) {
      launch(Pack<T>{chunk.rows(), chunk, from, flat, factor, adds}, tensor.region, flat_region(chunk, flat));
    });
  }

  template <KernelFloat Flat, KernelFloat T>
  void unpack(const ShareChunk& chunk, Flat* flat, T* tensor, const Region& of_tensor) const {
    launch(Unpack<Flat, T>{chunk.rows(), chunk, flat, tensor}, flat_region(chunk, flat), of_tensor);
  }

  /// Makes a share's master weights agree with its weights, keeping the bits that those lack.
  void refresh(const SegmentShare<B>& share, float* masters) const {
    const ShareChunk chunk = share.own();
    visit_floats(share.weights.dtype, share.weights.region.data, [&]<KernelFloat T>(const T* weights) {
      if constexpr (std::same_as<T, float>) {
        pack(chunk, share.weights, masters);
      } else {
        launch(RefreshMasters<T>{chunk.rows(), chunk, weights, masters}, share.weights.region,
               flat_region(chunk, masters));
      }
    });
  }

  /// Without a source, it writes zeros.
  void copy(const float* from, float* to, std::int64_t count) const {
    state_of(world).copy({reinterpret_cast<std::byte*>(to), reinterpret_cast<const std::byte*>(from),
                          static_cast<std::size_t>(count) * sizeof(float)},
                         world.stream(), call.name(), call.site);
  }

  /// A collective whose ranks must agree on the share. Only float32 is reduced.
  [[nodiscard]] Op op(Kind kind, const SegmentShare<B>& share, DType dtype, const Region& in,
                      const Region& out, Reduction reduction = Reduction::sum) const {
    return {.kind = kind,
            .origin = call.origin,
            .reduction = reduction,
            .dtype = dtype,
            .element_bytes = size_of(dtype),
            .in = in,
            .out = out,
            .kernel = kernel_of<B, DType::float32>(),
            .site = call.site,
            .shape = PackedShape::of_tag(share.tag).word()};
  }

  template <KernelFloat T>
  static Region region_at(T* data, std::int64_t count) {
    return {reinterpret_cast<std::byte*>(data), static_cast<std::size_t>(count) * sizeof(T)};
  }

 private:
  template <KernelFloat T>
  static Region flat_region(const ShareChunk& chunk, T* flat) {
    return region_at(flat, chunk.parts * chunk.length);
  }

  template <RowKernel Kernel>
  void launch(const Kernel& kernel, const Region& read, const Region& written) const {
    if (kernel.rows == 0) return;
    KernelCall<B> kernel_call{world, call.origin, call.site};
    const std::span source{read.data, read.bytes}, destination{written.data, written.bytes};
    kernel_call.use("a parameter's buffer", source, false);
    kernel_call.use("the optimizer's state", destination, true);
    kernel_call.launch(kernel);
  }
};

}  // namespace tutti::detail
