//! NVML. It reads only the configuration and the machine's shared state, so it answers in any process and never waits for a kernel.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::Arc;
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
/// Above the largest id that Linux gives a process.
const TENANT_PROCESS: c_uint = 1 << 23;
/// What the `nvml-clock` fault reports, over the true clock.
const MISREPORTED_CLOCK_SHARE: f64 = 0.9;
/// A clock under this share of its maximum counts as capped.
const CAPPED_CLOCK_SHARE: f64 = 0.995;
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

/// `nvmlProcessInfo_t`
#[repr(C)]
pub struct ProcessInfo {
    pub process: c_uint,
    pub used_bytes: u64,
    pub mig_instances: [c_uint; 2],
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

fn system(body: impl FnOnce(&Arc<Config>) -> Answer) -> Code {
    let config = process::config().ok().filter(|_| USERS.load(Ordering::Relaxed) > 0);
    code(config.ok_or(Failure::Uninitialized).and_then(body))
}

/// Answers a query about one GPU, whose handle is its physical index plus one.
fn query(device: Handle, body: impl FnOnce(&Arc<Config>, usize) -> Answer) -> Code {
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

fn has_tenant(config: &Config, index: usize) -> bool {
    config.has(&Fault::Tenant)
        || (config.has(&Fault::LateTenant(index)) && config.machine.gpu(index).launches.get() > 0.0)
}

fn sm_clock_share(config: &Arc<Config>, index: usize) -> f64 {
    1.0 - config.machine.gpu(index).clock_deficit.get()
}

fn is_power_capped(config: &Arc<Config>, index: usize) -> bool {
    config.has(&Fault::Throttle) || sm_clock_share(config, index) < CAPPED_CLOCK_SHARE
}

/// What the fault `slow-free` leaves of a process's memory. Each reading brings its end nearer.
fn unfreed_bytes(config: &Config, index: usize) -> u64 {
    const WORKER_BYTES: u64 = 10_000_000_000;
    let readings = &config.machine.gpu(index).readings_until_free;
    if readings.get() <= 0.0 {
        return 0;
    }
    readings.set(readings.get() - 1.0);
    WORKER_BYTES
}

/// The tenant's memory comes on top of what this process may allocate.
fn memory_info(config: &Config, index: usize) -> MemoryInfo {
    let used = if has_tenant(config, index) || config.has(&Fault::NumaMemory) { TENANT_BYTES } else { 0 };
    let used = used + unfreed_bytes(config, index);
    let held = config.memory_bytes - config.free_bytes();
    MemoryInfo { total: config.memory_bytes + used, free: config.free_bytes(), used: used + held }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> Code {
    gate!(nvmlInit);
    initialize()
}

fn initialize() -> Code {
    let config = process::config().inspect_err(|error| error.print()).ok();
    let Some(config) = config.filter(|config| !config.has(&Fault::NoNvml)) else {
        return code(Err(Failure::DriverNotLoaded));
    };
    if config.has(&Fault::ColdStart) && config.machine.hold_driver() {
        config.machine.start_scrubbing();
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
    if let (Ok(_), Ok(config)) = (before, process::config())
        && config.has(&Fault::ColdStart)
    {
        config.machine.release_driver();
    }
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
    query(device, |config, index| {
        let count = usize::try_from(count).ok().filter(|_| !values.is_null()).ok_or(Failure::InvalidArgument)?;
        let milliwatts = power_limit_milliwatts(config) / if is_power_capped(config, index) { 1 } else { 2 };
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

/// Lists the tenant, and none of the processes that use the emulator. `count` comes in as the room in the list.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    device: Handle,
    count: Option<&mut c_uint>,
    first: Out<ProcessInfo>,
) -> Code {
    gate!(nvmlDeviceGetComputeRunningProcesses);
    const NO_INSTANCE: c_uint = c_uint::MAX;
    query(device, |config, index| {
        let has_tenant = has_tenant(config, index);
        let room = std::mem::replace(count.ok_or(Failure::InvalidArgument)?, has_tenant.into());
        let tenant = ProcessInfo { process: TENANT_PROCESS, used_bytes: TENANT_BYTES, mig_instances: [NO_INSTANCE; 2] };
        match (has_tenant, room) {
            (false, _) => Ok(()),
            (true, 0) => Err(Failure::InsufficientSize),
            (true, _) => put(first, tenant),
        }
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
    query(device, |config, index| {
        let reported = if config.has(&Fault::NvmlClock) { MISREPORTED_CLOCK_SHARE } else { 1.0 };
        put(megahertz, clock_megahertz(config, clock, reported * sm_clock_share(config, index))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMaxClockInfo(device: Handle, clock: c_uint, megahertz: Out<c_uint>) -> Code {
    gate!(nvmlDeviceGetMaxClockInfo);
    query(device, |config, _| put(megahertz, clock_megahertz(config, clock, 1.0)?))
}

fn clock_megahertz(config: &Config, clock: c_uint, sm_share: f64) -> Answer<c_uint> {
    const GRAPHICS: c_uint = 0;
    const SM: c_uint = 1;
    const MEMORY: c_uint = 2;
    let hertz = match clock {
        GRAPHICS | SM => config.sm_hertz() * sm_share,
        MEMORY => config.memory_hertz(),
        _ => return Err(Failure::NotSupported),
    };
    Ok((hertz / 1e6).round() as c_uint)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCurrentClocksEventReasons(device: Handle, reasons: Out<u64>) -> Code {
    gate!(nvmlDeviceGetCurrentClocksEventReasons);
    clock_reasons(device, reasons)
}

fn clock_reasons(device: Handle, reasons: Out<u64>) -> Code {
    query(device, |config, index| {
        let power_cap = if is_power_capped(config, index) { SOFTWARE_POWER_CAP } else { 0 };
        put(reasons, power_cap | if config.has(&Fault::Throttle) { BOARD_LIMIT } else { 0 })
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
    query(device, |config, index| put(info, memory_info(config, index)))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: Handle, info: Option<&mut MemoryInfoV2>) -> Code {
    gate!(nvmlDeviceGetMemoryInfo);
    const VERSION: c_uint = 2 << 24 | size_of::<MemoryInfoV2>() as c_uint;
    query(device, |config, index| {
        let (info, MemoryInfo { total, free, used }) =
            (info.ok_or(Failure::InvalidArgument)?, memory_info(config, index));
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
    query(device, |config, index| {
        let of_tenant = if has_tenant(config, index) { TENANT_UTILIZATION_PERCENT } else { 0 };
        let is_scrubbing = config.has(&Fault::ColdStart) && config.machine.is_scrubbing();
        put(percent, [if is_scrubbing { 100 } else { of_tenant }; 2])
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMigMode(device: Handle, current: Out<c_uint>, pending: Out<c_uint>) -> Code {
    gate!(nvmlDeviceGetMigMode);
    const DISABLED: c_uint = 0;
    query(device, |_, _| put(current, DISABLED).and(put(pending, DISABLED)))
}
