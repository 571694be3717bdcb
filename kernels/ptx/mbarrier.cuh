// Barriers in shared memory, which count arrivals and the bytes of asynchronous copies.
#pragma once

#include "thread.cuh"

namespace ptx {

class Mbarrier {
   public:
    __device__ uint32_t address() const { return shared_address(&state_); }

    __device__ void init(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    }

    __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

    // Arrives at this barrier's twin in the block of rank `rank`.
    __device__ void arrive_in(uint32_t rank) {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address(), rank)) : "memory");
    }

    __device__ void arrive_expecting(uint32_t bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    }

    // Waits for the end of the phase of this parity. A fresh barrier counts as having ended phase 1.
    __device__ void wait(uint32_t parity) const {
        spin_until([&] {
            uint32_t has_ended;
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(has_ended)
                         : "r"(address()), "r"(parity)
                         : "memory");
            return has_ended;
        });
    }

   private:
    uint64_t state_;
};

// Follows `init`, before the cluster meets.
__device__ inline void publish_mbarriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

}  // namespace ptx
