//! A fitted threshold, or the reasons why there is none.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_plain::derive_display_from_serialize;

use super::derived::Gap;
use super::point::Series;
use crate::spec::field_error::FieldError;
use crate::spec::precision::Precision;
use crate::spec::threshold::Rates;
use crate::spec::units::{Micros, Tbps, Tflops, rounded};

/// Why no r* is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// Every point's weights fit in the L2 cache, so memory was not measured.
    WeightsFitL2,
    /// Fewer than six row counts.
    TooFewPoints,
    /// Too few row counts lie well below the knee.
    NoPlateau,
    /// The knee is where the smallest token tile ends.
    TileLimited,
    /// The row counts stop before arithmetic dominates.
    KneeNotReached,
    /// No row count lies near the knee.
    GapAtKnee,
    /// A point beats the peak.
    FasterThanPeak,
    /// A fitted rate beats the peak.
    FitAbovePeak,
    /// The points do not follow the curve.
    PoorFit,
    /// The points leave r* too uncertain.
    IntervalTooWide,
    /// Something else was using the GPU.
    GpuShared,
    /// The GPU's timer disagrees with the host's.
    TimerMismatch,
    /// Other work took the cores of a CPU run, which is the likely cause of the other reasons.
    HostBusy,
    /// A table times the same points more than once, with different results.
    RepeatsDisagree,
    /// A table's balanced rows are slower than its skewed ones.
    SlowerThanSkewed,
    /// A run's rounds differ so much that noise explains its poor fit.
    RoundsDisagree,
}

impl Reason {
    /// Whether the timings themselves are wrong, rather than just unsuitable for a fit.
    pub(crate) fn spoils_timings(self) -> bool {
        matches!(self, Self::GpuShared | Self::TimerMismatch | Self::HostBusy)
    }

    /// Whether a table's rows are not what they claim to be, so that nothing may be read from them.
    pub(crate) fn discredits_rows(self) -> bool {
        matches!(self, Self::RepeatsDisagree | Self::SlowerThanSkewed)
    }

    /// What is wrong, and what to run instead.
    pub fn advice(self) -> &'static str {
        match self {
            Self::WeightsFitL2 => "the weights fit in the cache, so memory was not measured; set `rotate = true`",
            Self::TooFewPoints => "fewer than 6 row counts were measured; sweep more `rows`",
            Self::NoPlateau => {
                "fewer than 3 row counts lie on a plateau, so the weight read is not seen alone; \
                 if `rows` lacks 1, 2 and 3, add them"
            }
            Self::TileLimited => {
                "the knee is within 25% of the smallest token tile, so padding may hide the real one; \
                 only a smaller tile can show it"
            }
            Self::KneeNotReached => "the rows stop before arithmetic dominates; sweep `rows` to 8 × the formula's r*",
            Self::GapAtKnee => "the rows step by more than 4 × across the knee; add `rows` around it",
            Self::FasterThanPeak => {
                "a point beats the device's peak by over 5%, so its weights were cached or skipped; \
                 check `rotate` and the catalogue entry"
            }
            Self::FitAbovePeak => {
                "a fitted rate beats the device's peak by over 5%; sweep more `rows` and expert counts, \
                 and check the catalogue entry"
            }
            Self::PoorFit => "the points do not follow one knee, as when the kernel changes with size",
            Self::RoundsDisagree => "the rounds of a point differ widely; run `rstar run standard` on an idle machine",
            Self::IntervalTooWide => {
                "r* is uncertain by more than a factor of 1.5; run `rstar run standard`, which has more points"
            }
            Self::GpuShared => "something else was using the GPU; stop it, or pick another GPU with --device cuda:N",
            Self::TimerMismatch => {
                "the GPU's timer disagrees with the host's clock; run again on a less loaded host, \
                 and report it if it stays"
            }
            Self::HostBusy => "the host was busy, which likely caused the other reasons; run again when it is idle",
            Self::RepeatsDisagree => {
                "repeats of a point disagree, so the rows are of more than one kernel, GPU or setting; \
                 add a column that tells them apart"
            }
            Self::SlowerThanSkewed => {
                "at large batches the balanced rows are slower than the kernel's skewed ones, so their routing \
                 was not balanced, as when it is limited to groups of experts; take another table or shape"
            }
        }
    }
}

derive_display_from_serialize!(Reason);

