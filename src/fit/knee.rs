//! Fits one curve.

use statrs::statistics::Statistics;

use super::curve::{Curve, Timing, distinct, median};
use super::interval::{MODEL_FORM, half_width, leave_out};
use super::outliers::{RobustFit, fit_robust};
use super::refusal::{beats_peak, broken_rules};
use super::solver::KneeModel;
use crate::record::fit::{BoundBasis, Knee, KneeDetails, Reason, Refusal, separates_fixed_cost};
use crate::spec::threshold::Rates;

const FEWEST_ROW_COUNTS: usize = 6;
const MOST_FOLDS: usize = 128;
const WIDEST_INTERVAL: f64 = 1.5;
/// The factor by which an outlier is off the curve. Less will do for a point that also beats the peak.
const OUTLIER: f64 = 1.5;
const OUTLIER_BEYOND_PEAK: f64 = 1.2;
const USUAL_TILES: [u32; 5] = [16, 32, 64, 128, 256];
/// From this sharpness on, the time at r* is within 17% of the plateau's. Smooth kernels have 1 to 3.
const CORNER: f64 = 4.5;
/// This far beyond the formula, memory has time to spare on the plateau, so something else sets its height.
const LATE: f64 = 1.25;
/// Below this share of the read ceiling, a plateau is overhead or padding. Kernels that stream their weights reach 60 to 95%.
const LOW_PLATEAU: f64 = 0.5;

impl Curve {
    /// Fits t(r, E) = t0 + g·r + E·(wᵖ + (c·r)ᵖ)^(1/p), whose knee is r* = w / c.
    pub fn fit(&self) -> Result<Knee, Refusal> {
        if !self.timings.is_empty() && !self.timings.iter().any(|timing| self.outgrows_cache(timing)) {
            return Err(Reason::WeightsFitL2.into());
        }
        let timings = self.usable();
        if distinct(timings.iter().map(|timing| timing.rows)).len() < FEWEST_ROW_COUNTS {
            return Err(Reason::TooFewPoints.into());
        }
        let limit = |timing: &Timing| if beats_peak(self, timing) { OUTLIER_BEYOND_PEAK } else { OUTLIER };
        let RobustFit { model, kept: timings, outliers, is_poor } =
            fit_robust(timings, KneeModel::fit, |model, timing| model.time(timing.rows, timing.experts), limit);
        let achieved = self.rates(&Timing::new(model.r_star, 1.0, model.w));
        let has_low_plateau = self.read_ceiling.is_some_and(|ceiling| achieved.tbps / ceiling < LOW_PLATEAU);
        let reasons = broken_rules(self, &timings, &model, achieved, is_poor);
        if !reasons.is_empty() {
            let rules_out_plateau = [Reason::NoPlateau, Reason::FasterThanPeak, Reason::PoorFit];
            let has_plateau = !has_low_plateau && !rules_out_plateau.iter().any(|reason| reasons.contains(reason));
            let mut refusal = Refusal { furthest: outliers, ..Refusal::of(reasons) };
            if refusal.reasons == [Reason::TileLimited] {
                refusal.set_bound(BoundBasis::Knee, Some(model.r_star));
            } else if has_plateau && refusal.reasons.contains(&Reason::KneeNotReached) {
                refusal.set_bound(BoundBasis::Plateau, Some(lower_bound(&timings, &model)));
            }
            return Err(refusal);
        }
        let spread = half_width(&timings, &model).exp();
        if spread > WIDEST_INTERVAL || spread.is_nan() {
            return Err(Reason::IntervalTooWide.into());
        }
        let tile_edge = self.tile_edge(&model);
        let marks = [tile_edge.map(|_| Reason::TileLimited), has_low_plateau.then_some(Reason::LowPlateau)];
        if marks.iter().any(Option::is_some) {
            let mut refusal = Refusal { tile_edge, ..Refusal::of(marks.into_iter().flatten().collect()) };
            refusal.set_bound(BoundBasis::Knee, Some(model.r_star));
            return Err(refusal);
        }
        Ok(Knee { set_aside: outliers, ..self.knee(&timings, &model, (model.r_star / spread, model.r_star * spread)) })
    }

