#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/optimizer_reader.hpp>
#include <tutti/parallel/rng.hpp>

namespace tutti::detail::training {

inline std::vector<NamedRngState> read_states(const File& file, const SafetensorsHeader& header,
                                              const std::string& name) {
  const auto found = header.tensors.find(name);
  if (found == header.tensors.end()) reject_file(file.path(), {"it has no tensor ", excerpt(name)});
  const SafetensorsHeader::Tensor& tensor = found->second;
  try {
    return parse_rng_states(file.read(header.data_start + tensor.begin, tensor.end - tensor.begin));
  } catch (const ArgumentError&) {
    reject_file(file.path(), {"tensor ", excerpt(name), " does not hold random states"});
  }
}

/// What the ranks that saved a random state had of it.
struct SavedStream {
  RngState state;  ///< the first one's seed, and the greatest offset
  std::size_t ranks = 0;
  bool has_one_seed = true;
};

/// The states of `tracker` on another mesh than the one that saved `streams`, on `ranks` ranks. Each goes on
/// from its greatest offset, so no number is drawn twice. A seed that several ranks shared is restored, and
/// the built-in states take the seeds of their new place from it. Where ranks have seeds of their own, they
/// keep them.
inline std::vector<NamedRngState> states_on_new_mesh(const RngTracker& tracker, bool have_one_seed,
                                                     std::map<std::string, SavedStream> streams,
                                                     std::size_t ranks, const fs::path& path) {
  const SavedStream global = streams.at(std::string{RngTracker::global});
  std::vector<NamedRngState> states = tracker.save();
  for (auto& [name, state] : states) {
    const SavedStream saved = streams.extract(name).mapped();
    const bool is_built_in =
        name == RngTracker::global || name == RngTracker::replicated || name == RngTracker::sharded;
    state = {!is_built_in && saved.has_one_seed && saved.ranks > 1 ? saved.state.seed : state.seed,
             saved.state.offset};
  }
  for (const auto& [name, saved] : streams) {
    if (saved.ranks == ranks)
      reject_file(path, {"it holds the random state ", excerpt(name), "; add that to the RngTracker first"});
  }
  return have_one_seed && global.has_one_seed ? reseeded(tracker, std::move(states), global.state.seed)
                                              : states;
}

/// `tracker` as it goes on from a checkpoint. `have_one_seed` says whether all ranks' trackers were made from
/// one.
inline RngTracker resumed_tracker(RngTracker tracker, bool have_one_seed, const FileVersion& version,
                                  const Mesh& mesh, std::size_t rank) {
  const SafetensorsHeader header = parse_unchanged(version).header;
  const File file{version.path};
  const auto saved_mesh = header.metadata.find(mesh_key);
  const bool is_same_mesh = saved_mesh != header.metadata.end() && saved_mesh->second == to_string(mesh);
  std::map<std::string, SavedStream> streams;
  for (const auto& [name, tensor] : header.tensors) {
    if (is_same_mesh && name != random_tensor(rank)) continue;
    for (const auto& [stream, state] : read_states(file, header, name)) {
      SavedStream& saved = streams.try_emplace(stream, SavedStream{state}).first->second;
      saved = {{saved.state.seed, std::max(saved.state.offset, state.offset)},
               saved.ranks + 1,
               saved.has_one_seed && saved.state.seed == state.seed};
    }
  }
  for (const auto& [name, state] : tracker.save()) {
    if (!streams.contains(name)) reject_file(version.path, {"it lacks the random state ", excerpt(name)});
  }
  tracker.restore(is_same_mesh ? read_states(file, header, random_tensor(rank))
                               : states_on_new_mesh(tracker, have_one_seed, std::move(streams),
                                                    header.tensors.size(), version.path));
  return tracker;
}

}  // namespace tutti::detail::training
