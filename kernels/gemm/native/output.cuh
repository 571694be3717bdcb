// Sums leave as BF16, through shared memory and the copy engine, in boxes of 16 tokens by 64 columns.
//
// With weights on the M side, the tensor cores give the output transposed. `stmatrix` turns it back.
#pragma once

#include "../../ptx/copy.cuh"
#include "tile.cuh"

constexpr uint32_t kBoxTokens = 16;
constexpr uint32_t kBoxColumns = 64;
constexpr uint32_t kBoxRowBytes = kBoxColumns * 2;
constexpr uint32_t kOutputSlots = RSTAR_OUTPUT_SLOTS;

// A ring of boxes for each half of the block's columns.
struct alignas(1024) OutputSlots {
    uint8_t boxes[kBlockColumns / kBoxColumns][kOutputSlots][kBoxTokens * kBoxRowBytes];
};

// Used together by the `kWarps` warps that hold one half of the block's columns.
template <uint32_t kWarps>
class BoxWriter {
   public:
    // `warp` counts among those that hold sums.
    __device__ BoxWriter(OutputSlots& slots, const ptx::TensorMap& map, uint32_t warp)
        : slots_(slots), map_(map), half_(warp / kWarps), warp_(warp % kWarps) {}

    // Stages the `fragment`th 16 of this warp's columns. `early` and `late` are a thread's four sums for each 8 tokens.
    __device__ void put(uint32_t fragment, const float* early, const float* late) {
        const uint32_t matrix = ptx::lane() / 8, row = ptx::lane() % 8;
        const uint32_t chunk = warp_ * (kBoxColumns / kWarps / 8) + fragment * 2 + matrix % 2;
        const uint32_t offset = (matrix / 2 * 8 + row) * kBoxRowBytes + (chunk ^ row) * 16;
        asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16.trans [%0], {%1, %2, %3, %4};" ::"r"(
                         ptx::shared_address(box()) + offset),
                     "r"(to_bf16(early)), "r"(to_bf16(early + 2)), "r"(to_bf16(late)), "r"(to_bf16(late + 2))
                     : "memory");
    }

    // One barrier does two jobs: after it this box is whole, and the next slot has been read.
    __device__ void send(uint32_t block_column, uint32_t row) {
        ptx::publish_shared();
        if (is_sender()) ptx::await_stores<kOutputSlots - 2>();
        __syncwarp();
        ptx::sync_threads(1 + half_, kWarps * 32);
        if (is_sender()) ptx::store_box(map_, block_column + half_ * kBoxColumns, row, box());
        __syncwarp();
        slot_ = (slot_ + 1) % kOutputSlots;
    }

    // Shared memory must outlive the stores that read it.
    __device__ void finish() {
        if (is_sender()) ptx::await_stores<0>();
    }

   private:
    __device__ bool is_sender() const { return warp_ == 0 && ptx::elect_one(); }
    __device__ const uint8_t* box() const { return slots_.boxes[half_][slot_]; }

    __device__ static uint32_t to_bf16(const float* pair) {
        uint32_t packed;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(pair[1]), "f"(pair[0]));
        return packed;
    }

    OutputSlots& slots_;
    const ptx::TensorMap& map_;
    uint32_t half_;
    uint32_t warp_;
    uint32_t slot_ = 0;
};
