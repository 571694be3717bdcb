//! Fits each series of a live run, against the peaks of the device as it really ran.

use std::cmp::Ordering;

use statrs::statistics::{Data, OrderStatistics};

use super::communication::{groups, links};
use super::comparison::{comparable_kernels, fastest, gap, native_speed, probe_ceilings, slowdowns};
use super::curve::{Curve, Timing};
use super::entry::{Subject, entry};
use super::interval::repeatability;
use super::knee::{Knee, Refusal};
use super::solver::Shape;
use crate::record::SCHEMA;
use crate::record::comparison::ProbeCeilings;
use crate::record::fit::{Fit, Reason};
use crate::record::point::{Point, Series, TileChoice};
use crate::record::result::{Measurement, Origin, RunResult};
use crate::spec::hardware::{GpuDetails, Kernel, Tile};
use crate::spec::threshold::Rates;
use crate::spec::units::{Mhz, Micros, Tflops};

const HEADLINE_KERNEL: &str = "deepgemm";
pub(super) const BEST: &str = "best";
/// Below this share of the read ceiling, a plateau is padding rather than weight reads.
pub const LOW_PLATEAU: f64 = 0.7;

/// Points that are fitted together, and the kernels that they came from.
struct Line<'a> {
    name: &'a str,
    kernels: Vec<&'a Kernel>,
    series: Series,
    points: Vec<&'a Point>,
}

pub fn fit_run(measurement: Measurement) -> RunResult {
    let setup = &measurement.setup;
    let probe_ceilings = probe_ceilings(&measurement);
    let lines = lines(&measurement);
    let mut fits: Vec<_> = lines.iter().map(|line| fit_line(&measurement, line, probe_ceilings)).collect();
    if let Some(headline) = headline(&lines, &fits) {
        fits[..=headline].rotate_right(1);
    }
    let (communication, achieved) = (measurement.communication.as_ref(), fits.first().and_then(|fit| fit.tflops));
    RunResult {
        schema: SCHEMA,
        origin: if setup.device.is_emulated() { Origin::Emulated } else { Origin::Measured },
        fits,
        links: communication.map(links).unwrap_or_default(),
        domain: communication.map(|found| found.roster.reach().max(1)),
        groups: communication.map(|found| groups(found, setup, achieved)).unwrap_or_default(),
        probe_ceilings,
        native_speed: native_speed(&measurement),
        slowdowns: slowdowns(&measurement),
        measurement,
    }
}

/// Each kernel's series, and then for each regime the fastest kernel at each point.
fn lines(run: &Measurement) -> Vec<Line<'_>> {
    let own = run.setup.series().into_iter().map(|(kernel, series)| {
        let points = run.points.iter().filter(|point| point.kernel == kernel.name && point.series == series);
        Line { name: &kernel.name, kernels: vec![kernel], series, points: points.collect() }
    });
    let kernels = comparable_kernels(run);
    let best = run.setup.regimes().into_iter().filter(|_| kernels.len() >= 2).map(|regime| {
        let series = Series { regime, tiles: TileChoice::Tuned };
        Line {
            name: BEST,
            kernels: kernels.clone(),
            series,
            points: fastest(run, &kernels, series).into_values().collect(),
        }
    });
    own.chain(best).collect()
}

/// DeepGEMM's tuned fit in the first regime. Where that has no r*, the fastest kernel's that has one.
fn headline(lines: &[Line], fits: &[Fit]) -> Option<usize> {
    let rank = |&index: &usize| {
        let line = &lines[index];
        let ln_times: f64 = line.points.iter().map(|point| point.time_us.0.ln()).sum();
        (line.name != HEADLINE_KERNEL, line.kernels[0].other_arithmetic.is_some(), ln_times / line.points.len() as f64)
    };
    let can_lead = |&index: &usize| {
        lines[index].series == lines[0].series && lines[index].name != BEST && fits[index].r_star.is_some()
    };
    (0..lines.len()).filter(can_lead).min_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal))
}

fn fit_line(run: &Measurement, line: &Line, ceilings: ProbeCeilings) -> Fit {
    let setup = &run.setup;
    let curve = curve(run, line, |point| Some(point.time_us));
    let subject = Subject {
        kernel: line.name,
        scope: "gemm",
        model: &setup.model,
        peak: run.ceilings.or(setup.peak()),
        decode_tokens: setup.config.decode_tokens,
    };
    let fit = entry(&subject, &curve, fit_unless_disturbed(run, &curve));
    let by_clocks =
        |gpu: &GpuDetails| Some(Rates { tbps: gpu.memory_tbps, tflops: tflops_at(run, gpu.max_clock_mhz)? });
    let peak_device_clocks = setup.device.gpu.as_ref().filter(|gpu| gpu.memory_tbps.0 > 0.0).and_then(by_clocks);
    // The probes ran in the first regime, and say nothing about another.
    let was_probed = line.series.regime == setup.regimes()[0];
    Fit {
        series: Some(line.series),
        repeatability: fit.r_star.and_then(|_| repeatability(&r_star_by_round(run, line))),
        r_star_formula_device_clocks: peak_device_clocks.map(|peak| peak.threshold(setup.precision)),
        peak_device_clocks,
        gap: gap(setup, &curve, &fit, ceilings).filter(|_| was_probed),
        ..fit
    }
}

