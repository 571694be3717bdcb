//! Chooses points, verifies and samples them, and supervises the worker process that touches the device.

pub mod doctor;
pub mod grid;
mod points;
pub mod preview;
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

#[derive(Debug, thiserror::Error)]
pub enum MeasureError {
    #[error(transparent)]
    Input(#[from] InputError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Store(#[from] StoreError),
}
