//! Puts the outcome of a fit beside the formula, as one entry of a result.

use super::curve::Curve;
use crate::record::fit::{
    BoundBasis, Doubt, Fit, FitOutcome, Knee, Reason, Refusal, TimingScope, separates_fixed_cost,
};
use crate::spec::model::Model;
use crate::spec::threshold::{Rates, smallest_ep};
use crate::spec::units::Tflops;

/// What a curve's timings are of.
pub struct Subject<'a> {
    pub kernel: &'a str,
    pub scope: TimingScope,
    pub model: &'a Model,
    pub peak: Option<Rates>,
    /// Whether `peak` is a datasheet's, which no kernel can beat, rather than measured.
    pub has_datasheet: bool,
    pub decode_tokens: u32,
}

/// Leaves empty the figures that only rstar's own runs have.
pub fn entry(subject: &Subject, curve: &Curve, outcome: Result<Knee, Refusal>) -> Fit {
    let (model, peak, precision) = (subject.model, subject.peak, curve.precision);
    let formula = peak.map(|peak| peak.threshold(precision));
    let ep_min = |r_star| (!model.is_unknown()).then(|| smallest_ep(r_star, model, subject.decode_tokens));
    let outcome = outcome.map_err(|refusal| bounded_by_peak(refusal, curve, peak.filter(|_| subject.has_datasheet)));
    let counts = Vec::from_iter(curve.usable().iter().map(|timing| timing.experts));
    Fit {
        kernel: subject.kernel.into(),
        precision,
        scope: subject.scope,
        series: None,
        of_table: None,
        repeatability: None,
        r_star_formula: formula,
        r_star_formula_with_activations: peak
            .filter(|_| !model.is_unknown())
            .and_then(|peak| peak.threshold_with_activations(precision, model)),
        r_star_formula_device_clocks: None,
        peak,
        peak_device_clocks: None,
        ep_min: outcome.as_ref().ok().and_then(|knee| ep_min(knee.r_star)),
        ep_min_formula: formula.and_then(ep_min),
        apparent_only: !counts.is_empty() && !separates_fixed_cost(counts.into_iter()),
        gap: None,
        outcome: outcome.map_or_else(FitOutcome::Refused, FitOutcome::Fitted),
    }
}

/// Sound timings that give no other bound still give this: no kernel reads faster than the datasheet's bandwidth.
fn bounded_by_peak(mut refusal: Refusal, curve: &Curve, peak: Option<Rates>) -> Refusal {
    let is_sound = |reason: &Reason| reason.doubt() == Doubt::Knee && *reason != Reason::TooFewPoints;
    if refusal.bound_basis.is_none() && refusal.reasons.iter().all(is_sound) && curve.parameters > 0.0 {
        let rates = curve.usable().into_iter().map(|timing| timing.rates(curve.parameters, curve.precision).tflops);
        let bound = peak.zip(rates.reduce(Tflops::max)).map(|(peak, tflops)| Rates { tflops, ..peak });
        refusal.set_bound(BoundBasis::Peak, bound.map(|rates| rates.threshold(curve.precision)));
    }
    refusal
}