    /// What `model` tells of the `timings` that it was fitted to.
    pub(crate) fn knee(&self, timings: &[Timing], model: &KneeModel, interval: (f64, f64)) -> Knee {
        Knee {
            r_star: model.r_star,
            interval,
            achieved: self.rates(&Timing::new(model.r_star, 1.0, model.w)),
            w: model.w,
            t0: model.t0,
            apparent_only: !separates_fixed_cost(timings.iter().map(|timing| timing.experts)),
            details: self.details(timings, model),
            set_aside: Vec::new(),
        }
    }

    /// Rows that are padded to a tile take the same time up to its edge, and more at once beyond: a corner that looks
    /// like a knee. Uneven rows round that corner off, but it still lies beyond the formula's.
    /// Where the tiles are known, the smallest of them is judged instead.
    fn tile_edge(&self, model: &KneeModel) -> Option<u32> {
        let peak = self.peak_tbps.zip(self.peak_tflops).map(|(tbps, tflops)| Rates { tbps, tflops });
        let is_late = peak.is_some_and(|peak| model.r_star > LATE * peak.threshold(self.precision));
        let is_near = |&tile: &u32| (0.8..=1.25).contains(&(model.r_star / f64::from(tile)));
        USUAL_TILES.into_iter().find(is_near).filter(|_| self.smallest_tile.is_none() && (model.p >= CORNER || is_late))
    }

    fn rates(&self, timing: &Timing) -> Rates {
        timing.rates(self.parameters, self.precision)
    }

    fn details(&self, timings: &[Timing], model: &KneeModel) -> KneeDetails {
        let errors = || timings.iter().map(|timing| model.relative_error(timing));
        let best = timings.iter().map(|timing| self.rates(timing)).fold(self.rates(&timings[0]), Rates::max);
        let by_experts = timings.chunk_by(|a, b| a.experts == b.experts);
        // Cross-validation refits once for each fold, so with very many row counts a fold holds several.
        let rows = distinct(timings.iter().map(|timing| timing.rows));
        let fold = |timing: &Timing| (rows.partition_point(|&fewer| fewer < timing.rows) % MOST_FOLDS) as f64;
        let left_out_errors = leave_out(timings, model, fold)
            .flat_map(|(refit, unseen)| unseen.into_iter().map(move |timing| refit.relative_error(&timing)));
        let formula_errors = timings.iter().filter_map(|t| Some((self.floor(t)? / t.time - 1.0).abs()));
        KneeDetails {
            g_us: model.g,
            p: model.p,
            r90: model.r_star * (0.9f64.powf(-model.p) - 1.0).powf(-1.0 / model.p),
            best_tbps: best.tbps,
            best_tflops: best.tflops,
            apparent_knees: by_experts.map(|same| (same[0].experts, KneeModel::fit(same).r_star)).collect(),
            points: timings.len(),
            residual_median: median(errors()),
            residual_max: errors().fold(0.0, f64::max),
            leave_one_out_error: left_out_errors.mean(),
            formula_error: self.peak_tbps.and(self.peak_tflops).map(|_| formula_errors.mean()),
        }
    }
}

