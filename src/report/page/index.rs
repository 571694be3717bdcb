//! Several results in one table and one chart.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::io;

use super::Options;
use super::wording::{self, FIT_COLUMNS, FOOTER, cell, fit_cells, short_device};
use crate::fit::finding::Finding;
use crate::record::result::Origin;
use crate::record::stored::Stored;
use crate::report::chart::{Axis, Chart, Colour, Form, Scale};
use crate::report::document::{Block, Document, Table};
use crate::report::list;

const MOST_CHARTED: usize = 100;
const ORIGINS: [Origin; 3] = [Origin::Imported, Origin::Emulated, Origin::Measured];

/// A name for a result's folder that says what is in it, and nothing about where it was kept.
pub fn folder_name(stored: &Stored, options: Options) -> String {
    let findings = stored.findings();
    let name = match (options.wanted.headline(&findings), stored.link_findings().first()) {
        (Some(own), _) => format!("{} {} {}", short_device(own.device), own.fit.precision, own.scope.name()),
        (None, link) => format!("{} links", cell(link.map(|link| short_device(link.device)))),
    };
    let words = name.split(|own: char| !own.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").to_lowercase().chars().take(64).collect()
}

/// `results` come with the folders of their reports.
pub fn index(results: &[(String, Stored)], options: Options) -> io::Result<Document> {
    let shown: Vec<_> = results.iter().map(|(_, stored)| representatives(stored, options)).collect();
    let (mut rows, mut folders) = (Vec::new(), Vec::new());
    let header = [["Device", "Precision", "Origin", "Kernel"].as_slice(), &FIT_COLUMNS, &["Timed"]].concat();
    for ((folder, stored), findings) in results.iter().zip(&shown) {
        rows.extend(findings.iter().map(row));
        if findings.is_empty() {
            let mut row = vec![String::new(); header.len()];
            (row[0], row[2]) = (folder.clone(), stored.origin().to_string());
            rows.push(row);
        }
        folders.resize(rows.len(), folder.clone());
    }
    let mut table = Table::new(&header, rows);
    table.folders = folders;

    let origins =
        list(ORIGINS.into_iter().filter(|&origin| results.iter().any(|(_, stored)| stored.origin() == origin)));
    let mut page =
        Document { title: format!("r* in {} results", results.len()), footer: FOOTER.into(), ..Document::default() };
    let emulated = "Emulated figures show that the harness works, and nothing about a real GPU.";
    let emulated = results.iter().any(|(_, stored)| stored.origin() == Origin::Emulated).then_some(emulated);
    let guide = "Below r* rows per expert a GPU waits for weights, and above it for arithmetic. r* depends on the kernel, \
                 the experts' shape and what was timed, and a slower kernel has a lower one: read it with the rates. \
                 Where a table has several shapes, each kernel is shown at its best: the one with the fastest arithmetic.";
    let findings: Vec<_> =
        shown.iter().flatten().filter(|finding| finding.fit.r_star.is_some()).take(MOST_CHARTED).collect();
    let credits: BTreeSet<_> = results.iter().filter_map(|(_, stored)| stored.credit()).collect();
    let blocks = [
        Block::Text(guide.into()),
        Block::Text(Vec::from_iter(credits).join(" ")),
        Block::Warning(cell(emulated)),
        Block::figures(chart(&findings), &format!("Origin of the timings: {origins}"))?,
        Block::Table(table),
    ];
    page.add("", blocks);
    Ok(page)
}

/// One fit for each GPU, precision, kernel and series. A table's refused curves are left out where it has others.
fn representatives<'a>(stored: &'a Stored, options: Options) -> Vec<Finding<'a>> {
    let mut findings = stored.findings();
    findings.retain(|finding| options.wanted.matches(finding.fit) && !finding.is_envelope());
    if stored.as_run().is_none() && findings.iter().any(|finding| finding.fit.r_star.is_some()) {
        findings.retain(|finding| finding.fit.r_star.is_some());
        let rank = |own: &Finding| {
            (own.fit.apparent_only, own.low_plateau, own.fit.details.as_ref().map(|seen| -seen.best_tflops.0))
        };
        findings.sort_by(|a, b| {
            (a.device, a.fit.precision, rank(a))
                .partial_cmp(&(b.device, b.fit.precision, rank(b)))
                .unwrap_or(Ordering::Equal)
        });
    }
    let mut seen = BTreeSet::new();
    findings.retain(|Finding { device, fit, .. }| {
        seen.insert((*device, fit.precision, &fit.kernel, fit.series.map(|own| own.to_string())))
    });
    findings
}

fn row(finding: &Finding) -> Vec<String> {
    let Finding { device, origin, scope, model, .. } = finding;
    let names =
        [short_device(device).into(), wording::precision(finding), origin.to_string(), wording::kernel(finding)];
    let timed = format!("{}, {}×{}", scope.name(), model.hidden, model.intermediate);
    names.into_iter().chain(fit_cells(finding)).chain([timed]).collect()
}

fn label(finding: &Finding) -> String {
    let apparent = if finding.fit.apparent_only { " (apparent)" } else { "" };
    let kernel = if finding.fit.series.is_some() { wording::kernel(finding) } else { finding.fit.kernel.clone() };
    format!("{} · {}{apparent} · {kernel}", short_device(finding.device), finding.fit.precision)
}

fn chart(findings: &[&Finding]) -> Option<Chart> {
    let names = findings.iter().map(|finding| label(finding));
    let (x, y) = (Axis::new("r*, rows per expert", Scale::Doubling), Axis::new("", Scale::Names(names.collect())));
    let mut chart = Chart::new("thresholds", "r* beside the formula", x, y);
    let placed = || findings.iter().enumerate().map(|(index, finding)| (-(index as f64), finding));
    for (index, origin) in ORIGINS.into_iter().enumerate() {
        let own = || placed().filter(|(_, finding)| finding.origin == origin);
        for (y, (low, high)) in own().filter_map(|(y, finding)| Some((y, finding.fit.interval?))) {
            chart.add(Form::Line(vec![(low, y), (high, y)]), Colour::Series(index), "");
        }
        let dots = own().filter_map(|(y, finding)| Some((finding.fit.r_star?, y)));
        chart.add(Form::Dots(dots.collect()), Colour::Series(index), format!("{origin} r*"));
    }
    let formulas = placed().filter_map(|(y, finding)| Some((finding.fit.r_star_formula?, y)));
    chart.add(Form::Rings(formulas.collect()), Colour::Peak, "formula");
    chart.captioned(
        "Each bar is the interval of r*. An apparent knee comes from one expert count, where a fixed cost moves it.",
    )
}
