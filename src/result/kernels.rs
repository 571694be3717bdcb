//! Groups a result's curves by kernel, and tells which of them a time may be predicted from.

use std::collections::{BTreeMap, BTreeSet};

use super::BenchResult;
use super::curve::KernelCurve;
use crate::record::fit::{Doubt, Reason, TimingScope};

/// NVIDIA's tables have up to some 25 layers for a kernel. The limit bounds the time of a plan.
const MOST_LAYERS: usize = 64;
/// As many as the fit of a knee needs.
pub const FEWEST_ROW_COUNTS: usize = 6;

/// The curves of one kernel, precision and framework on one GPU. Never empty.
pub struct TimedKernel<'a> {
    pub curves: Vec<&'a KernelCurve>,
}

impl KernelCurve {
    /// Whether its timings are sound. They are if it has a knee, or if all that is in doubt is where the knee lies.
    pub fn is_trusted(&self) -> bool {
        self.fit.reasons().iter().all(|reason| match reason {
            // A corner of a table can be left out. More than that suggests another GPU or precision than it names.
            Reason::FasterThanPeak => (1..self.points.len().div_ceil(4)).contains(&self.points_over_peak()),
            other => other.doubt() == Doubt::Knee,
        })
    }

    fn points_over_peak(&self) -> usize {
        self.points.iter().filter(|point| point.timing.rows >= 1.0 && self.beats_peak(&point.timing)).count()
    }

    /// What the curves of one kernel share. A dense GEMM stands alone, since its shapes are not those of experts.
    fn identity(&self) -> ([&str; 3], Option<String>, TimingScope, Option<usize>) {
        let names = [self.device(), &self.fit.kernel, &self.dtype];
        (names, self.variant(), self.fit.scope, (self.model.is_dense() || !self.has_size()).then_some(self.position))
    }
}

impl<'a> TimedKernel<'a> {
    /// In the order of their first curves.
    pub fn all(curves: impl Iterator<Item = &'a KernelCurve>) -> Vec<Self> {
        let (mut kernels, mut places) = (Vec::new(), BTreeMap::new());
        for curve in curves {
            let place = *places.entry(curve.identity()).or_insert(kernels.len());
            if place == kernels.len() {
                kernels.push(Self { curves: Vec::new() });
            }
            kernels[place].curves.push(curve);
        }
        kernels
    }

    /// `curve` must be one of `result`'s.
    pub fn of(result: &'a BenchResult, curve: &KernelCurve) -> Self {
        let wanted = curve.identity();
        Self { curves: result.curves.iter().filter(|other| other.identity() == wanted).collect() }
    }

    /// What a plan for `headline` predicts from. Where a run timed the whole layer around the same GEMMs, it is that.
    pub fn to_plan_from(result: &'a BenchResult, headline: &KernelCurve) -> Self {
        let is_its_layer = |other: &&KernelCurve| {
            let is_same_kernel = (&other.fit.kernel, other.fit.series) == (&headline.fit.kernel, headline.fit.series);
            is_same_kernel && other.fit.scope == TimingScope::Layer
        };
        let has_gemms_of_run = headline.fit.scope == TimingScope::Gemm && headline.fit.series.is_some();
        let layer = result.curves.iter().find(is_its_layer).filter(|_| has_gemms_of_run);
        let layer = layer.map(|layer| Self::of(result, layer)).filter(Self::can_predict);
        layer.unwrap_or_else(|| Self::of(result, headline))
    }

    pub fn trusted(&self) -> impl Iterator<Item = &'a KernelCurve> {
        self.curves.iter().copied().filter(|curve| curve.is_trusted())
    }

    pub fn can_predict(&self) -> bool {
        let mut row_counts = BTreeSet::new();
        let mut points = self.trusted().flat_map(KernelCurve::even_points);
        points.any(|point| row_counts.insert(point.timing.rows.to_bits()) && row_counts.len() >= FEWEST_ROW_COUNTS)
    }

    /// What is left out of each curve that was refused for its timings, and why.
    pub fn untrusted(&self) -> Vec<String> {
        let left_out = |curve: &&KernelCurve| {
            let (model, reasons) = (&curve.model, curve.fit.reasons());
            let name = format!("{} (top {} of {})", model.expert_size(), model.top_k, model.experts);
            if !curve.is_trusted() {
                return Some(format!("{name}: {}", curve.fit.listed_reasons()));
            }
            let beats = reasons.contains(&Reason::FasterThanPeak);
            beats.then(|| format!("{} points of {name}: {}", curve.points_over_peak(), Reason::FasterThanPeak))
        };
        self.curves.iter().filter_map(left_out).collect()
    }

    /// In the order of their source.
    pub fn trusted_near(&self, curve: &KernelCurve) -> Vec<&'a KernelCurve> {
        let distance = |other: &KernelCurve| (other.parameters / curve.parameters).ln().abs();
        let mut curves: Vec<_> = self.trusted().collect();
        curves.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
        curves.truncate(MOST_LAYERS);
        curves.sort_by_key(|curve| curve.position);
        curves
    }
}
