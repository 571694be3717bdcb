//! How much of a device's memory a sweep may take.

use crate::record::setup::Setup;
use crate::spec::units::Bytes;

/// For a workload on one device. The rest is for the driver, or for whatever else the host runs.
pub fn budget(setup: &Setup) -> Bytes {
    let of_total = setup.device.memory_bytes.0 as f64 * if setup.device.gpu.is_some() { 0.9 } else { 0.5 };
    // Kernels, graphs and cuBLASLt's workspace are allocated later.
    let of_free = setup.free_memory_bytes.map_or(f64::INFINITY, |free| 0.95 * free.0 as f64);
    Bytes(of_total.min(of_free) as u64)
}

/// For a workload with exchanges, on GPUs of `memory`. It leaves room for NCCL's buffers too.
pub fn budget_with_exchanges(memory: Bytes) -> Bytes {
    Bytes((0.8 * memory.0 as f64) as u64)
}
