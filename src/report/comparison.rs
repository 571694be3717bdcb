//! Kernels side by side, uneven routing, and why r* differs from the formula, in the terminal.

use super::knee::percent;
use super::{header, list, or_dash, table, text_table};
use crate::fit::run::LOW_PLATEAU;
use crate::record::comparison::{NativeSpeed, Slowdown};
use crate::record::fit::Fit;
use crate::record::result::RunResult;

pub fn native_speed(speed: &NativeSpeed) -> String {
    let rows = ["rows".into()].into_iter().chain(speed.by_rows.iter().map(|(rows, _)| rows.to_string()));
    let ratios = ["speed".into()].into_iter().chain(speed.by_rows.iter().map(|(_, ratio)| format!("{ratio:.2}")));
    let title = format!("Native over the fastest other kernel ({:.3} × on the geometric mean):", speed.geometric_mean);
    format!("{title}\n{}", table([rows.collect(), ratios.collect()], 1))
}

pub fn slowdowns(slowdowns: &[Slowdown]) -> String {
    let row = |same: &[Slowdown]| {
        let Slowdown { kernel, routing, experts, lb, .. } = &same[0];
        let found = list(same.iter().map(|point| format!("{:.2} at r = {}", point.slowdown, point.rows_per_expert)));
        vec![kernel.clone(), routing.to_string(), format!("E={experts}"), format!("{lb:.2}"), found]
    };
    let rows =
        slowdowns.chunk_by(|a, b| (&a.kernel, a.routing, a.experts) == (&b.kernel, b.routing, b.experts)).map(row);
    format!(
        "Uneven routing:\n{}",
        text_table([header(&["", "", "", "model's lb", "slowdown"])].into_iter().chain(rows))
    )
}

/// The ceilings, with the hardware's and the kernel's shares of the gap to the formula.
pub fn against_ceilings(result: &RunResult, fit: &Fit) -> Option<String> {
    let (read, matrix) = (result.probe_ceilings.read_tbps, result.probe_ceilings.matrix_tflops);
    if read.is_none() && matrix.is_none() {
        return None;
    }
    let hardware = [
        read.zip(fit.peak).map(|(read, peak)| read / peak.tbps),
        matrix.zip(fit.peak).map(|(matrix, peak)| matrix / peak.tflops),
    ];
    let kernel = [
        fit.tbps.zip(read).map(|(tbps, read)| tbps / read),
        fit.tflops.zip(matrix).map(|(tflops, matrix)| tflops / matrix),
    ];
    let factor = |factor: Option<f64>| or_dash(factor.map(|factor| format!("× {factor:.2}")));
    let shares = |name: &str, shares: [Option<f64>; 2], on_r_star| {
        vec![name.into(), or_dash(shares[0].map(percent)), or_dash(shares[1].map(percent)), factor(on_r_star)]
    };
    let rows = [
        header(&["", "bandwidth", "arithmetic", "on r*"]),
        vec!["Ceilings, by probe".into(), or_dash(read), or_dash(matrix), String::new()],
        shares("Hardware: ceiling over datasheet", hardware, fit.gap.map(|gap| gap.hardware)),
        vec!["Activation traffic".into(), String::new(), String::new(), factor(fit.gap.map(|gap| gap.activations))],
        shares("Kernel: achieved over ceiling", kernel, fit.gap.map(|gap| gap.kernel)),
    ];
    let low = kernel[0].filter(|&share| share < LOW_PLATEAU).map(percent);
    let warning =
        low.map(|share| format!("\nWarning: the plateau is only {share} of the read ceiling, so it is padding."));
    Some(format!("Why r* differs from the formula:\n{}{}", table(rows, 1), warning.unwrap_or_default()))
}
