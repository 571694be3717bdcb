//! What NVML shows of the faults that have a state.

use std::ptr::null;
use std::time::Duration;

use crate::common::get;
use crate::common::rank::alone;
use rstar_emulator::abi::device::*;
use rstar_emulator::abi::launch::*;
use rstar_emulator::abi::nvml::*;
use rstar_emulator::driver::DEFAULT_STREAM;

const SM_CLOCK: u32 = 1;

/// The utilisation of a GPU, its memory in use, and that of each of its processes.
fn users(index: u32) -> (u32, u64, Vec<u64>) {
    let device = get(|device| nvmlDeviceGetHandleByIndex_v2(index, device));
    let mut count = 0;
    let code = nvmlDeviceGetComputeRunningProcesses_v3(device, Some(&mut count), None);
    assert_eq!(code, if count == 0 { 0 } else { 7 });
    let listed = (0..count).map(|_| get(|first| nvmlDeviceGetComputeRunningProcesses_v3(device, Some(&mut 1), first)));
    (
        get(|percent| nvmlDeviceGetUtilizationRates(device, percent))[0],
        get(|info| nvmlDeviceGetMemoryInfo(device, info)).used,
        listed.map(|process| process.used_bytes).collect(),
    )
}

#[test]
fn a_cold_start_a_wrong_clock_and_a_late_tenant() {
    alone("--fault cold-start --fault nvml-clock --fault late-tenant=1 --gpus 2 --tflops 65.536", || {
        let (idle, scrubbing) = ((0, 0, vec![]), (100, 0, vec![]));
        assert_eq!((nvmlInit_v2(), users(0)), (0, scrubbing));
        std::thread::sleep(Duration::from_secs(3));
        assert_eq!((nvmlInit_v2(), users(0), users(1)), (0, idle.clone(), idle.clone()));

        let device = get(|device| nvmlDeviceGetHandleByIndex_v2(0, device));
        assert_eq!(get(|megahertz| nvmlDeviceGetMaxClockInfo(device, SM_CLOCK, megahertz)), 1000);
        assert_eq!(get(|megahertz| nvmlDeviceGetClockInfo(device, SM_CLOCK, megahertz)), 900);

        assert_eq!([cuInit(0), nvmlShutdown(), nvmlShutdown(), nvmlInit_v2()], [0; 4]);
        assert_eq!(cuCtxSetCurrent(get(|context| cuDevicePrimaryCtxRetain(context, 1))), 0);
        let source = c".version 8.0 .target sm_90 .address_size 64 .entry empty() { ret; }";
        // SAFETY: the strings are terminated, and the kernel has no parameters.
        let launched = unsafe {
            let module = get(|module| cuModuleLoadData(module, source.as_ptr().cast()));
            let function = get(|function| cuModuleGetFunction(function, module, c"empty".as_ptr()));
            cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, DEFAULT_STREAM, null(), null())
        };
        assert_eq!((launched, users(0), users(1)), (0, idle, (80, 20_000_000_000, vec![20_000_000_000])));
    });
}
