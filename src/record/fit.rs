//! A fitted threshold, or the reasons why there is none.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_plain::derive_display_from_serialize;

use super::derived::Gap;
use super::point::Series;
pub use super::reason::{Doubt, Reason};
use super::source::{Source, SweptRange};
use crate::spec::field_error::FieldError;
use crate::spec::precision::Precision;
use crate::spec::threshold::Rates;
use crate::spec::units::{Micros, Tbps, Tflops, rounded};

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
    /// Without expert counts far enough apart, a fixed cost is counted as low bandwidth, and the knee is only apparent.
    pub apparent_only: bool,
    /// The rest of what the fit tells.
    pub details: KneeDetails,
    /// The few points that the fit was made without.
    pub set_aside: Vec<StrayPoint>,
    /// The time to read one expert.
    pub w: Micros,
}

impl Knee {
    /// `None` where the experts' size is not known.
    pub(crate) fn rates(&self) -> Option<Rates> {
        Some(self.achieved).filter(|&rates| rates != NO_RATES)
    }
}

/// What bounds an r* that is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BoundBasis {
    /// At most the fitted knee, which padding or overhead has moved up.
    Knee,
    /// At most the fastest point's time over that which the last rows each add.
    Slope,
    /// At least the plateau's time over the fastest point's for each row.
    Plateau,
    /// At least the formula's r* for the fastest point's arithmetic and the datasheet's bandwidth.
    Peak,
}

/// Those of experts whose size is not known. They are stored as `null`.
const NO_RATES: Rates = Rates { tbps: Tbps(0.0), tflops: Tflops(0.0) };

mod null_for_zero {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<T: Serialize + Default + PartialEq, S: Serializer>(rate: &T, to: S) -> Result<S::Ok, S::Error> {
        Some(rate).filter(|&rate| *rate != T::default()).serialize(to)
    }

    pub fn deserialize<'a, T: Deserialize<'a> + Default, D: Deserializer<'a>>(from: D) -> Result<T, D::Error> {
        Option::deserialize(from).map(Option::unwrap_or_default)
    }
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
    /// Where padding, overhead or the lack of a plateau hides r*, it is at most this.
    pub upper_bound: Option<f64>,
    /// Where the rows stop short of the knee, r* is at least this.
    pub lower_bound: Option<f64>,
    /// Where too many points are far from the curve, the furthest.
    pub furthest: Vec<StrayPoint>,
    /// What the curve shows, where its shape is the kernel's own.
    pub finding: Option<String>,
    /// The usual token tile at whose edge the knee lies, where the kernel's own are not known.
    pub tile_edge: Option<u32>,
    pub(crate) bound_basis: Option<BoundBasis>,
}

impl Refusal {
    pub(crate) fn of(reasons: Vec<Reason>) -> Self {
        let (upper_bound, lower_bound, furthest) = (None, None, Vec::new());
        Self { reasons, upper_bound, lower_bound, furthest, finding: None, tile_edge: None, bound_basis: None }
    }

    /// In place of any bound that it had.
    pub(crate) fn set_bound(&mut self, basis: BoundBasis, bound: Option<f64>) {
        let is_upper = matches!(basis, BoundBasis::Knee | BoundBasis::Slope);
        self.upper_bound = bound.filter(|_| is_upper);
        self.lower_bound = bound.filter(|_| !is_upper);
        self.bound_basis = bound.map(|_| basis);
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self::of(vec![reason])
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
    #[serde(with = "null_for_zero")]
    pub best_tbps: Tbps,
    /// The highest arithmetic rate of any point.
    #[serde(with = "null_for_zero")]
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
    /// `None` in a run, whose curves are found by their kernel and series.
    #[serde(flatten)]
    pub of_table: Option<FittedTable>,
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
    /// Whether the expert counts are too few or too close to tell the fixed cost from the weight read.
    pub apparent_only: bool,
    /// Known where both ceilings were measured.
    pub gap: Option<Gap>,
}

/// The entry of `curves` that a fit was made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FittedTable {
    #[serde(flatten)]
    pub source: Source,
    pub shape: String,
    /// Its position.
    pub curve: usize,
    pub swept: Option<SweptRange>,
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

    pub fn refusal(&self) -> Option<&Refusal> {
        if let FitOutcome::Refused(refusal) = &self.outcome { Some(refusal) } else { None }
    }

