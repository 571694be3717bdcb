//! Which of a result's curves get a row in the index and a report of their own, and the folders of those.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::names;
use super::options::PageOptions;
use super::threshold::Threshold;
use crate::report::wording::{cell, only_if, short_device};
use crate::result::BenchResult;
use crate::result::curve::KernelCurve;

/// A table can have hundreds of kernels.
pub const MOST_REPORTS: usize = 24;

/// Positions in the result's `fits`, of which the first is its main report. For a real model there is one for each
/// serving stack, and otherwise one for each kernel and series.
pub fn listed(result: &BenchResult, options: PageOptions) -> Vec<usize> {
    let headline = options.headline(result);
    let is_headline = |curve: &KernelCurve| headline.is_some_and(|own| std::ptr::eq(own, curve));
    let is_wanted =
        |curve: &KernelCurve| is_headline(curve) || (options.wanted.matches(&curve.fit) && !curve.is_envelope);
    let mut curves = Vec::from_iter(result.curves.iter().enumerate().filter(|(_, curve)| is_wanted(curve)));
    let is_by_stack = |curve: &KernelCurve| names::model(result, curve).is_some() && curve.source.version.is_some();
    let has_knee = curves.iter().any(|(_, curve)| curve.fit.knee().is_some());
    curves.retain(|(_, own)| own.fit.knee().is_some() || !has_knee || !result.is_survey || is_by_stack(own));
    curves.sort_by_cached_key(|&(_, curve)| {
        // A checkpoint in FP8 has block scales.
        let is_not_its_own = is_by_stack(curve) && curve.dtype == "fp8";
        let fastest = curve.fit.knee().filter(|_| result.is_survey).map(|knee| knee.details.best_tflops.0.to_bits());
        let worth = result.is_survey.then(|| (soundness(curve), curve.low_plateau, Reverse(fastest)));
        (is_not_its_own, !is_headline(curve), worth)
    });
    let mut seen = BTreeSet::new();
    curves.retain(|&(_, own)| {
        let kernel = (!is_by_stack(own)).then_some((&own.fit.kernel, &own.dtype));
        seen.insert((own.device(), own.fit.precision, own.fit.scope, names::model(result, own), own.variant(), kernel))
    });
    curves.into_iter().map(|(fit, _)| fit).collect()
}

/// Lower for a curve that tells more of r*.
pub fn soundness(curve: &KernelCurve) -> u8 {
    match Threshold::of(curve) {
        Threshold::Knee(_) if !curve.fit.is_apparent() => 0,
        Threshold::AtLeast(_) | Threshold::AtMost(_) | Threshold::AtMostBySlope(_) | Threshold::AtLeastByPeak(..) => 1,
        Threshold::Knee(_) => 2,
        Threshold::Nothing => 3,
    }
}

/// A name for a result's folder that says what is in it, and nothing about where it was kept.
pub fn result_folder(result: &BenchResult, main: Option<&KernelCurve>) -> String {
    slug(&match (main, result.links.first()) {
        (Some(own), _) => {
            let model = only_if(result.is_survey, cell(names::model(result, own)));
            format!("{model} {} {} {}", short_device(own.device()), own.fit.precision, own.fit.scope)
        }
        (None, link) => format!("{} links", cell(link.map(|link| short_device(link.source.device_name())))),
    })
}

/// A name for the folder of any other than the main report, within its result's.
pub fn curve_folder(curve: &KernelCurve) -> String {
    slug(&format!("with {}", names::stack(curve).unwrap_or_else(|| names::kernel(curve))))
}

fn slug(name: &str) -> String {
    let words = name.split(|own: char| !own.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").to_lowercase().chars().take(64).collect()
}
