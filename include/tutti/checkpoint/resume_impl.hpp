#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/checkpoint/checkpoint.hpp>
#include <tutti/checkpoint/collective_steps.hpp>
#include <tutti/checkpoint/random_reader.hpp>
#include <tutti/comm/unwaited.hpp>

namespace tutti {
namespace detail {

/// A resume restores all of a checkpoint's state or nothing, so both sides must have the same kinds.
inline void expect_both_or_neither(const fs::path& path, bool is_saved, bool is_given, const char* state,
                                   const char* remedy) {
  if (is_saved == is_given) return;
  reject_file(path, {is_saved ? "it holds " : "it lacks ", state, "; ", is_saved ? remedy : "",
                     "load(parameters) takes the weights alone"});
}

/// What one rank takes of each tensor of a checkpoint, in name order.
struct ResumeUse {
  static constexpr char loaded = 1, converted = 2, trained = 4;

  static std::string of(const Catalog& catalog, const SetAccess& set,
                        const std::vector<LoadRequest>& weights) {
    std::map<std::string_view, int> uses;
    for (const LoadRequest& request : weights)
      uses[request.name] = request.type == request.tensor->type ? loaded : loaded | converted;
    for (std::size_t index = 0; set.shares != nullptr && index < set.shares->list.size(); ++index) {
      uses[set.shares->list[index].key] |= trained;
      uses[set.shares->list[index].name] |= trained;
    }
    std::string bits;
    for (const auto& [name, tensor] : catalog) bits += static_cast<char>(uses[name]);
    return bits;
  }

  /// Collective. Refuses a tensor or a state that no rank takes. True if a trained parameter changes its
  /// dtype.
  static bool expect_all_taken(const Catalog& catalog, const SetAccess& set, std::string own,
                               const std::set<std::string>& with_state, const fs::path& path) {
    for (const std::string& other : set.all_gather(own)) {
      for (std::size_t index = 0; index < std::min(own.size(), other.size()); ++index)
        own[index] = static_cast<char>(own[index] | other[index]);
    }
    bool converts = false;
    for (std::size_t index = 0; const auto& [name, tensor] : catalog) {
      const char use = own[index++];
      converts = converts || use == (loaded | converted | trained);
      const bool is_lost = (use & loaded) == 0 && !tensor.is_twin();
      if (!is_lost && ((use & trained) != 0 || !with_state.contains(name))) continue;
      set.world.refuse(
          set.call.name(), set.call.site,
          {in_quotes(path.native()), ": it holds ", is_lost ? "" : "the optimizer's state of ", excerpt(name),
           ", which no rank ", is_lost ? "has" : "trains", "; load(parameters) takes the weights alone"});
    }
    return converts;
  }
};

}  // namespace detail

TUTTI_INLINE void Checkpoint::resume_set(const detail::SetAccess& set, RngTracker* rng) const {
  using namespace detail;
  constexpr const char* subject = "the resume";
  const std::vector<FileVersion>& files = contents_.training_files;
  const auto random = std::ranges::find_if(
      files, [](const FileVersion& file) { return file.path.ends_with(training::random_file); });
  const bool has_optimizer = std::ranges::any_of(files, training::is_optimizer_file, &FileVersion::path);
  throw_first_failure(set, last_save, set.of_last_save);
  std::uint64_t digest = digest_of(path_.lexically_normal().native());
  for (const auto& [key, value] : contents_.metadata) digest = digest_of(value, digest_of(key, digest));
  const std::vector<std::string> digests = set.all_gather(text({digest}));
  std::string seed;
  for (const auto& [name, state] : rng != nullptr ? rng->save() : std::vector<NamedRngState>{})
    seed += name == RngTracker::global ? text({state.seed}) : "";
  const bool have_one_seed = std::ranges::count(set.all_gather(seed), seed) == set.world.size;

  std::vector<LoadRequest> weights;
  std::optional<training::OptimizerReader> optimizer;
  std::optional<RngTracker> tracker;
  const auto for_each_request = [&](const std::function<void(const LoadRequest&)>& visit) {
    std::ranges::for_each(weights, visit);
    if (optimizer) optimizer->for_each_request(visit);
  };
  std::uint64_t total = 0;
  const auto prepare = [&] {
    if (digests[set.rank()] != digests[0])
      reject_file(path_, {"rank 0 has opened another path, or a checkpoint with other metadata"});
    if (!contents_.obstacle_to_resume.empty()) reject_file(path_, {contents_.obstacle_to_resume});
    expect_both_or_neither(path_, has_optimizer, set.shares != nullptr, "an optimizer's state",
                           "make the OptimizerState first, or else ");
    expect_both_or_neither(path_, random != files.end(), rng != nullptr, "random states",
                           "give resume the RngTracker, or else ");
    weights = requests_for(set.parameters, set.call.name(), set.call.site);
    if (has_optimizer) optimizer.emplace(path_, files, *set.shares);
    if (rng != nullptr)
      tracker = training::resumed_tracker(*rng, have_one_seed, *random, set.mesh, set.rank());
    Loader loader{set.backend_copy, options_.progress, 0};
    for_each_request([&](const LoadRequest& request) {
      await_unwaited({.written = request.region}, set.call.name(), set.call.site);
      loader.check(request);
      total += stored_bytes(request);
    });
  };
  throw_first_failure(set, subject, any_failure_of(prepare));
  const bool converts =
      ResumeUse::expect_all_taken(contents_.catalog, set, ResumeUse::of(contents_.catalog, set, weights),
                                  optimizer ? optimizer->parameters : std::set<std::string>{}, path_);

  const auto load = [&] {
    Loader loader{set.backend_copy, options_.progress, total};
    for_each_request([&](const LoadRequest& request) { loader.load(request); });
  };
  throw_first_failure(set, subject, any_failure_of(load));
  if (converts)
    set.shares->gather_weights(set.call);  // the master weights have more bits than the saved ones
  for (std::size_t index = 0; index < weights.size(); ++index)
    set.parameters[index]->values.stored.loaded = weights[index].type->name;
  if (tracker) *rng = *tracker;
}

}  // namespace tutti
