//! The options of `rstar doctor`.

use std::time::Duration;

use crate::record::result::Failure;
use crate::spec::hardware::DeviceId;
use crate::spec::precision::Precision;

/// What to check, and how long each variant may take.
pub struct Scope {
    /// `None` for every GPU.
    pub device: Option<DeviceId>,
    pub gemms: bool,
    pub links: bool,
    pub precision: Option<Precision>,
    pub tile: Option<String>,
    /// Whether to check kernels that are compiled at run time, too.
    pub jit: bool,
    pub deadline: Duration,
    /// Variants that hung in an earlier run, and are not tried again.
    pub hung: Vec<(Precision, Failure)>,
}