/// A measured threshold.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Knee {
    /// The rows per expert at which arithmetic takes as long as reading the weights.
    pub r_star: f64,
    /// A conservative range for r*.
    pub interval: (f64, f64),
    /// The rates that the curve tends to on either side of the knee.
    pub achieved: Rates,
    /// The fixed cost.
    pub t0: Micros,
    /// With a single expert count, a fixed cost is counted as low bandwidth, and the knee is only apparent.
    pub apparent_only: bool,
    /// The rest of what the fit tells.
    pub details: KneeDetails,
    /// The few points that the fit was made without.
    pub set_aside: Vec<StrayPoint>,
    /// The token tile at whose edge the knee seems to lie. The true r* may then be lower.
    pub tile_edge: Option<u32>,
}

/// A point that is far from the curve.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StrayPoint {
    /// Its rows per expert.
    pub rows_per_expert: f64,
    /// Its experts on the device.
    pub experts: f64,
    /// The time that it took.
    pub time_us: Micros,
    /// The time that the curve gives it.
    pub fitted_us: Micros,
}

impl fmt::Display for StrayPoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows_per_expert, experts, time_us, fitted_us } = self;
        let rows = if rows_per_expert.fract() == 0.0 { rows_per_expert.to_string() } else { rounded(*rows_per_expert) };
        write!(f, "r = {rows} at {experts} experts takes {time_us}, where the curve has {fitted_us}")
    }
}

/// Why a curve gives no r*.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("no r*: {}", reasons.iter().map(|reason| reason.advice()).collect::<Vec<_>>().join("; "))]
#[non_exhaustive]
pub struct Refusal {
    /// Never empty.
    pub reasons: Vec<Reason>,
    /// Where the smallest tile or the lack of a plateau hides r*, it is at most this.
    pub upper_bound: Option<f64>,
    /// Where the rows stop short of the knee, r* is at least this.
    pub lower_bound: Option<f64>,
    /// Where too many points are far from the curve, the furthest.
    pub furthest: Vec<StrayPoint>,
    /// What the curve shows, where its shape is the kernel's own.
    pub finding: Option<String>,
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self { reasons: vec![reason], upper_bound: None, lower_bound: None, furthest: Vec::new(), finding: None }
    }
}

/// What a fit tells beside r* and the two rates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KneeDetails {
    /// The overhead per row that does not shrink with the expert count.
    pub g_us: Micros,
    /// The sharpness of the knee, from 1 (the two times add) to 8 (the larger wins).
    pub p: f64,
    /// The rows that give 90% of the asymptotic throughput.
    pub r90: f64,
    /// The highest weight bandwidth of any point.
    pub best_tbps: Tbps,
    /// The highest arithmetic rate of any point.
    pub best_tflops: Tflops,
    /// Each expert count, with the knee that its curve alone would suggest.
    pub apparent_knees: Vec<(f64, f64)>,
    /// The points fitted, after duplicates were merged.
    pub points: usize,
    /// The median relative residual.
    pub residual_median: f64,
    /// The largest relative residual.
    pub residual_max: f64,
    /// The mean relative error on a row count that was left out of the fit.
    pub leave_one_out_error: f64,
    /// The mean relative error of the peak formula on the same points.
    pub formula_error: Option<f64>,
}

/// What a curve's times include.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimingScope {
    /// Matrix products alone.
    Gemm,
    /// Routing, permutation and activation too, on one GPU.
    Layer,
    /// The experts of one rank, on tokens that were already dispatched to it.
    Dispatched,
    /// Dispatch and combine between GPUs too.
    Fused,
    /// The table does not say.
    Unknown,
}

derive_display_from_serialize!(TimingScope);

/// One curve's entry in a result's `fits`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fit {
    pub kernel: String,
    pub precision: Precision,
    pub scope: TimingScope,
    /// Known only for rstar's own runs.
    #[serde(flatten)]
    pub series: Option<Series>,
    #[serde(flatten)]
    pub outcome: FitOutcome,
    /// The Student-t 95% interval of r* over rounds.
    pub repeatability: Option<(f64, f64)>,
    pub r_star_formula: Option<f64>,
    pub r_star_formula_with_activations: Option<f64>,
    pub r_star_formula_device_clocks: Option<f64>,
    /// The datasheet's rates, or the CPU's measured ceilings.
    pub peak: Option<Rates>,
    pub peak_device_clocks: Option<Rates>,
    /// The EP size from which decode is past the threshold.
    pub ep_min: Option<f64>,
    pub ep_min_formula: Option<f64>,
    /// Whether only one expert count was timed, so that the fixed cost cannot be told from the weight read.
    pub apparent_only: bool,
    /// Known where both ceilings were measured.
    pub gap: Option<Gap>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "OutcomeKeys", try_from = "OutcomeKeys")]
pub enum FitOutcome {
    Fitted(Knee),
    Refused(Refusal),
}

