//! `result.json`.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_plain::derive_display_from_serialize;
use statrs::statistics::{Data, OrderStatistics};

use super::caveat::{Caveat, CaveatKind, add_new};
use super::communication::{Communication, GroupSummary, NodeGpu};
use super::derived::{NativeSpeed, ProbeCeilings, Slowdown};
pub use super::failure::{Failure, FailureKind};
use super::fit::{Fit, Reason};
use super::layer::LayerPoint;
use super::link::Link;
use super::point::{Point, ProbePoint, Round, SettledBand};
use super::setup::Setup;
pub use super::tenant::{Moment, Tenant};
use crate::spec::hardware::Hardware;
use crate::spec::routing::Routing;
use crate::spec::threshold::Rates;
use crate::spec::units::{Tbps, Tflops};

pub const RESULT_FILE: &str = "result.json";
pub const RESULT_SCHEMA: u32 = 2;
/// The GPU's time over the host's, which also holds the launch and the wait for it.
const TRUE_TIMER: RangeInclusive<f64> = 0.8..=1.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Measured,
    Imported,
    Emulated,
}

/// The one layout of runs, imports and profiles. `T` is what its fits were made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredResult<T> {
    pub schema: u32,
    pub origin: Origin,
    /// The headline comes first.
    pub fits: Vec<Fit>,
    /// All-to-all fits. A single device has none.
    pub links: Vec<Link>,
    pub caveats: Vec<Caveat>,
    /// The texts of the caveats, but for those that other keys tell.
    pub warnings: Vec<String>,
    /// How many GPUs could write to each other's memory, where links were measured.
    pub domain: Option<u32>,
    pub groups: Vec<GroupSummary>,
    pub probe_ceilings: ProbeCeilings,
    pub native_speed: Option<NativeSpeed>,
    pub slowdowns: Vec<Slowdown>,
    #[serde(flatten)]
    pub measurement: T,
}

pub type RunResult = StoredResult<Measurement>;

/// What a sweep found, before any fitting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// RFC 3339, in UTC.
    pub started: String,
    pub duration_s: f64,
    #[serde(flatten)]
    pub setup: Setup,
    /// Whether planned work is left undone. `faults` then says why.
    #[serde(default)]
    pub partial: bool,
    /// The measured read and FMA ceilings, on a device that has no datasheet.
    pub ceilings: Option<Rates>,
    pub tenants: Vec<Tenant>,
    /// Those that `--ignore-tenants` overruled.
    #[serde(default)]
    pub ignored_tenants: Vec<Tenant>,
    pub failures: Vec<Failure>,
    /// What stopped the run, or went wrong with links or on other GPUs.
    pub faults: Vec<String>,
    /// The result stores them among its caveats.
    #[serde(skip)]
    pub warnings: Vec<String>,
    /// With `--device all`, each GPU beside the others.
    pub node: Vec<NodeGpu>,
    /// Evenly routed.
    pub points: Vec<Point>,
    pub uneven_points: Vec<Point>,
    /// Whole layers, under every routing.
    #[serde(default)]
    pub layers: Vec<LayerPoint>,
    pub probes: Vec<ProbePoint>,
    #[serde(default)]
    pub settling: Vec<SettledBand>,
    /// The time that checking the outputs of the GEMMs took.
    pub checking_s: Option<f64>,
    pub communication: Option<Communication>,
}

impl Origin {
    pub fn of(device: &Hardware) -> Self {
        if device.is_emulated() { Self::Emulated } else { Self::Measured }
    }
}

impl<T> StoredResult<T> {
    /// With no fits yet.
    pub fn new(origin: Origin, caveats: Vec<Caveat>, measurement: T) -> Self {
        let has_own_key = |caveat: &&Caveat| match caveat.kind {
            CaveatKind::Emulated => origin == Origin::Emulated,
            kind => matches!(kind, CaveatKind::Partial | CaveatKind::Tenant),
        };
        let warnings = caveats.iter().filter(|caveat| !has_own_key(caveat)).map(|caveat| caveat.text.clone()).collect();
        let result = Self {
            schema: RESULT_SCHEMA,
            origin,
            fits: Vec::new(),
            links: Vec::new(),
            caveats,
            warnings,
            domain: None,
            groups: Vec::new(),
            probe_ceilings: ProbeCeilings::default(),
            native_speed: None,
            slowdowns: Vec::new(),
            measurement,
        };
        result.with_origin(origin)
    }

    pub fn with_origin(mut self, origin: Origin) -> Self {
        add_new(&mut self.caveats, (origin == Origin::Emulated).then(Caveat::emulated));
        Self { origin, ..self }
    }

