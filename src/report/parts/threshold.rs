//! One curve's r* beside the formula's, and why they differ.

use crate::record::derived::Gap;
use crate::record::fit::{Fit, FitOutcome, Refusal};
use crate::report::table::Table;
use crate::report::wording::{capital, cell, range, share};
use crate::result::BenchResult;
use crate::result::curve::KernelCurve;
use crate::spec::precision::Precision;
use crate::spec::threshold::Rates;
use crate::spec::units::{Micros, rounded};

/// A threshold and the rates that give it: one column of [`side_by_side`].
#[derive(Default)]
pub struct ThresholdColumn {
    pub name: String,
    pub r_star: String,
    pub with_activations: Option<f64>,
    pub rates: Option<Rates>,
    pub fixed_cost: Option<Micros>,
    pub decode_ep: String,
    pub is_wide_only: bool,
}

impl ThresholdColumn {
    /// The formula's r* for these rates.
    pub fn of_rates(name: String, rates: Option<Rates>, r_star: Option<f64>) -> Self {
        Self { name, r_star: cell(r_star.map(rounded)), rates, ..Self::default() }
    }

    fn cells(&self, peak: Option<Rates>) -> [String; 6] {
        let of_peak = |part: fn(Rates) -> f64| {
            let both = self.rates.zip(peak).filter(|(achieved, peak)| achieved != peak);
            cell(both.map(|(achieved, peak)| format!(" ({} of peak)", share(part(achieved) / part(peak)))))
        };
        [
            self.r_star.clone(),
            cell(self.with_activations.map(rounded)),
            cell(self.rates.map(|rates| rates.tbps)) + &of_peak(|rates| rates.tbps.0),
            cell(self.rates.map(|rates| rates.tflops)) + &of_peak(|rates| rates.tflops.0),
            cell(self.fixed_cost),
            self.decode_ep.clone(),
        ]
    }
}

pub fn side_by_side(columns: &[ThresholdColumn], peak: Option<Rates>) -> Table {
    const ROWS: [&str; 6] = [
        "r*, rows per expert",
        "r* with activations",
        "Weight bandwidth",
        "Arithmetic",
        "Fixed cost",
        "Decode reaches r* at",
    ];
    let cells: Vec<_> = columns.iter().map(|column| column.cells(peak)).collect();
    let filled = (0..ROWS.len()).filter(|&row| cells.iter().any(|column| !column[row].is_empty()));
    let mut rows = Table::of(filled).column("", |row| ROWS[row]);
    for (ThresholdColumn { name, is_wide_only, .. }, cells) in columns.iter().zip(&cells) {
        rows = if *is_wide_only { rows.wide(name, |row| &cells[row]) } else { rows.column(name, |row| &cells[row]) };
    }
    rows.table.left_aligned()
}

pub fn with_interval(r_star: f64, interval: (f64, f64)) -> String {
    format!("{} ({})", rounded(r_star), range(interval))
}

/// The text shown instead of an r* that was refused.
pub fn refused(refusal: &Refusal) -> String {
    let bounds = [("at most", refusal.upper_bound), ("at least", refusal.lower_bound)];
    bounds.into_iter().find_map(|(side, bound)| Some(format!("{side} {}", rounded(bound?)))).unwrap_or("refused".into())
}

pub fn against_formula(result: &BenchResult, curve: &KernelCurve) -> Table {
    let refusal = if let FitOutcome::Refused(refusal) = &curve.fit.outcome { refused(refusal) } else { String::new() };
    beside_formula(result, curve, refusal)
}

/// `refusal` stands in place of an r* that was refused.
pub fn beside_formula(result: &BenchResult, curve: &KernelCurve, refusal: String) -> Table {
    let (fit, probed) = (&curve.fit, result.extras.ceilings.rates());
    let from_ep = |ep| format!("EP ≥ {} ({} tokens)", rounded(ep), result.decode_tokens);
    let fitted = ThresholdColumn {
        name: capital(curve.origin),
        r_star: fit.knee().map_or(refusal, |knee| with_interval(knee.r_star, knee.interval)),
        rates: fit.rates(),
        fixed_cost: fit.fixed_cost(),
        decode_ep: cell(fit.ep_min.map(from_ep)),
        ..ThresholdColumn::default()
    };
    let source = if curve.datasheet.is_some() { "datasheet" } else { "ceilings" };
    let formula = ThresholdColumn {
        with_activations: fit.r_star_formula_with_activations,
        decode_ep: cell(fit.ep_min_formula.map(from_ep)),
        ..ThresholdColumn::of_rates(format!("Formula ({source})"), fit.peak, fit.r_star_formula)
    };
    let other = |source, rates, r_star| ThresholdColumn {
        is_wide_only: true,
        ..ThresholdColumn::of_rates(format!("Formula ({source})"), rates, r_star)
    };
    let by_probes = other("probes", probed, probed.map(|rates| rates.threshold(fit.precision)));
    let by_clocks = other("device's clocks", fit.peak_device_clocks, fit.r_star_formula_device_clocks);
    side_by_side(&[fitted, formula, by_probes, by_clocks], fit.peak)
}

pub fn why_it_differs(fit: &Fit) -> String {
    if fit.precision == Precision::Unknown {
        return String::new();
    }
    let Some((peak, formula)) = fit.peak.zip(fit.r_star_formula) else {
        return "The catalogue has no peaks for this device and precision, so there is no formula; --catalogue adds them.".into();
    };
    let Some((r_star, Rates { tbps, tflops })) = fit.r_star().zip(fit.rates()) else { return String::new() };
    let split = fit.gap.map(|Gap { hardware, activations, kernel }| {
        format!(
            " That factor splits into {hardware:.2} for the hardware's measured ceilings, {activations:.2} for \
             activation traffic and {kernel:.2} for the kernel."
        )
    });
    format!(
        "The formula assumes that both peaks are reached. The kernel gets {} of the arithmetic peak ({tflops}) and {} \
         of the bandwidth ({tbps}), so r* is {:.2} × the formula's.{} A slower kernel has a lower r*, so compare \
         both rates too.",
        share(tflops / peak.tflops),
        share(tbps / peak.tbps),
        r_star / formula,
        cell(split),
    )
}
