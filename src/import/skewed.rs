//! Checks rows that claim balanced routing against the same kernel's skewed rows.
//!
//! A skewed row times the busiest GPU, which has at least the mean load. So it cannot be the faster of the two.

use std::collections::BTreeMap;

use statrs::statistics::{Data, Median};

use crate::record::tables::TablePoint;

/// Under skew, small batches leave experts idle, and rightly take less time.
const FEWEST_TOKENS: f64 = 4096.0;
const FEWEST_ROWS_PER_EXPERT: f64 = 64.0;
const FEWEST_PAIRS: usize = 3;
/// Tiles and noise can favour a skewed row by this much.
const MARGIN: f64 = 1.15;

pub fn is_large(tokens: f64, point: &TablePoint) -> bool {
    tokens >= FEWEST_TOKENS && point.rows_per_expert >= FEWEST_ROWS_PER_EXPERT
}

/// The expert counts at which balanced rows are the slower, with the median ratio of each.
#[derive(Default)]
pub struct SlowerThanSkewed {
    pub by_experts: Vec<(f64, f64)>,
    compared: usize,
}

impl SlowerThanSkewed {
    pub fn of(balanced: &[TablePoint], skewed: &[TablePoint]) -> Self {
        let place = |point: &TablePoint| [point.experts, point.rows_per_expert].map(f64::to_bits);
        let mut slowest = BTreeMap::new();
        for point in skewed {
            let time = slowest.entry(place(point)).or_insert(point.time_us);
            *time = time.max(point.time_us);
        }
        let mut ratios = BTreeMap::<_, Vec<_>>::new();
        for (point, &skewed) in balanced.iter().filter_map(|point| Some((point, slowest.get(&place(point))?))) {
            ratios.entry(point.experts.to_bits()).or_default().push(point.time_us / skewed);
        }
        ratios.retain(|_, ratios| ratios.len() >= FEWEST_PAIRS);
        let compared = ratios.len();
        let medians = ratios.into_iter().map(|(experts, ratios)| (f64::from_bits(experts), Data::new(ratios).median()));
        Self { by_experts: medians.filter(|(_, ratio)| *ratio > MARGIN).collect(), compared }
    }

    /// The largest ratio, if half of the expert counts are slower. The routing is then wrong at the others too.
    pub fn throughout(&self) -> Option<f64> {
        let largest = self.by_experts.iter().map(|(_, ratio)| *ratio).reduce(f64::max);
        largest.filter(|_| 2 * self.by_experts.len() >= self.compared)
    }

    pub fn holds_at(&self, experts: f64) -> bool {
        self.by_experts.iter().any(|(count, _)| *count == experts)
    }
}
