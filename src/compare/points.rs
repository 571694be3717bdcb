//! Finds single points that have become slower, which a fit or a mean would hide.

use std::collections::HashMap;

use statrs::distribution::{ContinuousCDF, StudentsT};

use super::metric::Track;
use super::verdict::{ChangeVerdict, JudgedFigure};
use crate::fit::curve::{Timing, median};

const FEWEST_POINTS: usize = 6;
const MOST_NAMED: usize = 3;
/// The chance that noise alone makes any point of a kernel or link look worse.
const FALSE_ALARMS: f64 = 2e-4;
/// The median absolute deviation of normal noise, in standard deviations.
const MAD_OF_NORMAL: f64 = 0.6745;
/// That deviation is as steady as a standard deviation of this share of the points.
const MAD_EFFICIENCY: f64 = 0.37;

type PointKey = [u64; 2];

/// The points that are worse than in every baseline, the worst first.
pub fn slower_points(bases: &[&Track], new: &Track, tolerance: f64) -> Vec<JudgedFigure> {
    let by_baseline: Vec<_> = bases.iter().map(|base| against(base, new, tolerance)).collect();
    let in_all = |timing: Timing| {
        let each: Option<Vec<_>> = by_baseline.iter().map(|slower| slower.get(&key(&timing))).collect();
        each?.into_iter().min_by(|a, b| a.change.total_cmp(&b.change)).cloned()
    };
    let mut slower: Vec<_> = every_timing(new).filter_map(in_all).collect();
    slower.sort_by(|a, b| b.change.total_cmp(&a.change));
    slower.truncate(MOST_NAMED);
    slower
}

/// The noise is the scatter of all the points' changes. What they have in common is left to the other figures.
fn against(base: &Track, new: &Track, tolerance: f64) -> HashMap<PointKey, JudgedFigure> {
    let before: HashMap<_, _> = every_timing(base).map(|timing| (key(&timing), timing.time)).collect();
    let pairs: Vec<_> = every_timing(new).filter_map(|timing| Some((*before.get(&key(&timing))?, timing))).collect();
    if pairs.len() < FEWEST_POINTS {
        return HashMap::new();
    }
    let (count, changes) = (pairs.len() as f64, || pairs.iter().map(|(old, now)| (now.time / *old).ln()));
    let common = median(changes());
    let deviation = median(changes().map(|change| (change - common).abs())) / MAD_OF_NORMAL;
    let t = StudentsT::new(0.0, 1.0, MAD_EFFICIENCY * count)
        .map_or(f64::NAN, |t| t.inverse_cdf(1.0 - FALSE_ALARMS / count));
    // One point may be far noisier than most, so it gets twice the tolerance, and must be slower in every round.
    let limit = (t * deviation).max((2.0 * tolerance).ln_1p()) + common.max(0.0);
    let in_every_round = |now: &Timing| {
        let times = |track: &Track| {
            Vec::from_iter(
                track.rounds.iter().flatten().filter(|timing| key(timing) == key(now)).map(|timing| timing.time),
            )
        };
        let old = times(base);
        times(new).iter().all(|time| old.iter().all(|old| time > old))
    };
    let slower = pairs.iter().zip(changes()).filter(|((_, now), change)| *change > limit && in_every_round(now));
    let figures = slower.map(|((old, now), change)| {
        let figure = JudgedFigure {
            subject: new.name.clone(),
            figure: "point_us",
            name: match new.curve {
                Some(_) => format!("r = {} at {} experts", now.rows, now.experts),
                None => format!("{:.0} bytes", now.rows),
            },
            unit: "µs",
            base: old.0,
            new: now.time.0,
            change: change.exp_m1(),
            noise: Some((t * deviation).exp_m1()).filter(|noise| noise.is_finite()),
            verdict: ChangeVerdict::Worse,
        };
        (key(now), figure)
    });
    figures.collect()
}

/// With those that the fit set aside, which are the likeliest to be worse.
fn every_timing<'a>(track: &'a Track) -> impl Iterator<Item = Timing> + 'a {
    let strays = track.curve.into_iter().flat_map(|curve| curve.fit.set_aside());
    track
        .timings
        .iter()
        .copied()
        .chain(strays.map(|stray| Timing::new(stray.rows_per_expert, stray.experts, stray.time_us)))
}

fn key(timing: &Timing) -> PointKey {
    [timing.rows, timing.experts].map(f64::to_bits)
}
