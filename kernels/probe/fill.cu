// Fills device memory with seeded random words. src/device/random.rs computes the same words on the host.
#include <cstdint>

// SplitMix64 (Steele, Lea and Flood) at position `index`, so that any word can be computed alone.
__device__ uint64_t random_word(uint64_t key, uint64_t index) {
    uint64_t z = key + (index + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

// Turns each E4M3 NaN (0x7f, 0xff) into the largest finite value of its sign.
__device__ uint64_t without_e4m3_nans(uint64_t bytes) {
    const uint64_t nans = ((bytes & 0x7f7f7f7f7f7f7f7f) + 0x0101010101010101) & 0x8080808080808080;
    return bytes ^ (nans >> 7);
}

// `mask` and `offset` shape the random bits into a number format.
extern "C" __global__ void fill(uint64_t* words, uint64_t count, uint64_t key, uint64_t mask, uint64_t offset,
                                uint32_t is_e4m3) {
    const uint64_t stride = uint64_t{gridDim.x} * blockDim.x;
    for (uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) {
        const uint64_t word = (random_word(key, i) & mask) + offset;
        words[i] = is_e4m3 ? without_e4m3_nans(word) : word;
    }
}
