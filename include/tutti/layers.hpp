#pragma once

// The parts of a tensor- or expert-parallel model that communicate, on any back end. Include it beside the
// back end's header, which for Nccl must be <tutti/nccl.cuh>.

#include <tutti/layers/cross_entropy.hpp>
#include <tutti/layers/embedding.hpp>
#include <tutti/layers/experts.hpp>
#include <tutti/layers/rms_norm.hpp>
#include <tutti/layers/top_k.hpp>
