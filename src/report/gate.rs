//! A comparison's verdicts for the terminal, for a job's summary, and as JUnit XML.

use std::io;

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::document::{Block, Document};
use super::{header, signed_percent, table};
use crate::record::gate::{Difference, Gate, Judged, Threshold, Verdict};
use crate::record::result::Origin;
use crate::spec::units::rounded;

const COLUMNS: [&str; 7] = ["Subject", "Figure", "Verdict", "Base", "New", "Change", "Noise"];
/// Of more figures than this, those that are the same are only counted.
const MOST_LISTED: usize = 60;
/// GitHub drops a summary of over 1 MiB.
const MOST_IN_MARKDOWN: usize = 500;

pub fn render(gate: &Gate) -> String {
    let figures = table([header(&COLUMNS)].into_iter().chain(listed(gate).map(cells)), 3);
    let mut sections = Vec::from_iter(listed(gate).next().map(|_| figures));
    sections.push(remarks(gate).join("\n"));
    sections.push(format!("What else changed:\n  {}", changes(gate).join("\n  ")));
    sections.push(objections(gate).chain([summary(gate)]).collect::<Vec<_>>().join("\n"));
    sections.join("\n\n")
}

pub fn markdown(gate: &Gate) -> io::Result<String> {
    let mut page = Document { title: format!("rstar compare: {}", gate.verdict), ..Document::default() };
    let mut figures: Vec<_> = listed(gate).collect();
    figures.sort_by_key(|figure| std::cmp::Reverse(figure.verdict));
    let figures = Block::table(&COLUMNS, figures.into_iter().take(MOST_IN_MARKDOWN).map(cells));
    let warnings = objections(gate).take(MOST_IN_MARKDOWN).map(Block::Warning);
    page.add("", [Block::Text(summary(gate))].into_iter().chain(warnings).chain([figures, Block::List(remarks(gate))]));
    page.add("What else changed", [Block::List(changes(gate))]);
    page.markdown()
}

/// A worse figure is a failure, and an inconclusive one is skipped.
pub fn junit(gate: &Gate) -> io::Result<String> {
    let case = |subject: &str, name: &str, verdict, message: String| {
        let mut status = match verdict {
            Verdict::Same | Verdict::Better => TestCaseStatus::success(),
            Verdict::Inconclusive => TestCaseStatus::skipped(),
            Verdict::Worse => TestCaseStatus::non_success(NonSuccessKind::Failure),
        };
        status.set_message(&message);
        let mut case = TestCase::new(name, status);
        case.set_classname(subject).set_system_out(message);
        case
    };
    let figures = gate.figures.iter().map(|figure| {
        let [_, _, verdict, base, new, change, _] = <[String; 7]>::try_from(cells(figure)).unwrap_or_default();
        case(&figure.subject, &figure.name, figure.verdict, format!("{verdict}: {base} became {new} ({change})"))
    });
    let objections =
        gate.objections.iter().map(|found| case("run", &found.detail, found.verdict, found.detail.clone()));
    let mut suite = TestSuite::new(format!("{} ({})", gate.device, gate.origin));
    suite.add_test_cases(figures.chain(objections)).set_system_out(changes(gate).join("\n"));
    Report::new("rstar compare").add_test_suite(suite).to_string().map_err(io::Error::other)
}

fn listed(gate: &Gate) -> impl Iterator<Item = &Judged> {
    gate.figures.iter().filter(|figure| gate.figures.len() <= MOST_LISTED || figure.verdict != Verdict::Same)
}

fn cells(figure: &Judged) -> Vec<String> {
    let value =
        |value: f64| if value.is_finite() { format!("{} {}", rounded(value), figure.unit) } else { String::new() };
    vec![
        figure.subject.clone(),
        figure.name.clone(),
        if figure.verdict == Verdict::Worse { "WORSE".into() } else { figure.verdict.to_string() },
        value(figure.base),
        value(figure.new),
        if figure.change.is_finite() { signed_percent(figure.change) } else { String::new() },
        figure.noise.map(|noise| format!("±{:.1}%", 100.0 * noise)).unwrap_or_default(),
    ]
}

fn remarks(gate: &Gate) -> Vec<String> {
    let moved = |Threshold { subject, base, new }: &Threshold| {
        format!("r* of {subject}: {} before, {} now.", rounded(*base), rounded(*new))
    };
    let mut remarks: Vec<_> = gate.thresholds.iter().take(12).map(moved).collect();
    remarks.push("r* gets no verdict, since it stays put when both rates fall.".into());
    remarks
        .push("A fixed cost's change is a share of decode at the widest EP, or of a link's smallest message.".into());
    remarks.extend(
        (gate.figures.len() > MOST_LISTED).then(|| "Figures that are the same are not listed; --json has them.".into()),
    );
    remarks
}

fn changes(gate: &Gate) -> Vec<String> {
    let changed = gate.changes.iter().map(|Difference { what, base, new }| format!("{what}: {base} → {new}"));
    changed.chain(gate.changes.is_empty().then(|| "Nothing that the results record.".into())).collect()
}

fn objections(gate: &Gate) -> impl Iterator<Item = String> {
    let word = |verdict| if verdict == Verdict::Worse { "FAILED" } else { "Inconclusive" };
    gate.objections.iter().map(move |found| format!("{}: {}.", word(found.verdict), found.detail))
}

fn summary(gate: &Gate) -> String {
    let count =
        |verdict| format!("{} {verdict}", gate.figures.iter().filter(|figure| figure.verdict == verdict).count());
    let counts = [Verdict::Worse, Verdict::Inconclusive, Verdict::Better, Verdict::Same].map(count).join(", ");
    let origin = if gate.origin == Origin::Measured { String::new() } else { format!(" ({})", gate.origin) };
    let baselines = if gate.baselines == 1 { "its baseline".into() } else { format!("{} baselines", gate.baselines) };
    let (device, verdict, tolerance) = (&gate.device, gate.verdict, 100.0 * gate.tolerance);
    format!("{device}{origin} against {baselines}: {verdict}. At a tolerance of {tolerance:.1}%: {counts}.")
}
