//! Compares one kernel or link with its counterpart in each baseline.

use std::collections::HashSet;

use statrs::statistics::Statistics;

use super::change::Change;
use super::metric::{Metric, MetricKind, Track};
use super::points::slower_points;
use super::verdict::{ChangeVerdict, JudgedFigure};
use crate::fit::curve::Timing;

/// Jackknife blocks: enough for a steady standard error, and few enough to refit a table of a thousand curves.
const BLOCKS: usize = 16;
/// A fixed cost counts as at least this much when the tolerance is applied, so 2.5% allows 2.5 µs.
const LEAST_FIXED_COST_US: f64 = 100.0;

/// One metric in one baseline and in the new result.
struct BeforeAndAfter {
    base: f64,
    new: f64,
    change: Change,
}

/// Empty where the two have too few points in common.
pub fn judge(bases: &[&Track], new: &Track, tolerance: f64) -> Vec<JudgedFigure> {
    let shared = bases.iter().fold(new.timings.clone(), |kept, base| at_places_of(&kept, &base.timings));
    let has_rounds = bases.iter().all(|base| base.has_rounds()) && new.has_rounds();
    // A different grid of points would move a fit by itself, so fits use the points in common, if there are enough.
    let is_shared = 2 * shared.len() >= bases.iter().map(|base| base.timings.len()).fold(new.timings.len(), usize::min)
        && !shared.is_empty();
    let mut metrics = new.fitted_metrics();
    metrics
        .retain(|metric| (is_shared || has_rounds) && bases.iter().all(|base| base.fitted_metrics().contains(metric)));
    metrics.extend(if has_rounds { new.key_times(&shared) } else { new.times_by_region(&shared) });

    let pick =
        |timings: &[Timing]| if is_shared || !has_rounds { at_places_of(timings, &shared) } else { timings.into() };
    let compare = |base: &&Track| {
        if has_rounds { over_rounds(base, new, &metrics, &pick) } else { pairwise(base, new, &metrics, &pick) }
    };
    let by_baseline: Vec<_> = bases.iter().map(compare).collect();
    let judged = |(index, metric): (usize, &Metric)| {
        let readings = || by_baseline.iter().map(|readings| &readings[index]);
        let change = Change::against_all(&readings().map(|reading| reading.change).collect::<Vec<_>>());
        let (base, now) = (readings().map(|reading| reading.base).mean(), readings().map(|reading| reading.new).mean());
        let verdict = match change.verdict(tolerance, metric.is_rate()) {
            ChangeVerdict::Same if metric.kind == MetricKind::FixedCost => {
                within_a_long_step(base, now, change, tolerance)
            }
            verdict => verdict,
        };
        JudgedFigure {
            subject: new.name.clone(),
            figure: metric.key,
            name: metric.name.clone(),
            unit: metric.unit(),
            base,
            new: now,
            change: change.size.exp_m1(),
            noise: change.margin.is_finite().then(|| change.margin.exp_m1()),
            verdict,
        }
    };
    metrics.iter().enumerate().map(judged).chain(slower_points(bases, new, tolerance)).collect()
}

/// A few microseconds more of fixed cost vanish in a long step. They still count if they are far beyond the noise.
fn within_a_long_step(base: f64, new: f64, change: Change, tolerance: f64) -> ChangeVerdict {
    let is_clear =
        (new - base).abs() > tolerance * base.max(LEAST_FIXED_COST_US) && change.size.abs() > 3.0 * change.margin;
    match (is_clear, new > base) {
        (true, true) => ChangeVerdict::Worse,
        (true, false) => ChangeVerdict::Better,
        (false, _) => ChangeVerdict::Same,
    }
}

pub fn at_places_of(timings: &[Timing], others: &[Timing]) -> Vec<Timing> {
    let key = |timing: &Timing| (timing.rows.to_bits(), timing.experts.to_bits());
    let places: HashSet<_> = others.iter().map(key).collect();
    timings.iter().filter(|timing| places.contains(&key(timing))).copied().collect()
}

/// What is added to a value before its logarithm is taken.
///
/// A fixed cost may be near zero, where its own ratio is all noise. It is judged by what it adds to a short step.
fn offset(metric: &Metric, base: &Track, base_value: f64) -> f64 {
    if metric.kind == MetricKind::FixedCost { (base.short_step().0 - base_value).max(0.0) } else { 0.0 }
}

type PointFilter<'a> = &'a dyn Fn(&[Timing]) -> Vec<Timing>;

fn over_rounds(base: &Track, new: &Track, metrics: &[Metric], pick: PointFilter) -> Vec<BeforeAndAfter> {
    let [before, after] =
        [base, new].map(|track| track.rounds.iter().map(|round| track.read(metrics, &pick(round))).collect::<Vec<_>>());
    let reading = |(index, metric): (usize, &Metric)| {
        let mean = |rounds: &[Vec<f64>]| rounds.iter().map(|values| values[index]).mean();
        let offset = offset(metric, base, mean(&before));
        let logs = |rounds: &[Vec<f64>]| rounds.iter().map(|values| (values[index] + offset).ln()).collect::<Vec<_>>();
        BeforeAndAfter {
            base: mean(&before),
            new: mean(&after),
            change: Change::over_rounds(&logs(&before), &logs(&after)),
        }
    };
    metrics.iter().enumerate().map(reading).collect()
}

/// A paired jackknife: each step drops the same points from both sides, so their common misfit cancels.
fn pairwise(base: &Track, new: &Track, metrics: &[Metric], pick: PointFilter) -> Vec<BeforeAndAfter> {
    let sides = [base, new].map(|track| (track, pick(&track.timings)));
    let without = |block: Option<usize>| {
        sides.each_ref().map(|(track, timings)| {
            let kept = timings.iter().enumerate().filter(|(index, _)| Some(index % BLOCKS) != block);
            track.read(metrics, &kept.map(|(_, timing)| *timing).collect::<Vec<_>>())
        })
    };
    let all_pairs = sides[0].1.len();
    let (whole, parts) = (without(None), Vec::from_iter((0..BLOCKS.min(all_pairs)).map(|block| without(Some(block)))));
    let reading = |(index, metric): (usize, &Metric)| {
        let offset = offset(metric, base, whole[0][index]);
        let size = |[before, after]: &[Vec<f64>; 2]| ((after[index] + offset) / (before[index] + offset)).ln();
        let sizes: Vec<_> = parts.iter().map(size).filter(|size| size.is_finite()).collect();
        let pairs = if let MetricKind::Time(places) = &metric.kind { places.len() } else { all_pairs };
        BeforeAndAfter {
            base: whole[0][index],
            new: whole[1][index],
            change: Change::by_jackknife(size(&whole), &sizes, pairs),
        }
    };
    metrics.iter().enumerate().map(reading).collect()
}
