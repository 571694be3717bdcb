//! The stages of the acceptance test, their order, and the time that each is planned to take.

use super::experiments::{Experiment, SweepOutline, subject};
use crate::measure::MeasureError;
use crate::measure::query::Query;
use crate::measure::request::RunRequest;
use crate::measure::run::rough_preview;
use crate::record::preview::Preview;
use crate::spec::config::{Sweep, SweepScope};
use crate::spec::hardware::DeviceChoice;

/// These two stages have no schedule to plan from. Most of the second is PyTorch's start.
const DOCTOR_S: f64 = 30.0;
const TIMERS_S: f64 = 30.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// From 0. The first times the reference kernel alone, so that no other kernel can cost its r*.
    Sweep(u64),
    Doctor,
    Experiment(Experiment),
    Timers,
}

impl Stage {
    /// The most valuable first. A sweep checks its own outputs, so it need not wait for doctor.
    pub fn all() -> impl Iterator<Item = Self> {
        let experiments = Experiment::ALL.map(Self::Experiment);
        [Self::Sweep(0), Self::Doctor, Self::Sweep(1)]
            .into_iter()
            .chain(experiments)
            .chain([Self::Timers, Self::Sweep(2)])
    }

    pub fn name(self) -> String {
        match self {
            Self::Sweep(index) => format!("sweep-{}", index + 1),
            Self::Doctor => "doctor".into(),
            Self::Experiment(experiment) => experiment.name().into(),
            Self::Timers => "timers".into(),
        }
    }
}

/// Makes each stage's run from what the user asked for.
pub struct Agenda {
    /// A sweep of every kernel's GEMMs, on one GPU.
    pub request: RunRequest,
    pub preview: Preview,
    /// Only the layers' own stage takes the other GPUs, and only if no one GPU was named.
    layer_device: DeviceChoice,
    /// Its worker holds the driver open, which then need not start again for each stage.
    query: Query,
}

impl Agenda {
    pub fn new(asked: &RunRequest, gpu: u32) -> Result<Self, MeasureError> {
        let sweep = Sweep { scope: vec![SweepScope::Gemm], ..asked.sweep.clone() };
        let request = RunRequest { device: DeviceChoice::Cuda(Some(gpu)), sweep, ..asked.clone() };
        let mut query = Query::new(request.deadlines());
        let preview = rough_preview(&request, &mut query)?;
        Ok(Self { request, preview, layer_device: asked.device, query })
    }

    pub fn sweep(&self, index: u64) -> RunRequest {
        let mut request = self.request.clone();
        request.sweep.seed = request.sweep.seed.wrapping_add(index);
        if index == 0 {
            request.kernels = vec![subject(&self.preview.setup).name.clone()];
            request.precision = Some(self.preview.setup.precision);
            request.sweep.probes = false;
        }
        request
    }

    /// The error says why the experiment does not apply.
    pub fn experiment(&self, experiment: Experiment, sweep: &SweepOutline) -> Result<RunRequest, String> {
        let device = if experiment == Experiment::Layers { self.layer_device } else { self.request.device };
        experiment.request(&RunRequest { device, ..self.request.clone() }, sweep)
    }

    /// Without compiling. A stage that cannot start takes no time.
    pub fn expected_s(&mut self, stage: Stage) -> f64 {
        let request = match stage {
            Stage::Sweep(index) => Some(self.sweep(index)),
            Stage::Experiment(experiment) => self.experiment(experiment, &SweepOutline::of_preview(&self.preview)).ok(),
            Stage::Doctor => return DOCTOR_S,
            Stage::Timers => return TIMERS_S,
        };
        let preview = request.and_then(|request| rough_preview(&request, &mut self.query).ok());
        preview.map_or(0.0, |preview| preview.expected_s + preview.links.map_or(0.0, |links| links.expected_s))
    }
}
