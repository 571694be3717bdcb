//! The first screen: r* against the formula, why they differ, and which EP to take.

use super::planning::Planning;
use super::wording::{self, FOOTER, capital, cell, range, share};
use crate::fit::finding::Finding;
use crate::plan::advice::phase_name;
use crate::plan::outcome::Advice;
use crate::record::comparison::Gap;
use crate::record::fit::Reason;
use crate::record::result::Origin;
use crate::record::stored::Stored;
use crate::report::document::{Block, Document, Tile};
use crate::report::imported::{APPARENT, explanation};
use crate::report::{PARTIAL, list};
use crate::spec::precision::Precision;
use crate::spec::units::rounded;

pub fn first_screen(stored: &Stored, headline: Option<&Finding>, planning: Option<&Planning>) -> Document {
    let mut page = Document {
        title: title(stored, headline),
        stamp: Some((capital(stored.origin()), format!("{} {}", origin(stored), cell(stored.credit())))),
        facts: headline.map(facts).unwrap_or_default(),
        footer: FOOTER.into(),
        ..Document::default()
    };
    let advice = || planning.iter().flat_map(|planning| planning.plan.advice.iter().rev());
    page.tiles.extend(headline.map(thresholds).unwrap_or_default());
    page.tiles.extend(advice().map(pick));

    let mut blocks: Vec<_> = troubles(stored).into_iter().map(Block::Warning).collect();
    if let Some(headline) = headline {
        blocks.extend(doubts(headline).into_iter().map(Block::Warning));
        blocks.push(Block::Lead("Why they differ.".into(), why(headline)));
        blocks
            .push(Block::Lead("Which EP.".into(), planning.map_or_else(|| no_plan(headline).into(), Planning::basis)));
    }
    blocks.extend(advice().map(|advice| Block::Text(advice.reason.clone())));
    page.add("", blocks);
    page
}

fn title(stored: &Stored, headline: Option<&Finding>) -> String {
    let emulated = if stored.origin() == Origin::Emulated { "an emulated " } else { "" };
    let Some(Finding { fit, device, .. }) = headline else {
        return match stored.link_findings().first() {
            Some(found) => format!("All-to-all on {emulated}{}", found.device),
            None => "No r*: nothing could be fitted".into(),
        };
    };
    match (fit.r_star, fit.apparent_only) {
        (Some(r_star), false) => format!("r* = {} rows per expert on {emulated}{device}", rounded(r_star)),
        (Some(r_star), true) => format!("An apparent knee at {} rows on {emulated}{device}", rounded(r_star)),
        (None, _) => format!("No r* for {emulated}{device}"),
    }
}

fn origin(stored: &Stored) -> String {
    let day = cell(stored.as_run().and_then(|result| result.measurement.started.get(..10)));
    match stored.origin() {
        Origin::Measured => format!("rstar took these timings on {day}."),
        Origin::Imported => "rstar fitted these timings, and did not measure them.".into(),
        Origin::Emulated => "These figures show that the harness works, and nothing about a real GPU.".into(),
    }
}

fn facts(finding: &Finding) -> Vec<(&'static str, String)> {
    let regime = finding.fit.series.map_or("not stated by the table".into(), |series| series.regime.to_string());
    vec![
        (if finding.fit.precision == Precision::F32 { "CPU" } else { "GPU" }, finding.device.into()),
        ("Precision", wording::precision(finding)),
        ("Kernel", wording::kernel(finding).replace(&format!("({regime}, "), "(")),
        (if finding.is_dense() { "Matrix" } else { "Experts" }, wording::shape(finding)),
        ("Scope", wording::scope(finding).into()),
        ("Power regime", regime),
    ]
}

