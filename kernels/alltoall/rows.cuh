// Deals rows out to the grid's warps in pieces, so that even a few rows keep many SMs busy.
#pragma once

#include <cstdint>

constexpr uint32_t kThreads = 512;
constexpr uint32_t kWarp = 32;
// Loads in flight for each thread, of 16 bytes each.
constexpr uint32_t kDepth = 4;
constexpr uint32_t kPieceVectors = kWarp * kDepth;

// Calls `body(row, first)` for each piece. The thread's vectors are `first`, `first + kWarp`, and so on.
template <typename Body>
__device__ void for_each_piece(uint32_t rows, uint32_t row_vectors, Body body) {
    const uint32_t pieces_per_row = (row_vectors + kPieceVectors - 1) / kPieceVectors;
    const uint32_t warp = threadIdx.x / kWarp * gridDim.x + blockIdx.x;
    for (uint32_t piece = warp; piece < rows * pieces_per_row; piece += kThreads / kWarp * gridDim.x) {
        body(piece / pieces_per_row, piece % pieces_per_row * kPieceVectors + threadIdx.x % kWarp);
    }
}

// Rows are touched once, and may have just come from a peer, so they bypass L1.
__device__ inline uint4 load_vector(uint64_t row, uint32_t index) {
    return __ldcg(reinterpret_cast<const uint4*>(row) + index);
}

__device__ inline void store_vector(uint64_t row, uint32_t index, uint4 vector) {
    __stcg(reinterpret_cast<uint4*>(row) + index, vector);
}
