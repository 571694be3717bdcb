//! Judges a new result against its baselines, figure by figure. Pure functions.

mod change;
mod circumstances;
mod judge;
pub mod metric;
mod objections;
mod pairing;
mod points;
pub mod verdict;

use rayon::prelude::*;
use statrs::statistics::Statistics;

use self::circumstances::{changes, mismatches};
use self::metric::{Track, tracks};
use self::objections::{disturbance, failures, gap, other_method};
use self::pairing::{Matched, Pairing, nothing_in_common, pair_up, unique};
use self::verdict::{ChangeVerdict, Comparison, Difference, Objection, RStarChange};
use crate::record::SCHEMA;
use crate::result::BenchResult;
use crate::spec::input::InputError;
use crate::spec::name_filter::NameFilter;

const MOST_LISTED: usize = 30;

pub struct Rules<'a> {
    /// The share by which a figure may move and still be the same.
    pub tolerance: f64,
    pub allows_different: bool,
    /// Only kernels and links whose names contain this are judged.
    pub only: Option<&'a str>,
}

pub fn compare(bases: &[BenchResult], new: &BenchResult, rules: &Rules) -> Result<Comparison, InputError> {
    let mismatched = unique(bases.iter().flat_map(|base| mismatches(base, new)));
    if !mismatched.is_empty() && !rules.allows_different {
        let causes =
            mismatched.iter().map(|Difference { what, base, new }| format!("\n  {what}: {base}, against {new}"));
        return Err(InputError(format!(
            "these results are not comparable:{}\nMeasure a baseline like the new one, or pass --allow-different",
            causes.collect::<String>()
        )));
    }
    let (before, after) = (Vec::from_iter(bases.iter().map(|base| rules.tracks(base))), rules.tracks(new));
    if let Some(part) = rules.only.filter(|_| after.is_empty() && before.iter().all(Vec::is_empty)) {
        let names = unique(tracks(new).into_iter().take(MOST_LISTED).map(|track| track.name)).join("\n  ");
        return Err(InputError(format!("no kernel or link has `{part}` in its name; there is\n  {names}")));
    }
    let is_mismatched = !mismatched.is_empty();
    let (Pairing { pairs, missing }, failures) = (pair_up(&before, &after, is_mismatched), failures(bases, new));
    if pairs.is_empty() && failures.is_empty() {
        return Err(InputError(nothing_in_common(&before[0], &after)));
    }

    let judged: Vec<_> = pairs.par_iter().map(|pair| judge::judge(&pair.bases, pair.new, rules.tolerance)).collect();
    let (mut figures, thresholds) = (judged.concat(), Vec::from_iter(pairs.iter().filter_map(threshold)));
    let mut doubts: Vec<_> =
        pairs.iter().zip(&judged).filter_map(|(pair, figures)| gap(pair, figures, is_mismatched)).collect();
    // Different GPUs may well have different kernels.
    let (absent, lost) = if is_mismatched { (missing, Vec::new()) } else { (Vec::new(), missing) };
    doubts.extend(lost.iter().map(|name| format!("{name} is missing from the new result; --kernel judges a part")));
    let kernels = Vec::from_iter(pairs.iter().zip(&judged).filter(|(pair, _)| pair.new.curve.is_some()));
    if !kernels.is_empty() && kernels.iter().all(|(_, figures)| figures.is_empty()) {
        doubts.push("no kernel has enough points on both sides to judge; run the same config on both".into());
    }
    if bases.iter().any(|base| base.is_partial()) {
        doubts.push("a baseline's run did not finish".into());
    }
    let other_methods = bases.iter().filter_map(|base| other_method(base, new));
    let disturbances = unique(other_methods.chain(bases.iter().chain([new]).filter_map(disturbance)));
    if !disturbances.is_empty() {
        figures.iter_mut().for_each(|figure| figure.verdict = ChangeVerdict::Inconclusive);
    }
    let objection = |verdict| move |detail| Objection { verdict, detail };
    let failed = failures.into_iter().map(objection(ChangeVerdict::Worse));
    let objections: Vec<_> =
        failed.chain(disturbances.into_iter().chain(doubts).map(objection(ChangeVerdict::Inconclusive))).collect();
    let verdicts = figures.iter().map(|figure| figure.verdict).chain(objections.iter().map(|found| found.verdict));
    let absent =
        absent.into_iter().map(|name| Difference { what: name.into(), base: "timed".into(), new: "not timed".into() });
    Ok(Comparison {
        schema: SCHEMA,
        origin: new.origin,
        device: unique(after.iter().map(|track| track.device)).join(", "),
        verdict: verdicts.max().unwrap_or(ChangeVerdict::Inconclusive),
        tolerance: rules.tolerance,
        baselines: bases.len(),
        objections,
        figures,
        thresholds,
        changes: unique(mismatched.into_iter().chain(absent).chain(bases.iter().flat_map(|base| changes(base, new)))),
    })
}

impl Rules<'_> {
    fn tracks<'a>(&self, result: &'a BenchResult) -> Vec<Track<'a>> {
        let mut tracks = tracks(result);
        let names = NameFilter::new(self.only, tracks.iter().map(|track| track.name.as_str()));
        tracks.retain(|track| names.matches(&track.name));
        tracks
    }
}

fn threshold(Matched { bases, new }: &Matched) -> Option<RStarChange> {
    let before: Option<Vec<_>> = bases.iter().map(|base| base.r_star()).collect();
    Some(RStarChange { subject: new.name.clone(), base: before?.geometric_mean(), new: new.r_star()? })
}