    /// The achieved rates, where there is a knee and the experts' size is known.
    pub fn rates(&self) -> Option<Rates> {
        self.knee()?.rates()
    }

    pub fn listed_reasons(&self) -> String {
        Vec::from_iter(self.reasons().iter().map(ToString::to_string)).join(", ")
    }

    pub fn has_doubt(&self, doubt: Doubt) -> bool {
        self.reasons().iter().any(|reason| reason.doubt() == doubt)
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
        self.refusal().map_or(&[], |refusal| &refusal.reasons)
    }
}

/// A [`FitOutcome`] as it is stored: every key is present, and `null` where it does not apply.
#[derive(Default, Serialize, Deserialize)]
pub struct OutcomeKeys {
    r_star: Option<f64>,
    interval: Option<(f64, f64)>,
    r_star_upper_bound: Option<f64>,
    r_star_lower_bound: Option<f64>,
    bound_basis: Option<BoundBasis>,
    tile_edge: Option<u32>,
    low_plateau: bool,
    w_us: Option<Micros>,
    tbps: Option<Tbps>,
    tflops: Option<Tflops>,
    t0_us: Option<Micros>,
    refused: Vec<Reason>,
    details: Option<KneeDetails>,
    stray_points: Vec<StrayPoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    finding: Option<String>,
}

impl From<FitOutcome> for OutcomeKeys {
    fn from(outcome: FitOutcome) -> Self {
        match outcome {
            FitOutcome::Fitted(knee) => Self {
                r_star: Some(knee.r_star),
                interval: Some(knee.interval),
                w_us: Some(knee.w),
                tbps: knee.rates().map(|rates| rates.tbps),
                tflops: knee.rates().map(|rates| rates.tflops),
                t0_us: Some(knee.t0),
                details: Some(knee.details),
                stray_points: knee.set_aside,
                ..Self::default()
            },
            FitOutcome::Refused(refusal) => Self {
                low_plateau: refusal.reasons.contains(&Reason::LowPlateau),
                refused: refusal.reasons,
                r_star_upper_bound: refusal.upper_bound,
                r_star_lower_bound: refusal.lower_bound,
                bound_basis: refusal.bound_basis,
                tile_edge: refusal.tile_edge,
                stray_points: refusal.furthest,
                finding: refusal.finding,
                ..Self::default()
            },
        }
    }
}

impl TryFrom<OutcomeKeys> for FitOutcome {
    type Error = FieldError;

    fn try_from(keys: OutcomeKeys) -> Result<Self, FieldError> {
        let OutcomeKeys { r_star, interval, tbps, tflops, t0_us, refused, details, stray_points, .. } = keys;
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
                    tile_edge: keys.tile_edge,
                    bound_basis: keys.bound_basis,
                })),
            };
        }
        let missing = |key| FieldError::new(key, "is missing, and `refused` gives no reason");
        let r_star = r_star.ok_or(missing("r_star"))?;
        let (low, high) = interval.ok_or(missing("interval"))?;
        if !(low..=high).contains(&r_star) {
            return Err(FieldError::new("r_star", format!("is {r_star:?}, outside its `interval` of {low} to {high}")));
        }
        let achieved = match (tbps, tflops) {
            (None, None) => NO_RATES,
            _ => Rates { tbps: tbps.ok_or(missing("tbps"))?, tflops: tflops.ok_or(missing("tflops"))? },
        };
        let details = details.ok_or(missing("details"))?;
        Ok(Self::Fitted(Knee {
            r_star,
            interval: (low, high),
            achieved,
            w: keys.w_us.ok_or(missing("w_us"))?,
            t0: t0_us.ok_or(missing("t0_us"))?,
            apparent_only: !separates_fixed_cost(details.apparent_knees.iter().map(|&(experts, _)| experts)),
            details,
            set_aside: stray_points,
        }))
    }
}

/// Whether these expert counts are far enough apart to tell a fixed cost from the experts' own time.
pub fn separates_fixed_cost(counts: impl Iterator<Item = f64>) -> bool {
    /// Nearer than this, a 1% error in a time moves the fixed cost by over 5% of that time.
    const LEAST_RATIO: f64 = 1.25;
    let (least, most) = counts.fold((f64::INFINITY, 0.0_f64), |(least, most), next| (least.min(next), most.max(next)));
    most >= LEAST_RATIO * least
}
