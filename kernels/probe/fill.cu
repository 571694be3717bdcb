// Fills device memory with seeded random operands. src/device/random.rs computes the same words on the host.
#include <cstdint>

// SplitMix64 (Steele, Lea and Flood) at position `index`, so that any word can be computed alone.
__device__ uint64_t random_word(uint64_t key, uint64_t index) {
    uint64_t z = key + (index + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

// Each block of 2^block_shift words is a random block of the palette's magnitudes, with random signs.
// The palette's length is palette_mask + 1, a power of two.
extern "C" __global__ void fill(uint64_t* words, uint64_t count, const uint64_t* palette, uint64_t palette_mask,
                                uint64_t key, uint64_t sign_bits, uint64_t exponent_drop, uint32_t block_shift) {
    const uint64_t stride = uint64_t{gridDim.x} * blockDim.x;
    const uint64_t within_block = (uint64_t{1} << block_shift) - 1;
    for (uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) {
        const uint64_t first = random_word(~key, i >> block_shift) << block_shift;
        const uint64_t magnitudes = palette[(first | (i & within_block)) & palette_mask];
        words[i] = (magnitudes - exponent_drop) | (random_word(key, i) & sign_bits);
    }
}
