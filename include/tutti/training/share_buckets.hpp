#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <tutti/comm/group.hpp>
#include <tutti/memory/array.hpp>
#include <tutti/training/share_calls.hpp>

namespace tutti::detail {

/// The reduce-scatters and all-gathers of the segments that one communicator divides. Chunks are packed into
/// a bucket in the order in which they come. A full bucket is one asynchronous launch, beside which the other
/// is filled, so two buckets are all the memory that it needs.
template <Backend B>
class ShareBuckets {
 public:
  /// The smallest bucket, which holds one aligned stretch of each rank's share.
  static std::size_t least_bytes(int ranks) {
    return to_size(ranks) * std::size_t{share_alignment} * sizeof(float);
  }

  ShareBuckets(const Communicator<B>& holders, std::size_t bytes, const ShareCall<B>& call)
      : holders_{&holders}, capacity_{std::max(bytes, least_bytes(holders.size()))} {
    for (Bucket& bucket : buckets_) {
      bucket.memory = allocate<float>(holders, capacity_ / sizeof(float), call.call.site);
      call.copy(nullptr, bucket.memory.data(), std::ssize(bucket.memory));  // padding is sent too
    }
  }

  /// Adds the mean of the ranks' `gradient` to `own`, which is this rank's share. The gradient has been read
  /// once the work now on the stream ends.
  void reduce(const SegmentShare<B>& share, const UntypedBuffer& gradient, float* own,
              const ShareCall<B>& call) {
    for_each_chunk<float>(share, call, [&](const ShareChunk& chunk, float* parts) {
      call.pack(chunk, gradient, parts, share.gradient_scale);
      float* const part = parts + share.rank() * chunk.length;
      const std::int64_t count = share.own_length(chunk.first, chunk.length);
      return Entry{call.op(Kind::reduce_scatter, share, DType::float32,
                           call.region_at(parts, chunk.parts * chunk.length),
                           call.region_at(part, chunk.length), Reduction::avg),
                   {StridedBox{count}, 0, count},
                   {call.region_at(own + std::min(chunk.first, share.end - share.begin), count)}};
    });
  }

  /// Makes that mean `own` without a copy, unless it needs one. The gradient is then in use until `finish`.
  bool try_reduce_directly(const SegmentShare<B>& share, const UntypedBuffer& gradient, float* own,
                           const ShareCall<B>& call) {
    if (!share.is_evenly_divided() || gradient.dtype != DType::float32 || share.gradient_scale != 1)
      return false;
    const Region all = call.region_at(
        reinterpret_cast<float*>(gradient.region.data) + share.box.first_position, share.box.count);
    retire(current(), call);
    current().used += all.bytes;  // so that it is launched as early
    add({call.op(Kind::reduce_scatter, share, DType::float32, all, call.region_at(own, share.length),
                 Reduction::avg)},
        call);
    return true;
  }

  /// Gives the segment's weights the ranks' master weights, of which `own` is this rank's share.
  void gather(const SegmentShare<B>& share, float* own, const ShareCall<B>& call) {
    visit_floats(share.weights.dtype, share.weights.region.data, [&]<KernelFloat T>(T* weights) {
      const auto all_gather = [&](T* parts, std::int64_t length) {
        return call.op(Kind::all_gather, share, dtype_v<T>,
                       call.region_at(parts + share.rank() * length, length),
                       call.region_at(parts, share.ranks() * length));
      };
      if (share.is_evenly_divided()) {  // needs no bucket's memory
        call.unpack(share.own(), own, weights, share.weights.region);
        retire(current(), call);
        return add({all_gather(weights + share.box.first_position, share.length)}, call);
      }
      for_each_chunk<T>(share, call, [&](const ShareChunk& chunk, T* parts) {
        T* const part = parts + share.rank() * chunk.length;
        const std::int64_t count = share.own_length(chunk.first, chunk.length);
        if (count != 0)
          call.unpack({StridedBox{count}, 0, count}, own + chunk.first, part, call.region_at(part, count));
        return Entry{all_gather(parts, chunk.length), chunk, share.weights};
      });
    });
  }

