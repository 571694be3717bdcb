//! `rstar doctor`.

use std::time::Duration;

use super::{Exit, print, takes_cpu};
use crate::measure::doctor::{Scope, diagnose};
use crate::measure::{MeasureError, supervisor};
use crate::report;
use crate::spec::hardware::{DeviceChoice, DeviceId};
use crate::spec::precision::Precision;

#[derive(clap::Args)]
pub struct Arguments {
    /// auto, cpu, cuda (every GPU) or cuda:N
    #[arg(long, default_value = "cuda")]
    device: DeviceChoice,
    /// Check only the GEMMs, or only dispatch and combine
    #[arg(long)]
    only: Option<Part>,
    /// Check only the kernels of this precision
    #[arg(long)]
    precision: Option<Precision>,
    /// Check only this tile, such as 128x128
    #[arg(long)]
    tile: Option<String>,
    /// Seconds after which a kernel counts as hung
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=3600))]
    deadline: u64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Gemms,
    Links,
}

pub fn run(Arguments { device, only, precision, tile, deadline }: Arguments, json: bool) -> Result<Exit, MeasureError> {
    let devices = match device {
        _ if takes_cpu(device) => Ok(vec![DeviceId::Cpu]),
        DeviceChoice::Cuda(Some(index)) => Ok(vec![DeviceId::Cuda(index)]),
        _ => supervisor::count_gpus().map(|count| (0..count.max(1)).map(DeviceId::Cuda).collect()),
    };
    let (gemms, links) = (only != Some(Part::Links), only != Some(Part::Gemms));
    let diagnosis =
        diagnose(devices, &Scope { gemms, links, precision, tile, deadline: Duration::from_secs(deadline) });
    print(&diagnosis, json, report::diagnosis::render)?;
    Ok(match (diagnosis.has_failures(), diagnosis.problems.is_empty()) {
        (true, _) => Exit::Failed,
        (false, false) => Exit::CannotRun,
        (false, true) => Exit::Done,
    })
}
