//! Fits each series of a live run, against the peaks of the device as it really ran.

use std::cmp::Ordering;

use super::ceilings::{gap, probe_ceilings};
use super::communication::{groups, links};
use super::curve::{Curve, Timing};
use super::entry::{Subject, entry};
use super::interval::repeatability;
use super::layers::{LayerLine, layer_lines};
use super::misfit::explain;
use super::native_speed::native_speed;
use super::series::{BEST, SeriesPoints, curve, lines, peak, timings_by_round};
use super::slowdown::slowdowns;
use super::solver::KneeModel;
use super::warnings::{busy_host_share, warnings};
use crate::record::SCHEMA;
use crate::record::derived::ProbeCeilings;
use crate::record::fit::{Fit, Knee, Reason, Refusal, TimingScope};
use crate::record::point::Series;
use crate::record::result::{Measurement, Origin, RunResult};
use crate::spec::hardware::{GpuDetails, Role};
use crate::spec::threshold::Rates;

pub fn fit_run(mut measurement: Measurement) -> RunResult {
    let probe_ceilings = probe_ceilings(&measurement);
    let setup = &measurement.setup;
    let lines = lines(&measurement);
    let mut fits: Vec<_> = lines.iter().map(|line| fit_line(&measurement, line, probe_ceilings)).collect();
    let layers = layer_lines(&measurement);
    fits.extend(layers.iter().map(|line| fit_layers(&measurement, line)));
    // An adapter is what the user deploys, so it leads. A built-in layer does only where no GEMM can.
    let first_layer = |is_adapter: bool| {
        let can_lead =
            |(line, fit): (&LayerLine, &Fit)| line.kernel.adapter.is_some() == is_adapter && fit.knee().is_some();
        layers.iter().zip(&fits[lines.len()..]).position(can_lead).map(|index| lines.len() + index)
    };
    if let Some(headline) = first_layer(true).or_else(|| headline(&lines, &fits)).or_else(|| first_layer(false)) {
        fits[..=headline].rotate_right(1);
    }
    // A result that is fitted again has them already.
    let mut new_warnings = warnings(&measurement, &fits, probe_ceilings);
    new_warnings.retain(|warning| !measurement.warnings.contains(warning));
    measurement.warnings.extend(new_warnings);
    let (communication, achieved) =
        (measurement.communication.as_ref(), fits.first().and_then(Fit::knee).map(|knee| knee.achieved.tflops));
    let trusted = communication.filter(|_| measurement.link_disturbance().is_none());
    RunResult {
        schema: SCHEMA,
        origin: Origin::of(&setup.device),
        fits,
        links: trusted.map(links).unwrap_or_default(),
        domain: communication.map(|found| found.topology.reach().max(1)),
        groups: trusted.map(|found| groups(found, setup, achieved)).unwrap_or_default(),
        probe_ceilings,
        native_speed: native_speed(&measurement),
        slowdowns: slowdowns(&measurement),
        measurement,
    }
}

/// The reference kernel's tuned fit in the first regime. Where that has no r*, the fastest kernel's that has one.
fn headline(lines: &[SeriesPoints], fits: &[Fit]) -> Option<usize> {
    let rank = |&index: &usize| {
        let line = &lines[index];
        let ln_times: f64 = line.points.iter().map(|point| point.time_us.0.ln()).sum();
        (
            line.kernels[0].role() != Role::Reference,
            line.kernels[0].other_arithmetic.is_some(),
            ln_times / line.points.len() as f64,
        )
    };
    let can_lead = |&index: &usize| {
        lines[index].series == lines[0].series && lines[index].name != BEST && fits[index].knee().is_some()
    };
    (0..lines.len()).filter(can_lead).min_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal))
}

fn fit_line(run: &Measurement, line: &SeriesPoints, ceilings: ProbeCeilings) -> Fit {
    let curve = curve(run, line, |point| Some(point.time_us));
    let rounds = timings_by_round(run, line);
    let outcome = fit_unless_disturbed(run, &curve, &rounds, run.timers_disagree());
    let fit = measured_entry(run, (line.name, line.series, TimingScope::Gemm), &curve, outcome, &rounds);
    // The probes ran in the first regime, and say nothing about another.
    let was_probed = line.series.regime == run.setup.regimes()[0];
    Fit { gap: gap(&run.setup, &curve, &fit, ceilings).filter(|_| was_probed), ..fit }
}

fn fit_layers(run: &Measurement, line: &LayerLine) -> Fit {
    let curve = line.curve(run, |point| Some(point.time_us));
    let rounds = line.timings_by_round(run);
    let outcome = fit_unless_disturbed(run, &curve, &rounds, run.layer_timers_disagree(&line.points));
    measured_entry(run, (&line.kernel.name, line.series, line.scope), &curve, outcome, &rounds)
}

/// With the figures that take rounds and the device's clocks.
fn measured_entry(
    run: &Measurement,
    (kernel, series, scope): (&str, Series, TimingScope),
    curve: &Curve,
    outcome: Result<Knee, Refusal>,
    rounds: &[Vec<Timing>],
) -> Fit {
    let (setup, precision) = (&run.setup, curve.precision);
    let (model, decode_tokens) = (&setup.model, setup.config.decode_tokens);
    let fit = entry(&Subject { kernel, scope, model, peak: peak(run, precision), decode_tokens }, curve, outcome);
    let by_clocks = |gpu: &GpuDetails| {
        Some(Rates { tbps: gpu.memory_tbps, tflops: setup.tflops_at(precision, gpu.max_clock_mhz)? })
    };
    let peak_device_clocks = setup.device.gpu.as_ref().filter(|gpu| gpu.memory_tbps.0 > 0.0).and_then(by_clocks);
    let by_round = || Vec::from_iter(rounds.iter().map(|round| KneeModel::fit(round).r_star));
    Fit {
        series: Some(series),
        repeatability: fit.knee().and_then(|_| repeatability(&by_round())),
        r_star_formula_device_clocks: peak_device_clocks.map(|peak| peak.threshold(precision)),
        peak_device_clocks,
        ..fit
    }
}

fn fit_unless_disturbed(
    run: &Measurement,
    curve: &Curve,
    rounds: &[Vec<Timing>],
    timers_disagree: bool,
) -> Result<Knee, Refusal> {
    let outcome = curve.fit().map_err(|refusal| explain(curve, rounds, refusal));
    // Medians often hide a busy host, so it refuses no fit by itself. It is named where it may be why one was refused.
    let may_be_load = |reason: &Reason| !matches!(reason, Reason::WeightsFitL2 | Reason::TooFewPoints);
    let blames_host =
        outcome.as_ref().is_err_and(|refusal| refusal.finding.is_none() && refusal.reasons.iter().any(may_be_load));
    let disturbances = [
        (Reason::GpuShared, !run.tenants.is_empty()),
        (Reason::TimerMismatch, timers_disagree),
        (Reason::HostBusy, blames_host && busy_host_share(run).is_some()),
    ];
    let mut reasons: Vec<_> = disturbances.into_iter().filter_map(|(reason, holds)| holds.then_some(reason)).collect();
    if reasons.is_empty() {
        return outcome;
    }
    reasons.extend(outcome.err().into_iter().flat_map(|refusal| refusal.reasons));
    Err(Refusal { reasons, upper_bound: None, lower_bound: None, furthest: Vec::new(), finding: None })
}
