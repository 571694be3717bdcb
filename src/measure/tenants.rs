//! Tells whether anything else uses a GPU. Ask only while rstar holds no context on it.

use std::thread;
use std::time::Duration;

use crate::device::cuda::nvml::{self, Usage};
use crate::record::result::{Moment, Tenant};
use crate::spec::units::Bytes;

/// Above what the driver or an idle context keeps for itself.
const IDLE_MEMORY: Bytes = Bytes(1 << 30);
const IDLE_UTILISATION_PERCENT: u32 = 5;
/// NVML averages over up to a second, so work that has just ended still shows.
const LOOKS: u32 = 9;
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

pub enum Occupancy {
    Free,
    Shared(Tenant),
    /// NVML is absent, or refuses to say.
    Unknown,
}

pub fn look(uuid: &str, seen: Moment) -> Occupancy {
    let is_busy =
        |usage: &Usage| usage.memory > Some(IDLE_MEMORY) || usage.utilisation_percent > Some(IDLE_UTILISATION_PERCENT);
    let mut usage = nvml::usage(uuid);
    for _ in 1..LOOKS {
        if !is_busy(&usage) {
            break;
        }
        thread::sleep(BETWEEN_LOOKS);
        usage = nvml::usage(uuid);
    }
    match usage {
        Usage { memory: None, utilisation_percent: None } => Occupancy::Unknown,
        Usage { memory, utilisation_percent } if is_busy(&usage) => {
            Occupancy::Shared(Tenant { seen, memory_bytes: memory, utilisation_percent })
        }
        _ => Occupancy::Free,
    }
}
