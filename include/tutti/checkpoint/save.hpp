#pragma once

#include <concepts>
#include <filesystem>
#include <memory>
#include <utility>

#include <tutti/checkpoint/set_access.hpp>
#include <tutti/checkpoint/stored_tensor.hpp>
#include <tutti/core/config.hpp>
#include <tutti/parallel/rng.hpp>
#include <tutti/parameters/parameters.hpp>

namespace tutti {

/// What a checkpoint holds besides the parameters and their OptimizerState.
struct SaveOptions {
  /// Text in UTF-8, such as the step. Any rank may give any key, but two may not give it different values.
  Metadata metadata{};
  /// This rank's random states. All ranks give theirs, or none does.
  const RngTracker* rng = nullptr;
};

namespace detail {

class BackgroundSave;

TUTTI_INLINE void save_sharded(const SetAccess& set, const std::filesystem::path& folder,
                               const SaveOptions& options);
TUTTI_INLINE void save_merged(const SetAccess& set, const std::filesystem::path& file);
TUTTI_INLINE std::shared_ptr<BackgroundSave> begin_save(const SetAccess& set,
                                                        const std::filesystem::path& folder,
                                                        const SaveOptions& options);
TUTTI_INLINE Failure finish_locally(BackgroundSave& save);

}  // namespace detail

/// A save that goes on in the background. It commits by itself, once all ranks have written. Its destructor
/// waits for this rank's part, and prints an error that `wait` has not thrown.
class PendingSave {
 public:
  /// One that has ended.
  PendingSave() = default;
  explicit PendingSave(std::shared_ptr<detail::BackgroundSave> save) : save_{std::move(save)} {}
  PendingSave(PendingSave&&) noexcept = default;
  PendingSave& operator=(PendingSave&&) noexcept = default;

  /// Collective over the world, unless it has been waited for. Returns once the checkpoint is in place, or
  /// throws what `save_checkpoint` would have, on all ranks.
  TUTTI_INLINE void wait(Site site = Site::current());

 private:
  std::shared_ptr<detail::BackgroundSave> save_;
};

/// Collective over the context's world, with one path on a file system that all ranks share. Saves the
/// parameters in nanotron's layout, with their OptimizerState if they have one, each rank its own shards. It
/// replaces `folder`/model with them in one step. If any rank fails before that, all get an error and the
/// previous checkpoint stays. Copies of a parameter that differ are an ArgumentError.
template <Backend B>
void save_checkpoint(const Parameters<B>& parameters, const std::filesystem::path& folder,
                     const SaveOptions& options = {}, Site site = Site::current()) {
  using namespace detail;
  with_access_to(parameters, {origin_named<"save_checkpoint">(), site},
                 [&](const SetAccess& set) { save_sharded(set, folder, options); });
}

/// The same with no options, for a wrapper that passes its caller's site on.
template <Backend B>
void save_checkpoint(const Parameters<B>& parameters, const std::filesystem::path& folder,
                     std::same_as<Site> auto site) {
  save_checkpoint(parameters, folder, {}, site);
}

/// The same in the background. It returns once it has copied what this rank writes to host memory. A set has
/// one save at a time, so the next save or resume first waits for this, and throws an error that `wait` has
/// not.
template <Backend B>
[[nodiscard]] PendingSave save_checkpoint_async(const Parameters<B>& parameters,
                                                const std::filesystem::path& folder,
                                                const SaveOptions& options = {},
                                                Site site = Site::current()) {
  using namespace detail;
  return with_access_to(parameters, {origin_named<"save_checkpoint_async">(), site},
                        [&](const SetAccess& set) {
                          const std::shared_ptr<BackgroundSave> save = begin_save(set, folder, options);
                          set_of(parameters).finish_save = [weak = std::weak_ptr{save}] {
                            const std::shared_ptr<BackgroundSave> last = weak.lock();
                            return last ? finish_locally(*last) : Failure{};
                          };
                          return PendingSave{save};
                        });
}

/// Whether `save_checkpoint` has completed a save to this folder.
[[nodiscard]] TUTTI_INLINE bool has_checkpoint(const std::filesystem::path& folder,
                                               Site site = Site::current());

/// Collective like `save_checkpoint`. Saves the parameters alone, as one safetensors file of whole tensors,
/// which no rank has to hold.
template <Backend B>
void save_safetensors(const Parameters<B>& parameters, const std::filesystem::path& file,
                      Site site = Site::current()) {
  using namespace detail;
  with_access_to(parameters, {origin_named<"save_safetensors">(), site},
                 [&](const SetAccess& set) { save_merged(set, file); });
}

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/checkpoint/save_impl.hpp>
#endif
