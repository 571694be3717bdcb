//! Chooses points, verifies and samples them, and supervises the worker process that touches the device.

pub mod doctor;
pub mod grid;
pub mod links;
mod pacing;
mod points;
pub mod preview;
mod process;
pub mod protocol;
mod sampler;
pub mod schedule;
pub mod supervisor;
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

#[derive(Debug, thiserror::Error)]
pub enum MeasureError {
    #[error(transparent)]
    Input(#[from] InputError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Store(#[from] StoreError),
}