fn thresholds(finding: &Finding) -> Vec<Tile> {
    let fit = finding.fit;
    let (value, note) = match (fit.r_star.zip(fit.interval), fit.r_star_upper_bound) {
        (Some((r_star, interval)), _) => (rounded(r_star), format!("interval {}", range(interval))),
        (None, Some(bound)) => (format!("≤ {}", rounded(bound)), "only an upper bound".into()),
        (None, None) => ("refused".into(), "the data cannot support one".into()),
    };
    let source = if finding.datasheet.is_some() { "from the datasheet" } else { "from measured ceilings" };
    let formula =
        fit.r_star_formula.map(|r_star| Tile { name: "Formula".into(), value: rounded(r_star), note: source.into() });
    [Tile { name: format!("r*, {}", finding.origin), value, note }].into_iter().chain(formula).collect()
}

fn pick(advice: &Advice) -> Tile {
    let note = match advice.usual_domain_ep.filter(|&ep| Some(ep) != advice.recommended_ep) {
        Some(ep) => format!("EP{ep} in the usual NVLink domain"),
        None if advice.ep_min <= 1.0 => "past r* at any EP".into(),
        None => format!("reaches r* at an EP of {}", rounded(advice.ep_min)),
    };
    Tile {
        name: format!("{}, {} tokens", phase_name(advice.tokens), advice.tokens),
        value: advice.recommended_ep.map_or("none fits".into(), |ep| format!("EP{ep}")),
        note,
    }
}

fn why(finding: &Finding) -> String {
    let fit = finding.fit;
    let Some(((tbps, tflops), r_star)) = fit.tbps.zip(fit.tflops).zip(fit.r_star) else { return String::new() };
    let Some((peak, formula)) = fit.peak.zip(fit.r_star_formula) else {
        return format!(
            "This GPU is not in the catalogue, so it has no formula. The kernel reaches {tflops} and {tbps}."
        );
    };
    let (arithmetic, bandwidth) = (tflops / peak.tflops, tbps / peak.tbps);
    let split = fit.gap.map(|Gap { hardware, activations, kernel }| {
        format!(
            " Of that, the hardware's real ceilings give × {hardware:.2}, activation traffic × {activations:.2}, and \
             the kernel × {kernel:.2}."
        )
    });
    format!(
        "The formula takes both peaks as reached. The kernel gets {} of the arithmetic peak ({tflops}) and {} of the \
         bandwidth ({tbps}), so r* is {:.2} × the formula's.{} A slower kernel has a lower r*, so read it with these rates.",
        share(arithmetic),
        share(bandwidth),
        r_star / formula,
        cell(split),
    )
}

fn no_plan(finding: &Finding) -> &'static str {
    if finding.fit.precision == Precision::F32 {
        "A CPU's result says nothing about GPUs, so it gives no advice on EP."
    } else {
        "Advice needs this GPU's peaks and link speed. Give them to rstar plan, with this result as its profile."
    }
}

fn doubts(finding: &Finding) -> Vec<String> {
    let fit = finding.fit;
    let advice = if finding.origin == Origin::Imported { explanation } else { Reason::advice };
    let refusals = fit.refused.iter().map(|&reason| format!("No r* ({reason}): {}.", advice(reason).replace('`', "")));
    let apparent = (fit.apparent_only && fit.r_star.is_some()).then(|| format!("This knee is only {APPARENT}"));
    let low = "The plateau is far below the memory's speed. It is overhead or padding, so this knee is not where weight reads end.";
    refusals.chain(apparent).chain(finding.low_plateau.then(|| low.into())).collect()
}

/// What went wrong in a run. The rest of a long list is with the run's other notes.
fn troubles(stored: &Stored) -> Vec<String> {
    const MOST: usize = 3;
    let all = super::provenance::failures(stored);
    let more = all.len().checked_sub(MOST + 1).map(|more| format!("{} more failures are listed at the end.", more + 1));
    let partial = stored.is_partial().then(|| PARTIAL.to_owned());
    let node = stored.as_run().into_iter().flat_map(|result| &result.measurement.node);
    let outliers = list(node.filter(|gpu| gpu.is_outlier).map(|gpu| &gpu.device));
    let outliers = (!outliers.is_empty()).then(|| format!("More than 5% off this node's median: {outliers}."));
    partial.into_iter().chain(all.into_iter().take(MOST)).chain(more).chain(outliers).collect()
}
