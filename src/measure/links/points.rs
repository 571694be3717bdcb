//! Gathers a journal's link visits into points.

use std::collections::BTreeMap;

use crate::measure::sampler::median;
use crate::record::communication::{Communication, LinkPoint, LinkVisit};
use crate::record::journal::Entry;

/// `None` where no team was ever formed. A kernel that gave wrong output loses all its points.
pub fn gather(journal: &[Entry]) -> Option<Communication> {
    let (mut roster, mut tenants, mut failed) = (None, Vec::new(), Vec::new());
    let mut visits = BTreeMap::<_, Vec<&LinkVisit>>::new();
    for entry in journal {
        match entry {
            Entry::Roster(found) => roster = Some(found.clone()),
            Entry::LinkVisit(visit) => visits.entry(visit.case).or_default().push(visit),
            Entry::LinkTenant { rank, tenant } => tenants.push((*rank, tenant.clone())),
            Entry::LinkFailure { kernel, .. } => failed.push(*kernel),
            _ => {}
        }
    }
    let point = |visits: Vec<&LinkVisit>| {
        let LinkVisit { case, volume, copies_per_token, .. } = *visits[0];
        let rounds_us: Vec<_> = visits.iter().map(|visit| median(&visit.times_us)).collect();
        LinkPoint { case, volume, copies_per_token, time_us: median(&rounds_us), rounds_us }
    };
    let points = visits.into_values().map(point).filter(|point| !failed.contains(&point.case.kernel)).collect();
    Some(Communication { roster: roster?, tenants, points })
}
