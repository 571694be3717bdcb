// Dispatch: writes each token's row into its experts' rows on their GPUs.
#include "rendezvous.cuh"
#include "rows.cuh"

// Addresses within the receive area are those of its first half.
struct alignas(16) Move {
    uint64_t from;
    uint64_t to;
};

__device__ void move_rows(const Move* moves, uint32_t count, uint32_t row_vectors, uint64_t from_offset,
                          uint64_t to_offset) {
    for_each_piece(count, row_vectors, [&](uint32_t row, uint32_t first) {
        const Move move = moves[row];
        uint4 vectors[kDepth];
#pragma unroll
        for (uint32_t i = 0; i < kDepth; ++i) {
            if (first + i * kWarp < row_vectors) vectors[i] = load_vector(move.from + from_offset, first + i * kWarp);
        }
#pragma unroll
        for (uint32_t i = 0; i < kDepth; ++i) {
            if (first + i * kWarp < row_vectors) store_vector(move.to + to_offset, first + i * kWarp, vectors[i]);
        }
    });
}

// `moves` holds `sends` moves to any GPU, then `fan_outs` moves within this one. With dedup a token arrives once, and
// the fan-outs copy it to its other experts here.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    dispatch(const Group group, const Move* moves, uint32_t sends, uint32_t fan_outs, uint32_t row_vectors) {
    const uint32_t epoch = this_epoch(group);
    const uint64_t half = half_offset(group, epoch);
    move_rows(moves, sends, row_vectors, 0, half);
    signal_peers(group, epoch);
    await_peers(group, epoch);
    move_rows(moves + sends, fan_outs, row_vectors, half, half);
}
