//! How far a sweep extends on one device: its expert counts, its rows, and the copies of its weights.

use std::collections::BTreeSet;

use crate::record::setup::Setup;
use crate::spec::precision::Precision;

/// The interval of r* has a term for how r* varies with the expert count, which takes this many counts.
const FEWEST_EXPERT_COUNTS: usize = 3;
/// A CPU config's expert counts are for this many threads.
const THREADS_PER_SHARE: u32 = 8;

pub fn expert_counts(setup: &Setup) -> BTreeSet<u32> {
    let (config, total) = (&setup.config, setup.model.experts);
    let shares = if setup.device.gpu.is_some() { 1 } else { setup.device.processors.div_ceil(THREADS_PER_SHARE) };
    let by_ep = config.ep.iter().map(|&ep| total.div_ceil(ep));
    let mut counts: BTreeSet<_> = config.experts.iter().map(|experts| experts * shares).chain(by_ep).collect();
    // In a model with few experts, several EP sizes give the same count, so larger counts are added.
    while counts.len() < config.ep.len().min(FEWEST_EXPERT_COUNTS) {
        counts.insert(2 * counts.last().unwrap_or(&1));
    }
    counts
}

/// The config's rows per expert, without those that lie needlessly far past the threshold of `precision`, or that
/// make a launch of `experts` experts needlessly large.
pub fn swept_rows(setup: &Setup, precision: Precision, experts: u32) -> Vec<u32> {
    let config = &setup.config;
    let limit =
        config.most_thresholds.zip(setup.peak_at(precision)).map(|(times, peak)| times * peak.threshold(precision));
    let is_in_range = |rows: u32| limit.is_none_or(|limit| f64::from(rows) <= limit);
    let fits_launch = |rows: u32| config.most_launch_rows.is_none_or(|most| rows <= most / experts);
    let is_needed = |&rows: &u32| rows == config.rows[0] || (is_in_range(rows) && fits_launch(rows));
    config.rows.iter().copied().filter(is_needed).collect()
}

/// The copies of `weight_bytes` that launches take in turn, so that none finds its weights in L2.
pub fn rotated_copies(setup: &Setup, weight_bytes: f64) -> u32 {
    let caches = setup.config.rotation_caches;
    let others = caches * setup.device.cache_bytes.0 as f64 / weight_bytes;
    // Weights over (`caches` + 1) × L2 evict themselves, so one copy is enough.
    let is_enough_alone = others <= caches / (caches + 1.0);
    if setup.config.rotate && !is_enough_alone { (others.ceil() + 1.0) as u32 } else { 1 }
}
