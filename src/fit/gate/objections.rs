//! What keeps a result from passing, however its figures compare.

use super::judge::at_places_of;
use super::measure::Track;
use super::pairing::Pair;
use crate::fit::curve::distinct;
use crate::record::communication::NodeGpu;
use crate::record::gate::Judged;
use crate::record::stored::Stored;

/// What is wrong with the new run itself.
pub fn failures(bases: &[Stored], new: &Stored) -> Vec<String> {
    let Some(run) = new.as_run().map(|result| &result.measurement) else { return Vec::new() };
    let is_slow = |gpu: &&NodeGpu| gpu.is_outlier && gpu.off_median.is_none_or(|off| off < 0.0);
    let before = || bases.iter().filter_map(Stored::as_run).flat_map(|base| &base.measurement.node).filter(is_slow);
    let stragglers = run.node.iter().filter(is_slow).filter(|gpu| before().all(|old| old.device != gpu.device));
    let stragglers = stragglers.map(|gpu| format!("{} has fallen over 5% below the node's median", gpu.device));
    run.what_failed().chain(stragglers).collect()
}

/// Why none of a result's timings can be trusted.
pub fn disturbance(stored: &Stored) -> Option<String> {
    Some(format!("in one of the results, {}", stored.disturbance()?.advice()))
}

/// Why `figures` do not cover all that the baselines knew of a kernel or link.
pub fn gap(Pair { bases, new }: &Pair, figures: &[Judged], is_loose: bool) -> Option<String> {
    let is_fitted = |track: &Track| track.finding.is_none() || track.r_star().is_some();
    let was_fitted = bases.iter().all(|base| is_fitted(base));
    // Another seed changes a link's sizes, and its rounds are fitted without pairs.
    let needs_same_points = !is_loose && (new.finding.is_some() || !new.has_rounds());
    let cause = if was_fitted && !is_fitted(new) {
        "had an r*, and its new fit is refused"
    } else if was_fitted && figures.is_empty() {
        "has too few points in common with its baseline"
    } else if needs_same_points && bases.iter().any(|base| has_lost_points(base, new)) {
        "lacks points that its baseline has; run the same config on both sides"
    } else {
        return None;
    };
    Some(format!("{} {cause}", new.name))
}

/// A whole expert count, or a tenth of the points.
fn has_lost_points(base: &Track, new: &Track) -> bool {
    let kept = at_places_of(&base.timings, &new.timings);
    let [before, after] = [&base.timings, &kept].map(|timings| distinct(timings.iter().map(|t| t.experts)).len());
    after < before || 10 * kept.len() < 9 * base.timings.len()
}
