//! Failures and gaps that keep a result from passing, whatever its figures.

use super::judge::at_places_of;
use super::metric::Track;
use super::pairing::Matched;
use super::verdict::JudgedFigure;
use crate::fit::curve::distinct;
use crate::record::communication::NodeGpu;
use crate::result::BenchResult;

/// What is wrong with the new run itself.
pub fn failures(bases: &[BenchResult], new: &BenchResult) -> Vec<String> {
    let is_slow = |gpu: &&NodeGpu| gpu.is_outlier && gpu.off_median.is_none_or(|off| off < 0.0);
    let before = || bases.iter().flat_map(|base| &base.extras.node).filter(is_slow);
    let stragglers = new.extras.node.iter().filter(is_slow).filter(|gpu| before().all(|old| old.device != gpu.device));
    let stragglers = stragglers.map(|gpu| format!("{} has fallen over 5% below the node's median", gpu.device));
    new.provenance.failures.iter().cloned().chain(stragglers).collect()
}

/// Why none of a result's timings can be trusted.
pub fn disturbance(result: &BenchResult) -> Option<String> {
    Some(format!("in one of the results, {}", result.disturbance()?.advice()))
}

/// Times that were taken in different ways differ on an unchanged machine.
pub fn other_method(base: &BenchResult, new: &BenchResult) -> Option<String> {
    let (before, after) = (base.provenance.setup.as_ref()?.method, new.provenance.setup.as_ref()?.method);
    (before != after).then(|| {
        format!(
            "a baseline was timed by method {before} and the new result by method {after}, which gives other times on \
             the same machine; time both with one release of rstar"
        )
    })
}

/// Why `figures` do not cover all that the baselines knew of a kernel or link.
pub fn gap(Matched { bases, new }: &Matched, figures: &[JudgedFigure], is_mismatched: bool) -> Option<String> {
    let is_fitted = |track: &Track| track.curve.is_none() || track.r_star().is_some();
    let was_fitted = bases.iter().all(|base| is_fitted(base));
    // A link's sizes depend on the seed, and a link that has rounds is compared without pairing its points.
    let needs_same_points = !is_mismatched && (new.curve.is_some() || !new.has_rounds());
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

/// Whether a whole expert count is missing, or over a tenth of the points.
fn has_lost_points(base: &Track, new: &Track) -> bool {
    let kept = at_places_of(&base.timings, &new.timings);
    let [before, after] = [&base.timings, &kept].map(|timings| distinct(timings.iter().map(|t| t.experts)).len());
    after < before || 10 * kept.len() < 9 * base.timings.len()
}
