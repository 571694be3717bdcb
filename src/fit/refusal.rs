//! The rules by which a fitted curve is refused.

use super::curve::{Curve, Timing, distinct, median};
use super::solver::KneeModel;
use crate::record::fit::Reason;
use crate::spec::threshold::Rates;

/// How far a rate may exceed the peak. The fit of a kernel that runs at its peak overshoots by up to 3%.
pub const PEAK_MARGIN: f64 = 1.05;

pub fn beats_peak(curve: &Curve, timing: &Timing) -> bool {
    curve.floor(timing).is_some_and(|floor| timing.time * PEAK_MARGIN < floor)
}

/// Every rule that `model`, fitted to the usable `timings` of `curve`, breaks.
pub fn broken_rules(
    curve: &Curve,
    timings: &[Timing],
    model: &KneeModel,
    achieved: Rates,
    has_many_outliers: bool,
) -> Vec<Reason> {
    let r_star = model.r_star;
    let rows = distinct(timings.iter().map(|timing| timing.rows));
    let errors = || timings.iter().map(|timing| model.relative_error(timing));
    let peak = curve.peak_tbps.zip(curve.peak_tflops).map(|(tbps, tflops)| Rates { tbps, tflops });
    let formula = peak.map_or(0.0, |peak| peak.threshold(curve.precision));
    let shares =
        [curve.peak_tbps.map(|peak| achieved.tbps / peak), curve.peak_tflops.map(|peak| achieved.tflops / peak)];
    let plateau_rows = rows.iter().filter(|&&rows| rows <= (r_star / 4.0).max(3.0)).count();
    // A table's row counts come from a division, so a step of 4 × can be slightly more after rounding.
    let skips_knee = |step: &[f64]| step[0] < r_star && r_star < step[1] && step[1] > 4.01 * step[0];

    let rules = [
        (Reason::FasterThanPeak, timings.iter().any(|timing| beats_peak(curve, timing))),
        (Reason::FitAbovePeak, shares.into_iter().flatten().any(|share| share > PEAK_MARGIN)),
        (Reason::KneeNotReached, rows.iter().all(|&rows| rows < (4.0 * r_star).max(formula))),
        (Reason::NoPlateau, r_star < 4.0 || plateau_rows < 3),
        (Reason::TileLimited, curve.smallest_tile.is_some_and(|tile| r_star < 1.25 * f64::from(tile))),
        (Reason::GapAtKnee, rows.windows(2).any(skips_knee)),
        (Reason::PoorFit, has_many_outliers || median(errors()) > 0.08 || errors().any(f64::is_nan)),
    ];
    rules.into_iter().filter_map(|(reason, is_broken)| is_broken.then_some(reason)).collect()
}
