// One variant of DeepGEMM's m-grouped Hopper kernel in BF16. build/variants.rs supplies the RSTAR_* values.
#include <deep_gemm/impls/sm90_bf16_gemm.cuh>

constexpr auto kMajorK = cute::UMMA::Major::K;
constexpr uint32_t kAtRunTime = 0;
constexpr uint32_t kSwizzleBytes = 128;

// Taking the address is what makes nvcc emit the kernel.
void* instantiate() {
    // clang-format off
    return reinterpret_cast<void*>(&deep_gemm::sm90_bf16_gemm_impl<
        kMajorK, kMajorK,
        /* M, N, K */ kAtRunTime, kAtRunTime, kAtRunTime,
        /* experts, unused by this layout */ 1,
        RSTAR_TILE_TOKENS, RSTAR_TILE_COLUMNS, /* tile K */ 64,
        kSwizzleBytes, kSwizzleBytes, kSwizzleBytes,
        RSTAR_STAGES,
        /* load threads */ 128, /* math threads */ RSTAR_THREADS - 128,
        RSTAR_CLUSTER, RSTAR_MULTICAST_TOKENS,
        RSTAR_SMS,
        deep_gemm::GemmType::MGroupedContiguous, /* accumulate */ false,
        cutlass::bfloat16_t>);
    // clang-format on
}
