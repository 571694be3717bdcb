//! Words and figures that several parts of a page share.

use std::fmt::Display;

use crate::fit::finding::{Finding, ep_for};
use crate::record::imported::Scope;
use crate::report::list;
use crate::spec::precision::Precision;
use crate::spec::units::rounded;

pub const FOOTER: &str = concat!(
    "Drawn by rstar ",
    env!("CARGO_PKG_VERSION"),
    ". r* is the number of rows per expert at which arithmetic takes as long as reading the expert's weights. Its \
     interval is a conservative range, not a calibrated 95% interval."
);

pub fn capital(word: impl Display) -> String {
    let word = word.to_string();
    let mut characters = word.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect()
}

/// Nothing where the value is not known.
pub fn cell(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn share(share: f64) -> String {
    if (1e-4..0.01).contains(&share) { format!("{:.2}%", 100.0 * share) } else { format!("{:.0}%", 100.0 * share) }
}

pub fn range((low, high): (f64, f64)) -> String {
    format!("{} to {}", rounded(low), rounded(high))
}

pub fn short_device(device: &str) -> &str {
    device.trim_start_matches("NVIDIA ").trim_end_matches(" SXM6 AC").trim_end_matches(" 80GB HBM3")
}

pub fn subtitle(finding: &Finding) -> String {
    format!(
        "{}: {}, {}, {}",
        capital(finding.origin),
        short_device(finding.device),
        finding.fit.precision,
        finding.fit.kernel
    )
}

/// Tells FP8 with block scales from FP8 with one scale for each tensor.
pub fn precision(finding: &Finding) -> String {
    let precision = finding.fit.precision;
    if finding.dtype == "fp8_block" { format!("{precision} block") } else { precision.to_string() }
}

pub fn kernel(finding: &Finding) -> String {
    format!("{}{}", finding.fit.kernel, cell(finding.variant.as_ref().map(|variant| format!(" ({variant})"))))
}

pub fn scope(finding: &Finding) -> &'static str {
    match finding.scope {
        Scope::Gemm if finding.is_dense() => "one dense GEMM",
        Scope::Gemm => "the two GEMMs alone",
        Scope::Layer => "a MoE layer on one GPU, without communication",
        Scope::Fused => "a fused MoE layer, with dispatch and combine",
        Scope::Unknown => "not stated by the table",
    }
}

pub fn shape(finding: &Finding) -> String {
    let model = finding.model;
    let size = format!("{}×{}", model.hidden, model.intermediate);
    if finding.is_dense() { size } else { format!("{size}, top {} of {}", model.top_k, model.experts) }
}

/// Names an expert count by its EP size, where it stands for one.
pub fn group(finding: &Finding, experts: f64) -> String {
    if finding.is_dense() {
        "timed".into()
    } else if finding.fit.precision == Precision::F32 || experts.fract() != 0.0 {
        format!("{experts} experts")
    } else {
        format!("EP{}", ep_for(finding.model, experts))
    }
}

/// The cells under [`FIT_COLUMNS`].
pub fn fit_cells(finding: &Finding) -> [String; 7] {
    let fit = finding.fit;
    let bound = fit.r_star_upper_bound.map(|bound| format!("at most {}", rounded(bound)));
    let refusal = (!fit.refused.is_empty()).then(|| format!("refused: {}", list(&fit.refused)));
    let is_apparent = fit.apparent_only && fit.r_star.is_some();
    let is_above_peak = fit.peak.is_some_and(|peak| fit.tbps > Some(peak.tbps) || fit.tflops > Some(peak.tflops));
    let doubts = [
        (is_apparent, "apparent knee"),
        (finding.low_plateau, "low plateau"),
        (finding.is_partial, "unfinished run"),
        (is_above_peak, "fitted above the peak"),
    ];
    let doubts = doubts.into_iter().filter(|(holds, _)| *holds).map(|(_, doubt)| doubt.to_owned());
    [
        cell(fit.r_star.map(rounded)),
        cell(fit.interval.map(range)),
        cell(fit.r_star_formula.map(rounded)),
        cell(fit.tbps.map(|tbps| rounded(tbps.0))),
        cell(fit.tflops.map(|tflops| rounded(tflops.0))),
        cell(fit.t0_us.filter(|_| !fit.apparent_only).map(|t0| format!("{:.1}", t0.0))),
        list(refusal.into_iter().chain(bound).chain(doubts)),
    ]
}

pub const FIT_COLUMNS: [&str; 7] = ["r*", "Interval", "Formula", "TB/s", "TFLOP/s", "Fixed µs", "Remark"];
