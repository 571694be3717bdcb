// Combine: returns the experts' BF16 rows to each token's GPU, and sums them with the routing weights.
#include <cuda_bf16.h>

#include "rendezvous.cuh"
#include "rows.cuh"

// Addresses within the receive area are those of its first half.
struct alignas(16) Term {
    uint64_t from;
    float weight;
};

struct alignas(16) Sum {
    uint64_t to;
    uint32_t first_term;
    uint32_t terms;
};

__device__ void accumulate(float2& sum, uint32_t pair, float weight) {
    sum.x = fmaf(__uint_as_float(pair << 16), weight, sum.x);
    sum.y = fmaf(__uint_as_float(pair & 0xffff0000), weight, sum.y);
}

__device__ uint32_t to_bf16_pair(float2 sum) {
    const __nv_bfloat162_raw pair = __float22bfloat162_rn(sum);
    return pair.x | uint32_t{pair.y} << 16;
}

__device__ void sum_rows(const Sum* sums, const Term* terms, uint32_t count, uint32_t row_vectors, uint64_t from_offset,
                         uint64_t to_offset) {
    for_each_piece(count, row_vectors, [&](uint32_t row, uint32_t first) {
        const Sum sum = sums[row];
        float2 totals[kDepth][4] = {};
        for (uint32_t index = 0; index < sum.terms; ++index) {
            const Term term = terms[sum.first_term + index];
            uint4 vectors[kDepth] = {};
#pragma unroll
            for (uint32_t i = 0; i < kDepth; ++i) {
                if (first + i * kWarp < row_vectors)
                    vectors[i] = load_vector(term.from + from_offset, first + i * kWarp);
            }
#pragma unroll
            for (uint32_t i = 0; i < kDepth; ++i) {
                accumulate(totals[i][0], vectors[i].x, term.weight);
                accumulate(totals[i][1], vectors[i].y, term.weight);
                accumulate(totals[i][2], vectors[i].z, term.weight);
                accumulate(totals[i][3], vectors[i].w, term.weight);
            }
        }
#pragma unroll
        for (uint32_t i = 0; i < kDepth; ++i) {
            const uint4 vector = {to_bf16_pair(totals[i][0]), to_bf16_pair(totals[i][1]), to_bf16_pair(totals[i][2]),
                                  to_bf16_pair(totals[i][3])};
            if (first + i * kWarp < row_vectors) store_vector(sum.to + to_offset, first + i * kWarp, vector);
        }
    });
}

// `sums` holds `sends` sums for any GPU, then one for each of this GPU's `tokens`. Without dedup a send is one row at
// weight 1, and the token's GPU weighs it. With dedup a send weighs and adds all of a token's rows that are here.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine(const Group group, const Sum* sums, uint32_t sends, uint32_t tokens, uint32_t row_vectors,
            const Term* terms) {
    const uint32_t epoch = this_epoch(group);
    const uint64_t half = half_offset(group, epoch);
    sum_rows(sums, terms, sends, row_vectors, 0, half);
    signal_peers(group, epoch);
    await_peers(group, epoch);
    sum_rows(sums + sends, terms, tokens, row_vectors, half, 0);
}
