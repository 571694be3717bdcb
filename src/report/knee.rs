//! The figures of one fitted curve, worded alike wherever it came from.

use super::list;
use crate::record::fit::KneeDetails;
use crate::spec::units::rounded;

pub fn curve_details(details: &KneeDetails) -> Vec<(&'static str, String)> {
    let formula = details.formula_error.map(|error| format!(" (the formula: {})", percent(error))).unwrap_or_default();
    let knees = details.apparent_knees.iter().map(|(experts, knee)| format!("{} at E={experts}", rounded(*knee)));
    vec![
        (
            "Residuals",
            format!("median {}, largest {}", percent(details.residual_median), percent(details.residual_max)),
        ),
        ("Left-out error", format!("{}{formula}", percent(details.leave_one_out_error))),
        ("Knee", format!("sharpness p = {:.1}; 90% of full throughput from {} rows", details.p, rounded(details.r90))),
        ("Apparent knees", list(knees)),
        ("Best seen", format!("{}, {}", details.best_tbps, details.best_tflops)),
    ]
}

pub fn with_interval(r_star: f64, (low, high): (f64, f64)) -> String {
    format!("{} ({} to {})", rounded(r_star), rounded(low), rounded(high))
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
