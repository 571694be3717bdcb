//! Groups a result's curves by kernel, and ranks the kernels for a model.

use std::collections::{BTreeMap, BTreeSet};

use super::predict::work::{LayerSize, beats_peak};
use crate::record::fit::{Reason, TimingScope};
use crate::result::BenchResult;
use crate::result::curve::KernelCurve;
use crate::spec::model::Model;
use crate::spec::precision::Precision;

/// NVIDIA's tables have up to some 25 layers for a kernel. The limit bounds the time of a plan.
pub const MOST_LAYERS: usize = 64;

/// The curves of one kernel, precision and framework on one GPU. Never empty.
pub struct TimedKernel<'a> {
    pub curves: Vec<&'a KernelCurve>,
}

/// Whether its timings are sound. They are if it has a knee, or if all that is in doubt is where the knee lies.
fn is_trusted(curve: &KernelCurve) -> bool {
    use Reason::*;
    curve.fit.reasons().iter().all(|reason| match reason {
        TooFewPoints | NoPlateau | TileLimited | KneeNotReached | GapAtKnee | FitAbovePeak | PoorFit
        | IntervalTooWide => true,
        // A corner of a table can be left out. More than that suggests another GPU or precision than it names.
        FasterThanPeak => (1..curve.points.len().div_ceil(4)).contains(&points_over_peak(curve)),
        WeightsFitL2 | GpuShared | TimerMismatch | HostBusy | RoundsDisagree | RepeatsDisagree | SlowerThanSkewed => {
            false
        }
    })
}

fn points_over_peak(curve: &KernelCurve) -> usize {
    curve.points.iter().filter(|point| point.timing.rows >= 1.0 && beats_peak(curve, &point.timing)).count()
}

/// What the curves of one kernel share. A dense GEMM stands alone, since its shapes are not those of experts.
fn identity(curve: &KernelCurve) -> ([&str; 3], Option<String>, TimingScope, Option<usize>) {
    let names = [curve.device(), &curve.fit.kernel, &curve.dtype];
    (names, curve.variant(), curve.fit.scope, curve.model.is_dense().then_some(curve.position))
}

fn size_distance(curve: &KernelCurve, parameters: f64) -> f64 {
    (curve.parameters / parameters).ln().abs()
}

impl<'a> TimedKernel<'a> {
    /// In the order of their first curves.
    pub fn all(curves: impl Iterator<Item = &'a KernelCurve>) -> Vec<Self> {
        let (mut kernels, mut places) = (Vec::new(), BTreeMap::new());
        for curve in curves {
            let place = *places.entry(identity(curve)).or_insert(kernels.len());
            if place == kernels.len() {
                kernels.push(Self { curves: Vec::new() });
            }
            kernels[place].curves.push(curve);
        }
        kernels
    }

    /// `curve` must be one of `stored`'s.
    pub fn of(stored: &'a BenchResult, curve: &KernelCurve) -> Self {
        let wanted = identity(curve);
        Self { curves: stored.curves.iter().filter(|own| identity(own) == wanted).collect() }
    }

    fn trusted(&self) -> impl Iterator<Item = &'a KernelCurve> {
        self.curves.iter().copied().filter(|curve| is_trusted(curve))
    }

    /// What is left out of each curve that was refused for its timings, and why.
    pub fn untrusted(&self) -> Vec<String> {
        let left_out = |curve: &&KernelCurve| {
            let (name, reasons) = (LayerSize::of(&curve.model, curve.parameters).name(), curve.fit.reasons());
            if !is_trusted(curve) {
                return Some(format!("{name}: {}", Vec::from_iter(reasons.iter().map(ToString::to_string)).join(", ")));
            }
            let beats = reasons.contains(&Reason::FasterThanPeak);
            beats.then(|| format!("{} points of {name}: {}", points_over_peak(curve), Reason::FasterThanPeak))
        };
        self.curves.iter().filter_map(left_out).collect()
    }

    /// In the order of their source.
    pub fn trusted_near(&self, curve: &KernelCurve) -> Vec<&'a KernelCurve> {
        let mut curves: Vec<_> = self.trusted().collect();
        curves.sort_by(|a, b| size_distance(a, curve.parameters).total_cmp(&size_distance(b, curve.parameters)));
        curves.truncate(MOST_LAYERS);
        curves.sort_by_key(|curve| curve.position);
        curves
    }

    /// The curve whose knee stands for `model`'s: of its own expert shape, then with a knee, then the nearest in size.
    pub fn nearest_to(&self, model: &Model) -> Option<&'a KernelCurve> {
        let rank = |curve: &KernelCurve| {
            let doubts = [!curve.model.has_expert_of(model), curve.fit.knee().is_none(), curve.fit.apparent_only];
            (doubts, size_distance(curve, model.parameters()), !curve.model.has_layer_of(model))
        };
        self.trusted().reduce(|best, next| if rank(next) < rank(best) { next } else { best })
    }

    /// First those at the checkpoint's precision or its stand-in, then those timed on `model`'s expert shape,
    /// then at several EP sizes, then on `model`'s own layer or else on the most shapes,
    /// then the nearest in size, then the fastest.
    pub fn sort_for(kernels: &mut [Self], model: &Model) {
        let precisions = Vec::from_iter(model.precision.into_iter().flat_map(Precision::and_stand_ins));
        kernels.sort_by_cached_key(|kernel| {
            let nearest = kernel.nearest_to(model)?;
            let has_expert = nearest.model.has_expert_of(model);
            let has_one_ep = |curve: &KernelCurve| {
                curve.even_points().all(|point| point.timing.experts == curve.points[0].timing.experts)
            };
            let shapes = BTreeSet::from_iter(kernel.trusted().map(|curve| curve.model.expert_size())).len();
            let fastest = nearest.points.iter().map(|point| nearest.rates(&point.timing).tflops.0).fold(0.0, f64::max);
            // The bits of floats that are not negative sort as the floats do.
            Some((
                precisions.iter().position(|&own| own == nearest.fit.precision).unwrap_or(usize::MAX),
                [!has_expert, kernel.trusted().all(has_one_ep)],
                !kernel.trusted().any(|curve| curve.model.has_layer_of(model)),
                std::cmp::Reverse(if has_expert { 0 } else { shapes }),
                nearest.model.is_dense() && nearest.fit.knee().is_none(),
                size_distance(nearest, model.parameters()).to_bits(),
                std::cmp::Reverse(fastest.to_bits()),
            ))
        });
    }
}
