//! Finds the series that a kernel's other timings contradict. A series is one layer at one EP size.

use serde::Serialize;

use super::costs::Costs;
use super::work::{ExpertWork, LayerSize, TimedLayer, TimedWork};
use crate::fit::curve::median;

/// A series that is this many times slower than the model is broken if more work took less time.
const SUSPECT: f64 = 1.25;
/// One that is this many times slower is broken in any case.
const ABSURD: f64 = 3.0;
/// More work took less time, if at least a quarter of a series' points are this many times slower than a larger one.
const CONTRADICTED: f64 = 1.15;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BrokenSeries {
    #[serde(flatten)]
    pub size: LayerSize,
    pub ep: f64,
    /// The median of its times over the smooth model's.
    pub slowdown: f64,
}

impl BrokenSeries {
    pub fn all_in(layer: &TimedLayer, costs: &Costs) -> Vec<Self> {
        let timed: Vec<_> = layer.work().collect();
        let is_contradicted = |point: &&TimedWork| {
            let has_more_work =
                |other: &ExpertWork| other.touched >= point.work.touched && other.rows >= point.work.rows;
            timed.iter().any(|other| has_more_work(&other.work) && point.time > other.time * CONTRADICTED)
        };
        let judge = |series: &[TimedWork]| {
            let slowdown = median(series.iter().map(|point| costs.residual(point))).exp();
            let is_broken = slowdown > ABSURD
                || slowdown > SUSPECT && 4 * series.iter().filter(is_contradicted).count() >= series.len();
            is_broken.then(|| Self { size: layer.size, ep: series[0].work.ep(), slowdown })
        };
        timed.chunk_by(|a, b| a.work.held == b.work.held).filter_map(judge).collect()
    }

    pub fn holds(&self, work: &ExpertWork) -> bool {
        (self.size, self.ep) == (work.size, work.ep())
    }
}
