//! A result's kernels side by side.

use std::collections::BTreeMap;
use std::io;

use statrs::statistics::Statistics;

use super::curve::rows_axis;
use super::wording::{self, FIT_COLUMNS, capital, fit_cells, short_device};
use crate::fit::finding::Finding;
use crate::record::stored::Stored;
use crate::report::chart::palette::MOST_SERIES;
use crate::report::chart::{Axis, Chart, Colour, Form, Scale, Xy, thinned};
use crate::report::document::Block;

/// Keeps the page small, whatever the table's size.
const MOST_LISTED: usize = 60;

pub fn blocks(stored: &Stored, findings: &[Finding], headline: &Finding) -> io::Result<Vec<Block>> {
    let is_peer = |other: &&Finding| {
        (other.device, other.fit.precision, other.model, other.scope)
            == (headline.device, headline.fit.precision, headline.model, headline.scope)
    };
    let peers: Vec<_> = findings.iter().filter(is_peer).filter(|other| !other.is_envelope()).collect();
    let subtitle =
        format!("{}: {}, {}", capital(headline.origin), short_device(headline.device), headline.fit.precision);
    let mut blocks = vec![Block::figures(side_by_side(stored, &peers, headline), &subtitle)?];
    if findings.len() > 1 {
        blocks.extend([listed(stored, findings, headline), Block::Text(count(findings))]);
    }
    let slowdowns = stored.as_run().into_iter().flat_map(|result| &result.slowdowns).take(MOST_LISTED).map(|found| {
        let figures = [found.experts, found.rows_per_expert].map(|count| count.to_string());
        let ratios = [found.slowdown, found.lb].map(|ratio| format!("{ratio:.2}"));
        [found.kernel.clone(), found.routing.to_string()].into_iter().chain(figures).chain(ratios).collect()
    });
    blocks.push(Block::table(&["Kernel", "Uneven routing", "Experts", "Rows", "Slowdown", "The model's"], slowdowns));
    Ok(blocks)
}

/// With what sets its arithmetic apart from the others', if anything does.
fn name(stored: &Stored, finding: &Finding) -> String {
    let mut kernels = stored.as_run().into_iter().flat_map(|result| &result.measurement.setup.kernels);
    let other =
        kernels.find(|kernel| kernel.name == finding.fit.kernel).and_then(|kernel| kernel.other_arithmetic.as_ref());
    wording::kernel(finding) + &wording::cell(other.map(|other| format!(", with {other}")))
}

fn side_by_side(stored: &Stored, peers: &[&Finding], headline: &Finding) -> Option<Chart> {
    let others = peers.iter().filter(|other| !std::ptr::eq(other.fit, headline.fit));
    let lines = others.map(|other| (other, speeds(other, headline))).filter(|(_, speeds)| speeds.len() >= 2);
    let mut chart =
        Chart::new("kernels", "Kernels side by side", rows_axis(), Axis::new("Speed over the headline's", Scale::Log));
    chart.add(Form::Level(1.0), Colour::Ink, name(stored, headline));
    for (index, (other, speeds)) in lines.take(MOST_SERIES).enumerate() {
        let dtype = if other.dtype == headline.dtype { String::new() } else { format!("{}: ", other.dtype) };
        chart.add(Form::Line(speeds.clone()), Colour::Series(index), dtype + &name(stored, other));
        chart.add(Form::Dots(speeds), Colour::Series(index), "");
    }
    chart.captioned("Above 1, a kernel is faster than the headline's. Each dot is a geometric mean over the EP sizes that both were timed at.")
}

/// At each row count, `headline`'s time over `other`'s.
fn speeds(other: &Finding, headline: &Finding) -> Vec<Xy> {
    // Positive floats are in the same order as their bits.
    let own: BTreeMap<_, _> =
        headline.timings.iter().map(|t| ((t.rows.to_bits(), t.experts.to_bits()), t.time)).collect();
    let mut ratios = BTreeMap::<_, Vec<_>>::new();
    for timing in &other.timings {
        if let Some(&time) = own.get(&(timing.rows.to_bits(), timing.experts.to_bits())) {
            ratios.entry(timing.rows.to_bits()).or_default().push(time / timing.time);
        }
    }
    thinned(ratios.into_iter().map(|(rows, ratios)| (f64::from_bits(rows), ratios.geometric_mean())).collect(), 80)
}

fn listed(stored: &Stored, findings: &[Finding], headline: &Finding) -> Block {
    let traits: [fn(&Finding) -> String; 3] = [|own| own.device.into(), wording::precision, wording::shape];
    // A column in which all agree says nothing.
    let varies = traits.map(|describe| findings.iter().any(|other| describe(other) != describe(headline)));
    let row = |finding: &Finding| {
        let described =
            traits.iter().zip(varies).map(|(describe, varies)| if varies { describe(finding) } else { String::new() });
        [name(stored, finding)].into_iter().chain(described).chain(fit_cells(finding)).collect()
    };
    let header = [["Kernel", "GPU", "Precision", "Shape"].as_slice(), &FIT_COLUMNS].concat();
    Block::table(&header, findings.iter().take(MOST_LISTED).map(row))
}

fn count(findings: &[Finding]) -> String {
    let fitted = findings.iter().filter(|finding| finding.fit.r_star.is_some()).count();
    let rest = if findings.len() > MOST_LISTED {
        format!(" The table shows {MOST_LISTED}; result.json has them all.")
    } else {
        String::new()
    };
    let envelope = if findings.iter().any(Finding::is_envelope) {
        " The curve named best is the fastest kernel at each point."
    } else {
        ""
    };
    format!("{fitted} of {} curves give an r*.{rest}{envelope}", findings.len())
}
