//! Why a run's points do not follow one knee: noise, or the kernel itself. Only a run has the rounds that tell.

use statrs::statistics::Statistics;

use super::curve::{Curve, Timing, median};
use super::interval::MODEL_FORM;
use crate::record::fit::{BoundBasis, Reason, Refusal};

/// Points that are this sure cannot have caused a median residual of 8%.
const STEADY_ERROR: f64 = 0.04;
/// An outlier is the kernel's own if it is this many of its standard errors from the curve.
const SURE_ERRORS: f64 = 3.0;
/// A plateau takes so many row counts, whose times lie within this factor.
const PLATEAU_ROWS: usize = 3;
const PLATEAU_SPAN: f64 = 1.25;

/// Adds the true cause to a refusal that is for the curve's shape, and the bound that the curve allows.
pub fn explain(curve: &Curve, rounds: &[Vec<Timing>], mut refusal: Refusal) -> Refusal {
    let (is_poor, timings) = (refusal.reasons.contains(&Reason::PoorFit), curve.usable());
    if rounds.len() < 2 || !(is_poor || refusal.reasons.contains(&Reason::NoPlateau)) {
        return refusal;
    }
    let error_at = |rows: f64, experts: f64| {
        standard_error(rounds.iter().flatten().filter(|timing| (timing.rows, timing.experts) == (rows, experts)))
    };
    let usual_error = median(timings.iter().map(|timing| error_at(timing.rows, timing.experts)));
    let are_outliers_sure = refusal.furthest.iter().all(|outlier| {
        (outlier.time_us / outlier.fitted_us).ln().abs()
            > SURE_ERRORS * error_at(outlier.rows_per_expert, outlier.experts)
    });
    if usual_error > STEADY_ERROR || !are_outliers_sure {
        refusal.reasons.extend(is_poor.then_some(Reason::RoundsDisagree));
        return refusal;
    }

    let by_experts: Vec<_> = timings.chunk_by(|a, b| a.experts == b.experts).collect();
    let Some(first) = by_experts.last().and_then(|most| most.get(..PLATEAU_ROWS)) else { return refusal };
    let times = || first.iter().map(|timing| timing.time.0);
    // With larger row counts, the plateau may only not have been timed.
    let has_no_plateau = first[0].rows < 2.0 && Statistics::max(times()) > PLATEAU_SPAN * Statistics::min(times());
    let repeats = format!("The points repeat to within {:.1}%, so noise is not the cause", 100.0 * usual_error);
    if has_no_plateau {
        refusal.reasons.retain(|reason| ![Reason::PoorFit, Reason::NoPlateau].contains(reason));
        refusal.reasons.insert(0, Reason::NoPlateau);
        let each = |timing: &Timing| format!("{} at r = {}", timing.time * timing.experts.recip(), timing.rows);
        let start = Vec::from_iter(first.iter().map(each)).join(", ");
        refusal.finding = Some(format!("{repeats}. This kernel has no plateau: one expert takes {start}."));
        refusal.furthest.clear();
        refusal.set_bound(BoundBasis::Plateau, None);
    } else if is_poor {
        refusal.finding = Some(format!("{repeats}. {}", oddest_step(by_experts[by_experts.len() - 1])));
    }
    if refusal.finding.is_some() && !refusal.reasons.contains(&Reason::FasterThanPeak) {
        refusal.set_bound(BoundBasis::Slope, upper_bound(&by_experts));
    }
    refusal
}

/// Of the median of one point's rounds, as a share of it.
fn standard_error<'a>(rounds: impl Iterator<Item = &'a Timing>) -> f64 {
    /// For normal noise: a median's standard error, over the median deviation by the root of the count.
    const OVER_MEDIAN_DEVIATION: f64 = 1.86;
    let logs: Vec<_> = rounds.map(|timing| timing.time.0.ln()).collect();
    let middle = median(logs.iter().copied());
    OVER_MEDIAN_DEVIATION * median(logs.iter().map(|log| (log - middle).abs())) / (logs.len() as f64).sqrt()
}

