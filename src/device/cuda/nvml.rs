//! Readings from NVML. It may be absent and may refuse any query, so every field is optional.
//! GPUs are found by UUID, because NVML ignores `CUDA_VISIBLE_DEVICES`.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::field_id::NVML_FI_DEV_POWER_INSTANT;
use nvml_wrapper_sys::bindings::{NVML_GPU_FABRIC_STATE_COMPLETED, nvmlGpuFabricInfo_v2_t};
use serde::{Deserialize, Serialize};

use crate::spec::hardware::{GpuDetails, Sensors};
use crate::spec::units::{Bytes, Mhz};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// From nvml.h. An idle GPU and clocks set by an administrator are no throttling.
const THROTTLE_REASONS: [(u64, &str); 9] = [
    (0x4, "sw_power_cap"),
    (0x8, "hw_slowdown"),
    (0x10, "sync_boost"),
    (0x20, "sw_thermal_slowdown"),
    (0x40, "hw_thermal_slowdown"),
    (0x80, "hw_power_brake_slowdown"),
    (0x100, "display_clock_setting"),
    (0x200, "board_limit"),
    (0x400, "reliability"),
];

/// All that rstar asks NVML about one GPU.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Readings {
    pub driver: Option<String>,
    pub power_limit_w: Option<f64>,
    pub is_partitioned: Option<bool>,
    /// By all processes. Their ids would tell nothing, since a container sees the host's.
    pub memory_used: Option<Bytes>,
    pub utilisation_percent: Option<u32>,
    /// The GPU's NVLink fabric, as its cluster and clique. GPUs with the same one can share memory across nodes.
    pub clique: Option<String>,
    pub sensors: Sensors,
    /// Each call that failed, and how.
    pub refusals: Vec<String>,
}

#[derive(Default)]
struct Refusals(Vec<String>);

impl Refusals {
    fn note<T>(&mut self, call: &str, answer: Result<T, NvmlError>) -> Option<T> {
        answer.inspect_err(|error| self.0.push(format!("{call}: {error}"))).ok()
    }
}

/// NVML starts once and stays loaded. Without persistence mode, each start and shutdown restarts the GPU.
fn with_device<T>(uuid: &str, refusals: &mut Refusals, query: impl FnOnce(&Device, &mut Refusals) -> T) -> Option<T> {
    static NVML: LazyLock<Result<Nvml, String>> =
        LazyLock::new(|| Nvml::init().map_err(|error| format!("nvmlInit: {error}")));
    let nvml = NVML.as_ref().inspect_err(|&refusal| refusals.0.push(refusal.clone())).ok()?;
    let device = refusals.note("nvmlDeviceGetHandleByUUID", nvml.device_by_uuid(uuid))?;
    Some(query(&device, refusals))
}

fn watts(milliwatts: u32) -> f64 {
    f64::from(milliwatts) / 1e3
}

/// For a feature that many healthy GPUs and drivers lack.
fn if_supported<T: Default>(answer: Result<T, NvmlError>) -> Result<T, NvmlError> {
    match answer {
        Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => Ok(T::default()),
        answer => answer,
    }
}

pub fn read(uuid: &str) -> Readings {
    let query = |device: &Device, refusals: &mut Refusals| Readings {
        driver: refusals.note("nvmlSystemGetDriverVersion", device.nvml().sys_driver_version()),
        power_limit_w: refusals.note("nvmlDeviceGetEnforcedPowerLimit", device.enforced_power_limit()).map(watts),
        is_partitioned: refusals
            .note("nvmlDeviceGetMigMode", if_supported(device.mig_mode().map(|mode| mode.current != 0))),
        memory_used: memory_used(device, refusals),
        utilisation_percent: refusals
            .note("nvmlDeviceGetUtilizationRates", device.utilization_rates())
            .map(|rates| rates.gpu),
        clique: refusals.note("nvmlDeviceGetGpuFabricInfoV", if_supported(clique(device))).flatten(),
        sensors: sensors(device, refusals),
        refusals: Vec::new(),
    };
    let mut refusals = Refusals::default();
    let readings = with_device(uuid, &mut refusals, query).unwrap_or_default();
    Readings { refusals: refusals.0, ..readings }
}

fn clique(device: &Device) -> Result<Option<String>, NvmlError> {
    const VERSION_2: u32 = size_of::<nvmlGpuFabricInfo_v2_t>() as u32 | 2 << 24;
    let function = nvml_sym(device.nvml().lib().nvmlDeviceGetGpuFabricInfoV.as_ref())?;
    let mut info = nvmlGpuFabricInfo_v2_t {
        version: VERSION_2,
        clusterUuid: [0; 16],
        status: 0,
        cliqueId: 0,
        state: 0,
        healthMask: 0,
    };
    // SAFETY: the handle is live, and NVML writes only the struct that `version` names.
    nvml_try(unsafe { function(device.handle(), (&raw mut info).cast()) })?;
    // A node with NVSwitches of its own completes with no cluster.
    let is_joined = (info.status, info.state.into()) == (0, NVML_GPU_FABRIC_STATE_COMPLETED);
    let cluster = uuid::Uuid::from_bytes(info.clusterUuid);
    Ok((is_joined && !cluster.is_nil()).then(|| format!("{cluster}/{}", info.cliqueId)))
}

