//! A fitted threshold, or the reasons why there is none.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::comparison::Gap;
use super::point::Series;
use crate::spec::precision::Precision;
use crate::spec::threshold::Rates;
use crate::spec::units::{Micros, Tbps, Tflops};

/// Why no r* is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// No point's weights outgrow the cache.
    WeightsFitL2,
    /// Fewer than six row counts.
    TooFewPoints,
    /// Too few row counts lie well below the knee.
    NoPlateau,
    /// The knee is where the smallest token tile ends.
    TileLimited,
    /// The row counts stop short.
    KneeNotReached,
    /// No row count lies near the knee.
    GapAtKnee,
    /// A point beats the peak.
    FasterThanPeak,
    /// A fitted rate beats the peak.
    FitAbovePeak,
    /// The points do not follow the curve.
    PoorFit,
    /// The points do not pin r* down.
    IntervalTooWide,
    /// Something else was using the GPU.
    GpuShared,
    /// The GPU's timer disagrees with the host's.
    TimerMismatch,
}

impl Reason {
    /// Whether the timings themselves are untrue, and not only unfit for a curve.
    pub(crate) fn spoils_timings(self) -> bool {
        matches!(self, Self::GpuShared | Self::TimerMismatch)
    }

    /// What is wrong, and what to run instead.
    pub fn advice(self) -> &'static str {
        match self {
            Self::WeightsFitL2 => "the weights fit in the cache, so memory was not measured; set `rotate = true`",
            Self::TooFewPoints => "fewer than 6 row counts were measured; sweep more `rows`",
            Self::NoPlateau => "fewer than 3 row counts lie well below the knee; add small `rows` such as 1, 2 and 3",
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
            Self::PoorFit => "the points do not follow one knee; run `rstar run standard` on an idle machine",
            Self::IntervalTooWide => {
                "r* is uncertain by more than ×/÷ 1.5; run `rstar run standard`, which has more points"
            }
            Self::GpuShared => "something else was using the GPU; stop it, or pick another GPU with --device cuda:N",
            Self::TimerMismatch => {
                "the GPU's timer disagrees with the host's clock; run again on a less loaded host, \
                 and report it if it stays"
            }
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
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

/// One series' entry in a result. The measured figures are `None` when `refused` has reasons.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fit {
    pub kernel: String,
    pub precision: Precision,
    /// What the times cover.
    pub scope: String,
    /// Known only for rstar's own runs.
    #[serde(flatten)]
    pub series: Option<Series>,
    pub r_star: Option<f64>,
    pub interval: Option<(f64, f64)>,
    /// The Student-t 95% interval of r* over rounds.
    pub repeatability: Option<(f64, f64)>,
    /// Given in place of `r_star` when the smallest tile is all that hides it.
    pub r_star_upper_bound: Option<f64>,
    pub r_star_formula: Option<f64>,
    pub r_star_formula_with_activations: Option<f64>,
    pub r_star_formula_device_clocks: Option<f64>,
    /// The datasheet's rates, or the CPU's measured ceilings.
    pub peak: Option<Rates>,
    pub peak_device_clocks: Option<Rates>,
    pub tbps: Option<Tbps>,
    pub tflops: Option<Tflops>,
    pub t0_us: Option<Micros>,
    /// The EP size from which decode is past the threshold.
    pub ep_min: Option<f64>,
    pub ep_min_formula: Option<f64>,
    pub apparent_only: bool,
    pub refused: Vec<Reason>,
    pub details: Option<KneeDetails>,
    /// Known where both ceilings were measured.
    pub gap: Option<Gap>,
}