impl Fit {
    pub fn knee(&self) -> Option<&Knee> {
        if let FitOutcome::Fitted(knee) = &self.outcome { Some(knee) } else { None }
    }

    pub fn r_star(&self) -> Option<f64> {
        self.knee().map(|knee| knee.r_star)
    }

    /// Whether it has a knee that a fixed cost may have moved, since only one expert count was timed.
    pub fn is_apparent(&self) -> bool {
        self.apparent_only && self.knee().is_some()
    }

    /// Known only where several expert counts were timed.
    pub fn fixed_cost(&self) -> Option<Micros> {
        self.knee().filter(|_| !self.apparent_only).map(|knee| knee.t0)
    }

    /// The points that its knee was fitted without.
    pub fn set_aside(&self) -> &[StrayPoint] {
        self.knee().map_or(&[], |knee| &knee.set_aside)
    }

    /// Why it was refused. Empty if it was not.
    pub fn reasons(&self) -> &[Reason] {
        if let FitOutcome::Refused(refusal) = &self.outcome { &refusal.reasons } else { &[] }
    }
}

/// A [`FitOutcome`] as schema 1 stores it: every key is present, and `null` where it does not apply.
#[derive(Default, Serialize, Deserialize)]
pub struct OutcomeKeys {
    r_star: Option<f64>,
    interval: Option<(f64, f64)>,
    r_star_upper_bound: Option<f64>,
    r_star_lower_bound: Option<f64>,
    tile_edge: Option<u32>,
    tbps: Option<Tbps>,
    tflops: Option<Tflops>,
    t0_us: Option<Micros>,
    refused: Vec<Reason>,
    details: Option<KneeDetails>,
    #[serde(default)]
    stray_points: Vec<StrayPoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    finding: Option<String>,
}

impl From<FitOutcome> for OutcomeKeys {
    fn from(outcome: FitOutcome) -> Self {
        match outcome {
            FitOutcome::Fitted(Knee { r_star, interval, achieved, t0, details, set_aside, tile_edge, .. }) => Self {
                stray_points: set_aside,
                tile_edge,
                r_star: Some(r_star),
                interval: Some(interval),
                tbps: Some(achieved.tbps),
                tflops: Some(achieved.tflops),
                t0_us: Some(t0),
                details: Some(details),
                ..Self::default()
            },
            FitOutcome::Refused(Refusal { reasons, upper_bound, lower_bound, furthest, finding }) => Self {
                finding,
                refused: reasons,
                r_star_upper_bound: upper_bound,
                r_star_lower_bound: lower_bound,
                stray_points: furthest,
                ..Self::default()
            },
        }
    }
}

impl TryFrom<OutcomeKeys> for FitOutcome {
    type Error = FieldError;

    fn try_from(keys: OutcomeKeys) -> Result<Self, FieldError> {
        let OutcomeKeys { r_star, interval, tbps, tflops, t0_us, refused, details, tile_edge, stray_points, .. } = keys;
        if !refused.is_empty() {
            let given = [r_star.and(Some("r_star")), interval.and(Some("interval")), tbps.and(Some("tbps"))];
            let more = [tflops.and(Some("tflops")), t0_us.and(Some("t0_us")), details.and(Some("details"))];
            return match given.into_iter().chain(more).flatten().next() {
                Some(key) => Err(FieldError::new(key, "is given, but the fit is refused")),
                None => Ok(Self::Refused(Refusal {
                    reasons: refused,
                    upper_bound: keys.r_star_upper_bound,
                    lower_bound: keys.r_star_lower_bound,
                    furthest: stray_points,
                    finding: keys.finding,
                })),
            };
        }
        let missing = |key| FieldError::new(key, "is missing, and `refused` gives no reason");
        let (r_star, (low, high)) = (r_star.ok_or(missing("r_star"))?, interval.ok_or(missing("interval"))?);
        let achieved = Rates { tbps: tbps.ok_or(missing("tbps"))?, tflops: tflops.ok_or(missing("tflops"))? };
        let (t0, details) = (t0_us.ok_or(missing("t0_us"))?, details.ok_or(missing("details"))?);
        if !(low..=high).contains(&r_star) {
            return Err(FieldError::new("r_star", format!("is {r_star:?}, outside its `interval` of {low} to {high}")));
        }
        let apparent_only = details.apparent_knees.len() == 1;
        Ok(Self::Fitted(Knee {
            r_star,
            interval: (low, high),
            achieved,
            t0,
            apparent_only,
            details,
            set_aside: stray_points,
            tile_edge,
        }))
    }
}
