//! NVML. It reads only the configuration, so it answers in any process and never waits for a kernel.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::gate::gate;
use super::{Code, Out, process};
use crate::config::{Config, Fault, Model, uuid};
use crate::driver::Handle;

/// The values of `nvmlReturn_t` that mean failure.
#[derive(Clone, Copy)]
enum Failure {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    ArgumentVersionMismatch = 25,
}

type Answer<T = ()> = Result<T, Failure>;

const TENANT_BYTES: u64 = 20_000_000_000;
const TENANT_UTILIZATION_PERCENT: c_uint = 80;
const SOFTWARE_POWER_CAP: u64 = 4;
const BOARD_LIMIT: u64 = 0x200;

/// Initialisations that have not been shut down.
static USERS: AtomicUsize = AtomicUsize::new(0);

/// `nvmlMemory_t`
#[repr(C)]
pub struct MemoryInfo {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

/// `nvmlMemory_v2_t`
#[repr(C)]
pub struct MemoryInfoV2 {
    pub version: c_uint,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

/// `nvmlGpuFabricInfo_v2_t`
#[derive(Default)]
#[repr(C)]
pub struct FabricInfoV2 {
    pub version: c_uint,
    pub cluster_uuid: [u8; 16],
    pub status: Code,
    pub clique: c_uint,
    pub state: u8,
    pub health_mask: c_uint,
}

/// `nvmlFieldValue_t`
#[repr(C)]
pub struct FieldValue {
    pub field: c_uint,
    pub scope: c_uint,
    pub timestamp_and_latency: [i64; 2],
    pub value_type: c_uint,
    pub status: Code,
    pub value: u64,
}

fn code(answer: Answer) -> Code {
    answer.map_or_else(|failure| failure as Code, |()| 0)
}

fn put<T>(out: Out<T>, value: T) -> Answer {
    super::put(out, value).map_err(|_| Failure::InvalidArgument)
}

unsafe fn put_text(buffer: *mut c_char, capacity: c_uint, text: &str) -> Answer {
    // SAFETY: every caller passes on a buffer of that capacity.
    let complete = unsafe { super::put_text(buffer, capacity as usize, text) }.map_err(|_| Failure::InvalidArgument)?;
    complete.then_some(()).ok_or(Failure::InsufficientSize)
}

fn system(body: impl FnOnce(&Config) -> Answer) -> Code {
    let config = process::config().ok().filter(|_| USERS.load(Ordering::Relaxed) > 0);
    code(config.ok_or(Failure::Uninitialized).and_then(|config| body(config)))
}

/// Answers a query about one GPU, whose handle is its physical index plus one.
fn query(device: Handle, body: impl FnOnce(&Config, usize) -> Answer) -> Code {
    system(|config| match device.0.checked_sub(1).filter(|index| *index < config.gpus) {
        None => Err(Failure::InvalidArgument),
        Some(_) if config.has(&Fault::NvmlRefuses) => Err(Failure::NotSupported),
        Some(index) => body(config, index),
    })
}

fn uuid_text(index: usize) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid(index)));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

fn power_limit_milliwatts(config: &Config) -> c_uint {
    match config.model {
        Model::B200 => 1_000_000,
        Model::H100 => 700_000,
        Model::A100 => 400_000,
    }
}

