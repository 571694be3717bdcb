//! A result's kernels side by side.

use std::collections::BTreeMap;

use statrs::statistics::Statistics;

use super::curve::rows_axis;
use super::names;
use super::options::Neighbours;
use super::threshold::{figure, glossary, remark};
use crate::report::chart::palette::MOST_SERIES;
use crate::report::chart::{Axis, Chart, Colour, Form, Scale, Xy, left_out, thinned};
use crate::report::document::Block;
use crate::report::parts::fits;
use crate::report::table::Table;
use crate::report::wording::{self, cell, only_if, range};
use crate::result::BenchResult;
use crate::result::curve::KernelCurve;
use crate::spec::units::rounded;

/// Keeps the page small, whatever the table's size.
const MOST_LISTED: usize = 60;

pub fn blocks(result: &BenchResult, headline: &KernelCurve, neighbours: &Neighbours) -> Vec<Block> {
    let curves = &result.curves;
    let subtitle = format!("{}: {}", wording::capital(headline.origin), names::setting(headline));
    let mut blocks = vec![Block::figures(side_by_side(curves, headline), &subtitle)];
    if curves.len() > 1 {
        let rest =
            only_if(curves.len() > MOST_LISTED, format!(" The table shows {MOST_LISTED}; the data has them all."));
        blocks.extend([listed(curves, neighbours).into(), Block::Text(fits::count(curves) + &rest)]);
        blocks.push(glossary(curves.iter().take(MOST_LISTED)));
    }
    let slowdowns = &result.extras.slowdowns;
    blocks.push(Block::Text(only_if(!slowdowns.is_empty(), "Uneven routing, relative to even routing:")));
    blocks.push(fits::slowdowns(slowdowns.iter().take(MOST_LISTED)).into());
    blocks
}

fn side_by_side(curves: &[KernelCurve], headline: &KernelCurve) -> Option<Chart> {
    let is_peer = |other: &&KernelCurve| {
        (other.device(), other.fit.precision, &other.model, other.fit.scope)
            == (headline.device(), headline.fit.precision, &headline.model, headline.fit.scope)
    };
    let others = curves.iter().filter(is_peer).filter(|&other| !other.is_envelope && !std::ptr::eq(other, headline));
    let lines: Vec<_> =
        others.map(|other| (other, speeds(other, headline))).filter(|(_, ratios)| ratios.len() >= 2).collect();
    let others = left_out(1 + lines.len().min(MOST_SERIES), curves.len(), "curves, and the table the others");
    let mut chart = Chart::new("kernels", "Kernels side by side", rows_axis(), Axis::new("Relative speed", Scale::Log));
    chart.add(Form::Level(1.0), Colour::Ink, names::stack_and_kernel(headline));
    for (index, (other, speeds)) in lines.into_iter().take(MOST_SERIES).enumerate() {
        let dtype = only_if(other.dtype != headline.dtype, format!(", {}", wording::precision(other)));
        chart.add(Form::Line(speeds.clone()), Colour::Series(index), names::stack_and_kernel(other) + &dtype);
        chart.add(Form::Dots(speeds), Colour::Series(index), "");
    }
    let routing = " The timings include routing the whole group's tokens, which a plan for an all-to-all takes off.";
    let others = only_if(headline.includes_group_routing(), routing) + &others;
    chart.captioned(format!(
        "Above 1, a kernel is faster than this page's. Each dot is a geometric mean over the EP sizes that both were \
         timed at.{others}"
    ))
}

/// At each row count, `headline`'s time divided by `other`'s.
fn speeds(other: &KernelCurve, headline: &KernelCurve) -> Vec<Xy> {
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

/// A kernel that has a report of its own links to it.
fn listed(curves: &[KernelCurve], neighbours: &Neighbours) -> Table {
    let varying = |describe: fn(&KernelCurve) -> String| {
        let varies = curves.iter().any(|curve| describe(curve) != describe(&curves[0]));
        move |(_, curve): (usize, &KernelCurve)| only_if(varies, describe(curve))
    };
    let is_ambiguous = |candidate: &KernelCurve| {
        let is_alike = |other: &&KernelCurve| names::stack_and_kernel(other) == names::stack_and_kernel(candidate);
        curves.iter().take(MOST_LISTED).filter(is_alike).any(|other| other.fit.kernel != candidate.fit.kernel)
    };
    Table::of(curves.iter().enumerate().take(MOST_LISTED))
        .linked(|(fit, _)| neighbours.others.iter().find(|other| other.0 == fit).map(|other| other.1.clone()))
        .column("Kernel", |(_, curve)| names::stack_and_kernel(curve))
        .figure("r*", |(_, curve)| figure(curve))
        .column("GPU", varying(|curve| curve.device().into()))
        .column("Precision", varying(wording::precision))
        .column("Shape", varying(wording::shape))
        .column("Scope", varying(|curve| curve.fit.scope.to_string()))
        .column("Interval", |(_, curve)| cell(curve.fit.knee().map(|knee| range(knee.interval))))
        .column("Formula", varying(|curve| cell(curve.fit.r_star_formula.map(rounded))))
        .column("Bandwidth", |(_, curve)| cell(curve.fit.rates().map(|rates| rates.tbps)))
        .column("Arithmetic", |(_, curve)| cell(curve.fit.rates().map(|rates| rates.tflops)))
        .column("Fixed cost", |(_, curve)| cell(curve.fit.fixed_cost()))
        .column("Remark", |(_, curve)| remark(curve))
        .column("As the table names it", |(_, curve)| only_if(is_ambiguous(curve), &curve.fit.kernel))
        .table
}
