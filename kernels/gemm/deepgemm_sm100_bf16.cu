// One variant of DeepGEMM's m-grouped Blackwell kernel in BF16. build/variants.rs supplies the RSTAR_* values.
#include <deep_gemm/impls/sm100_bf16_gemm.cuh>

constexpr auto kMajorK = cute::UMMA::Major::K;
constexpr uint32_t kAtRunTime = 0;
constexpr uint32_t kSwizzleBytes = 128;

// Taking the address is what makes nvcc emit the kernel.
void* instantiate() {
    // clang-format off
    return reinterpret_cast<void*>(&deep_gemm::sm100_bf16_gemm_impl<
        kMajorK, kMajorK,
        /* M, N, K */ kAtRunTime, kAtRunTime, kAtRunTime,
        RSTAR_TILE_TOKENS, RSTAR_TILE_COLUMNS, /* tile K */ 64,
        /* experts, unused by this layout */ 1,
        kSwizzleBytes, kSwizzleBytes, kSwizzleBytes,
        RSTAR_STAGES,
        /* load and MMA threads */ 128, /* epilogue threads */ RSTAR_THREADS - 128,
        RSTAR_CLUSTER, RSTAR_MULTICAST_TOKENS,
        RSTAR_SMS,
        /* K alignment, unused */ 128,
        /* weights on the M side */ true, /* zero padding */ true,
        deep_gemm::GemmType::MGroupedContiguous, /* accumulate */ false,
        cutlass::bfloat16_t,
        deep_gemm::epilogue::operators::Identity,
        /* percent of the tensor cores to use */ 100>);
    // clang-format on
}
