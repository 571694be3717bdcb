//! Readings from NVML. It may be absent and may refuse any query, so every field is optional.
//! GPUs are found by UUID, because NVML ignores `CUDA_VISIBLE_DEVICES`.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{NVML_GPU_FABRIC_STATE_COMPLETED, nvmlGpuFabricInfo_v2_t};

use crate::spec::hardware::Sensors;
use crate::spec::units::Bytes;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Board {
    pub driver: Option<String>,
    pub power_limit_w: Option<f64>,
    pub is_partitioned: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub memory: Option<Bytes>,
    pub utilisation_percent: Option<u32>,
}

fn with_device<T>(uuid: &str, query: impl FnOnce(&Device) -> T) -> Option<T> {
    Some(query(&Nvml::init().ok()?.device_by_uuid(uuid).ok()?))
}

fn watts(milliwatts: u32) -> f64 {
    f64::from(milliwatts) / 1e3
}

pub fn board(uuid: &str) -> Board {
    let query = |device: &Device| Board {
        driver: device.nvml().sys_driver_version().ok(),
        power_limit_w: device.enforced_power_limit().ok().map(watts),
        is_partitioned: device.mig_mode().is_ok_and(|mode| mode.current != 0),
    };
    with_device(uuid, query).unwrap_or_default()
}

/// The use of the GPU by all processes. Their ids would tell nothing, since a container sees the host's.
pub fn usage(uuid: &str) -> Usage {
    let query = |device: &Device| Usage {
        memory: device.memory_info().ok().map(|memory| Bytes(memory.used)),
        utilisation_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
    };
    with_device(uuid, query).unwrap_or_default()
}

/// The GPU's NVLink fabric, as its cluster and clique. GPUs with the same one can share memory across nodes.
pub fn clique(uuid: &str) -> Option<String> {
    const VERSION_2: u32 = size_of::<nvmlGpuFabricInfo_v2_t>() as u32 | 2 << 24;
    let query = |device: &Device| {
        let function = device.nvml().lib().nvmlDeviceGetGpuFabricInfoV.as_ref().ok()?;
        let mut info = nvmlGpuFabricInfo_v2_t {
            version: VERSION_2,
            clusterUuid: [0; 16],
            status: 0,
            cliqueId: 0,
            state: 0,
            healthMask: 0,
        };
        // SAFETY: the handle is live, and NVML writes only the struct that `version` names.
        let status = unsafe { function(device.handle(), (&raw mut info).cast()) };
        // A node with NVSwitches of its own completes with no cluster.
        let is_joined = (status, info.status, info.state.into()) == (0, 0, NVML_GPU_FABRIC_STATE_COMPLETED);
        let cluster = uuid::Uuid::from_bytes(info.clusterUuid);
        (is_joined && !cluster.is_nil()).then(|| format!("{cluster}/{}", info.cliqueId))
    };
    with_device(uuid, query).flatten()
}

/// Polls on a thread of its own, because a query can take milliseconds and the GPU must not idle meanwhile.
pub struct Monitor(Arc<Mutex<Sensors>>);

impl Monitor {
    pub fn start(uuid: String) -> Self {
        let latest = Arc::new(Mutex::new(Sensors::default()));
        let shared = Arc::downgrade(&latest);
        let poll = move |device: &Device| {
            while let Some(latest) = shared.upgrade() {
                let sensors = read(device);
                *latest.lock().unwrap_or_else(PoisonError::into_inner) = sensors;
                thread::sleep(POLL_INTERVAL);
            }
        };
        thread::spawn(move || with_device(&uuid, poll));
        Self(latest)
    }

    pub fn latest(&self) -> Sensors {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

fn read(device: &Device) -> Sensors {
    let harmless = ThrottleReasons::GPU_IDLE | ThrottleReasons::APPLICATIONS_CLOCKS_SETTING;
    let reasons = device.current_throttle_reasons().unwrap_or(ThrottleReasons::empty()) - harmless;
    Sensors {
        power_w: device.power_usage().ok().map(watts),
        temperature_c: device.temperature(TemperatureSensor::Gpu).ok(),
        throttle_reasons: reasons.iter_names().map(|(name, _)| name.to_lowercase()).collect(),
    }
}