    /// The same result around another `measurement`.
    pub fn around<U>(&self, measurement: U) -> StoredResult<U> {
        StoredResult {
            schema: self.schema,
            origin: self.origin,
            fits: self.fits.clone(),
            links: self.links.clone(),
            caveats: self.caveats.clone(),
            warnings: self.warnings.clone(),
            domain: self.domain,
            groups: self.groups.clone(),
            probe_ceilings: self.probe_ceilings,
            native_speed: self.native_speed.clone(),
            slowdowns: self.slowdowns.clone(),
            measurement,
        }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> StoredResult<U> {
        self.around(()).around(change(self.measurement))
    }

    pub fn headline_r_star(&self) -> Option<f64> {
        self.fits.first()?.r_star()
    }
}

/// The GPU's timer over the host's clock. A broken timer is off in every round, while a busy host only lowers some
/// ratios, so this is the 90th percentile.
fn timer_ratio<'a>(rounds: impl Iterator<Item = &'a Round>) -> Option<f64> {
    let ratios: Vec<_> = rounds.filter_map(|round| round.timer_ratio).collect();
    (!ratios.is_empty()).then(|| Data::new(ratios).quantile(0.9))
}

impl Measurement {
    /// Over the rounds of the GEMMs.
    pub fn timer_ratio(&self) -> Option<f64> {
        timer_ratio(self.points.iter().flat_map(Point::rounds))
    }

    pub fn timers_disagree(&self) -> bool {
        self.timer_ratio().is_some_and(|ratio| !TRUE_TIMER.contains(&ratio))
    }

    /// Likewise for the rounds of `layers`.
    pub fn layer_timers_disagree(&self, layers: &[&LayerPoint]) -> bool {
        let Some(ratio) = timer_ratio(layers.iter().flat_map(|point| &point.rounds)) else { return false };
        // On peers, the host's time includes its wait for the other ranks.
        let may_be_low = layers.iter().any(|point| point.case.on_peers) && !self.timers_disagree();
        ratio > *TRUE_TIMER.end() || (ratio < *TRUE_TIMER.start() && !may_be_low)
    }

    /// Why the links' timings cannot be quoted, if so.
    pub fn link_disturbance(&self) -> Option<String> {
        let links = self.communication.as_ref()?;
        if let Some((rank, tenant)) = links.tenants.first() {
            return Some(format!("on rank {rank}, {tenant}"));
        }
        let ratio = timer_ratio(links.points.iter().flat_map(|point| &point.rounds))?;
        // The host's time includes its wait for the other ranks, so a low ratio counts only if the GEMMs' is off too.
        let is_off = ratio > *TRUE_TIMER.end() || (ratio < *TRUE_TIMER.start() && self.timers_disagree());
        is_off.then(|| Reason::TimerMismatch.advice().into())
    }

    /// Each failed variant, and then each fault, in words.
    pub fn what_failed(&self) -> impl Iterator<Item = String> {
        self.failures.iter().map(ToString::to_string).chain(self.faults.iter().cloned())
    }

    /// The first series' points with the most experts, at the fewest and at the most rows.
    pub fn end_points(&self) -> Option<(&Point, &Point)> {
        let first = self.points.first()?;
        let points =
            || self.points.iter().filter(|point| (&point.kernel, point.series) == (&first.kernel, first.series));
        let most_experts = points().map(|point| point.experts).max()?;
        let mut curve = points().filter(|point| point.experts == most_experts);
        curve.next().zip(curve.next_back())
    }

    /// [`Self::end_rates`] of the first kernel's even layers on one device.
    fn layer_end_rates(&self) -> Option<Rates> {
        let (kernel, regime) = (self.setup.layer_kernels.first()?, *self.setup.regimes().first()?);
        let is_own = |LayerPoint { case, regime: timed_regime, .. }: &&LayerPoint| {
            (&case.kernel, *timed_regime, case.routing, case.on_peers) == (&kernel.name, regime, Routing::Even, false)
        };
        let own = || self.layers.iter().filter(is_own);
        let first = own().min_by_key(|point| (Reverse(point.case.experts), point.case.rows))?;
        let last = own().max_by_key(|point| (point.case.experts, point.case.rows))?;
        let weights = f64::from(first.case.experts) * self.setup.model.parameters();
        Some(Rates {
            tbps: Tbps::of(weights * kernel.precision.bytes_per_weight(), first.time_us),
            tflops: Tflops::of(2.0 * weights * last.rows_per_expert, last.time_us),
        })
    }

    /// The weight bandwidth at the first of [`Self::end_points`], and the arithmetic rate at the second.
    pub fn end_rates(&self) -> Option<Rates> {
        if self.setup.kernels.is_empty() {
            return self.layer_end_rates();
        }
        let (first, last) = self.end_points()?;
        let weights = f64::from(first.experts) * self.setup.padded_parameters(&first.kernel);
        Some(Rates {
            tbps: Tbps::of(weights * self.setup.precision.bytes_per_weight(), first.time_us),
            tflops: Tflops::of(2.0 * weights * f64::from(last.rows_per_expert), last.time_us),
        })
    }
}

derive_display_from_serialize!(Origin);
