// One variant of DeepGEMM's m-grouped Blackwell kernel. build/variants.rs supplies the RSTAR_* values.
#include <deep_gemm/impls/sm100_fp8_fp4_gemm_1d1d.cuh>

// Beside FP8 tokens, FP4 weights are spread to a byte each in shared memory. A step is always 128 bytes along K.
constexpr uint32_t kTokenBits = RSTAR_TOKEN_BITS;
using Token = cute::conditional_t<kTokenBits == 4, cutlass::float_e2m1_t, cutlass::float_e4m3_t>;
using Weight = cute::conditional_t<RSTAR_WEIGHT_BITS == kTokenBits, Token, cutlass::detail::float_e2m1_unpacksmem_t>;

constexpr auto kMajorK = cute::UMMA::Major::K;
constexpr uint32_t kAtRunTime = 0;
constexpr uint32_t kSwizzleBytes = 128;

// Taking the address is what makes nvcc emit the kernel.
void* instantiate() {
    // clang-format off
    return reinterpret_cast<void*>(&deep_gemm::sm100_fp8_fp4_gemm_1d1d_impl<
        kMajorK, kMajorK,
        RSTAR_SCALE_BLOCK, RSTAR_SCALE_BLOCK, /* K alignment, unused */ RSTAR_SCALE_BLOCK,
        /* M, N, K */ kAtRunTime, kAtRunTime, kAtRunTime,
        RSTAR_TILE_TOKENS, RSTAR_TILE_COLUMNS, /* tile K */ 128 * 8 / kTokenBits,
        /* experts, unused by this layout */ 1,
        kSwizzleBytes, kSwizzleBytes, kSwizzleBytes,
        RSTAR_STAGES, /* store stages */ 2,
        /* load and MMA threads */ 128, /* epilogue threads */ RSTAR_THREADS - 128,
        RSTAR_CLUSTER, RSTAR_MULTICAST_TOKENS,
        RSTAR_SMS,
        /* weights on the M side */ true, /* zero padding */ true,
        deep_gemm::GemmType::MGroupedContiguous, /* accumulate */ false,
        Token, Weight, cutlass::bfloat16_t,
        deep_gemm::epilogue::operators::Identity>);
    // clang-format on
}

// The host fills this argument with zeros, which the identity epilogue never reads.
static_assert(sizeof(deep_gemm::EpilogueOperatorArgs) == 48, "update EPILOGUE_WORDS in src/device/cuda/deepgemm.rs");
