//! What a journal's entries add up to.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use super::grid::Grid;
use super::links::plan::LinkPlan;
use super::points::{gather, gather_ceilings, gather_probes};
use super::schedule::Schedule;
use super::{MeasureError, Notes, links};
use crate::record::journal::{Entry, Journal};
use crate::record::result::Measurement;
use crate::spec::routing::Routing;

pub fn measurement(grid: &Grid, journal: &Journal, notes: Notes, duration_s: f64) -> Measurement {
    // The date is written with a year of four digits.
    const LATEST: Duration = Duration::from_secs(253_402_300_799);
    let started = UNIX_EPOCH + Duration::try_from_secs_f64(journal.started_unix_s).unwrap_or_default().min(LATEST);
    let entries = &journal.entries;
    let (points, uneven_points) = gather(grid, entries).into_iter().partition(|point| point.routing == Routing::Even);
    let mut measurement = Measurement {
        started: humantime::format_rfc3339_seconds(started).to_string(),
        duration_s,
        setup: grid.setup.clone(),
        partial: notes.is_partial,
        ceilings: gather_ceilings(entries),
        tenants: Vec::new(),
        failures: Vec::new(),
        faults: notes.faults,
        warnings: [grid.warnings.clone(), notes.warnings].concat(),
        communication: links::gather(entries),
        node: Vec::new(),
        points,
        uneven_points,
        probes: gather_probes(entries),
    };
    for entry in entries {
        match entry {
            Entry::Failure(failure) => measurement.failures.push(failure.clone()),
            Entry::Tenant(tenant) => measurement.tenants.push(tenant.clone()),
            Entry::LinkFailure { detail, .. } => measurement.faults.push(detail.clone()),
            _ => {}
        }
    }
    measurement
}

/// The measurement that the journal in `folder` holds, with no device. The journal keeps the folder locked.
pub fn replay(folder: &Path) -> Result<(Measurement, Journal), MeasureError> {
    let (journal, setup) = Journal::replay(folder)?;
    let (grid, entries) = (Grid::new(setup)?, &journal.entries);
    let mut notes = Notes::default();
    let steps = Schedule::new(&grid, entries).remaining().len() + link_visits_left(&grid, entries);
    if steps > 0 {
        notes.stop(format!("the journal ends {steps} step(s) before the run would have"));
    }
    let times = entries.iter().map(|entry| if let Entry::Visit(visit) = entry { visit.at_s } else { 0.0 });
    Ok((measurement(&grid, &journal, notes, times.fold(0.0, f64::max)), journal))
}

/// A journal does not tell whether links were to follow until their team has formed.
fn link_visits_left(grid: &Grid, entries: &[Entry]) -> usize {
    let earlier = links::Earlier::of(entries);
    let Some(roster) = &earlier.roster else { return 0 };
    let plan = LinkPlan::new(&grid.setup, roster.ranks.len() as u32, grid.setup.usable_memory());
    earlier.left_of(plan.visits(roster.reach(), roster.nccl.is_some())).len()
}
