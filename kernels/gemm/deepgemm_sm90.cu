// One variant of DeepGEMM's m-grouped Hopper kernel. build/variants.rs supplies the RSTAR_* values.
#include <deep_gemm/impls/sm90_fp8_gemm_1d2d.cuh>

constexpr uint32_t kAtRunTime = 0;
constexpr uint32_t kSwizzleBytes = 128;

static_assert(RSTAR_WEIGHT_BITS == 8 && RSTAR_SCALE_BLOCK == 128, "Hopper has block-scaled FP8 only");

// Taking the address is what makes nvcc emit the kernel.
void* instantiate() {
    // clang-format off
    return reinterpret_cast<void*>(&deep_gemm::sm90_fp8_gemm_1d2d_impl<
        /* weight scales */ cute::UMMA::Major::K,
        /* M, N, K */ kAtRunTime, kAtRunTime, kAtRunTime,
        /* experts, unused by this layout */ 1,
        RSTAR_TILE_TOKENS, RSTAR_TILE_COLUMNS, /* tile K */ 128,
        kSwizzleBytes, kSwizzleBytes, kSwizzleBytes,
        RSTAR_STAGES,
        /* load threads */ 128, /* math threads */ RSTAR_THREADS - 128,
        RSTAR_CLUSTER, RSTAR_MULTICAST_TOKENS,
        RSTAR_SMS,
        deep_gemm::GemmType::MGroupedContiguous,
        cutlass::bfloat16_t>);
    // clang-format on
}
