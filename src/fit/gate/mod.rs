//! Sets a new result against its baselines, figure by figure.

mod change;
mod circumstances;
mod judge;
pub mod measure;

use rayon::prelude::*;
use statrs::statistics::Statistics;

use self::circumstances::{changes, mismatches};
use self::measure::{Track, tracks};
use crate::record::SCHEMA;
use crate::record::gate::{Difference, Gate, Objection, Threshold, Verdict};
use crate::record::stored::Stored;
use crate::spec::input::InputError;

pub struct Rules<'a> {
    /// The share by which a figure may move and still be the same.
    pub tolerance: f64,
    pub allows_different: bool,
    /// Only kernels and links whose names contain this are judged.
    pub only: Option<&'a str>,
}

/// One kernel or link of the new result, and itself in each baseline that has it.
type Match<'a> = (Vec<&'a Track<'a>>, &'a Track<'a>);

pub fn compare(bases: &[Stored], new: &Stored, rules: &Rules) -> Result<Gate, InputError> {
    let mismatched = unique(bases.iter().flat_map(|base| mismatches(base, new)));
    if !mismatched.is_empty() && !rules.allows_different {
        let causes =
            mismatched.iter().map(|Difference { what, base, new }| format!("\n  {what}: {base}, against {new}"));
        return Err(InputError(format!(
            "these results are not of the same thing:{}\nMeasure a baseline like the new one, or pass --allow-different",
            causes.collect::<String>()
        )));
    }
    let (before, after) = (Vec::from_iter(bases.iter().map(|base| rules.tracks(base))), rules.tracks(new));
    let matches = pair_up(&before, &after, !mismatched.is_empty());
    if matches.is_empty() && failures(new).is_empty() {
        return Err(InputError(nothing_in_common(&before, &after)));
    }

    let judged: Vec<_> = matches.par_iter().map(|(bases, new)| judge::judge(bases, new, rules.tolerance)).collect();
    let mut doubts = doubts(&before, &after, &matches, !mismatched.is_empty());
    let unjudged =
        matches.iter().zip(&judged).filter(|((_, new), figures)| figures.is_empty() && new.r_star().is_some());
    doubts.extend(unjudged.map(|((_, new), _)| format!("{} has too few points in common with its baseline", new.name)));
    let mut figures = judged.concat();
    doubts.extend(figures.is_empty().then(|| "no figure could be judged; run the same config on both sides".into()));
    doubts.extend(bases.iter().any(Stored::is_partial).then(|| "a baseline is of a run that did not finish".into()));
    let disturbances = unique(bases.iter().chain([new]).filter_map(disturbance));
    if !disturbances.is_empty() {
        figures.iter_mut().for_each(|figure| figure.verdict = Verdict::Inconclusive);
    }
    let objection = |verdict| move |detail| Objection { verdict, detail };
    let failed = failures(new).into_iter().map(objection(Verdict::Worse));
    let objections: Vec<_> =
        failed.chain(disturbances.into_iter().chain(doubts).map(objection(Verdict::Inconclusive))).collect();
    let verdicts = figures.iter().map(|figure| figure.verdict).chain(objections.iter().map(|found| found.verdict));
    Ok(Gate {
        schema: SCHEMA,
        origin: new.origin(),
        device: unique(after.iter().map(|track| track.device)).join(", "),
        verdict: verdicts.max().unwrap_or(Verdict::Inconclusive),
        tolerance: rules.tolerance,
        baselines: bases.len(),
        objections,
        figures,
        thresholds: matches.iter().filter_map(threshold).collect(),
        changes: unique(mismatched.into_iter().chain(bases.iter().flat_map(|base| changes(base, new)))),
    })
}

impl Rules<'_> {
    fn tracks<'a>(&self, stored: &'a Stored) -> Vec<Track<'a>> {
        let mut tracks = tracks(stored);
        tracks.retain(|track| self.only.is_none_or(|part| track.name.to_lowercase().contains(&part.to_lowercase())));
        tracks
    }
}

fn unique<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.fold(Vec::new(), |mut kept, item| {
        kept.extend((!kept.contains(&item)).then_some(item));
        kept
    })
}

