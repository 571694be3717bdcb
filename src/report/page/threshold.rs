//! What a curve tells of r*: a figure, a bound, or nothing.

use super::names::in_prose;
use crate::record::fit::{FitOutcome, Reason};
use crate::report::document::Block;
use crate::report::parts::fits;
use crate::report::parts::quality::{APPARENT, LOW_PLATEAU, TILE_EDGE, advice};
use crate::report::wording::{capital, list};
use crate::result::curve::KernelCurve;
use crate::spec::threshold::Rates;
use crate::spec::units::{Tflops, rounded};

#[derive(Clone, Copy)]
pub enum Threshold {
    Knee(f64),
    /// The smallest tile hides the knee.
    AtMost(f64),
    /// The kernel has no plateau, or no single knee.
    AtMostBySlope(f64),
    /// The rows stop short of the knee.
    AtLeast(f64),
    /// No knee fits, but a point reached this rate, and no kernel reads faster than the datasheet's bandwidth.
    AtLeastByPeak(f64, Tflops),
    Nothing,
}

impl Threshold {
    pub fn of(curve: &KernelCurve) -> Self {
        match &curve.fit.outcome {
            FitOutcome::Fitted(knee) => Self::Knee(knee.r_star),
            FitOutcome::Refused(refusal) => {
                let at_most = if refusal.finding.is_some() { Self::AtMostBySlope } else { Self::AtMost };
                let fitted = refusal.upper_bound.map(at_most).or(refusal.lower_bound.map(Self::AtLeast));
                fitted.or_else(|| Self::by_peak(curve)).unwrap_or(Self::Nothing)
            }
        }
    }

    /// Only where the timings are sound, and all that is in doubt is where their knee lies.
    fn by_peak(curve: &KernelCurve) -> Option<Self> {
        use Reason::{FitAbovePeak, GapAtKnee, IntervalTooWide, KneeNotReached, NoPlateau, PoorFit};
        let of_the_knee = [PoorFit, KneeNotReached, FitAbovePeak, IntervalTooWide, GapAtKnee, NoPlateau];
        let is_sound = curve.fit.reasons().iter().all(|reason| of_the_knee.contains(reason));
        let peak = curve.fit.peak.filter(|_| is_sound && curve.datasheet.is_some())?;
        let tflops = curve.timings.iter().map(|timing| curve.rates(timing).tflops).reduce(Tflops::max)?;
        Some(Self::AtLeastByPeak(Rates { tflops, ..peak }.threshold(curve.fit.precision), tflops))
    }

    pub fn lower_bound(self) -> Option<f64> {
        if let Self::AtLeast(bound) | Self::AtLeastByPeak(bound, _) = self { Some(bound) } else { None }
    }

    pub fn figure(self) -> String {
        match self {
            Self::Knee(r_star) => rounded(r_star),
            Self::AtMost(bound) | Self::AtMostBySlope(bound) => format!("≤ {}", rounded(bound)),
            Self::AtLeast(bound) | Self::AtLeastByPeak(bound, _) => format!("≥ {}", rounded(bound)),
            Self::Nothing => "none".into(),
        }
    }

    /// Where a bound comes from. Empty for anything else.
    pub fn cause(self) -> String {
        match self {
            Self::AtMost(_) => {
                "The knee lies at the end of the smallest token tile, and padding hides all below it.".into()
            }
            Self::AtMostBySlope(_) => "Reading an expert takes no longer than the fastest point, and a row takes at \
                                       least what the last rows each add. So r* is at most this."
                .into(),
            Self::AtLeast(_) => "The plateau gives the time to read an expert, and its arithmetic is at least as fast \
                                 as at the fastest point. So r* is at least this, however the curve goes on."
                .into(),
            Self::AtLeastByPeak(_, tflops) => format!(
                "One point reaches {tflops}, and weights are not read faster than the datasheet's bandwidth. So r* is \
                 at least what the formula gives for those two rates. It may be far higher."
            ),
            Self::Knee(_) | Self::Nothing => String::new(),
        }
    }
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
        let remark = remark(curve);
        let doubts = [
            ("apparent knee", APPARENT),
            ("low plateau", LOW_PLATEAU),
            ("tile edge", TILE_EDGE),
            ("points set aside", "Points set aside: a few lie far from the curve, and the fit is made without them."),
            ("fitted above the peak", "Fitted above the peak: a fitted rate beats the datasheet's, by under 5%."),
        ];
        entries.extend(doubts.into_iter().filter(|(name, _)| remark.contains(name)).map(|(_, meaning)| meaning.into()));
    }
    entries.sort();
    entries.dedup();
    Block::List(entries)
}