/// A knee's time never falls with the rows, and never grows faster than they do. This names the step that is furthest
/// from that.
fn oddest_step(timings: &[Timing]) -> String {
    let slope = |[a, b]: &[Timing; 2]| (b.time / a.time).ln() / (b.rows / a.rows).ln();
    let oddness = |step: &&[Timing; 2]| (slope(step) - 0.5).abs();
    let Some([a, b]) = timings.array_windows().max_by(|a, b| oddness(a).total_cmp(&oddness(b))) else {
        return String::new();
    };
    let (from, to) = (a.rows, b.rows);
    format!("This kernel's time has steps of its own, such as from {} at r = {from} to {} at r = {to}.", a.time, b.time)
}

/// r* is w / c. No point takes less than w for each expert, and the last rows add no more than c each.
/// `None` where that is beyond the rows that were timed.
fn upper_bound(by_experts: &[&[Timing]]) -> Option<f64> {
    let each_expert = |timing: &Timing| timing.time.0 / timing.experts;
    let last_slope = |same: &&[Timing]| {
        let [before, last] = same.last_chunk()?;
        Some((each_expert(last) - each_expert(before)) / (last.rows - before.rows))
    };
    let read = Statistics::min(by_experts.concat().iter().map(each_expert));
    let row = by_experts.iter().filter_map(last_slope).reduce(f64::min)?;
    let most_rows = Statistics::max(by_experts.concat().iter().map(|timing| timing.rows));
    Some(read / row * MODEL_FORM.exp()).filter(|bound| (0.0..most_rows).contains(bound))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::precision::Precision;
    use crate::spec::units::Micros;

    const ROWS: [f64; 12] = [1.0, 2.0, 3.0, 4.0, 6.0, 9.0, 12.0, 18.0, 24.0, 48.0, 96.0, 192.0];
    /// One expert's µs through PyTorch's `grouped_mm` on a CPU. It changes its method of multiplying at 2 and 4 rows.
    const GROUPED_MM: [f64; 12] =
        [400.0, 305.0, 505.0, 675.0, 685.0, 830.0, 845.0, 1e3, 1110.0, 1700.0, 2900.0, 5400.0];

    /// Each time of 11 rounds is off by up to `noise`, as a logarithm.
    fn refusal_of(times: [f64; 12], noise: f64) -> Refusal {
        let mut random = fastrand::Rng::with_seed(1);
        let mut round = || {
            let points = [2.0, 4.0, 8.0]
                .into_iter()
                .flat_map(|experts| ROWS.into_iter().zip(times).map(move |timing| (experts, timing)));
            Vec::from_iter(points.map(|(experts, (rows, time))| {
                Timing::new(rows, experts, Micros(experts * time * (noise * (2.0 * random.f64() - 1.0)).exp()))
            }))
        };
        let rounds: Vec<_> = (0..11).map(|_| round()).collect();
        let curve = Curve::new(rounds.concat(), 1.5e6, Precision::F32);
        explain(&curve, &rounds, curve.fit().unwrap_err())
    }

    fn knee_at_20() -> [f64; 12] {
        ROWS.map(|rows| 400.0 * (rows / 20.0).hypot(1.0))
    }

    #[test]
    fn a_kernel_that_repeats_well_and_has_no_plateau_is_told_so_with_its_bound() {
        let refusal = refusal_of(GROUPED_MM, 0.03);
        assert_eq!(refusal.reasons, [Reason::NoPlateau]);
        assert!(!refusal.to_string().contains("idle") && refusal.finding.unwrap().contains("has no plateau"));
        let exact = 305.0 / ((5400.0 - 2900.0) / 96.0);
        assert!((exact..1.25 * exact).contains(&refusal.upper_bound.unwrap()), "{:?}", refusal.upper_bound);
    }

    #[test]
    fn a_step_that_repeats_is_named_and_the_bound_holds_the_planted_r_star() {
        let mut times = knee_at_20();
        times[6] *= 2.0;
        let refusal = refusal_of(times, 0.01);
        assert_eq!(refusal.reasons, [Reason::PoorFit]);
        assert!(refusal.finding.unwrap().contains("at r = 12"));
        assert!((20.0..25.0).contains(&refusal.upper_bound.unwrap()));
    }

    #[test]
    fn only_rounds_that_disagree_are_put_down_to_the_machine() {
        let refusal = refusal_of(knee_at_20(), 0.9);
        assert!(refusal.reasons.contains(&Reason::RoundsDisagree) && refusal.to_string().contains("idle machine"));
        assert_eq!((refusal.finding, refusal.upper_bound), (None, None));
    }
}
