//! Verifies and times every exchange of the plan. Every process of a job runs this; only rank 0 has a journal.

use std::collections::{HashMap, HashSet, hash_map};

use serde_json::json;

use super::earlier::Earlier;
use super::plan::LinkPlan;
use super::reach::{Seat, connect, own_seats};
use super::team::{Crew, Limits, Team};
use crate::device::DeviceError;
use crate::measure::protocol::RankRequest;
use crate::measure::sampler::{count, median};
use crate::measure::scout::Scout;
use crate::measure::{MeasureError, Notes, Progress, tenants};
use crate::record::communication::{LinkCase, LinkVisit};
use crate::record::journal::{Entry, Journal};
use crate::record::result::{Moment, Tenant};
use crate::record::setup::Setup;
use crate::spec::exchange::{Exchange, LinkKernel, Volume};
use crate::spec::input::InputError;
use crate::spec::units::Micros;

pub struct LinkSweep<'a> {
    pub setup: &'a Setup,
    pub crew: Crew,
    pub journal: Option<&'a mut Journal>,
    pub progress: &'a mut dyn Progress,
    pub notes: &'a mut Notes,
}

/// By rank.
type Tenants = Vec<(u32, Tenant)>;
/// Each with its round.
type Visits = Vec<(LinkCase, u32)>;

impl<'a> LinkSweep<'a> {
    pub fn run(mut self) -> Result<(), MeasureError> {
        let limits = Limits::from(&self.setup.config);
        let Some((seats, tenants)) = self.take_seats(&mut Scout::new(limits.step))? else { return Ok(()) };
        let mut team = Team::start(&self.crew, limits)?;
        self.check_agreement(&mut team)?;
        let tenants = team.share(&tenants)?.concat();
        self.note_tenants(tenants)?;
        let mut faulted = HashSet::new();
        while self.measure(&mut team, &seats, &mut faulted)? {
            drop(team);
            team = Team::start(&self.crew, limits)?;
        }
        drop(team);
        self.note_tenants(tenants_of(&mut Scout::new(limits.step), &seats, Moment::After)?)
    }

    /// This process's GPUs, and their other users. `None` if too few GPUs are free.
    fn take_seats(&mut self, scout: &mut Scout) -> Result<Option<(Vec<Seat>, Tenants)>, DeviceError> {
        let seats = own_seats(&self.crew, scout)?;
        let tenants = tenants_of(scout, &seats, Moment::Before)?;
        let (Crew::Local(mut gpus), false) = (self.crew.clone(), tenants.is_empty()) else {
            return Ok(Some((seats, tenants)));
        };
        // On a node that others use too, their GPUs are left alone.
        for (rank, tenant) in tenants.into_iter().rev() {
            self.warn(format!("cuda:{} is left out of the links, as {tenant}", gpus.remove(rank as usize)));
        }
        if gpus.len() < 2 {
            self.warn("links were not measured, as fewer than two GPUs are free".into());
            return Ok(None);
        }
        self.crew = Crew::Local(gpus);
        Ok(Some((own_seats(&self.crew, scout)?, Vec::new())))
    }

    /// Compared as plain JSON, which any build can read.
    fn check_agreement(&self, team: &mut Team) -> Result<(), DeviceError> {
        let Setup { build, model, precision, config, .. } = self.setup;
        let own = [
            ("build of rstar", json!(build)),
            ("config", json!(config)),
            ("model", json!(model)),
            ("precision", json!(precision)),
        ];
        let all = team.share(&Vec::from_iter(own.iter().map(|(_, value)| value.clone())))?;
        for (rank, values) in all.iter().enumerate() {
            let differs = |index: &usize| values.get(*index) != all[0].get(*index);
            if let Some(index) = (0..own.len()).find(differs) {
                let (part, fix) = (own[index].0, "start every rank with the same binary, flags and files");
                return Err(DeviceError::Unusable(format!("rank {rank} has another {part} than rank 0; {fix}")));
            }
        }
        Ok(())
    }

