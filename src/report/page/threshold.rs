//! What a curve tells of r*: a figure, a bound, or nothing.

use super::names::in_prose;
use crate::record::fit::{BoundBasis, FitOutcome};
use crate::report::document::Block;
use crate::report::parts::fits;
use crate::report::parts::quality::{FitMark, advice};
use crate::report::wording::{capital, list};
use crate::result::curve::KernelCurve;
use crate::spec::units::rounded;

/// r*, its bound, or `none`.
pub fn figure(curve: &KernelCurve) -> String {
    match &curve.fit.outcome {
        FitOutcome::Fitted(knee) => rounded(knee.r_star),
        FitOutcome::Refused(refusal) => {
            let bounds = [("≤", refusal.upper_bound), ("≥", refusal.lower_bound)];
            bounds
                .into_iter()
                .find_map(|(sign, bound)| Some(format!("{sign} {}", rounded(bound?))))
                .unwrap_or("none".into())
        }
    }
}

pub fn lower_bound(curve: &KernelCurve) -> Option<f64> {
    curve.fit.refusal()?.lower_bound
}

pub fn upper_bound(curve: &KernelCurve) -> Option<f64> {
    curve.fit.refusal()?.upper_bound
}

/// Where a bound comes from. `None` for anything else.
pub fn cause_of_bound(curve: &KernelCurve) -> Option<&'static str> {
    Some(match curve.fit.refusal()?.bound_basis? {
        BoundBasis::Knee => {
            "The curve has its knee here, but padding or overhead holds the plateau up. Weight reads end no later."
        }
        BoundBasis::Slope => {
            "Reading an expert takes no longer than the fastest point, and a row takes at least what the last rows each \
             add. So r* is at most this."
        }
        BoundBasis::Plateau => {
            "The plateau gives the time to read an expert, and its arithmetic is at least as fast as at the fastest \
             point. So r* is at least this, however the curve goes on."
        }
        BoundBasis::Peak => {
            "Weights are not read faster than the datasheet's bandwidth. So r* is at least what the formula gives for \
             that and the arithmetic of the fastest point. It may be far higher."
        }
    })
}

/// Why a curve has no r*, or why its r* should be read with care, in a few words.
pub fn remark(curve: &KernelCurve) -> String {
    if curve.fit.knee().is_some() { fits::remark(curve) } else { in_prose(&list(curve.fit.reasons())) }
}

/// What each of the curves' remarks means.
pub fn glossary<'a>(curves: impl IntoIterator<Item = &'a KernelCurve>) -> Block {
    let mut entries = Vec::new();
    for curve in curves {
        let meaning = |&reason| {
            let cause = advice(reason, curve.origin).split(';').next().unwrap_or_default();
            format!("{}: {cause}.", capital(in_prose(&reason.to_string())))
        };
        entries.extend(curve.fit.reasons().iter().map(meaning));
        entries.extend(FitMark::all_of(curve).map(|mark| mark.meaning().into()));
    }
    entries.sort();
    entries.dedup();
    Block::List(entries)
}
