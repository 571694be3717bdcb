//! Drives a worker process under a deadline, and replaces it after a fault or a hang.

use std::time::Duration;

use serde::de::DeserializeOwned;

use super::process::{START_DEADLINE, Setback, Worker};
use super::protocol::Request;
use super::sampler::Pace;
use crate::device::DeviceError;
use crate::record::journal::Samples;
use crate::record::result::FailureKind;
use crate::spec::hardware::{DeviceId, Hardware};
use crate::spec::threshold::Rates;
use crate::spec::units::Micros;
use crate::spec::workload::{Probe, Work, Workspace};

pub fn count_gpus() -> Result<u32, DeviceError> {
    Worker::spawn(None)?.ask(&Request::CountGpus, START_DEADLINE).map_err(|setback| setback.while_doing("starting"))
}

pub fn describe(id: DeviceId) -> Result<Hardware, DeviceError> {
    Worker::spawn(None)?.ask(&Request::Describe(id), START_DEADLINE).map_err(|setback| setback.while_doing("starting"))
}

/// A device behind a worker, which is started when it is first needed.
pub struct Supervisor {
    id: DeviceId,
    workspace: Workspace,
    /// How long a request may overrun its planned time.
    grace: Duration,
    worker: Option<Worker>,
}

impl Supervisor {
    pub fn new(id: DeviceId, workspace: Workspace, grace: Duration) -> Self {
        Self { id, workspace, grace, worker: None }
    }

    pub fn verify(&mut self, work: &Work, random_cells: u32) -> Result<(), Setback> {
        let wrong: Option<String> = self.ask(&Request::Verify { work: work.clone(), random_cells }, Micros(0.0))?;
        wrong.map_or(Ok(()), |detail| {
            // A kernel that writes the wrong values may also have written to the wrong place.
            self.worker = None;
            Err(Setback::Kernel(FailureKind::WrongOutput, detail))
        })
    }

    pub fn trial(&mut self, work: &Work, sample: Micros) -> Result<Micros, Setback> {
        self.ask(&Request::Trial { work: work.clone(), sample }, Micros(0.0))
    }

    pub fn sample(&mut self, work: &Work, launch: Micros, pace: Pace, planned: Micros) -> Result<Samples, Setback> {
        self.ask(&Request::Sample { work: work.clone(), launch, pace }, planned)
    }

    pub fn probe(&mut self, probe: Probe, pace: Pace, planned: Micros) -> Result<Option<(f64, Samples)>, Setback> {
        self.ask(&Request::Probe { probe, pace }, planned)
    }

    pub fn ceilings(&mut self) -> Result<Option<Rates>, DeviceError> {
        self.ask(&Request::Ceilings, Micros(0.0)).map_err(|setback| setback.while_doing("measuring its ceilings"))
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request, planned: Micros) -> Result<T, Setback> {
        let mut worker = self.worker.take().map_or_else(|| self.open().map_err(Setback::Fatal), Ok)?;
        let reply = worker.ask(request, self.grace + planned.duration())?;
        self.worker = Some(worker);
        Ok(reply)
    }

    fn open(&self) -> Result<Worker, DeviceError> {
        let mut worker = Worker::spawn(None)?;
        let opened = worker.ask(&Request::Open(self.id, self.workspace.clone()), START_DEADLINE.max(self.grace));
        opened.map(|()| worker).map_err(|setback| setback.while_doing("filling its buffers"))
    }
}
