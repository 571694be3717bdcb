// Reads each SM's cycle counter beside the nanosecond timer. Two stamps give the clock that really ran between them.
#include <cstdint>

struct Stamp {
    uint64_t sm;
    uint64_t cycles;
    uint64_t nanoseconds;
};

__device__ uint64_t now_ns() {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Launched as one thread a block. Holding for `hold_ns` lets the host queue what follows before the GPU needs it.
extern "C" __global__ void stamp(Stamp* stamps, uint32_t hold_ns) {
    uint32_t sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    uint64_t nanoseconds = now_ns();
    // A sleep may end at once, so the timer decides.
    for (const uint64_t until = nanoseconds + hold_ns; nanoseconds < until; nanoseconds = now_ns()) {
        __nanosleep(until - nanoseconds);
    }
    stamps[blockIdx.x] = {sm, static_cast<uint64_t>(clock64()), nanoseconds};
}
