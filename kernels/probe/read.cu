// Reads device memory and does nothing else: the ceiling for a GEMM that waits for its weights.
#include <cstdint>

// src/device/cuda/probe.rs launches two blocks an SM, which keeps 128 KiB of loads in flight on each.
constexpr uint32_t kThreads = 512;
constexpr uint32_t kLoadsInFlight = 8;

// Each warp leaves a checksum, so that no load can be dropped.
extern "C" __global__ void __launch_bounds__(kThreads, 2)
    read_memory(const uint4* vectors, uint64_t count, uint32_t* checksums) {
    const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
    const uint32_t threads = gridDim.x * kThreads;
    uint32_t checksum = 0;
#pragma unroll 1
    for (uint64_t first = thread; first < count; first += kLoadsInFlight * threads) {
        uint4 loaded[kLoadsInFlight];
#pragma unroll
        for (uint32_t i = 0; i < kLoadsInFlight; ++i) {
            const uint64_t index = first + i * threads;
            loaded[i] = index < count ? __ldcg(vectors + index) : uint4{};
        }
#pragma unroll
        for (const uint4& vector : loaded) checksum ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
    }
    checksum = __reduce_xor_sync(0xffffffff, checksum);
    if (thread % 32 == 0) checksums[thread / 32] = checksum;
}
