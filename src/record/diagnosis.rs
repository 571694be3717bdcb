//! What `rstar doctor` found.

use serde::Serialize;

use super::result::{FailureKind, Origin, Tenant};
use super::setup::Build;
use crate::spec::hardware::Hardware;
use crate::spec::precision::Precision;

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub schema: u32,
    pub origin: Origin,
    pub build: Build,
    pub built_in: Vec<BuiltKernel>,
    pub devices: Vec<DeviceDiagnosis>,
    /// What kept something from being checked, with the fix.
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct BuiltKernel {
    pub kernel: &'static str,
    pub target: String,
    pub precision: Precision,
    pub sm_counts: Vec<u32>,
    pub tiles: Vec<BuiltTile>,
}

#[derive(Debug, Serialize)]
pub struct BuiltTile {
    pub name: &'static str,
    pub stages: u32,
    pub shared_bytes: u32,
}

#[derive(Debug, Serialize)]
pub struct DeviceDiagnosis {
    pub id: String,
    #[serde(flatten)]
    pub hardware: Hardware,
    pub tenant: Option<Tenant>,
    pub checks: Vec<Check>,
}

/// One kernel variant against the reference.
#[derive(Debug, Serialize)]
pub struct Check {
    pub kernel: String,
    pub precision: Precision,
    pub tile: String,
    /// `None` when its output was right.
    pub failure: Option<FailureKind>,
    pub detail: Option<String>,
}

impl Diagnosis {
    pub fn has_failures(&self) -> bool {
        self.devices.iter().flat_map(|device| &device.checks).any(|check| check.failure.is_some())
    }
}