fn fit_unless_disturbed(run: &Measurement, curve: &Curve) -> Result<Knee, Refusal> {
    let disturbances = [(Reason::GpuShared, !run.tenants.is_empty()), (Reason::TimerMismatch, timers_disagree(run))];
    let mut reasons: Vec<_> = disturbances.into_iter().filter_map(|(reason, holds)| holds.then_some(reason)).collect();
    let outcome = curve.fit();
    if reasons.is_empty() {
        return outcome;
    }
    reasons.extend(outcome.err().into_iter().flat_map(|refusal| refusal.reasons));
    Err(Refusal { reasons, upper_bound: None })
}

/// A wrong timer is wrong every time, while a busy host only lowers some ratios. So the upper decile is judged.
fn timers_disagree(run: &Measurement) -> bool {
    let ratios: Vec<_> = run.points.iter().flat_map(Point::rounds).map(|round| round.timer_ratio).collect();
    !ratios.is_empty() && !(0.8..=1.05).contains(&Data::new(ratios).quantile(0.9))
}

fn tflops_at(run: &Measurement, clock: Mhz) -> Option<Tflops> {
    let setup = &run.setup;
    setup.datasheet.as_ref()?.tflops_at(setup.precision, setup.device.processors, clock)
}

fn curve(run: &Measurement, line: &Line, time: impl Fn(&Point) -> Option<Micros>) -> Curve {
    let setup = &run.setup;
    let timing = |point: &&Point| {
        Some(Timing {
            rotated: point.gemms.iter().map(|gemm| gemm.rotated_bytes).min(),
            peak_tflops: point.highest_clock().and_then(|clock| tflops_at(run, clock)),
            ..Timing::new(point.rows_per_expert.into(), point.experts.into(), time(point)?)
        })
    };
    let timings: Vec<_> = line.points.iter().filter_map(timing).collect();
    let observed_peak = timings.iter().filter_map(|timing| timing.peak_tflops).reduce(Tflops::max);
    let whole_gpu = setup.device.gpu.as_ref().filter(|gpu| !gpu.is_slice && gpu.memory_tbps.0 > 0.0);
    let swept = line.kernels.iter().flat_map(|kernel| {
        let has_failed = |tile: &Tile| {
            run.failures.iter().any(|failure| (&failure.kernel, &failure.tile) == (&kernel.name, &tile.name))
        };
        kernel.tiles.iter().filter(move |tile| !has_failed(tile)).map(|tile| tile.tokens)
    });
    Curve {
        peak_tbps: whole_gpu.map(|gpu| gpu.memory_tbps).or(run.ceilings.map(|ceilings| ceilings.tbps)),
        peak_tflops: observed_peak.or(setup.peak().or(run.ceilings).map(|peak| peak.tflops)),
        cache: Some(setup.device.cache_bytes),
        smallest_tile: match line.series.tiles {
            TileChoice::Tuned => swept.min(),
            TileChoice::Production => line.kernels[0].production_tokens,
        },
        ..Curve::new(timings, setup.padded_parameters(), setup.precision)
    }
}

fn r_star_by_round(run: &Measurement, line: &Line) -> Vec<f64> {
    timings_by_round(run, line).iter().map(|timings| Shape::fit(timings).r_star).collect()
}

fn timings_by_round(run: &Measurement, line: &Line) -> Vec<Vec<Timing>> {
    let rounds = line.points.iter().flat_map(|point| &point.gemms).map(|gemm| gemm.rounds.len()).max().unwrap_or(0);
    let timings = (0..rounds).map(|round| curve(run, line, |point| point.time_in_round(round)).usable());
    timings.filter(|timings| !timings.is_empty()).collect()
}

/// The timings that `fit` was fitted to, and the same for each round.
pub(super) fn timings_behind(run: &Measurement, fit: &Fit) -> (Vec<Timing>, Vec<Vec<Timing>>) {
    let line = lines(run).into_iter().find(|line| line.name == fit.kernel && Some(line.series) == fit.series);
    let both = |line| (curve(run, &line, |point| Some(point.time_us)).usable(), timings_by_round(run, &line));
    line.map(both).unwrap_or_default()
}