  /// Launches the bucket that is being filled, unless it is empty.
  void launch(const ShareCall<B>& call) {
    Bucket& bucket = current();
    if (bucket.work || bucket.entries.empty()) return;
    Group group{holders_->on(call.world.stream()).async(), call.call.site};
    for (const Entry& entry : bucket.entries) submit(group, entry.op);
    static_cast<void>(bucket.work.emplace(group.launch()));  // nvcc takes a Work& for [[nodiscard]] too
    current_ = 1 - current_;
  }

  /// After `launch`. All results are in place, in the order of the stream.
  void finish(const ShareCall<B>& call) {
    retire(current(), call);
    retire(buckets_[1 - current_], call);
  }

 private:
  static constexpr std::size_t max_entries = 256;

  /// One call of a launch, and where its result goes afterwards.
  struct Entry {
    Op op;
    ShareChunk result{{}, 0, 0};
    UntypedBuffer destination{};
  };

  struct Bucket {
    Bucket() = default;
    Bucket(const Bucket&) = delete;
    Bucket& operator=(const Bucket&) = delete;

    ArrayOn<float, B> memory;
    std::optional<Work> work;  // once it is launched; it ends before the memory
    std::vector<Entry> entries;
    std::size_t used = 0;
  };

  Bucket& current() { return buckets_[current_]; }

  /// Cuts the shares where a bucket is full. `fill` gets each chunk and its place in a bucket.
  template <KernelFloat T, std::invocable<const ShareChunk&, T*> Fill>
  void for_each_chunk(const SegmentShare<B>& share, const ShareCall<B>& call, Fill fill) {
    const std::size_t step = to_size(share.ranks()) * sizeof(T);
    for (std::int64_t first = 0; first < share.length;) {
      Bucket& bucket = current();
      retire(bucket, call);
      const auto room =
          static_cast<std::int64_t>((capacity_ - bucket.used) / step) / share_alignment * share_alignment;
      const ShareChunk chunk{share.box, first, std::min(room, share.length - first), share.ranks(),
                             share.length};
      T* const parts = reinterpret_cast<T*>(reinterpret_cast<std::byte*>(bucket.memory.data()) + bucket.used);
      bucket.used += static_cast<std::size_t>(chunk.length) * step;
      first += chunk.length;
      add(fill(chunk, parts), call);
    }
  }

  void add(Entry entry, const ShareCall<B>& call) {
    Bucket& bucket = current();
    bucket.entries.push_back(std::move(entry));
    if (bucket.used + least_bytes(holders_->size()) > capacity_ || bucket.entries.size() == max_entries)
      launch(call);
  }

  /// Waits for a bucket that has been launched, and empties it.
  void retire(Bucket& bucket, const ShareCall<B>& call) {
    if (!bucket.work) return;
    bucket.work->wait(call.call.site);
    bucket.work.reset();
    for (const auto& [op, result, destination] : bucket.entries) {
      if (result.length == 0) continue;
      if (op.kind == Kind::reduce_scatter) {
        call.pack(result, {op.out, DType::float32}, reinterpret_cast<float*>(destination.region.data), 1,
                  true);
        continue;
      }
      const auto unpack = [&call, &chunk = result, parts = op.out.data,
                           &region = destination.region]<KernelFloat T>(T* weights) {
        call.unpack(chunk, reinterpret_cast<T*>(parts), weights, region);
      };
      visit_floats(destination.dtype, destination.region.data, unpack);
    }
    bucket.entries.clear();
    bucket.used = 0;
  }

  const Communicator<B>* holders_;
  std::size_t capacity_;
  Bucket buckets_[2];
  int current_ = 0;
};

}  // namespace tutti::detail
