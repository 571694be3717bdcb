//! Several curves in one table, and uneven routing.

use super::quality::FitMark;
use super::threshold::refused;
use crate::record::derived::Slowdown;
use crate::record::fit::Knee;
use crate::report::table::{Table, TableOf};
use crate::report::wording::{cell, list, range, ratio};
use crate::result::curve::KernelCurve;
use crate::spec::units::rounded;

/// Adds each curve's figures to a table whose first columns say which curve it is.
pub fn with_figures<'a, T: Copy>(rows: TableOf<T>, curve: impl Fn(T) -> Option<&'a KernelCurve>) -> TableOf<T> {
    let knee = |row, figure: fn(&Knee) -> String| cell(curve(row).and_then(|curve| curve.fit.knee()).map(figure));
    let rates = |row| curve(row).and_then(|curve| curve.fit.rates());
    rows.column("r*", |row| knee(row, |knee| rounded(knee.r_star)))
        .column("Interval", |row| knee(row, |knee| range(knee.interval)))
        .wide("Formula", |row| cell(curve(row).and_then(|curve| curve.fit.r_star_formula).map(rounded)))
        .column("TB/s", |row| cell(rates(row).map(|rates| rounded(rates.tbps.0))))
        .column("TFLOP/s", |row| cell(rates(row).map(|rates| rounded(rates.tflops.0))))
        .wide("Fixed µs", |row| {
            cell(curve(row).and_then(|curve| curve.fit.fixed_cost()).map(|t0| format!("{:.1}", t0.0)))
        })
        .column("Remark", |row| cell(curve(row).map(remark)))
}

pub fn remark(curve: &KernelCurve) -> String {
    match curve.fit.refusal() {
        Some(refusal) => format!("{}: {}", refused(refusal), list(&refusal.reasons)),
        None => list(FitMark::all_of(curve)),
    }
}

pub fn count(curves: &[KernelCurve]) -> String {
    let fitted = curves.iter().filter(|curve| curve.fit.knee().is_some()).count();
    let envelope = curves.iter().find(|curve| curve.is_envelope);
    let envelope =
        envelope.map(|curve| format!(" The curve named {} takes the fastest kernel at each point.", curve.fit.kernel));
    format!("{fitted} of {} curves give an r*.{}", curves.len(), cell(envelope))
}

pub fn slowdowns<'a>(slowdowns: impl IntoIterator<Item = &'a Slowdown>) -> Table {
    Table::of(slowdowns)
        .column("Kernel", |found| &found.kernel)
        .column("Routing", |found| found.routing)
        .column("Experts", |found| found.experts)
        .column("Rows", |found| found.rows_per_expert)
        .column("Slowdown", |found| ratio(found.slowdown))
        .column("Predicted", |found| ratio(found.lb))
        .table
}
