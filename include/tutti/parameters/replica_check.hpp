#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/parameters/layout.hpp>

// Finds copies that differ, by comparing their digests on the host.
namespace tutti::detail {

/// Hashes replicas in the back end's memory, which it copies to the host a chunk at a time. A digest depends
/// on the elements alone, and not on their strides or on padding.
template <Backend B>
class ReplicaHasher {
 public:
  ReplicaHasher(const ParameterSet<B>& set, const UserCall& call)
      : comm_{state_at(*set.world, call.site)}, stream_{set.stream}, call_{call} {
    finish();  // CUDA's copies to pageable memory wait for the stream with no deadline
  }

  std::uint64_t digest_of_replica(const Replica<B>& replica) {
    const ParameterState<B>& parameter = *replica.parameter;
    comm_.await_unwaited({.read = parameter.values.region}, call_.name(), call_.site);
    chunk_.resize(std::max(chunk_.size(), std::min(chunk_bytes, parameter.bytes.size())));
    digest_ = 0;
    if (replica.box != nullptr) {
      add_box(parameter, replica.box->pair.local_slices);
    } else if (parameter.sharding && has_padding(*parameter.sharding)) {
      for (const SlicesPair& pair : canonical_pairs(*parameter.sharding))
        add_box(parameter, pair.local_slices);
    } else {
      add_run(parameter.bytes.data(), parameter.bytes.size());
    }
    hash_chunk();
    return digest_;
  }

 private:
  static constexpr std::size_t chunk_bytes = std::size_t{1} << 20;

  void add_box(const ParameterState<B>& parameter, const Slices& box) {
    const ShardedInfo info = box_as_shard(box, parameter.shape);
    const std::size_t size = parameter.values.element_bytes;
    for_each_rect(info, info.slices_pairs[0], [&](const CopyRect& rect) {
      const std::size_t width = rect.width * size;
      const std::size_t pitch = rect.global.pitch * size;
      for (std::size_t row = 0; row < rect.rows;) {
        const std::byte* from = parameter.bytes.data() + rect.global.offset * size + row * pitch;
        const std::size_t rows = std::min(rect.rows - row, (chunk_bytes - used_) / width);
        rows == 0 ? add_run(from, width) : append_rows(from, width, rows, pitch);
        row += std::max<std::size_t>(rows, 1);
      }
    });
  }

  void add_run(const std::byte* from, std::size_t bytes) {
    for (std::size_t done = 0; done < bytes;) {
      const std::size_t width = std::min(bytes - done, chunk_bytes - used_);
      append_rows(from + done, width, 1, width);
      done += width;
    }
  }

  /// The rows fit in the chunk.
  void append_rows(const std::byte* from, std::size_t width, std::size_t rows, std::size_t pitch) {
    comm_.engine().copy({region_of(chunk_).data + used_, from, width, rows, width, pitch}, stream_,
                        call_.name(), call_.site);
    used_ += width * rows;
    if (used_ == chunk_bytes) hash_chunk();
  }

  void hash_chunk() {
    finish();
    digest_ = digest_of({chunk_.data(), std::exchange(used_, 0)}, digest_);
  }

  void finish() const { comm_.engine().finish(stream_, call_.name(), call_.site); }

  CommState<B>& comm_;
  typename B::Stream stream_;
  const UserCall& call_;
  std::string chunk_;
  std::size_t used_ = 0;
  std::uint64_t digest_ = 0;
};

/// Collective over the world, so that all ranks get one rank's BackendError. The digests of each group.
template <Backend B>
std::vector<std::vector<std::uint64_t>> digests_of(const ParameterSet<B>& set, const ReplicaGroups<B>& groups,
                                                   const UserCall& call) {
  std::vector<std::vector<std::uint64_t>> digests;
  std::string own_error;
  try {
    ReplicaHasher<B> hasher{set, call};
    std::map<const void*, std::uint64_t> known;
    for (const auto& [key, group] : groups) {
      digests.emplace_back();
      for (const Replica<B>& replica : group.replicas) {
        const auto [digest, is_new] =
            known.try_emplace(replica.box ? static_cast<const void*>(replica.box) : replica.parameter);
        if (is_new) digest->second = hasher.digest_of_replica(replica);
        digests.back().push_back(digest->second);
      }
    }
  } catch (const BackendError& error) {
    own_error = text({"reading the parameters failed on rank ", set.world->rank(), ": ", reason_of(error)});
  }
  if (const std::string error = first_text(*set.world, own_error, call); !error.empty())
    throw Failure{ErrorKind::backend, error};
  return digests;
}

/// A parameter whose copies differ, and a line that says where.
struct ReplicaDifference {
  std::string name;
  std::string line;
};

/// Collective over the world, after a proof. The differences in the groups of which this is rank 0.
template <Backend B>
std::vector<ReplicaDifference> find_differences(const ParameterSet<B>& set, Layout<B>& layout,
                                                const UserCall& call) {
  std::vector<ReplicaDifference> found;
  const auto digests = digests_of(set, layout.plan().groups(), call);
  for (auto next = digests.begin(); const auto& [key, group] : layout.plan().groups()) {
    const std::span<const std::uint64_t> own{*next++};
    if (own.empty()) continue;
    const std::uint64_t total = digest_of({reinterpret_cast<const char*>(own.data()), own.size_bytes()});
    const std::vector<std::uint64_t> totals = gather_numbers(*group.comm, total, call);
    if (std::count(totals.begin(), totals.end(), total) == group.comm->size()) continue;

    const std::vector<std::uint64_t> all = gather_lists(*group.comm, own, call);
    const CommInfo& info = state_at(*group.comm, call.site).info();
    for (std::size_t index = 0; info.rank == 0 && index < own.size(); ++index) {
      std::vector<int> others;
      for (int rank = 1; rank < info.size; ++rank) {
        if (all[to_size(rank) * own.size() + index] != own[index]) others.push_back(rank);
      }
      if (others.empty()) continue;
      const Replica<B>& replica = group.replicas[index];
      found.push_back({replica.parameter->name, text({"\n  ", replica.label(), " differs between rank 0 and ",
                                                      info.who(others), " of ", info.label()})});
    }
  }
  return found;
}

/// The same as one message, the same on all ranks; empty if all copies are equal.
template <Backend B>
std::string describe_differences(const ParameterSet<B>& set, Layout<B>& layout, const UserCall& call) {
  constexpr std::size_t max_lines = 20;
  const std::vector<ReplicaDifference> found = find_differences(set, layout, call);
  std::string own;
  for (std::size_t index = 0; index < found.size() && index <= max_lines; ++index) own += found[index].line;
  std::string lines;
  for (const std::string& more : gather_texts(*set.world, own, call)) lines += more;
  if (lines.empty()) return {};
  std::size_t end = 0;
  for (std::size_t line = 0; line < max_lines && end != std::string::npos; ++line)
    end = lines.find('\n', end + 1);
  return text({"parameters that should be equal across ranks are not", lines.substr(0, end),
               end == std::string::npos ? "" : "\n  and more, which unequal_parameters lists"});
}

}  // namespace tutti::detail
