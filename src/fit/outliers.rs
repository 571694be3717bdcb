//! Finds the few points that are far from the curve that all the others follow.

use super::curve::Timing;
use crate::record::fit::StrayPoint;
use crate::spec::units::Micros;

/// With more outliers than this share of the points, the points are not at fault, but the curve.
const MOST_OUTLIERS: f64 = 0.05;
const MOST_NAMED: usize = 5;

/// A fit, the timings that it was made from, and those that it was made without.
pub struct RobustFit<M> {
    pub model: M,
    pub kept: Vec<Timing>,
    pub outliers: Vec<StrayPoint>,
    /// Whether too many points are outliers. Then all are kept, and `outliers` names the furthest.
    pub is_poor: bool,
}

/// Drops the furthest timing and fits again, for as long as one is off by more than the factor `limit` gives it.
pub fn fit_robust<M: Copy>(
    timings: Vec<Timing>,
    fit: impl Fn(&[Timing]) -> M,
    time: impl Fn(&M, &Timing) -> Micros,
    limit: impl Fn(&Timing) -> f64,
) -> RobustFit<M> {
    let furthest_first = |model: &M, timings: &[Timing]| {
        let distances = timings.iter().map(|timing| (time(model, timing) / timing.time).ln().abs()).zip(0..);
        let mut far: Vec<(f64, usize)> = distances.filter(|&(off, index)| off > limit(&timings[index]).ln()).collect();
        far.sort_by(|a, b| b.0.total_cmp(&a.0));
        Vec::from_iter(far.into_iter().map(|(_, index)| index))
    };
    let outlier = |model: &M, timing: &Timing| StrayPoint {
        rows_per_expert: timing.rows,
        experts: timing.experts,
        time_us: timing.time,
        fitted_us: time(model, timing),
    };
    let (first, most) = (fit(&timings), (MOST_OUTLIERS * timings.len() as f64) as usize);
    let (mut model, mut kept, mut dropped) = (first, timings.clone(), Vec::new());
    while let Some(&furthest) = furthest_first(&model, &kept).first() {
        if dropped.len() == most {
            let named = furthest_first(&first, &timings).into_iter().take(MOST_NAMED);
            let outliers = named.map(|index| outlier(&first, &timings[index])).collect();
            return RobustFit { model: first, kept: timings, outliers, is_poor: true };
        }
        dropped.push(kept.remove(furthest));
        model = fit(&kept);
    }
    RobustFit { outliers: dropped.iter().map(|timing| outlier(&model, timing)).collect(), model, kept, is_poor: false }
}
