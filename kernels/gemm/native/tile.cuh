// The variant being compiled. build/native.rs supplies the RSTAR_* values.
#pragma once

#include "../../precision.cuh"

constexpr Precision kPrecision = Precision::RSTAR_PRECISION;
constexpr uint32_t kCluster = RSTAR_CLUSTER;
constexpr uint32_t kStages = RSTAR_STAGES;

// A block computes this many rows and columns of the output. The blocks of a cluster take adjacent columns.
constexpr uint32_t kTokens = RSTAR_TILE_TOKENS;
constexpr uint32_t kBlockColumns = 128;
// The values along K in one step.
constexpr uint32_t kStepK = kPrecision == Precision::kFp4 ? 2 * kStepBytes : kStepBytes;

__device__ inline uint32_t block_rank() { return blockIdx.x % kCluster; }
