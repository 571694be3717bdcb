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

// A place in a ring of buffers, and the parity of the lap that it is on.
template <uint32_t kSize>
struct Ring {
    uint32_t index = 0;
    uint32_t parity = 0;

    // What whoever refills a buffer waits for. On the first lap it has already happened.
    __device__ uint32_t previous_parity() const { return parity ^ 1; }

    __device__ void advance() {
        if (++index == kSize) {
            index = 0;
            parity ^= 1;
        }
    }
};
