//! Tells whether anything else uses a GPU. Ask only while rstar holds no context on it.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::deadline::Deadline;
use super::interrupt;
use super::query::Query;
use crate::device::DeviceError;
use crate::device::cuda::nvml::Readings;
use crate::record::result::{Moment, Tenant};
use crate::spec::units::Bytes;

/// Above what the driver or an idle context keeps for itself.
const IDLE_MEMORY: Bytes = Bytes(1 << 30);
/// Less than any process needs for a context. A GPU that is busy with so little in use runs nobody's kernels.
const CONTEXT_MEMORY: Bytes = Bytes(128 << 20);
const IDLE_UTILISATION_PERCENT: u32 = 5;
/// NVML averages over up to a second, so work that has just ended still shows.
const LOOKS: u32 = 9;
/// Without persistence mode, rstar's own first call restarts the GPU, which is then busy scrubbing its ECC memory.
const LOOKS_WHILE_STARTING: u32 = 60;
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

/// The memory in use on each GPU at this process's last look. What has come since may be that of its own workers.
static LAST_SEEN: Mutex<BTreeMap<String, Option<Bytes>>> = Mutex::new(BTreeMap::new());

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

pub fn look(query: &mut Query, uuid: &str, seen: Moment) -> Result<Occupancy, DeviceError> {
    let is_filled = |readings: &Readings| readings.memory_used > Some(IDLE_MEMORY);
    let is_busy =
        |readings: &Readings| is_filled(readings) || readings.utilisation_percent > Some(IDLE_UTILISATION_PERCENT);
    let (mut readings, mut looks) = (once_own_memory_is_free(query, uuid)?, 1);
    while is_busy(&readings) && looks < if is_filled(&readings) { LOOKS } else { LOOKS_WHILE_STARTING } {
        interrupt::sleep(BETWEEN_LOOKS)?;
        readings = query.read_nvml(uuid)?;
        looks += 1;
    }
    LAST_SEEN.lock().unwrap_or_else(PoisonError::into_inner).insert(uuid.into(), readings.memory_used);
    let has_context = readings.memory_used.is_none_or(|used| used > CONTEXT_MEMORY);
    let tenant = Tenant { seen, memory_bytes: readings.memory_used, utilisation_percent: readings.utilisation_percent };
    Ok(Occupancy { tenant: (is_busy(&readings) && has_context).then_some(tenant), readings })
}

/// The driver can take many seconds to free the memory of a worker that was killed.
fn once_own_memory_is_free(query: &mut Query, uuid: &str) -> Result<Readings, DeviceError> {
    let before = LAST_SEEN.lock().unwrap_or_else(PoisonError::into_inner).get(uuid).copied().flatten();
    let mut deadline = Deadline::after(query.deadlines.start());
    loop {
        let readings = query.read_nvml(uuid)?;
        let has_grown = readings.memory_used.zip(before).is_some_and(|(now, before)| now.0 > before.0 + IDLE_MEMORY.0);
        if !has_grown || deadline.left().is_zero() {
            return Ok(readings);
        }
        interrupt::sleep(BETWEEN_LOOKS)?;
    }
}

/// The warning that puts an ignored tenant on the record.
pub fn overruled(tenant: &Tenant) -> String {
    format!("{tenant}; --ignore-tenants overruled that check, so every figure may be too slow")
}
