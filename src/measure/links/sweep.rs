//! Verifies and times every exchange of the plan. Every process of a job runs this; only rank 0 has a journal.

use std::collections::{HashMap, HashSet, hash_map};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::plan::LinkPlan;
use super::reach::{Seat, connect, own_seats};
use super::team::{Crew, Team};
use crate::device::DeviceError;
use crate::measure::protocol::RankRequest;
use crate::measure::sampler::{count, median};
use crate::measure::tenants::{self, Occupancy};
use crate::measure::{MeasureError, Progress};
use crate::record::communication::{LinkCase, LinkVisit, Roster};
use crate::record::journal::{Entry, Journal};
use crate::record::result::{Moment, Tenant};
use crate::record::setup::Setup;
use crate::spec::exchange::{Exchange, LinkKernel, Volume};
use crate::spec::units::Micros;

pub struct LinkSweep<'a> {
    pub setup: &'a Setup,
    pub crew: Crew,
    pub journal: Option<&'a mut Journal>,
    pub progress: &'a mut dyn Progress,
    pub warnings: &'a mut Vec<String>,
}

/// What an interrupted run had already found.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Earlier {
    roster: Option<Roster>,
    visited: HashSet<(LinkCase, u32)>,
    failed: HashSet<LinkKernel>,
}

impl LinkSweep<'_> {
    pub fn run(mut self) -> Result<(), MeasureError> {
        let mut seats = own_seats(&self.crew)?;
        let mut tenants = tenants_of(&seats, Moment::Before);
        if let Crew::Local(gpus) = &self.crew {
            // On a node that others use too, their GPUs are left alone.
            let free: Vec<_> = (0..)
                .zip(gpus)
                .filter(|(rank, _)| tenants.iter().all(|(busy, _)| busy != rank))
                .map(|(_, &gpu)| gpu)
                .collect();
            let busy: Vec<_> = tenants
                .drain(..)
                .map(|(rank, tenant)| format!("cuda:{} is left out of the links, as {tenant}", gpus[rank as usize]))
                .collect();
            if !busy.is_empty() {
                self.warn(busy);
                if free.len() < 2 {
                    self.warn(vec!["links were not measured, as fewer than two GPUs are free".into()]);
                    return Ok(());
                }
                self.crew = Crew::Local(free);
                seats = own_seats(&self.crew)?;
            }
        }

        let mut warnings = Vec::new();
        let mut team = Team::start(&self.crew, (&self.setup.config).into(), &mut warnings)?;
        self.warn(warnings);
        self.check_agreement(&mut team)?;
        let tenants = team.share(&tenants)?.concat();
        self.note_tenants(tenants)?;
        self.measure(&mut team, &seats)?;
        drop(team);
        self.note_tenants(tenants_of(&seats, Moment::After))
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

    fn measure(&mut self, team: &mut Team, own_seats: &Vec<Seat>) -> Result<(), MeasureError> {
        let seats = team.share(own_seats)?.concat();
        let memory = seats.iter().map(|seat| seat.memory).min().unwrap_or_default();
        let plan = LinkPlan::new(self.setup, self.crew.ranks(), memory);
        let mut warnings = Vec::new();
        if !plan.dropped_tokens.is_empty() {
            warnings.push(format!(
                "exchanges of {:?} tokens do not fit in GPU memory, and are left out",
                plan.dropped_tokens
            ));
        }
        let is_launched = matches!(self.crew, Crew::Launched(..));
        let roster = connect(team, &seats, is_launched, plan.areas().rows_bytes, &mut warnings)?;
        if roster.reach() == 0 && roster.nccl.is_none() {
            warnings.push("links were not measured, for lack of both peer memory and NCCL".into());
        }
        self.warn(warnings);

        let Earlier { roster: earlier, visited, mut failed } = team.share(&self.earlier())?.swap_remove(0);
        let mut visits = plan.visits(roster.reach(), roster.nccl.is_some());
        visits.retain(|visit| !visited.contains(visit));
        if earlier.is_some_and(|earlier| earlier != roster) && !visited.is_empty() {
            let cause =
                "the GPUs, their transport or NCCL differ from those of the run to resume; choose another --out";
            return Err(DeviceError::Unusable(cause.into()).into());
        }
        self.append(Entry::Roster(roster))?;

        let mut left: Micros = visits.iter().map(|(case, _)| plan.planned_time(case)).sum();
        let mut launches = HashMap::new();
        for (case, round) in visits {
            self.progress.starting(&format!("links, round {} of {}", round + 1, self.setup.config.links.rounds), left);
            left = left - plan.planned_time(&case);
            if failed.contains(&case.kernel) {
                continue;
            }
            let LinkCase { gpus, tokens, kernel, op, .. } = case;
            let context = |cause| format!("{kernel} {op} of {tokens} tokens on {gpus} GPUs: {cause}");
            match self.visit(team, &plan.exchange(&case), (case, round), &mut launches) {
                Ok(Ok(visit)) => self.append(Entry::LinkVisit(visit))?,
                Ok(Err(wrong)) => {
                    failed.insert(kernel);
                    self.progress.warn(&context(wrong.clone()));
                    self.append(Entry::LinkFailure { kernel, detail: context(wrong) })?;
                }
                Err(DeviceError::Fault(cause)) => return Err(DeviceError::Fault(context(cause)).into()),
                Err(unusable) => return Err(unusable.into()),
            }
        }
        Ok(())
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

    fn earlier(&self) -> Earlier {
        let mut earlier = Earlier::default();
        for entry in self.journal.iter().flat_map(|journal| &journal.entries) {
            match entry {
                Entry::Roster(roster) => earlier.roster = Some(roster.clone()),
                Entry::LinkVisit(visit) => _ = earlier.visited.insert((visit.case, visit.round)),
                Entry::LinkFailure { kernel, .. } => _ = earlier.failed.insert(*kernel),
                _ => {}
            }
        }
        earlier
    }

    fn note_tenants(&mut self, tenants: Vec<(u32, Tenant)>) -> Result<(), MeasureError> {
        tenants.into_iter().try_for_each(|(rank, tenant)| self.append(Entry::LinkTenant { rank, tenant }))
    }

    fn append(&mut self, entry: Entry) -> Result<(), MeasureError> {
        Ok(self.journal.as_mut().map_or(Ok(()), |journal| journal.append(entry))?)
    }

    fn warn(&mut self, warnings: Vec<String>) {
        warnings.iter().for_each(|warning| self.progress.warn(warning));
        self.warnings.extend(warnings);
    }
}

fn tenants_of(seats: &[Seat], moment: Moment) -> Vec<(u32, Tenant)> {
    let tenant = |seat: &Seat| match tenants::look(&seat.uuid, moment) {
        Occupancy::Shared(tenant) => Some((seat.rank, tenant)),
        Occupancy::Free | Occupancy::Unknown => None,
    };
    seats.iter().filter_map(tenant).collect()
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
