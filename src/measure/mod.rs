//! Chooses points, verifies and samples them, and supervises the worker process that touches the device.

pub mod doctor;
pub mod grid;
pub mod interrupt;
pub mod links;
pub mod measurement;
mod pacing;
mod patience;
mod points;
pub mod preview;
mod process;
pub mod protocol;
mod sampler;
pub mod schedule;
pub mod scout;
mod supervisor;
pub mod sweep;
mod tenants;
mod verify;
pub mod worker;

use crate::device::DeviceError;
use crate::record::StoreError;
use crate::spec::input::InputError;
use crate::spec::units::Micros;

/// Hears how a sweep is going.
pub trait Progress {
    /// A step of `phase` starts now, with `left` planned for it and all after it.
    fn starting(&mut self, phase: &str, left: Micros);
    fn warn(&mut self, warning: &str);
}

/// What a run has to say beside its journal. None of it is journalled, since a resumed run tries again.
#[derive(Clone, Default)]
pub struct Notes {
    pub warnings: Vec<String>,
    /// What went wrong, other than a variant of this device's GEMMs.
    pub faults: Vec<String>,
    pub is_partial: bool,
}

impl Notes {
    /// Notes a fault that left planned work undone.
    pub fn stop(&mut self, cause: String) {
        self.faults.push(cause);
        self.is_partial = true;
    }

    fn warn(&mut self, progress: &mut dyn Progress, warning: String) {
        if !self.warnings.contains(&warning) {
            progress.warn(&warning);
            self.warnings.push(warning);
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum MeasureError {
    #[error(transparent)]
    Input(#[from] InputError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Store(#[from] StoreError),
}