/// `own` among `others`. Across different GPUs, models or regimes, the same kernel will do.
fn counterpart<'a>(own: &Track, others: &'a [Track<'a>], is_loose: bool) -> Option<&'a Track<'a>> {
    let kernel = |track: &Track| {
        let fit = track.finding.as_ref()?.fit;
        Some((fit.kernel.clone(), fit.series.map(|series| series.tiles)))
    };
    let variant = |track: &Track| track.finding.as_ref().and_then(|finding| finding.variant.clone());
    let named = others.iter().filter(|other| other.name == own.name && (is_loose || other.device == own.device));
    // A table may hold one kernel under several versions of its framework.
    named
        .min_by_key(|other| variant(other) != variant(own))
        .or_else(|| others.iter().find(|other| is_loose && own.finding.is_some() && kernel(other) == kernel(own)))
}

fn pair_up<'a>(before: &'a [Vec<Track<'a>>], after: &'a [Track<'a>], is_loose: bool) -> Vec<Match<'a>> {
    let in_bases = |new| (before.iter().filter_map(|base| counterpart(new, base, is_loose)).collect(), new);
    let mut matches: Vec<Match> = after.iter().map(in_bases).collect();
    matches.retain(|(bases, _)| !bases.is_empty());
    if matches.is_empty() && is_loose {
        let headline = |tracks: &'a [Track<'a>]| tracks.first().filter(|track| track.finding.is_some());
        let bases: Option<Vec<_>> = before.iter().map(|base| headline(base)).collect();
        matches.extend(bases.zip(headline(after)));
    }
    matches
}

fn nothing_in_common(before: &[Vec<Track>], after: &[Track]) -> String {
    let names = |tracks: &[Track]| match tracks {
        [] => "nothing".into(),
        [only] => format!("`{}`", only.name),
        [first, rest @ ..] => format!("`{}` and {} more", first.name, rest.len()),
    };
    format!(
        "the results have no kernel or link in common: the baseline has {}, and the new one {}. Time the same kernels \
         on both sides, and check --kernel",
        names(&before[0]),
        names(after)
    )
}

/// What was lost on the way from the baselines to the new result.
fn doubts(before: &[Vec<Track>], after: &[Track], matches: &[Match], is_loose: bool) -> Vec<String> {
    let is_missing = |base: &&Track| !is_loose && counterpart(base, after, false).is_none();
    let missing = unique(before.iter().flatten().filter(is_missing).map(|base| &base.name));
    let mut doubts: Vec<_> =
        missing.iter().map(|name| format!("{name} is missing from the new result; --kernel judges a part")).collect();
    let has_lost_its_fit = |(bases, new): &&Match| new.r_star().is_none() && bases.iter().all(|b| b.r_star().is_some());
    let refused = matches.iter().filter(has_lost_its_fit);
    doubts.extend(refused.map(|(_, new)| format!("{} had an r*, and its new fit is refused", new.name)));
    let kernels = || matches.iter().filter(|(_, new)| new.finding.is_some());
    if kernels().count() > 0 && kernels().all(|pair| threshold(pair).is_none()) {
        doubts.push("no kernel has an r* on both sides, so no rate is judged; `rstar fit` says why".into());
    }
    doubts
}

fn threshold((bases, new): &Match) -> Option<Threshold> {
    let before: Option<Vec<_>> = bases.iter().map(|base| base.r_star()).collect();
    Some(Threshold { subject: new.name.clone(), base: before?.geometric_mean(), new: new.r_star()? })
}

fn failures(new: &Stored) -> Vec<String> {
    let Some(run) = new.as_run().map(|result| &result.measurement) else { return Vec::new() };
    run.failures.iter().map(ToString::to_string).chain(run.faults.clone()).collect()
}

/// Why none of a result's timings can be trusted.
fn disturbance(stored: &Stored) -> Option<String> {
    let mut reasons = stored.fits().into_iter().flat_map(|fit| &fit.refused);
    let reason = reasons.find(|reason| reason.spoils_timings())?;
    Some(format!("in one of the results, {}", reason.advice()))
}
