// How the ranks of an exchange tell each other that their rows have landed.
//
// Each launch is one epoch, and rows land in the half of the receive area that the epoch's parity picks. A rank starts
// epoch e + 2 only after every peer has signalled e + 1, which each does after all its work on e. So a half is never
// overwritten while it is being read, and no second handshake is needed.
#pragma once

#include <cstdint>
#include <cuda/atomic>

// The start of each rank's arena. src/device/cuda/exchange/arena.rs zeroes it and reads `late_peer`.
struct Control {
    // One more than a peer that missed the deadline.
    uint32_t late_peer;
    // Kept here because a graph freezes kernel arguments.
    uint32_t epochs_done;
    uint32_t blocks_done;
};

struct Group {
    Control* control;
    // Local, and written by the peers: the last epoch that each has signalled.
    uint32_t* arrivals;
    // For each peer, this rank's entry in that peer's `arrivals`.
    uint32_t* const* signals;
    uint64_t half_bytes;
    uint64_t deadline_ns;
    uint32_t ranks;
};

using SystemAtomic = cuda::atomic_ref<uint32_t, cuda::thread_scope_system>;

__device__ inline uint64_t now_ns() {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

__device__ inline uint32_t this_epoch(const Group& group) { return group.control->epochs_done + 1; }

__device__ inline uint64_t half_offset(const Group& group, uint32_t epoch) { return epoch % 2 * group.half_bytes; }

// The last block to finish sending signals for all. Each block's release is acquired by that block, whose own release
// therefore covers every row.
__device__ inline void signal_peers(const Group& group, uint32_t epoch) {
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = SystemAtomic(group.control->blocks_done).fetch_add(1, cuda::memory_order_acq_rel) == gridDim.x - 1;
        if (is_last) {
            group.control->blocks_done = 0;
            group.control->epochs_done = epoch;
        }
    }
    __syncthreads();
    if (!is_last) return;
    for (uint32_t peer = threadIdx.x; peer < group.ranks; peer += blockDim.x) {
        SystemAtomic(*group.signals[peer]).store(epoch, cuda::memory_order_release);
    }
}

// All blocks wait, so all must be resident at once. After one missed deadline nobody waits again, or a graph of many
// launches would sit through as many deadlines.
__device__ inline void await_peers(const Group& group, uint32_t epoch) {
    const SystemAtomic late_peer(group.control->late_peer);
    const uint64_t started = now_ns();
    for (uint32_t peer = threadIdx.x; peer < group.ranks; peer += blockDim.x) {
        while (SystemAtomic(group.arrivals[peer]).load(cuda::memory_order_acquire) < epoch) {
            if (late_peer.load(cuda::memory_order_relaxed) != 0) break;
            if (now_ns() - started > group.deadline_ns) late_peer.store(peer + 1, cuda::memory_order_relaxed);
        }
    }
    __syncthreads();
}
