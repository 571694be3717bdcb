//! The C functions, called as a program would call them, on the default machine.

use std::ffi::CStr;
use std::fs;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::ptr::null;

use crate::common::get;
use rstar_emulator::abi::Code;
use rstar_emulator::abi::device::*;
use rstar_emulator::abi::launch::*;
use rstar_emulator::abi::memory::*;
use rstar_emulator::abi::nvml::*;
use rstar_emulator::driver::DEFAULT_STREAM;
use rstar_emulator::error::Status;

#[test]
fn the_reported_clocks_give_the_planted_peaks() {
    assert_eq!(cuInit(0), 0);
    let [sm_khz, sms, memory_khz, bus_bits] =
        [13, 16, 36, 37].map(|name| f64::from(get(|value| cuDeviceGetAttribute(value, name, 0))));
    assert!((sm_khz * 1e3 * sms * 16384.0 / 1.5e12 - 1.0).abs() < 1e-3);
    assert!((2.0 * memory_khz * 1e3 * bus_bits / 8.0 / 4e9 - 1.0).abs() < 1e-3);
    assert_eq!(cuDeviceGet(Some(&mut MaybeUninit::uninit()), 1), Status::InvalidDevice as Code);
    assert_eq!(cuDeviceGetCount(None), Status::InvalidValue as Code);
}

#[test]
fn a_kernel_runs_and_an_unknown_launch_attribute_ends_the_context() {
    assert_eq!(cuInit(0), 0);
    assert_eq!(cuCtxSynchronize(), Status::InvalidContext as Code);
    assert_eq!(cuCtxSetCurrent(get(|context| cuDevicePrimaryCtxRetain(context, 0))), 0);

    let source = crate::common::module("st.global.u64 [%a], %b;") + "\0";
    let values = [get(|address| cuMemAlloc_v2(address, 8)), 0x1234_5678_9abc];
    let arguments = values.each_ref().map(|value| std::ptr::from_ref(value).cast::<u8>());
    let cooperative_launch = LaunchAttribute { id: 2, value: AttributeValue { bytes: [0; 64] } };
    let config = LaunchConfig {
        grid: [1; 3],
        block: [1; 3],
        dynamic_shared_bytes: 0,
        stream: DEFAULT_STREAM,
        attributes: &raw const cooperative_launch,
        attribute_count: 1,
    };
    let mut stored = [0; 8];
    // SAFETY: the strings are terminated, the kernel takes two words, and `stored` has the 8 bytes copied.
    let codes = unsafe {
        let module = get(|module| cuModuleLoadData(module, source.as_ptr()));
        let function = get(|function| cuModuleGetFunction(function, module, c"test".as_ptr()));
        [
            cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, DEFAULT_STREAM, arguments.as_ptr(), null()),
            cuMemcpyDtoH_v2(stored.as_mut_ptr(), values[0], 8),
            cuLaunchKernelEx(Some(&config), function, arguments.as_ptr(), null()),
            cuCtxSynchronize(),
        ]
    };
    assert_eq!(codes, [0, 0, Status::NotSupported as Code, Status::NotSupported as Code]);
    assert_eq!(u64::from_le_bytes(stored), values[1]);
    // SAFETY: the driver gives a static, terminated string.
    assert_eq!(unsafe { CStr::from_ptr(get(|name| cuGetErrorName(codes[3], name))) }, c"CUDA_ERROR_NOT_SUPPORTED");
}

#[test]
fn nvml_finds_a_gpu_by_the_uuid_that_cuda_gives() {
    assert_eq!(nvmlDeviceGetCount_v2(Some(&mut MaybeUninit::uninit())), 1, "NVML_ERROR_UNINITIALIZED");
    assert_eq!([nvmlInit_v2(), cuInit(0)], [0, 0]);
    let mut uuid = format!("GPU-{:032x}\0", u128::from_be_bytes(get(|uuid| cuDeviceGetUuid_v2(uuid, 0))));
    [24, 20, 16, 12].into_iter().for_each(|at| uuid.insert(at, '-'));
    // SAFETY: the string is terminated.
    let device = get(|device| unsafe { nvmlDeviceGetHandleByUUID(uuid.as_ptr().cast(), device) });
    assert_eq!(get(|celsius| nvmlDeviceGetTemperature(device, 0, celsius)), 40);
    assert_eq!([nvmlShutdown(), nvmlShutdown()], [0, 1]);
}

fn sources(folder: &Path) -> String {
    let text = |path: PathBuf| if path.is_dir() { sources(&path) } else { fs::read_to_string(path).unwrap() };
    fs::read_dir(folder).unwrap().map(|entry| text(entry.unwrap().path())).collect()
}

/// A function that passed no gate would be missing from the list of calls, and so from the tests of faults.
#[test]
fn every_function_that_returns_a_status_starts_at_its_gate() {
    let text = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/abi"));
    let functions = text.split("extern \"C\" fn ").skip(1).filter_map(|function| {
        let (signature, body) = function.split_once('{')?;
        let name = signature.split(['(', '_']).next()?;
        signature.ends_with("-> Code ").then_some((name, body.trim_start()))
    });
    let functions: Vec<_> = functions.collect();
    assert!(functions.len() > 100);
    for (name, body) in functions {
        let is_alias = body.starts_with(&format!("{name}("));
        assert!(is_alias || body.starts_with(&format!("gate!({name});")), "{name} has no gate");
    }
}