fn memory_used(device: &Device, refusals: &mut Refusals) -> Option<Bytes> {
    let used = Bytes(refusals.note("nvmlDeviceGetMemoryInfo", device.memory_info())?.used);
    // On Grace the operating system manages a GPU's memory, and keeps pages that no process holds any more.
    let is_numa_node = refusals.note("nvmlDeviceGetNumaNodeId", if_supported(device.numa_node_id().map(|_| true)));
    let mut processes =
        || refusals.note("nvmlDeviceGetComputeRunningProcesses", device.running_compute_processes_count());
    (is_numa_node != Some(true) || processes() > Some(0)).then_some(used)
}

fn sensors(device: &Device, refusals: &mut Refusals) -> Sensors {
    // The plain reading is an average over a second, which is many points.
    let instant = refusals.note("nvmlDeviceGetFieldValues", if_supported(instant_milliwatts(device))).flatten();
    let reasons = refusals.note("nvmlDeviceGetCurrentClocksEventReasons", clock_reasons(device)).unwrap_or(0);
    let held = THROTTLE_REASONS.iter().filter(|(bit, _)| reasons & bit != 0);
    let sm_clock = device.clock_info(Clock::SM).map(|mhz| Some(Mhz(mhz.into())));
    Sensors {
        power_w: instant.or_else(|| refusals.note("nvmlDeviceGetPowerUsage", device.power_usage())).map(watts),
        temperature_c: refusals.note("nvmlDeviceGetTemperature", device.temperature(TemperatureSensor::Gpu)),
        nvml_clock_mhz: refusals.note("nvmlDeviceGetClockInfo", if_supported(sm_clock)).flatten(),
        throttle_reasons: held.map(|&(_, name)| name.into()).collect(),
        core_wait_share: None,
    }
}

fn instant_milliwatts(device: &Device) -> Result<Option<u32>, NvmlError> {
    let sample = device.field_values_for(&[FieldId(NVML_FI_DEV_POWER_INSTANT)])?.pop().transpose()?;
    Ok(sample
        .and_then(|sample| if let Ok(SampleValue::U32(milliwatts)) = sample.value { Some(milliwatts) } else { None }))
}

/// nvml-wrapper makes the deprecated call, and drops the bits that it does not know.
fn clock_reasons(device: &Device) -> Result<u64, NvmlError> {
    let (function, mut reasons) = (nvml_sym(device.nvml().lib().nvmlDeviceGetCurrentClocksEventReasons.as_ref())?, 0);
    // SAFETY: the handle is live, and the pointer is to a live integer.
    nvml_try(unsafe { function(device.handle(), &raw mut reasons) }).map(|()| reasons)
}

/// The sensors of a GPU at work. What NVML refuses here, it has already refused to [`read`].
pub enum Monitor {
    Off,
    /// By a thread of its own, because a query can take milliseconds and the GPU must not idle meanwhile.
    Polled(Arc<Mutex<Sensors>>),
    /// At each request, where time is virtual: a query then takes none, and a thread would not keep up.
    Queried(String),
}

impl Monitor {
    pub fn of(gpu: Option<&GpuDetails>) -> Self {
        match gpu {
            None => Self::Off,
            Some(gpu) if gpu.is_emulated => Self::Queried(gpu.uuid.clone()),
            Some(gpu) => Self::polling(gpu.uuid.clone()),
        }
    }

    pub fn polling(uuid: String) -> Self {
        let latest = Arc::new(Mutex::new(Sensors::default()));
        let shared = Arc::downgrade(&latest);
        let poll = move |device: &Device, _: &mut Refusals| {
            while let Some(latest) = shared.upgrade() {
                let sensors = sensors(device, &mut Refusals::default());
                *latest.lock().unwrap_or_else(PoisonError::into_inner) = sensors;
                thread::sleep(POLL_INTERVAL);
            }
        };
        thread::spawn(move || with_device(&uuid, &mut Refusals::default(), poll));
        Self::Polled(latest)
    }

    pub fn latest(&self) -> Sensors {
        match self {
            Self::Off => Sensors::default(),
            Self::Polled(latest) => latest.lock().unwrap_or_else(PoisonError::into_inner).clone(),
            Self::Queried(uuid) => with_device(uuid, &mut Refusals::default(), sensors).unwrap_or_default(),
        }
    }
}
