#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/checkpoint/loader.hpp>
#include <tutti/checkpoint/nanotron.hpp>
#include <tutti/checkpoint/training_files.hpp>

namespace tutti::detail::training {

/// A file whose header was left unread when its checkpoint was opened.
inline ParsedFile parse_unchanged(const FileVersion& version) {
  const File file{version.path};
  if (file.stamp() != version.stamp) reject_changed(version);
  return ParsedFile{file};
}

/// Finds one rank's shares in the optimizer's files, which any mesh may have written. It keeps only the boxes
/// that the rank needs.
class OptimizerReader {
 public:
  /// A checkpoint that lacks an element, or has an array that `shares` lacks, is a Failure.
  OptimizerReader(const fs::path& checkpoint, std::span<const FileVersion> files, const Shares& shares)
      : checkpoint_{checkpoint}, shares_{shares} {
    for (const Share& share : shares.list) {
      for (const FlatBox& box : boxes_of(share)) {
        for (const Shares::State& state : shares.states) {
          Wanted& wanted = wanted_.emplace_back(
              Wanted{&share, &state, box, {stored_type(DType::float32), share.unsharded_shape}});
          by_name_[text({state.name, "/", share.key})].push_back(&wanted);
          if (share.name != share.key) by_name_[text({state.name, "/", share.name})].push_back(&wanted);
        }
      }
    }
    for (const FileVersion& file : files) {
      if (is_optimizer_file(file.path)) add(parse_unchanged(file));
    }
    for (const Wanted& wanted : wanted_) expect_whole(wanted);
  }

  /// The names of all parameters whose state it holds, for any rank.
  std::set<std::string> parameters;

  void for_each_request(const std::function<void(const LoadRequest&)>& visit) const {
    for (const auto& [share, state, flat, stored] : wanted_) {
      const ShardedInfo info = box_as_shard(flat.box, stored.shape);
      const Region region{reinterpret_cast<std::byte*>(state->data + flat.offset),
                          flat.count * sizeof(float)};
      visit({share->name, &stored, &info, region, stored.type});
    }
  }

 private:
  struct Wanted {
    const Share* share;
    const Shares::State* state;
    FlatBox flat;
    StoredTensor stored;  ///< with the boxes that meet it
  };

  void add(const ParsedFile& file) {
    const fs::path path = file.version->path;
    for (const auto& [name, tensor] : file.header.tensors) {
      std::string_view rest = name;
      const std::string state{take_until(rest, '/')}, parameter{take_until(rest, '/')};
      if (std::ranges::count(shares_.states, state, &Shares::State::name) == 0)
        reject_file(path,
                    {"it has the array ", excerpt(state), ", which the OptimizerState lacks and would lose"});
      parameters.insert(parameter);
      const auto found = by_name_.find(text({state, "/", parameter}));
      if (found == by_name_.end()) continue;

      const Shape whole =
          nanotron::MetadataParser{path, file.header.metadata, parameter.c_str()}.shape("[", "]");
      const Shape start = nanotron::MetadataParser{path, "tensor's first element", rest}.shape("[", "]");
      Slices box;
      for (std::size_t axis = 0; axis < start.size(); ++axis)
        box.push_back(Slice{start[axis], start[axis] + tensor.shape[axis]});
      if (tensor.type->dtype != DType::float32 || tensor.shape.size() != whole.size() || !fits(box, whole))
        reject_file(path, {"tensor ", excerpt(name), " is no box of F32 within ", to_string(whole)});
      const SlicesPair pair{full_box(whole), box};
      for (Wanted* wanted : found->second) {
        if (wanted->stored.shape != whole)
          reject_file(path, {"its state of ", excerpt(parameter), " is ", to_string(whole),
                             ", but the parameter is ", to_string(wanted->stored.shape)});
        if (intersect(box, wanted->flat.box, whole))
          wanted->stored.shards.push_back(file.shard(tensor, {pair}));
      }
    }
  }

  void expect_whole(const Wanted& wanted) const {
    std::vector<Slices> boxes{wanted.flat.box};
    for (const StoredShard& shard : wanted.stored.shards)
      boxes.push_back(with_explicit_stops(shard.pairs.begin()->global_slices, wanted.stored.shape));
    for (const auto& [box, inside] : cells_of(boxes)) {
      if (inside[0] != 0 || inside.size() == 2) continue;
      reject_file(checkpoint_, {inside.size() == 1 ? "it lacks" : "it repeats", " the optimizer's ",
                                excerpt(wanted.state->name), " of parameter ", excerpt(wanted.share->name),
                                ", at the slices ", to_string(box)});
    }
  }

  const fs::path& checkpoint_;
  const Shares& shares_;
  std::deque<Wanted> wanted_;
  std::map<std::string, std::vector<Wanted*>> by_name_;  // of the array and the parameter
};

}  // namespace tutti::detail::training
