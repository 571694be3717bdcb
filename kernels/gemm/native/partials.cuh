// How the clusters that share a tile add up their sums. Each warp deals only with its counterparts.
//
// A cluster waits only for earlier ones, which start no later than it does, and adds in a fixed order, so results
// repeat exactly. A flag is lowered by its one reader, which leaves all of them ready for the next launch.
#pragma once

#include "../../ptx/thread.cuh"
#include "schedule.cuh"

// One for each block, zeroed once. src/device/cuda/native.rs allocates them.
struct alignas(128) Partials {
    float4 sums[128 * kBlockColumns / 4];
    uint32_t is_ready[32];
};
static_assert(sizeof(Partials) == 65664, "update PARTIALS_BYTES in src/device/cuda/native.rs");

template <uint32_t kCount>
__device__ void hand_on(const float (&sums)[kCount], Partials& own, uint32_t warp) {
    float4* to = own.sums + warp * 32 * kCount / 4 + ptx::lane();
#pragma unroll
    for (uint32_t i = 0; i < kCount; i += 4) __stcg(to + i / 4 * 32, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    __syncwarp();
    if (ptx::lane() == 0) asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(&own.is_ready[warp]) : "memory");
    __syncwarp();
}

template <uint32_t kCount>
__device__ void take_over(float (&sums)[kCount], Partials& helper, uint32_t warp) {
    ptx::spin_until([&] {
        uint32_t is_ready;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(is_ready) : "l"(&helper.is_ready[warp]) : "memory");
        return is_ready;
    });
    __syncwarp();
    if (ptx::lane() == 0) helper.is_ready[warp] = 0;
    const float4* from = helper.sums + warp * 32 * kCount / 4 + ptx::lane();
#pragma unroll
    for (uint32_t i = 0; i < kCount; i += 4) {
        const float4 theirs = __ldcg(from + i / 4 * 32);
        sums[i] += theirs.x;
        sums[i + 1] += theirs.y;
        sums[i + 2] += theirs.z;
        sums[i + 3] += theirs.w;
    }
    __syncwarp();
}

// Returns whether `sums` are now final, and so this warp's to store. `warp` counts among those that hold sums.
template <uint32_t kCount>
__device__ bool merge(float (&sums)[kCount], const Piece& piece, Partials* partials, uint32_t warp) {
    if constexpr (kSharesTiles) {
        if (piece.is_partial) {
            hand_on(sums, partials[blockIdx.x], warp);
            return false;
        }
#pragma unroll 1
        for (uint32_t back = 1; back <= piece.helpers; ++back) {
            take_over(sums, partials[blockIdx.x - back * kCluster], warp);
        }
    }
    return true;
}