/// r* is w / c, and no point's time for each row and expert can be less than c, however the curve goes on.
fn lower_bound(timings: &[Timing], model: &KneeModel) -> f64 {
    let bounds = timings.iter().map(|timing| model.w * (timing.experts * timing.rows) / timing.time);
    bounds.fold(0.0, f64::max).min(model.r_star) / MODEL_FORM.exp()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::precision::Precision;
    use crate::spec::units::{Bytes, Micros, Tbps, Tflops};

    const ROWS: [f64; 12] = [1.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 192.0, 256.0, 512.0, 1024.0, 4096.0];

    /// 40 MB experts at 4 TB/s and 800 TFLOP/s, on a device whose peaks are 5 and 1000.
    fn curve(rows: &[f64], experts: &[f64]) -> Curve {
        let truth = KneeModel { w: Micros(10.0), r_star: 100.0, p: 3.0, t0: Micros(15.0), g: Micros(0.02) };
        let grid = experts.iter().flat_map(|&e| rows.iter().map(move |&r| Timing::new(r, e, truth.time(r, e))));
        let mut curve = Curve::new(grid.collect(), 40e6, Precision::Fp8);
        (curve.peak_tbps, curve.peak_tflops) = (Some(Tbps(5.0)), Some(Tflops(1000.0)));
        curve
    }

    fn sound_curve() -> Curve {
        curve(&ROWS, &[6.0, 24.0, 96.0])
    }

    fn reasons_after(change: impl FnOnce(&mut Curve)) -> Vec<Reason> {
        let mut curve = sound_curve();
        change(&mut curve);
        curve.fit().unwrap_err().reasons
    }

    #[test]
    fn recovers_the_planted_curve() {
        let knee = sound_curve().fit().unwrap();
        let found = [knee.r_star, knee.achieved.tbps.0, knee.achieved.tflops.0, knee.t0.0, knee.details.p];
        for (found, planted) in found.into_iter().zip([100.0, 4.0, 800.0, 15.0, 3.0]) {
            assert!((found / planted - 1.0).abs() < 1e-4, "{found} for {planted}");
        }
        assert!((knee.interval.1 / knee.r_star - 0.1f64.exp()).abs() < 1e-4);
        assert!(!knee.apparent_only);
    }

    #[test]
    fn one_expert_count_gives_an_apparent_knee_that_overhead_has_moved() {
        let knee = curve(&ROWS, &[6.0]).fit().unwrap();
        assert!(knee.apparent_only && knee.t0 == Micros(0.0) && knee.r_star > 115.0, "{knee:?}");
    }

    #[test]
    fn counts_that_are_too_close_are_one_count() {
        let mut close = curve(&ROWS, &[384.0, 385.0]);
        close.timings.iter_mut().filter(|timing| timing.experts == 385.0).for_each(|t| t.time = t.time * 0.998);
        let (one, two) = (curve(&ROWS, &[384.0]).fit().unwrap(), close.fit().unwrap());
        assert!(two.apparent_only && (two.r_star / one.r_star - 1.0).abs() < 1e-3, "{two:?}");
    }

    #[test]
    fn a_low_plateau_gives_an_upper_bound_and_never_a_lower_one() {
        let mut slow = Curve { read_ceiling: Some(Tbps(9.0)), ..sound_curve() };
        let refusal = slow.fit().unwrap_err();
        assert_eq!((refusal.reasons, refusal.upper_bound.map(f64::round)), (vec![Reason::LowPlateau], Some(100.0)));
        slow.timings.retain(|timing| timing.rows < 400.0);
        assert_eq!(slow.fit().unwrap_err().lower_bound, None);
    }

    #[test]
    fn duplicates_give_their_median() {
        let mut curve = sound_curve();
        let outliers: Vec<_> = curve.timings.iter().map(|t| Timing { time: t.time * 9.0, ..*t }).collect();
        curve.timings = [outliers, curve.timings.clone(), curve.timings].concat();
        assert_eq!(curve.fit(), sound_curve().fit());
    }

    #[test]
    fn each_rule_refuses_its_own_case() {
        use Reason::*;
        let without = |low: f64, high: f64| reasons_after(|c| c.timings.retain(|t| t.rows < low || t.rows > high));
        assert_eq!(reasons_after(|c| c.cache = Some(Bytes(2_000_000_000))), [WeightsFitL2]);
        assert_eq!(without(64.0, 1e9), [TooFewPoints]);
        assert_eq!(without(0.0, 4.0), [NoPlateau]);
        assert_eq!(without(512.0, 1e9), [KneeNotReached]);
        assert_eq!(without(64.0, 128.0), [GapAtKnee]);
        assert_eq!(reasons_after(|c| c.peak_tbps = Some(Tbps(3.0))), [FasterThanPeak, FitAbovePeak]);
        assert_eq!(reasons_after(|c| c.timings[11].peak_tflops = Some(Tflops(600.0))), [FasterThanPeak]);
        assert_eq!(reasons_after(|c| c.timings[2..4].iter_mut().for_each(|t| t.time = t.time * 3.0)), [PoorFit]);
    }

    #[test]
    fn expert_counts_that_disagree_widen_the_interval_until_it_is_refused() {
        let reasons = reasons_after(|curve| {
            (curve.peak_tbps, curve.peak_tflops) = (None, None);
            for timing in curve.timings.iter_mut().filter(|t| t.experts == 24.0 && t.rows > 100.0) {
                timing.time = timing.time * 1.62;
            }
        });
        assert_eq!(reasons, [Reason::IntervalTooWide]);
    }

    #[test]
    fn a_knee_at_the_tile_edge_is_only_an_upper_bound() {
        let mut curve = sound_curve();
        curve.smallest_tile = Some(96);
        let refusal = curve.fit().unwrap_err();
        assert_eq!((refusal.reasons, refusal.upper_bound.map(f64::round)), (vec![Reason::TileLimited], Some(100.0)));
    }
}
