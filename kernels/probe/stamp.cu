// Reads each SM's cycle counter beside the nanosecond timer. Two stamps give the clock that really ran between them.
#include <cstdint>

struct Stamp {
    uint64_t sm;
    uint64_t cycles;
    uint64_t nanoseconds;
};

// Launched as one thread a block. Sleeping for `hold_ns` lets the host queue what follows before the GPU needs it.
extern "C" __global__ void stamp(Stamp* stamps, uint32_t hold_ns) {
    __nanosleep(hold_ns);
    uint32_t sm;
    uint64_t nanoseconds;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    stamps[blockIdx.x] = {sm, static_cast<uint64_t>(clock64()), nanoseconds};
}
