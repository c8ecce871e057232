#pragma once

#include <filesystem>

#include <tutti/checkpoint/save_input.hpp>
#include <tutti/core/config.hpp>
#include <tutti/parameters/parameters.hpp>

namespace tutti {
namespace detail {

TUTTI_INLINE void save_sharded(const SaveInput& input, const std::filesystem::path& folder);
TUTTI_INLINE void save_merged(const SaveInput& input, const std::filesystem::path& file);

}  // namespace detail

/// Collective over the context's world, with one path on a file system that all ranks share. Saves the
/// parameters in nanotron's layout, each rank its own shards, and replaces `folder`/model with them in one
/// step. If any rank fails before that, all get an error and the previous checkpoint stays. Copies of a
/// parameter that differ are an ArgumentError.
template <Backend B>
void save_checkpoint(const Parameters<B>& parameters, const std::filesystem::path& folder,
                     Site site = Site::current()) {
  using namespace detail;
  run_save(save_sharded, parameters, folder, {origin_named<"save_checkpoint">(), site});
}

/// The same as one safetensors file of whole tensors, which no rank has to hold.
template <Backend B>
void save_safetensors(const Parameters<B>& parameters, const std::filesystem::path& file,
                      Site site = Site::current()) {
  using namespace detail;
  run_save(save_merged, parameters, file, {origin_named<"save_safetensors">(), site});
}

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/checkpoint/save_impl.hpp>
#endif