    /// Connects the team, and returns its plan with the visits that are left.
    fn prepare(&mut self, team: &mut Team, own_seats: &Vec<Seat>) -> Result<(LinkPlan<'a>, Visits), MeasureError> {
        let seats = team.share(own_seats)?.concat();
        // Only the GPU of the GEMMs was asked how much of its memory is free.
        let is_swept = |seat: &Seat| self.setup.device.gpu.as_ref().is_some_and(|gpu| gpu.uuid == seat.uuid);
        let usable = |seat: &Seat| if is_swept(seat) { self.setup.usable_memory() } else { seat.memory };
        let memory = team.share(&own_seats.iter().map(usable).min())?.into_iter().flatten().min().unwrap_or_default();
        let plan = LinkPlan::new(self.setup, self.crew.ranks(), memory);
        plan.dropped().into_iter().for_each(|warning| self.warn(warning));
        if plan.tokens.is_empty() {
            return Ok((plan, Vec::new()));
        }
        let mut warnings = Vec::new();
        match &team.nccl {
            Ok(_) => {}
            Err(DeviceError::Fault(cause)) => self.fail(format!("NCCL is not timed: {cause}")),
            Err(lack) => warnings.push(format!("NCCL is not timed: {lack}")),
        }
        let roster = connect(team, &seats, self.is_launched(), plan.areas().rows_bytes, &mut warnings)?;
        if roster.reach() == 0 && roster.nccl.is_none() {
            warnings.push("links were not measured, for lack of both peer memory and NCCL".into());
        }
        warnings.into_iter().for_each(|warning| self.warn(warning));

        let earlier = self.journal.as_ref().map(|journal| Earlier::of(&journal.entries)).unwrap_or_default();
        let earlier = team.share(&earlier)?.swap_remove(0);
        if !earlier.admits(&roster) {
            let cause =
                "the GPUs, their transport or NCCL differ from those that the finished link points were taken on";
            return Err(InputError(format!("{cause}; restore them, or choose another --out")).into());
        }
        let visits = earlier.left_of(plan.visits(roster.reach(), roster.nccl.is_some()));
        self.append(Entry::Roster(roster))?;
        Ok((plan, visits))
    }

