//! Names the rows of a table that a fit set aside or could not merge, by their lines where those are known.

use crate::record::fit::{Fit, StrayPoint};
use crate::record::repeats::{Agreement, Spread, of_points, of_transfers};
use crate::record::tables::{TableCurve, Tables, TransferKey};
use crate::spec::units::rounded;

/// For each kind of note. A large table may have hundreds.
const MOST_NOTES: usize = 5;

/// A stored curve has lost its lines, and already has its notes.
pub fn on_curves(tables: &Tables, fits: &[Fit]) -> Vec<String> {
    let outliers = fits.iter().flat_map(|fit| {
        fit.set_aside().iter().filter_map(|outlier| set_aside(&tables.curves[fit.of_table.as_ref()?.curve], outlier))
    });
    let mut repeats: Vec<_> = tables.curves.iter().filter_map(far_repeats).collect();
    repeats.sort_by_key(|(is_merged, _)| *is_merged);
    [
        first_few(outliers, "points are set aside"),
        first_few(repeats.into_iter().map(|(_, note)| note), "curves have such repeats"),
    ]
    .concat()
}

/// `verdicts` has what is to be said of a link's fit, if anything.
pub fn on_links(tables: &Tables, verdicts: Vec<(&TransferKey, String)>) -> Vec<String> {
    let repeats = tables.transfers.iter().filter_map(|link| {
        let samples = of_transfers(&link.points);
        let far = Agreement::LINK.exceptions(&samples);
        let Spread { fastest, slowest, .. } = furthest(&far)?;
        let ((bytes, fast), slow) = (link.points[fastest], link.points[slowest].1);
        let fate = fate(Agreement::LINK.holds(&samples));
        Some((
            &link.operation,
            format!("repeats of {bytes:.0} bytes take {fast} and {slow}. {} {fate}", how_many(far.len())),
        ))
    });
    let note = |(TransferKey { kernel, op, gpus, .. }, text): (&TransferKey, String)| {
        format!("{kernel} {op} on {gpus} GPUs: {text}.")
    };
    [
        first_few(verdicts.into_iter().map(note), "links have such points"),
        first_few(repeats.map(note), "links have such repeats"),
    ]
    .concat()
}

fn set_aside(curve: &TableCurve, outlier: &StrayPoint) -> Option<String> {
    let place = (outlier.rows_per_expert, outlier.experts);
    let index = curve.points.iter().position(|point| (point.rows_per_expert, point.experts) == place)?;
    Some(format!("{} is set aside: {outlier}.", curve.position(index)?))
}

/// Whether they are merged all the same, and the note.
fn far_repeats(curve: &TableCurve) -> Option<(bool, String)> {
    let samples = of_points(&curve.points);
    let far = Agreement::CURVE.exceptions(&samples);
    let Spread { fastest, slowest, .. } = furthest(&far)?;
    let (fast, slow, is_merged) = (curve.points[fastest], curve.points[slowest], Agreement::CURVE.holds(&samples));
    let point = format!("r = {} at {} experts", rounded(fast.rows_per_expert), fast.experts);
    let times =
        format!("{} ({}) and {} ({})", fast.time_us, curve.position(fastest)?, slow.time_us, curve.position(slowest)?);
    Some((is_merged, format!("Repeats of {point} take {times}. {} {}.", how_many(far.len()), fate(is_merged))))
}

fn furthest(spreads: &[Spread]) -> Option<Spread> {
    spreads.iter().copied().max_by(|a, b| a.factor.total_cmp(&b.factor))
}

fn how_many(count: usize) -> String {
    format!("Repeats disagree at {count} point(s),")
}

fn fate(is_merged: bool) -> &'static str {
    if is_merged { "where the median is taken" } else { "and no column or run tells them apart, so there is no fit" }
}

fn first_few(mut notes: impl Iterator<Item = String>, what: &str) -> Vec<String> {
    let mut first: Vec<_> = notes.by_ref().take(MOST_NOTES).collect();
    first.extend(Some(notes.count()).filter(|&more| more > 0).map(|more| format!("{more} more {what}.")));
    first
}
