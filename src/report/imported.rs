//! Fits of other tools' tables in the terminal: one curve in full, or many as a list.

use std::collections::{BTreeMap, BTreeSet};

use super::knee::{curve_details, with_interval};
use super::{list, side_by_side, table, text_table};
use crate::record::fit::{Fit, Reason};
use crate::record::imported::{ImportedCurve, ImportedFit, ImportedLink, ImportedResult, Scope, Source};
use crate::spec::units::rounded;

/// More refused curves than this are counted rather than listed.
const MOST_REFUSED: usize = 20;

pub fn render(result: &ImportedResult) -> String {
    render_up_to(result, MOST_REFUSED)
}

pub fn render_all(result: &ImportedResult) -> String {
    render_up_to(result, usize::MAX)
}

fn render_up_to(result: &ImportedResult, most_refused: usize) -> String {
    let mut sections = vec![rows_read(result)];
    match result.fits.as_slice() {
        [] => {}
        [only] => sections.extend(one_curve(only, &result.tables.curves[only.curve])),
        _ => sections.extend(many_curves(result, most_refused)),
    }
    sections.extend(links(&result.links));
    let notes = result.tables.warnings.iter().map(|warning| format!("Note: {warning}"));
    let imported = "These timings are imported: rstar fitted them, and did not measure them.".to_owned();
    sections.push(notes.chain([imported]).collect::<Vec<_>>().join("\n"));
    sections.join("\n\n")
}

fn rows_read(result: &ImportedResult) -> String {
    let files = result.tables.files.iter().map(|file| format!("{}: {}, {} rows", file.file, file.format, file.rows));
    let mut counts: Vec<_> = result.tables.left_out.0.iter().chain(&result.unfitted.0).collect();
    counts.sort_by_key(|(_, rows)| std::cmp::Reverse(**rows));
    let width = counts.first().map_or(0, |(_, rows)| rows.to_string().len());
    let counts = counts.into_iter().map(|(reason, rows)| format!("  {rows:width$} left out: {reason}"));
    files.chain(counts).collect::<Vec<_>>().join("\n")
}

fn origin(source: &Source) -> String {
    list([source.device.as_deref().unwrap_or("unnamed GPU")].into_iter().chain(source.version.as_deref()))
}

fn shape(curve: &ImportedCurve) -> String {
    let model = &curve.model;
    match model.matrices {
        1 => format!("{} dense", curve.shape()),
        2 => format!("{}, {} of {}, no gate", curve.shape(), model.top_k, model.experts),
        _ => format!("{}, {} of {}", curve.shape(), model.top_k, model.experts),
    }
}

fn one_curve(ImportedFit { fit, low_plateau, .. }: &ImportedFit, curve: &ImportedCurve) -> Vec<String> {
    let scope = match curve.scope {
        Scope::Gemm => "one dense GEMM",
        Scope::Layer => "a whole MoE layer on one GPU, without communication",
        Scope::Fused => "a fused MoE layer, with dispatch and combine",
        Scope::Unknown => "whatever the table timed",
    };
    let (source, experts) = (origin(&curve.source), if curve.is_dense() { "" } else { "experts " });
    let heading = format!("{source}\n{}, {}, {experts}{}", curve.kernel, curve.dtype, shape(curve));
    let mut threshold = vec![format!("Threshold for {scope}:\n{}", summary(fit))];
    threshold.extend(fit.refused.iter().map(|&reason| format!("No r* ({reason}): {}.", explanation(reason))));
    threshold.extend((fit.apparent_only && fit.r_star.is_some()).then(|| format!("This knee is only {APPARENT}")));
    threshold.extend(low_plateau.then(|| LOW_PLATEAU.into()));
    [Some(heading), details(fit), Some(threshold.join("\n"))].into_iter().flatten().collect()
}

const LOW_PLATEAU: &str =
    "A low plateau, under half the peak bandwidth, is overhead or padding; its knee is not where weight reads end.";
pub(super) const APPARENT: &str = "apparent: with one expert count, a fixed cost reads as low bandwidth.";

fn details(fit: &Fit) -> Option<String> {
    Some(text_table(curve_details(fit.details.as_ref()?).into_iter().map(|(name, value)| vec![name.into(), value])))
}

fn summary(fit: &Fit) -> String {
    let reached =
        |share: Option<f64>| share.map(|share| format!(" ({:.0}% reached)", 100.0 * share)).unwrap_or_default();
    let tbps = fit.peak.map(|peak| format!("{}{}", peak.tbps, reached(fit.tbps.map(|own| own / peak.tbps))));
    let tflops = fit.peak.map(|peak| format!("{}{}", peak.tflops, reached(fit.tflops.map(|own| own / peak.tflops))));
    let r_star = fit.r_star.zip(fit.interval).map(|(r_star, interval)| with_interval(r_star, interval));
    side_by_side([
        ("", Some("imported".into()), fit.peak.map(|_| "formula (datasheet)".into())),
        ("r*, rows per expert", r_star.or(Some("refused".into())), fit.r_star_formula.map(rounded)),
        ("  with activation traffic", None, fit.r_star_formula_with_activations.map(rounded)),
        ("Weight bandwidth", fit.tbps.map(|tbps| tbps.to_string()), tbps),
        ("Arithmetic", fit.tflops.map(|tflops| tflops.to_string()), tflops),
        ("Fixed cost", fit.t0_us.filter(|_| !fit.apparent_only).map(|t0| t0.to_string()), None),
        ("Decode crosses r* at EP", fit.ep_min.map(rounded), fit.ep_min_formula.map(rounded)),
    ])
}

