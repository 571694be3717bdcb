// How the tensor-core loops get their operands.
#pragma once

#include "../ptx/copy.cuh"

// The whole block copies `from` into shared memory. Random values are as good in any order, so nothing is swizzled.
template <typename Array>
__device__ void stage(Array& to, const uint4* from) {
    for (uint32_t i = threadIdx.x; i < sizeof(to) / sizeof(uint4); i += blockDim.x) {
        reinterpret_cast<uint4*>(&to)[i] = from[i];
    }
    ptx::publish_shared();
}