/// The tenant's memory comes on top of what this process may allocate.
fn memory_info(config: &Config) -> MemoryInfo {
    let used = if config.has(&Fault::Tenant) || config.has(&Fault::NumaMemory) { TENANT_BYTES } else { 0 };
    let held = config.memory_bytes - config.free_bytes();
    MemoryInfo { total: config.memory_bytes + used, free: config.free_bytes(), used: used + held }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> Code {
    gate!(nvmlInit);
    initialize()
}

fn initialize() -> Code {
    if !process::config().inspect_err(|error| error.print()).is_ok_and(|config| !config.has(&Fault::NoNvml)) {
        return code(Err(Failure::DriverNotLoaded));
    }
    USERS.fetch_add(1, Ordering::Relaxed);
    code(Ok(()))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInitWithFlags(_flags: c_uint) -> Code {
    gate!(nvmlInitWithFlags);
    initialize()
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> Code {
    gate!(nvmlShutdown);
    let before = USERS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |users| users.checked_sub(1));
    code(before.map(drop).map_err(|_| Failure::Uninitialized))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlSystemGetDriverVersion(buffer: *mut c_char, capacity: c_uint) -> Code {
    gate!(nvmlSystemGetDriverVersion);
    system(|config| {
        let branch = match config.driver_version {
            ..12080 => 550,
            12080..12090 => 570,
            12090..13000 => 575,
            13000..13010 => 580,
            13010..13020 => 590,
            13020.. => 595,
        };
        // SAFETY: the caller gives a buffer of that capacity.
        unsafe { put_text(buffer, capacity, &format!("{branch}.00.00")) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlSystemGetCudaDriverVersion_v2(version: Out<c_int>) -> Code {
    gate!(nvmlSystemGetCudaDriverVersion);
    system(|config| put(version, config.driver_version as c_int))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(count: Out<c_uint>) -> Code {
    gate!(nvmlDeviceGetCount);
    system(|config| put(count, config.gpus as c_uint))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, device: Out<Handle>) -> Code {
    gate!(nvmlDeviceGetHandleByIndex);
    let index = index as usize;
    system(|config| if index < config.gpus { put(device, Handle(index + 1)) } else { Err(Failure::InvalidArgument) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByUUID(wanted: *const c_char, device: Out<Handle>) -> Code {
    gate!(nvmlDeviceGetHandleByUUID);
    system(|config| {
        // SAFETY: the caller gives a terminated string.
        let wanted = (!wanted.is_null()).then(|| unsafe { CStr::from_ptr(wanted) }).ok_or(Failure::InvalidArgument)?;
        let index = (0..config.gpus).find(|index| uuid_text(*index).as_bytes() == wanted.to_bytes());
        put(device, Handle(index.ok_or(Failure::NotFound)? + 1))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetUUID(device: Handle, buffer: *mut c_char, capacity: c_uint) -> Code {
    gate!(nvmlDeviceGetUUID);
    // SAFETY: the caller gives a buffer of that capacity.
    query(device, |_, index| unsafe { put_text(buffer, capacity, &uuid_text(index)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetName(device: Handle, buffer: *mut c_char, capacity: c_uint) -> Code {
    gate!(nvmlDeviceGetName);
    // SAFETY: the caller gives a buffer of that capacity.
    query(device, |config, _| unsafe { put_text(buffer, capacity, &config.name) })
}

/// The average over a second, which has not yet seen the load that the fault `throttle` stands for.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPowerUsage(device: Handle, milliwatts: Out<c_uint>) -> Code {
    gate!(nvmlDeviceGetPowerUsage);
    query(device, |config, _| put(milliwatts, power_limit_milliwatts(config) / 2))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetFieldValues(device: Handle, count: c_int, values: *mut FieldValue) -> Code {
    gate!(nvmlDeviceGetFieldValues);
    const POWER_INSTANT: c_uint = 186;
    const UNSIGNED_INT: c_uint = 1;
    query(device, |config, _| {
        let count = usize::try_from(count).ok().filter(|_| !values.is_null()).ok_or(Failure::InvalidArgument)?;
        let milliwatts = power_limit_milliwatts(config) / if config.has(&Fault::Throttle) { 1 } else { 2 };
        // SAFETY: the caller gives `count` values.
        for value in unsafe { std::slice::from_raw_parts_mut(values, count) } {
            match value.field {
                POWER_INSTANT => (value.status, value.value_type, value.value) = (0, UNSIGNED_INT, milliwatts.into()),
                _ => value.status = Failure::NotSupported as Code,
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetNumaNodeId(device: Handle, node: Out<c_uint>) -> Code {
    gate!(nvmlDeviceGetNumaNodeId);
    query(device, |config, index| {
        if config.has(&Fault::NumaMemory) { put(node, 2 + index as c_uint) } else { Err(Failure::NotSupported) }
    })
}

/// Only counts them: the answer is always that there is no room for the list.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(device: Handle, count: Out<c_uint>, _list: *mut u8) -> Code {
    gate!(nvmlDeviceGetComputeRunningProcesses);
    query(device, |config, _| {
        let has_tenant = config.has(&Fault::Tenant);
        put(count, has_tenant.into()).and(if has_tenant { Err(Failure::InsufficientSize) } else { Ok(()) })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetEnforcedPowerLimit(device: Handle, milliwatts: Out<c_uint>) -> Code {
    gate!(nvmlDeviceGetEnforcedPowerLimit);
    query(device, |config, _| put(milliwatts, power_limit_milliwatts(config)))
}

/// Each GPU has a temperature of its own, so that a test can tell which one was sampled.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetTemperature(device: Handle, sensor: c_uint, celsius: Out<c_uint>) -> Code {
    gate!(nvmlDeviceGetTemperature);
    query(
        device,
        |_, index| if sensor == 0 { put(celsius, 40 + index as c_uint) } else { Err(Failure::InvalidArgument) },
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetClockInfo(device: Handle, clock: c_uint, megahertz: Out<c_uint>) -> Code {
    gate!(nvmlDeviceGetClockInfo);
    const GRAPHICS: c_uint = 0;
    const SM: c_uint = 1;
    const MEMORY: c_uint = 2;
    query(device, |config, _| {
        let hertz = match clock {
            GRAPHICS | SM => config.sm_hertz(),
            MEMORY => config.memory_hertz(),
            _ => return Err(Failure::NotSupported),
        };
        put(megahertz, (hertz / 1e6).round() as c_uint)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMaxClockInfo(device: Handle, clock: c_uint, megahertz: Out<c_uint>) -> Code {
    gate!(nvmlDeviceGetMaxClockInfo);
    nvmlDeviceGetClockInfo(device, clock, megahertz)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCurrentClocksEventReasons(device: Handle, reasons: Out<u64>) -> Code {
    gate!(nvmlDeviceGetCurrentClocksEventReasons);
    clock_reasons(device, reasons)
}

fn clock_reasons(device: Handle, reasons: Out<u64>) -> Code {
    query(device, |config, _| {
        put(reasons, if config.has(&Fault::Throttle) { SOFTWARE_POWER_CAP | BOARD_LIMIT } else { 0 })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCurrentClocksThrottleReasons(device: Handle, reasons: Out<u64>) -> Code {
    gate!(nvmlDeviceGetCurrentClocksThrottleReasons);
    clock_reasons(device, reasons)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo(device: Handle, info: Out<MemoryInfo>) -> Code {
    gate!(nvmlDeviceGetMemoryInfo);
    query(device, |config, _| put(info, memory_info(config)))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: Handle, info: Option<&mut MemoryInfoV2>) -> Code {
    gate!(nvmlDeviceGetMemoryInfo);
    const VERSION: c_uint = 2 << 24 | size_of::<MemoryInfoV2>() as c_uint;
    query(device, |config, _| {
        let (info, MemoryInfo { total, free, used }) = (info.ok_or(Failure::InvalidArgument)?, memory_info(config));
        if info.version != VERSION {
            return Err(Failure::ArgumentVersionMismatch);
        }
        *info = MemoryInfoV2 { version: VERSION, total, reserved: 0, free, used };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuFabricInfoV(device: Handle, info: Option<&mut FabricInfoV2>) -> Code {
    gate!(nvmlDeviceGetGpuFabricInfoV);
    const VERSION: c_uint = 2 << 24 | size_of::<FabricInfoV2>() as c_uint;
    const COMPLETED: u8 = 3;
    query(device, |config, _| match info.ok_or(Failure::InvalidArgument)? {
        info if info.version != VERSION => Err(Failure::ArgumentVersionMismatch),
        _ if !config.fabric => Err(Failure::NotSupported),
        info => {
            let cluster_uuid = *b"rstar-one-fabric";
            *info =
                FabricInfoV2 { version: VERSION, cluster_uuid, status: 0, clique: 1, state: COMPLETED, health_mask: 0 };
            Ok(())
        }
    })
}

/// The percentages of time for which the SMs, and the memory, were busy.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetUtilizationRates(device: Handle, percent: Out<[c_uint; 2]>) -> Code {
    gate!(nvmlDeviceGetUtilizationRates);
    query(device, |config, _| {
        put(percent, [if config.has(&Fault::Tenant) { TENANT_UTILIZATION_PERCENT } else { 0 }; 2])
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMigMode(device: Handle, current: Out<c_uint>, pending: Out<c_uint>) -> Code {
    gate!(nvmlDeviceGetMigMode);
    const DISABLED: c_uint = 0;
    query(device, |_, _| put(current, DISABLED).and(put(pending, DISABLED)))
}
