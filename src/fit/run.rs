//! Fits each series of a live run, against the peaks of the device as it really ran.

use statrs::statistics::{Data, OrderStatistics};

use super::communication::{groups, links};
use super::curve::{Curve, Timing};
use super::entry::{Subject, entry};
use super::interval::repeatability;
use super::knee::{Knee, Refusal};
use super::solver::Shape;
use crate::record::SCHEMA;
use crate::record::fit::{Fit, Reason};
use crate::record::point::{Point, Series, TileChoice};
use crate::record::result::{Measurement, Origin, RunResult};
use crate::spec::threshold::Rates;
use crate::spec::units::{Mhz, Micros, Tflops};

pub fn fit_run(measurement: Measurement) -> RunResult {
    let setup = &measurement.setup;
    let fits: Vec<_> = setup.series().into_iter().map(|series| fit_series(&measurement, series)).collect();
    let (communication, achieved) = (measurement.communication.as_ref(), fits.first().and_then(|fit| fit.tflops));
    RunResult {
        schema: SCHEMA,
        origin: if setup.device.is_emulated() { Origin::Emulated } else { Origin::Measured },
        fits,
        links: communication.map(links).unwrap_or_default(),
        domain: communication.map(|found| found.roster.reach().max(1)),
        groups: communication.map(|found| groups(found, setup, achieved)).unwrap_or_default(),
        measurement,
    }
}

fn fit_series(run: &Measurement, series: Series) -> Fit {
    let setup = &run.setup;
    let (precision, gpu) = (setup.kernel.precision, setup.device.gpu.as_ref());
    let points: Vec<_> = run.points.iter().filter(|point| point.series == series).collect();
    let curve = curve(run, series, &points, |point| Some(point.time_us));
    let subject = Subject {
        kernel: &setup.kernel.name,
        scope: "gemm",
        model: &setup.model,
        peak: run.ceilings.or(setup.datasheet.as_ref().and_then(|sheet| sheet.peak(precision))),
        decode_tokens: setup.config.decode_tokens,
    };
    let fit = entry(&subject, &curve, fit_unless_disturbed(run, &curve));
    let peak_device_clocks =
        gpu.and_then(|gpu| Some(Rates { tbps: gpu.memory_tbps, tflops: tflops_at(run, gpu.max_clock_mhz)? }));
    Fit {
        series: Some(series),
        repeatability: fit.r_star.and_then(|_| repeatability(&r_star_by_round(run, series, &points))),
        r_star_formula_device_clocks: peak_device_clocks.map(|peak| peak.threshold(precision)),
        peak_device_clocks,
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
    setup.datasheet.as_ref()?.tflops_at(setup.kernel.precision, setup.device.processors, clock)
}

fn curve(run: &Measurement, series: Series, points: &[&Point], time: impl Fn(&Point) -> Option<Micros>) -> Curve {
    let setup = &run.setup;
    let timing = |point: &&Point| {
        Some(Timing {
            rotated: point.gemms.iter().map(|gemm| gemm.rotated_bytes).min(),
            peak_tflops: point.highest_clock().and_then(|clock| tflops_at(run, clock)),
            ..Timing::new(point.rows_per_expert.into(), point.experts.into(), time(point)?)
        })
    };
    let timings: Vec<_> = points.iter().filter_map(timing).collect();
    let observed_peak = timings.iter().filter_map(|timing| timing.peak_tflops).reduce(Tflops::max);
    let datasheet_peak = setup.datasheet.as_ref().and_then(|sheet| sheet.peak(setup.kernel.precision));
    let whole_gpu = setup.device.gpu.as_ref().filter(|gpu| !gpu.is_slice && gpu.memory_tbps.0 > 0.0);
    let has_worked = |name: &str| run.failures.iter().all(|failure| failure.tile != name);
    let swept = setup.kernel.tiles.iter().filter(|tile| has_worked(&tile.name)).map(|tile| tile.tokens);
    Curve {
        peak_tbps: whole_gpu.map(|gpu| gpu.memory_tbps).or(run.ceilings.map(|ceilings| ceilings.tbps)),
        peak_tflops: observed_peak.or(datasheet_peak.or(run.ceilings).map(|peak| peak.tflops)),
        cache: Some(setup.device.cache_bytes),
        smallest_tile: match series.tiles {
            TileChoice::Tuned => swept.min(),
            TileChoice::Production => setup.kernel.production_tokens,
        },
        ..Curve::new(timings, setup.padded_parameters(), setup.kernel.precision)
    }
}

fn r_star_by_round(run: &Measurement, series: Series, points: &[&Point]) -> Vec<f64> {
    let rounds = 0..run.setup.config.rounds as usize;
    let timings = rounds.map(|round| curve(run, series, points, |point| point.time_in_round(round)).usable());
    timings.filter(|timings| !timings.is_empty()).map(|timings| Shape::fit(&timings).r_star).collect()
}
