//! Tells whether anything else uses a GPU. Ask only while rstar holds no context on it.

use std::time::Duration;

use super::interrupt;
use super::scout::Scout;
use crate::device::DeviceError;
use crate::device::cuda::nvml::Readings;
use crate::record::result::{Moment, Tenant};
use crate::spec::units::Bytes;

/// Above what the driver or an idle context keeps for itself.
const IDLE_MEMORY: Bytes = Bytes(1 << 30);
const IDLE_UTILISATION_PERCENT: u32 = 5;
/// NVML averages over up to a second, so work that has just ended still shows.
const LOOKS: u32 = 9;
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

pub struct Occupancy {
    pub tenant: Option<Tenant>,
    pub readings: Readings,
}

impl Occupancy {
    /// Whether NVML is absent, or refuses to say.
    pub fn is_unknown(&self) -> bool {
        self.readings.memory_used.is_none() && self.readings.utilisation_percent.is_none()
    }

    /// What NVML would not tell, if anything.
    pub fn blind_spots(&self) -> Option<String> {
        let refusals = self.readings.refusals.join("; ");
        let what = match self.is_unknown() {
            true => "no readings for this GPU, so other users and throttling cannot be seen",
            false => "only some readings for this GPU",
        };
        (!refusals.is_empty()).then(|| format!("NVML gives {what} ({refusals})"))
    }
}

pub fn look(scout: &mut Scout, uuid: &str, seen: Moment) -> Result<Occupancy, DeviceError> {
    let is_busy = |readings: &Readings| {
        readings.memory_used > Some(IDLE_MEMORY) || readings.utilisation_percent > Some(IDLE_UTILISATION_PERCENT)
    };
    let mut readings = scout.read_nvml(uuid)?;
    for _ in 1..LOOKS {
        if !is_busy(&readings) {
            break;
        }
        interrupt::sleep(BETWEEN_LOOKS)?;
        readings = scout.read_nvml(uuid)?;
    }
    let tenant = Tenant { seen, memory_bytes: readings.memory_used, utilisation_percent: readings.utilisation_percent };
    Ok(Occupancy { tenant: is_busy(&readings).then_some(tenant), readings })
}
