//! A run's result in the terminal: the headline fit last, where the eye lands.

use std::collections::BTreeSet;

use super::knee::{curve_details, percent, with_interval};
use super::{communication, comparison, heading, list, side_by_side, table, text_table};
use crate::record::fit::Fit;
use crate::record::point::{Point, Round};
use crate::record::result::{Measurement, Origin, RunResult};
use crate::spec::units::rounded;

pub fn render(result: &RunResult) -> String {
    let run = &result.measurement;
    let mut sections = vec![heading(&run.setup)];
    if let Some((headline, others)) = result.fits.split_first() {
        let points: Vec<_> = run
            .points
            .iter()
            .filter(|point| point.kernel == headline.kernel && Some(point.series) == headline.series)
            .collect();
        sections.extend((!points.is_empty()).then(|| times(&points)));
        sections.extend(circumstances(run, headline, &points));
        sections.extend((!others.is_empty()).then(|| other_fits(run, others)));
        sections.extend(result.native_speed.iter().map(comparison::native_speed));
        sections.extend((!result.slowdowns.is_empty()).then(|| comparison::slowdowns(&result.slowdowns)));
        sections.extend(communication::sections(result));
        sections.extend(comparison::against_ceilings(result, headline));
        sections.push(summary(result, headline));
    }
    let notes = run.warnings.iter().map(|warning| format!("Note: {warning}"));
    let tenants = run.tenants.iter().map(|tenant| format!("Note: {tenant}"));
    let failures = run.what_failed().map(|cause| format!("FAILED: {cause}"));
    let emulated = "These figures are emulated: they show that the harness works, and nothing about a real GPU.";
    let emulated = (result.origin == Origin::Emulated).then(|| emulated.to_owned());
    sections.push(notes.chain(tenants).chain(failures).chain(emulated).collect::<Vec<_>>().join("\n"));
    sections.join("\n\n").trim_end().to_owned()
}

fn times(points: &[&Point]) -> String {
    let counts: BTreeSet<_> = points.iter().map(|point| (point.experts, point.ep)).collect();
    let all_rows: BTreeSet<_> = points.iter().map(|point| point.rows_per_expert).collect();
    let header = counts.iter().map(|(experts, ep)| format!("EP{ep} (E={experts})"));
    let line = |&rows: &u32| {
        let at = |experts| points.iter().find(|point| (point.experts, point.rows_per_expert) == (experts, rows));
        let times = counts
            .iter()
            .map(|&(experts, _)| at(experts).map_or("-".into(), |point| format!("{:.1}", point.time_us.0)));
        [rows.to_string()].into_iter().chain(times).collect()
    };
    let lines = [["rows".into()].into_iter().chain(header).collect()].into_iter().chain(all_rows.iter().map(line));
    format!("Both GEMMs by {}, in µs, with E experts on the device:\n{}", points[0].kernel, table(lines, 0))
}

fn circumstances(run: &Measurement, fit: &Fit, points: &[&Point]) -> Option<String> {
    let mut rows = fit.details.as_ref().map(curve_details).unwrap_or_default();
    rows.extend(
        fit.repeatability.map(|(low, high)| ("Over rounds", format!("r* repeats within {low:.1} to {high:.1} (95%)"))),
    );
    rows.extend(share_of_ceilings(run).map(|shares| ("Of the ceilings", shares)));
    rows.extend(
        conditions(&points.iter().flat_map(|point| point.rounds()).collect::<Vec<_>>())
            .map(|seen| ("Conditions", seen)),
    );
    (!rows.is_empty()).then(|| text_table(rows.into_iter().map(|(name, value)| vec![name.into(), value])))
}

/// How near the kernel comes to the measured ceilings at each end of the sweep, with the most experts.
fn share_of_ceilings(run: &Measurement) -> Option<String> {
    let (ceilings, rates, (first, last)) = (run.ceilings?, run.end_rates()?, run.end_points()?);
    let (read, fma) = (percent(rates.tbps / ceilings.tbps), percent(rates.tflops / ceilings.tflops));
    Some(format!("read {read} at r = {}, FMA {fma} at r = {}", first.rows_per_expert, last.rows_per_expert))
}

