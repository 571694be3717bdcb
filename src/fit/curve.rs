//! The input of a fit: times over rows per expert and expert counts.

use statrs::statistics::{Data, Median};

use crate::record::fit::Fit;
use crate::spec::precision::Precision;
use crate::spec::threshold::Rates;
use crate::spec::units::{Bytes, Micros, Tbps, Tflops};

/// One timing of one MoE layer's experts on one device.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// Rows per expert.
    pub rows: f64,
    /// Experts on the device. A tensor-parallel shard counts as a fraction of one.
    pub experts: f64,
    /// The time that they took together.
    pub time: Micros,
    /// Where launches cycle through copies of the weights to defeat the cache, the size of all the copies.
    pub rotated: Option<Bytes>,
    /// The arithmetic peak at the clock that this timing ran at, where that is known.
    pub peak_tflops: Option<Tflops>,
}

impl Timing {
    /// A timing without rotation or a known clock.
    pub fn new(rows: f64, experts: f64, time: Micros) -> Self {
        Self { rows, experts, time, rotated: None, peak_tflops: None }
    }

    pub(crate) fn is_set_aside(&self, fit: &Fit) -> bool {
        fit.set_aside().iter().any(|outlier| (outlier.rows_per_expert, outlier.experts) == (self.rows, self.experts))
    }

    /// The rates at which it got through the weights and the arithmetic of experts of `parameters` each.
    pub(crate) fn rates(&self, parameters: f64, precision: Precision) -> Rates {
        Rates {
            tbps: Tbps::of(self.experts * (parameters * precision.bytes_per_weight()), self.time),
            tflops: Tflops::of(2.0 * self.experts * parameters * self.rows, self.time),
        }
    }
}

/// Timings of one kernel, precision and expert shape, with what is known of the device.
/// Each refusal rule applies only when the figure that it needs is given.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Curve {
    /// In any order. Duplicates give their median.
    pub timings: Vec<Timing>,
    /// Weights in one expert. With 0 for a size that is not known, the fit gives r* and no rates.
    pub parameters: f64,
    /// The weights' format.
    pub precision: Precision,
    /// The device's peak memory bandwidth.
    pub peak_tbps: Option<Tbps>,
    /// The device's arithmetic peak.
    pub peak_tflops: Option<Tflops>,
    /// The size of the device's last-level cache: L2 on a GPU.
    pub cache: Option<Bytes>,
    /// The smallest token tile that was swept.
    pub smallest_tile: Option<u32>,
    /// The bandwidth that a kernel which only reads would get: a read probe's, or else the datasheet's.
    pub read_ceiling: Option<Tbps>,
}

impl Curve {
    /// A curve on a device of which nothing is known yet.
    pub fn new(timings: Vec<Timing>, parameters: f64, precision: Precision) -> Self {
        Self {
            timings,
            parameters,
            precision,
            peak_tbps: None,
            peak_tflops: None,
            cache: None,
            smallest_tile: None,
            read_ceiling: None,
        }
    }

    pub(super) fn expert_bytes(&self) -> f64 {
        self.parameters * self.precision.bytes_per_weight()
    }

    /// Whether the weights come from memory rather than from the cache.
    pub(super) fn outgrows_cache(&self, timing: &Timing) -> bool {
        let touched = timing.rotated.map_or(timing.experts * self.expert_bytes(), |bytes| bytes.0 as f64);
        self.cache.is_none_or(|cache| touched >= 2.0 * cache.0 as f64)
    }

    /// The timings that are fitted, sorted by experts and then by rows. Repeats are merged into their median.
    pub(crate) fn usable(&self) -> Vec<Timing> {
        // Below one row some experts are idle, and their weights are not read.
        let is_sound =
            |t: &Timing| t.rows >= 1.0 && [t.rows, t.experts, t.time.0].iter().all(|x| x.is_finite() && *x > 0.0);
        let mut timings: Vec<_> =
            self.timings.iter().copied().filter(|t| is_sound(t) && self.outgrows_cache(t)).collect();
        timings.sort_by(|a, b| a.experts.total_cmp(&b.experts).then(a.rows.total_cmp(&b.rows)));
        let duplicates = timings.chunk_by(|a, b| (a.experts, a.rows) == (b.experts, b.rows));
        duplicates.map(|same| Timing { time: Micros(median(same.iter().map(|t| t.time.0))), ..same[0] }).collect()
    }

    /// The usable timings, without those that `fit` set aside.
    pub(crate) fn fitted(&self, fit: &Fit) -> Vec<Timing> {
        self.usable().into_iter().filter(|timing| !timing.is_set_aside(fit)).collect()
    }

    /// The least time that the known peaks allow.
    pub(super) fn floor(&self, timing: &Timing) -> Option<Micros> {
        let read = self.peak_tbps.map(|peak| peak.time_for(timing.experts * self.expert_bytes()));
        let operations = 2.0 * self.parameters * timing.experts * timing.rows;
        let arithmetic = timing.peak_tflops.or(self.peak_tflops).map(|peak| peak.time_for(operations));
        read.into_iter().chain(arithmetic).reduce(Micros::max)
    }
}

pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    Data::new(values.collect::<Vec<_>>()).median()
}

/// The different values, in rising order.
pub(crate) fn distinct(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.dedup();
    values
}
