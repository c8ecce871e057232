#pragma once

// Pipelines, sharded optimizer state and gradient clipping, on any back end. Include it beside the back end's
// header. On Nccl, all but the pipelines need <tutti/nccl.cuh>.

#include <tutti/training/gradient_norm.hpp>
#include <tutti/training/optimizer_state.hpp>
#include <tutti/training/pipeline.hpp>
