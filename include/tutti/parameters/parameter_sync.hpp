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

/// Over which ranks `reduce_gradients` averages.
struct GradientOptions {
  /// Whether it averages over dp and cp. Turn it off where GradientBuckets or an optimiser does that.
  bool data_parallel = true;
  /// Whether it averages over ep. Turn it off where the ep ranks all compute the loss of the same tokens.
  bool expert_parallel = true;
};

/// Collective over the world. Makes all copies of each parameter equal: across dp in name order, then across
/// cp, tp and ep unless it differs there, then across its tie. A layout that does not add up is a
/// MismatchError that names a parameter, before anything is written.
template <Backend B>
void initial_sync(Parameters<B>& parameters, Sync how = Sync::broadcast, Site site = Site::current());

/// Collective over the world, with one launch for each group. Turns the gradients of each rank's own loss
/// into those of the mean loss over dp, cp and ep. It averages copies along those axes, and divides what is
/// sharded or distinct along them, like experts, by the number of shards. It sums over tp if
/// sequence-parallel, over the ranks whose shards overlap, and over a tie. It blocks the host only at the
/// set's first use and after a change.
template <Backend B>
void reduce_gradients(Parameters<B>& parameters, GradientOptions options = {}, Site site = Site::current());

/// Collective over the world, and blocks the host. The sorted names of the parameters whose copies differ in
/// any bit that is not padding, the same on all ranks.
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