    /// A fault leaves the ranks out of step. Returns whether a new team should go on without the kernel that faulted.
    fn measure(
        &mut self,
        team: &mut Team,
        own_seats: &Vec<Seat>,
        faulted: &mut HashSet<LinkKernel>,
    ) -> Result<bool, MeasureError> {
        let (plan, mut visits) = self.prepare(team, own_seats)?;
        visits.retain(|(case, _)| !faulted.contains(&case.kernel));
        let mut left: Micros = visits.iter().map(|(case, _)| plan.planned_time(case)).sum();
        let (mut launches, mut wrong_kernels) = (HashMap::new(), HashSet::new());
        for &(case, round) in &visits {
            self.progress.starting(&format!("links, round {} of {}", round + 1, self.setup.config.links.rounds), left);
            left = left - plan.planned_time(&case);
            if wrong_kernels.contains(&case.kernel) {
                continue;
            }
            let LinkCase { gpus, tokens, kernel, op, .. } = case;
            let context = |cause| format!("{kernel} {op} of {tokens} tokens on {gpus} GPUs: {cause}");
            let has_other_kernel = || visits.iter().any(|(other, _)| other.kernel != kernel);
            match self.visit(team, &plan.exchange(&case), (case, round), &mut launches) {
                Ok(Ok(visit)) => self.append(Entry::LinkVisit(visit))?,
                Ok(Err(wrong)) => {
                    wrong_kernels.insert(kernel);
                    self.progress.warn(&context(wrong.clone()));
                    self.append(Entry::LinkFailure { kernel, detail: context(wrong) })?;
                }
                // The ranks of a job could not agree to start again, since they talk through NCCL.
                Err(DeviceError::Fault(cause)) if !self.is_launched() && has_other_kernel() => {
                    self.fail(format!("{kernel} links stopped at {}", context(cause)));
                    return Ok(faulted.insert(kernel));
                }
                Err(DeviceError::Fault(cause)) => return Err(DeviceError::Fault(context(cause)).into()),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(false)
    }

    /// The inner error describes a wrong output. A case is verified, and its sample sized, on this team's first visit.
    fn visit(
        &self,
        team: &mut Team,
        exchange: &Exchange,
        (case, round): (LinkCase, u32),
        launches: &mut HashMap<LinkCase, u32>,
    ) -> Result<Result<LinkVisit, String>, DeviceError> {
        let links = &self.setup.config.links;
        let volumes: Vec<Volume> =
            team.ask::<Option<Volume>>(RankRequest::Prepare(exchange.clone()))?.into_iter().flatten().collect();
        let launches = match launches.entry(case) {
            hash_map::Entry::Occupied(known) => *known.get(),
            hash_map::Entry::Vacant(new) => match verify(team, None)? {
                Some(wrong) => return Ok(Err(wrong)),
                None => *new.insert(count(Micros::from_millis(links.sample_ms), median(&time(team, 1, 1)?))),
            },
        };
        let most = |bytes: fn(&Volume) -> u64| volumes.iter().map(bytes).max().unwrap_or(0);
        let rows_out = volumes.iter().map(|volume| volume.bytes_out).sum::<u64>() / exchange.traffic.row_bytes(case.op);
        Ok(Ok(LinkVisit {
            case,
            round,
            volume: Volume {
                bytes_out: most(|v| v.bytes_out),
                bytes_in: most(|v| v.bytes_in),
                local_bytes: most(|v| v.local_bytes),
            },
            copies_per_token: rows_out as f64 / (f64::from(case.gpus) * f64::from(case.tokens)),
            launches_per_sample: launches,
            times_us: time(team, launches, links.samples)?,
        }))
    }

    fn is_launched(&self) -> bool {
        matches!(self.crew, Crew::Launched(..))
    }

    fn note_tenants(&mut self, tenants: Tenants) -> Result<(), MeasureError> {
        tenants.into_iter().try_for_each(|(rank, tenant)| self.append(Entry::LinkTenant { rank, tenant }))
    }

    fn append(&mut self, entry: Entry) -> Result<(), MeasureError> {
        Ok(self.journal.as_mut().map_or(Ok(()), |journal| journal.append(entry))?)
    }

    fn warn(&mut self, warning: String) {
        self.notes.warn(self.progress, warning);
    }

    fn fail(&mut self, cause: String) {
        self.progress.warn(&cause);
        self.notes.stop(cause);
    }
}

fn tenants_of(scout: &mut Scout, seats: &[Seat], moment: Moment) -> Result<Tenants, DeviceError> {
    let mut found = Vec::new();
    for seat in seats {
        found.extend(tenants::look(scout, &seat.uuid, moment)?.tenant.map(|tenant| (seat.rank, tenant)));
    }
    Ok(found)
}

/// The first wrong output of the prepared exchange, on any rank.
pub(super) fn verify(team: &mut Team, late_rank: Option<u32>) -> Result<Option<String>, DeviceError> {
    let verdicts: Vec<Option<String>> = team.ask(RankRequest::Verify { late_rank })?;
    Ok(verdicts.into_iter().enumerate().find_map(|(rank, wrong)| Some(format!("on rank {rank}, {}", wrong?))))
}

/// For each sample, the slowest rank's time for one launch.
fn time(team: &mut Team, launches: u32, samples: u32) -> Result<Vec<Micros>, DeviceError> {
    team.ask::<()>(RankRequest::Record { launches })?;
    let by_rank: Vec<Vec<Micros>> = team.ask(RankRequest::Time { samples })?;
    let slowest = |sample| by_rank.iter().filter_map(|times| times.get(sample).copied()).fold(Micros(0.0), Micros::max);
    Ok((0..samples as usize).map(|sample| slowest(sample) * f64::from(launches).recip()).collect())
}