fn many_curves(result: &ImportedResult, most_refused: usize) -> Vec<String> {
    let (fitted, refused): (Vec<_>, Vec<_>) = result.fits.iter().partition(|entry| entry.fit.r_star.is_some());
    let lists_refused = refused.len() <= most_refused;
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for entry in fitted.iter().chain(refused.iter().filter(|_| lists_refused)) {
        let curve = &result.tables.curves[entry.curve];
        groups.entry((&curve.source, &curve.kernel, &curve.dtype)).or_default().push(*entry);
    }
    let mut sections: Vec<_> = groups.into_values().map(|entries| kernel_section(result, &entries)).collect();

    let hint = if lists_refused { "" } else { "; --all lists the others" };
    let mut lines = vec![format!("{} of {} curves give an r*{hint}.", fitted.len(), result.fits.len())];
    let mut reasons: BTreeMap<_, (usize, &str)> = BTreeMap::new();
    for &reason in refused.iter().flat_map(|entry| &entry.fit.refused) {
        reasons.entry(reason.to_string()).or_insert((0, explanation(reason))).0 += 1;
    }
    lines.extend(reasons.into_iter().map(|(reason, (curves, text))| format!("  {curves} × {reason}: {text}.")));
    lines.extend(fitted.iter().any(|entry| entry.fit.apparent_only).then(|| format!("Some knees are only {APPARENT}")));
    lines.extend(fitted.iter().any(|entry| entry.low_plateau).then(|| LOW_PLATEAU.into()));
    lines.push("A slower kernel has a lower r*, so read it with its rates.".into());
    lines.push("--precision, --kernel, --shape and --model choose curves; a single one is shown in full.".into());
    sections.push(lines.join("\n"));
    sections
}

/// `entries` share their source, kernel and precision, and are never empty.
fn kernel_section(result: &ImportedResult, entries: &[&ImportedFit]) -> String {
    let curves = &result.tables.curves;
    let ImportedCurve { source, kernel, dtype, .. } = &curves[entries[0].curve];
    let formula = entries[0].fit.r_star_formula.map(|r_star| format!("; formula r* {}", rounded(r_star)));
    let file = if result.tables.files.len() > 1 { format!(" ({})", source.file) } else { String::new() };
    let header = ["shape, top k of N", "r*", "interval", "TB/s", "TFLOP/s", "fixed µs", ""].map(String::from);
    let lines =
        [header.to_vec()].into_iter().chain(entries.iter().map(|entry| curve_line(entry, &curves[entry.curve])));
    format!("{}, {kernel}, {dtype}{}{file}\n{}", origin(source), formula.unwrap_or_default(), text_table(lines))
}

fn curve_line(ImportedFit { fit, low_plateau, .. }: &ImportedFit, curve: &ImportedCurve) -> Vec<String> {
    let figures = [
        fit.r_star.map(rounded),
        fit.interval.map(|(low, high)| format!("{} to {}", rounded(low), rounded(high))),
        fit.tbps.map(|tbps| rounded(tbps.0)),
        fit.tflops.map(|tflops| rounded(tflops.0)),
        fit.t0_us.filter(|_| !fit.apparent_only).map(|t0| format!("{:.1}", t0.0)),
    ];
    let doubts = [fit.apparent_only.then_some("apparent"), low_plateau.then_some("low plateau")];
    let remark = if fit.r_star.is_some() { list(doubts.into_iter().flatten()) } else { list(&fit.refused) };
    [shape(curve)].into_iter().chain(figures.map(|figure| figure.unwrap_or("-".into()))).chain([remark]).collect()
}

/// A table's reader cannot change rstar's config, so these differ from the advice for a run.
pub(super) fn explanation(reason: Reason) -> &'static str {
    match reason {
        Reason::WeightsFitL2 => "no point's weights reach twice the L2 cache; pass --rotated if copies were rotated",
        Reason::TooFewPoints => "fewer than 6 row counts are left; time more",
        Reason::NoPlateau => "fewer than 3 row counts lie well below the knee; time smaller batches",
        Reason::KneeNotReached => "the rows stop before arithmetic dominates; time up to 8 × the formula's r*",
        Reason::GapAtKnee => "the rows step by more than 4 × across the knee; time more batches around it",
        Reason::FasterThanPeak => "a point beats the GPU's peak; look for idle experts, or a wrong GPU, shape or unit",
        Reason::FitAbovePeak => "a fitted rate beats the GPU's peak; time more rows and expert counts",
        Reason::PoorFit => "the points do not follow one knee, as when a kernel changes on the way; try `rstar run`",
        Reason::IntervalTooWide => "r* is uncertain by more than ×/÷ 1.5; time more rows and expert counts",
        other => other.advice(),
    }
}

fn links(links: &[ImportedLink]) -> Vec<String> {
    let groups: BTreeSet<_> = links.iter().map(|entry| (&entry.source, &entry.link.kernel)).collect();
    let section = |group: (&Source, &String)| {
        let own = links.iter().filter(|entry| (&entry.source, &entry.link.kernel) == group);
        let header = ["operation", "GPUs", "α µs", "β GB/s", "best GB/s", "median residual", "largest"];
        let lines = [header.map(String::from).to_vec()].into_iter().chain(own.map(link_line));
        format!("{}, {}: time = α + bytes that leave a GPU / β\n{}", origin(group.0), group.1, table(lines, 1))
    };
    groups.into_iter().map(section).collect()
}

fn link_line(ImportedLink { link, payload, .. }: &ImportedLink) -> Vec<String> {
    vec![
        list([link.op.clone()].into_iter().chain(payload.descriptions())),
        link.gpus.to_string(),
        format!("{:.1}", link.fit.alpha_us.0),
        rounded(link.fit.beta_gbps.0),
        rounded(link.fit.best_gbps.0),
        format!("{:.0}%", 100.0 * link.fit.residual_median),
        format!("{:.0}%", 100.0 * link.fit.residual_max),
    ]
}
