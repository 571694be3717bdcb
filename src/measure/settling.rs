//! Whether each band of heavy cases was sampled at the clock that its heating settled to.

use std::collections::BTreeMap;

use statrs::statistics::{Data, Median};

use crate::record::case::Case;
use crate::record::entry::Entry;
use crate::record::point::{Heating, SettledBand};
use crate::spec::config::Regime;
use crate::spec::units::Mhz;

/// The bands whose samples still count, and whose heated case `can_run`.
pub fn settled_bands(journal: &[Entry], can_run: impl Fn(&Case) -> bool) -> Vec<SettledBand> {
    let band = |(index, entry): (usize, &Entry)| {
        let Entry::Heat { case, heating } = entry else { return None };
        let takes_back = |later: &Entry| matches!(later, Entry::Unsettled { cases } if cases.contains(case));
        let counts = can_run(case) && !journal[index..].iter().any(takes_back);
        counts.then(|| band_of(journal, case, *heating))?
    };
    journal.iter().enumerate().filter_map(band).collect()
}

/// Whether the band that was last heated with `heated` has to be sampled again.
pub fn is_unsettled(journal: &[Entry], heated: &Case) -> bool {
    let heating = journal.iter().rev().find_map(|entry| match entry {
        Entry::Heat { case, heating } if case == heated => Some(*heating),
        _ => None,
    });
    let band = heating.and_then(|heating| band_of(journal, heated, heating));
    band.is_some_and(|band| !band.heating.is_steady || band.clock_gap.abs() > SettledBand::LARGEST_GAP)
}

fn band_of(journal: &[Entry], case: &Case, heating: Heating) -> Option<SettledBand> {
    let visits = journal.iter().filter_map(Entry::visit);
    let own = visits.filter(|visit| visit.regime == Regime::Sustained && visit.case == *case);
    // A later visit takes the place of an earlier one in its round.
    let by_round: BTreeMap<_, _> = own.filter_map(|visit| Some((visit.round, visit.samples.clock_mhz?.0))).collect();
    let sampled = (!by_round.is_empty()).then(|| Data::new(Vec::from_iter(by_round.into_values())).median())?;
    let clock_gap = sampled / heating.settled_clock_mhz.0 - 1.0;
    Some(SettledBand { case: case.to_string(), heating, sampled_clock_mhz: Mhz(sampled), clock_gap })
}