pub(super) fn conditions(rounds: &[&Round]) -> Option<String> {
    let span = |unit: &str, value: fn(&Round) -> Option<f64>| {
        let values = || rounds.iter().filter_map(|round| value(round));
        let (low, high) = (rounded(values().reduce(f64::min)?), rounded(values().reduce(f64::max)?));
        Some(if low == high { format!("{low} {unit}") } else { format!("{low} to {high} {unit}") })
    };
    let throttled: usize = rounds.iter().map(|round| round.throttled_samples).sum();
    let samples: usize = rounds.iter().map(|round| round.samples).sum();
    let reasons: BTreeSet<_> = rounds.iter().flat_map(|round| &round.sensors.throttle_reasons).collect();
    let parts = [
        span("MHz", |round| round.clock_mhz.map(|clock| clock.0)),
        span("W", |round| round.sensors.power_w),
        span("°C", |round| round.sensors.temperature_c.map(f64::from)),
        (throttled > 0).then(|| format!("{throttled} of {samples} samples throttled ({})", list(reasons))),
    ];
    Some(list(parts.into_iter().flatten())).filter(|text| !text.is_empty())
}

fn name_of(run: &Measurement, fit: &Fit) -> String {
    let kernel = run.setup.kernels.iter().find(|kernel| kernel.name == fit.kernel);
    let arithmetic = kernel.and_then(|kernel| kernel.other_arithmetic.as_ref()).map(|other| format!(" with {other}"));
    format!("{}{}, {}", fit.kernel, arithmetic.unwrap_or_default(), list(fit.series))
}

fn other_fits(run: &Measurement, fits: &[Fit]) -> String {
    let row = |fit: &Fit| match fit.tbps.zip(fit.tflops).zip(fit.t0_us) {
        Some(((tbps, tflops), t0)) => {
            vec![name_of(run, fit), format!("r* {}", threshold(fit)), format!("{tbps}, {tflops}, {t0} fixed")]
        }
        None => vec![name_of(run, fit), format!("r* {}", threshold(fit)), list(&fit.refused)],
    };
    format!("Other fits:\n{}", text_table(fits.iter().map(row)))
}

fn summary(result: &RunResult, fit: &Fit) -> String {
    let setup = &result.measurement.setup;
    let origin = if result.origin == Origin::Emulated { "emulated" } else { "measured" };
    let source = if result.measurement.ceilings.is_some() { "formula (ceilings)" } else { "formula (datasheet)" };
    let beside = |peak: String, share: Option<f64>| {
        share.map_or(peak.clone(), |share| format!("{peak} ({:.0}% reached)", 100.0 * share))
    };
    let tbps = fit.peak.map(|peak| beside(peak.tbps.to_string(), fit.tbps.map(|tbps| tbps / peak.tbps)));
    let tflops = fit.peak.map(|peak| beside(peak.tflops.to_string(), fit.tflops.map(|tflops| tflops / peak.tflops)));
    let ep = |ep: f64| format!("EP{} (from {ep:.1})", (ep.ceil() as u32).next_power_of_two());
    let decode = format!("Decode crosses r* at ({} tokens)", setup.config.decode_tokens);
    let rows = [
        ("", Some(origin.to_owned()), Some(source.to_owned())),
        ("r*, rows per expert", Some(threshold(fit)), fit.r_star_formula.map(rounded)),
        ("  with activation traffic", None, fit.r_star_formula_with_activations.map(rounded)),
        ("  by the device's clocks", None, fit.r_star_formula_device_clocks.map(rounded)),
        ("Weight bandwidth", fit.tbps.map(|tbps| tbps.to_string()), tbps),
        ("Arithmetic", fit.tflops.map(|tflops| tflops.to_string()), tflops),
        ("Fixed cost", fit.t0_us.filter(|_| !fit.apparent_only).map(|t0| t0.to_string()), None),
        (&decode, fit.ep_min.map(ep), fit.ep_min_formula.map(ep)),
    ];
    let (name, table) = (name_of(&result.measurement, fit), side_by_side(rows));
    let mut lines = vec![format!("Threshold for the GEMMs alone ({name}):\n{table}")];
    lines.extend(fit.refused.iter().map(|reason| format!("No r* ({reason}): {}.", reason.advice())));
    if fit.apparent_only && fit.r_star.is_some() {
        lines.push("This knee is only apparent: with one expert count, a fixed cost reads as low bandwidth.".into());
    }
    if fit.peak.is_none() && setup.device.gpu.is_some() {
        lines.push("This GPU is not in the catalogue, so it has no formula; --catalogue adds one.".into());
    }
    lines.join("\n")
}

fn threshold(fit: &Fit) -> String {
    match (fit.r_star.zip(fit.interval), fit.r_star_upper_bound) {
        (Some((r_star, interval)), _) => with_interval(r_star, interval),
        (None, Some(bound)) => format!("at most {}", rounded(bound)),
        (None, None) => "refused".into(),
    }
}
