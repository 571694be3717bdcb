//! Judges one kernel or link against itself in each baseline.

use std::collections::HashSet;

use statrs::statistics::Statistics;

use super::change::Change;
use super::measure::{Kind, Measure, Track};
use crate::fit::curve::Timing;
use crate::record::gate::{Judged, Verdict};

/// Enough for a steady standard error, and few enough to refit a table of a thousand curves.
const BLOCKS: usize = 16;
/// A smaller fixed cost may move as far as one of this size: 2.5 µs at the default tolerance.
const LEAST_FIXED_COST_US: f64 = 100.0;

/// One measure in one baseline and in the new result.
struct Reading {
    base: f64,
    new: f64,
    change: Change,
}

/// Empty where the two have too few points in common.
pub fn judge(bases: &[&Track], new: &Track, tolerance: f64) -> Vec<Judged> {
    let shared = bases.iter().fold(new.timings.clone(), |kept, base| at_places_of(&kept, &base.timings));
    let has_rounds = bases.iter().all(|base| base.has_rounds()) && new.has_rounds();
    // Another grid alone would move a fit, so fits take the shared points, where there are enough to fit.
    let is_shared = 2 * shared.len() >= bases.iter().map(|base| base.timings.len()).fold(new.timings.len(), usize::min)
        && !shared.is_empty();
    let mut measures = new.fitted_measures();
    measures.retain(|own| (is_shared || has_rounds) && bases.iter().all(|base| base.fitted_measures().contains(own)));
    measures.extend(if has_rounds { new.landmarks(&shared) } else { new.stretches(&shared) });

    let pick =
        |timings: &[Timing]| if is_shared || !has_rounds { at_places_of(timings, &shared) } else { timings.into() };
    let compare = |base: &&Track| {
        if has_rounds { over_rounds(base, new, &measures, &pick) } else { pairwise(base, new, &measures, &pick) }
    };
    let by_baseline: Vec<_> = bases.iter().map(compare).collect();
    let judged = |(index, measure): (usize, &Measure)| {
        let readings = || by_baseline.iter().map(|readings| &readings[index]);
        let change = Change::against_all(&readings().map(|reading| reading.change).collect::<Vec<_>>());
        let (base, now) = (readings().map(|reading| reading.base).mean(), readings().map(|reading| reading.new).mean());
        let verdict = match change.verdict(tolerance, measure.is_rate()) {
            Verdict::Same if measure.kind == Kind::FixedCost => within_a_long_step(base, now, change, tolerance),
            verdict => verdict,
        };
        Judged {
            subject: new.name.clone(),
            figure: measure.key,
            name: measure.name.clone(),
            unit: measure.unit(),
            base,
            new: now,
            change: change.size.exp_m1(),
            noise: change.margin.is_finite().then(|| change.margin.exp_m1()),
            verdict,
        }
    };
    measures.iter().enumerate().map(judged).collect()
}

/// A few microseconds are within the tolerance of a long step. They count where they are far beyond noise.
fn within_a_long_step(base: f64, new: f64, change: Change, tolerance: f64) -> Verdict {
    let is_clear =
        (new - base).abs() > tolerance * base.max(LEAST_FIXED_COST_US) && change.size.abs() > 3.0 * change.margin;
    match (is_clear, new > base) {
        (true, true) => Verdict::Worse,
        (true, false) => Verdict::Better,
        (false, _) => Verdict::Same,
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
fn offset(measure: &Measure, base: &Track, base_value: f64) -> f64 {
    if measure.kind == Kind::FixedCost { (base.short_step().0 - base_value).max(0.0) } else { 0.0 }
}

type Pick<'a> = &'a dyn Fn(&[Timing]) -> Vec<Timing>;

fn over_rounds(base: &Track, new: &Track, measures: &[Measure], pick: Pick) -> Vec<Reading> {
    let [before, after] = [base, new]
        .map(|track| track.rounds.iter().map(|round| track.read(measures, &pick(round))).collect::<Vec<_>>());
    let reading = |(index, measure): (usize, &Measure)| {
        let mean = |rounds: &[Vec<f64>]| rounds.iter().map(|values| values[index]).mean();
        let offset = offset(measure, base, mean(&before));
        let logs = |rounds: &[Vec<f64>]| rounds.iter().map(|values| (values[index] + offset).ln()).collect::<Vec<_>>();
        Reading { base: mean(&before), new: mean(&after), change: Change::over_rounds(&logs(&before), &logs(&after)) }
    };
    measures.iter().enumerate().map(reading).collect()
}

/// Both sides lose the same points at each step of the jackknife, so what they have in common cancels.
fn pairwise(base: &Track, new: &Track, measures: &[Measure], pick: Pick) -> Vec<Reading> {
    let sides = [base, new].map(|track| (track, pick(&track.timings)));
    let without = |block: Option<usize>| {
        sides.each_ref().map(|(track, timings)| {
            let kept = timings.iter().enumerate().filter(|(index, _)| Some(index % BLOCKS) != block);
            track.read(measures, &kept.map(|(_, timing)| *timing).collect::<Vec<_>>())
        })
    };
    let all_pairs = sides[0].1.len();
    let (whole, parts) = (without(None), Vec::from_iter((0..BLOCKS.min(all_pairs)).map(|block| without(Some(block)))));
    let reading = |(index, measure): (usize, &Measure)| {
        let offset = offset(measure, base, whole[0][index]);
        let size = |[before, after]: &[Vec<f64>; 2]| ((after[index] + offset) / (before[index] + offset)).ln();
        let sizes: Vec<_> = parts.iter().map(size).filter(|size| size.is_finite()).collect();
        let pairs = if let Kind::Time(places) = &measure.kind { places.len() } else { all_pairs };
        Reading {
            base: whole[0][index],
            new: whole[1][index],
            change: Change::by_jackknife(size(&whole), &sizes, pairs),
        }
    };
    measures.iter().enumerate().map(reading).collect()
}
