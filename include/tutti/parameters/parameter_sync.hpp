#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <tutti/parameters/parameters.hpp>

namespace tutti {

/// How copies become equal.
enum class Sync : std::uint8_t {
  broadcast,  ///< all take those of their group's rank 0, so equal copies keep every bit
  average,    ///< all take the mean, which rounds; what is not floating-point is broadcast
};

/// What `reduce_gradients` covers.
struct GradientOptions {
  /// Whether it averages over dp and cp. Turn it off where GradientBuckets or an optimiser does that.
  bool data_parallel = true;
};

/// Collective over the world. Makes all copies of each parameter equal: across dp in name order, then across
/// cp, tp and ep unless it differs there, then across its tie. Ranks that list different parameters get a
/// MismatchError that names one, before anything is written.
template <Backend B>
void initial_sync(Parameters<B>& parameters, Sync how = Sync::broadcast, Site site = Site::current());

/// Collective over the world, with one launch for each group. Averages gradients over dp and cp, and sums
/// them over tp if sequence-parallel, over the ranks that replicate a part of a shard, and over a tie.
/// It blocks the host only when the set has changed since the last collective call on it.
template <Backend B>
void reduce_gradients(Parameters<B>& parameters, GradientOptions options = {}, Site site = Site::current());

/// Collective over the world, and blocks the host. The sorted names of the parameters whose copies differ in
/// any bit, the same on all ranks.
template <Backend B>
[[nodiscard]] std::vector<std::string> unequal_parameters(Parameters<B>& parameters,
                                                          Site site = Site::current());

/// The same as a MismatchError on all ranks, which names the first 20 such parameters and their ranks.
template <Backend B>
void check_in_sync(Parameters<B>& parameters, Site site = Site::current());

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/parameters/parameter_sync_impl.hpp>
#endif
