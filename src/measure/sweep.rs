//! Carries out the schedule, and journals each step as it ends.

use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::grid::Grid;
use super::links::sweep::LinkSweep;
use super::links::{self, Crew};
use super::points::{gather, gather_ceilings, gather_probes};
use super::process::Setback;
use super::schedule::{PROBE_KERNEL, Schedule, Step};
use super::supervisor::Supervisor;
use super::tenants::{self, Occupancy};
use super::{MeasureError, Progress};
use crate::device::DeviceError;
use crate::record::journal::{Case, Entry, Journal, Visit};
use crate::record::result::{Failure, Measurement, Moment};
use crate::spec::hardware::DeviceId;
use crate::spec::routing::Routing;
use crate::spec::units::Micros;

const RANDOM_CELLS: u32 = 128;

pub struct Sweep<'a> {
    grid: &'a Grid,
    journal: Journal,
    warnings: Vec<String>,
    /// What went wrong outside this device's GEMMs. Not journalled, since a resumed run tries again.
    pub faults: Vec<String>,
}

fn now_unix_s() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl<'a> Sweep<'a> {
    /// The folder stays locked for as long as the sweep lives.
    pub fn open(grid: &'a Grid, folder: &Path, resume: bool) -> Result<Self, MeasureError> {
        let open = if resume { Journal::resume } else { Journal::create };
        Ok(Self {
            grid,
            journal: open(folder, &grid.setup, now_unix_s())?,
            warnings: grid.warnings.clone(),
            faults: Vec::new(),
        })
    }

    pub fn run(&mut self, id: DeviceId, progress: &mut dyn Progress) -> Result<(), MeasureError> {
        if Schedule::new(self.grid, &self.journal.entries).remaining().is_empty() {
            return Ok(());
        }
        self.look_for_tenants(Moment::Before, progress)?;
        let grace = Duration::from_secs_f64(self.grid.setup.config.deadline_s);
        let mut supervisor = Supervisor::new(id, self.grid.workspace(), grace);
        while self.run_until_replanning(&mut supervisor, progress)? {}
        drop(supervisor);
        self.look_for_tenants(Moment::After, progress)
    }

    /// Measures the links among `crew`, or notes why not. Returns whether the GPUs are still fit for more.
    pub fn run_links(&mut self, crew: Option<Crew>, progress: &mut dyn Progress) -> Result<bool, MeasureError> {
        let setup = &self.grid.setup;
        if setup.device.gpu.is_none() || setup.config.links.tokens.is_empty() {
            return Ok(true);
        }
        let Some(crew) = crew else {
            self.warnings.push("links were not measured, as that takes two or more GPUs".into());
            return Ok(true);
        };
        let is_local = matches!(crew, Crew::Local(_));
        match (LinkSweep { setup, crew, journal: Some(&mut self.journal), progress, warnings: &mut self.warnings })
            .run()
        {
            Ok(()) => return Ok(true),
            Err(MeasureError::Device(DeviceError::Fault(cause))) => {
                self.faults.push(format!("links stopped at {cause}"))
            }
            // The GEMMs are done by now, and worth having without links.
            Err(MeasureError::Device(DeviceError::Unusable(cause))) if is_local => {
                self.warnings.push(format!("links were not measured in full: {cause}"));
            }
            Err(error) => return Err(error),
        }
        Ok(false)
    }

    /// Runs steps until the tuning pass ends or a variant fails, either of which changes the rest.
    /// Returns whether there was anything to do.
    fn run_until_replanning(
        &mut self,
        supervisor: &mut Supervisor,
        progress: &mut dyn Progress,
    ) -> Result<bool, MeasureError> {
        let schedule = Schedule::new(self.grid, &self.journal.entries);
        let steps = schedule.remaining();
        let trials = steps.iter().take_while(|step| matches!(step, Step::Trial(_))).count();
        let mut left: Micros = steps.iter().map(|step| schedule.planned_time(step)).sum();
        for step in if trials > 0 { &steps[..trials] } else { &steps } {
            step.phase(self.grid.setup.config.rounds).inspect(|phase| progress.starting(phase, left));
            left = left - schedule.planned_time(step);
            let Some(entry) = self.carry_out(step, &schedule, supervisor)? else { continue };
            let failure = if let Entry::Failure(failure) = &entry { Some(failure.to_string()) } else { None };
            self.journal.append(entry)?;
            if let Some(failure) = failure {
                progress.warn(&failure);
                return Ok(true);
            }
        }
        Ok(trials > 0)
    }

    fn carry_out(
        &self,
        step: &Step,
        schedule: &Schedule,
        supervisor: &mut Supervisor,
    ) -> Result<Option<Entry>, DeviceError> {
        let (pace, planned) = (schedule.pace(step), schedule.planned_time(step));
        let mut sample = |case| supervisor.sample(&self.grid.work(case), schedule.launch_time(case), pace, planned);
        let (case, outcome) = match *step {
            Step::Rest => {
                thread::sleep(planned.duration());
                return Ok(None);
            }
            Step::Ceilings { round } => {
                return Ok(supervisor.ceilings()?.map(|rates| Entry::Ceilings { round, rates }));
            }
            Step::Probe { probe, round } => {
                let outcome =
                    supervisor.probe(probe, pace, planned).map(|timed| Some(Entry::Probe { probe, round, timed }));
                return outcome.or_else(|setback| failure(setback, PROBE_KERNEL, probe.name(), "a ceiling probe"));
            }
            Step::Trial(ref case) => (case, self.try_out(case, supervisor).map(Some)),
            Step::Heat(ref case) => (case, sample(case).map(|_| None)),
            Step::Visit { ref case, regime, round, .. } => {
                let at_s = now_unix_s() - self.journal.started_unix_s;
                let visit = |samples| Some(Entry::Visit(Visit { case: case.clone(), regime, round, at_s, samples }));
                (case, sample(case).map(visit))
            }
        };
        let place = || format!("{} GEMM, {} experts of {} rows", case.gemm, case.point.experts, case.point.rows);
        outcome.or_else(|setback| failure(setback, &case.kernel, &case.tile, &place()))
    }

    fn try_out(&self, case: &Case, supervisor: &mut Supervisor) -> Result<Entry, Setback> {
        let work = self.grid.work(case);
        supervisor.verify(&work, RANDOM_CELLS)?;
        let time_us = supervisor.trial(&work, Micros::from_millis(self.grid.setup.config.sample_ms))?;
        Ok(Entry::Trial { case: case.clone(), time_us })
    }

    fn look_for_tenants(&mut self, moment: Moment, progress: &mut dyn Progress) -> Result<(), MeasureError> {
        let Some(gpu) = &self.grid.setup.device.gpu else { return Ok(()) };
        match tenants::look(&gpu.uuid, moment) {
            Occupancy::Shared(tenant) => {
                progress.warn(&format!("{tenant}, so no r* will be given"));
                self.journal.append(Entry::Tenant(tenant))?;
            }
            Occupancy::Unknown if moment == Moment::Before => {
                let warning = "NVML gives no readings for this GPU, so other users and throttling cannot be seen";
                progress.warn(warning);
                self.warnings.push(warning.into());
            }
            Occupancy::Unknown | Occupancy::Free => {}
        }
        Ok(())
    }

    pub fn measurement(&self) -> Measurement {
        let started = UNIX_EPOCH + Duration::try_from_secs_f64(self.journal.started_unix_s).unwrap_or_default();
        let (points, uneven_points) =
            gather(self.grid, &self.journal.entries).into_iter().partition(|point| point.routing == Routing::Even);
        let mut measurement = Measurement {
            started: humantime::format_rfc3339_seconds(started).to_string(),
            duration_s: now_unix_s() - self.journal.started_unix_s,
            setup: self.grid.setup.clone(),
            ceilings: gather_ceilings(&self.journal.entries),
            tenants: Vec::new(),
            failures: Vec::new(),
            faults: self.faults.clone(),
            warnings: self.warnings.clone(),
            communication: links::gather(&self.journal.entries),
            node: Vec::new(),
            points,
            uneven_points,
            probes: gather_probes(&self.journal.entries),
        };
        for entry in &self.journal.entries {
            match entry {
                Entry::Failure(failure) => measurement.failures.push(failure.clone()),
                Entry::Tenant(tenant) => measurement.tenants.push(tenant.clone()),
                Entry::LinkFailure { detail, .. } => measurement.faults.push(detail.clone()),
                _ => {}
            }
        }
        measurement
    }
}

fn failure(setback: Setback, kernel: &str, tile: &str, place: &str) -> Result<Option<Entry>, DeviceError> {
    match setback {
        Setback::Fatal(error) => Err(error),
        Setback::Kernel(kind, detail) => {
            let (kernel, tile, detail) = (kernel.into(), tile.into(), format!("{detail} ({place})"));
            Ok(Some(Entry::Failure(Failure { kernel, tile, kind, detail })))
        }
    }
}
