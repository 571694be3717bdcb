//! Picks an EP, and says why.

use super::basis::Basis;
use super::outcome::{Advice, Bottleneck, Row};
use super::planner::Planner;
use crate::spec::threshold::{LARGEST_DECODE, smallest_ep};
use crate::spec::units::{Micros, rounded};

/// A larger EP is recommended only if it is faster by more than this factor.
const NEAR_BEST: f64 = 1.05;

pub fn phase(tokens: u32) -> String {
    format!("{} ({tokens} tokens per GPU)", phase_name(tokens))
}

pub fn phase_name(tokens: u32) -> &'static str {
    if tokens > LARGEST_DECODE { "Prefill" } else { "Decode" }
}

/// The smallest EP that is possible and within 5% of the fastest. `rows` are sorted by EP.
fn pick(rows: &[Row], time: fn(&Row) -> Micros) -> Option<&Row> {
    let possible = || rows.iter().filter(|row| row.is_possible());
    let best = possible().map(|row| time(row).0).reduce(f64::min)?;
    possible().find(|row| time(row).0 <= best * NEAR_BEST)
}

fn layer_time(row: &Row) -> Micros {
    row.times.layer_us
}

/// The sizes other than `chosen` that could be the pick, if each time may lie anywhere in its range.
fn open_eps(rows: &[Row], chosen: &Row) -> Vec<u32> {
    let range = |row: &Row| row.times.layer_range_us.unwrap_or((layer_time(row), layer_time(row)));
    let possible = || rows.iter().filter(|row| row.is_possible());
    let slowest_best = possible().map(|row| range(row).1.0).fold(f64::INFINITY, f64::min);
    // At its fastest it must be near the best, and far enough ahead of every smaller EP at its slowest.
    let could_win = |row: &&Row| {
        let own = range(row).0.0;
        let mut smaller = possible().filter(|other| other.ep < row.ep);
        let best = possible().filter(|other| other.ep >= row.ep).map(|other| range(other).0.0).fold(own, f64::min);
        own <= slowest_best * NEAR_BEST && smaller.all(|other| range(other).1.0 > best.max(own / NEAR_BEST) * NEAR_BEST)
    };
    possible().filter(|row| row.ep != chosen.ep).filter(could_win).map(|row| row.ep).collect()
}

impl Planner {
    pub(super) fn advise(&self, tokens: u32, rows: &[Row]) -> Advice {
        let ep_by = |time| pick(rows, time).map(|row| row.ep);
        let mut advice = Advice {
            tokens,
            ep_min: smallest_ep(self.r_star(), &self.model, tokens),
            ep_min_formula: smallest_ep(self.machine.peak.threshold(self.precision), &self.model, tokens),
            recommended_ep: ep_by(layer_time),
            open_eps: pick(rows, layer_time).map(|chosen| open_eps(rows, chosen)).unwrap_or_default(),
            peak_ep: ep_by(|row| row.peak.layer_us),
            serial_ep: ep_by(|row| row.times.serial_us),
            overlapped_ep: ep_by(|row| row.times.overlapped_us),
            reason: String::new(),
        };
        let verdict = match pick(rows, layer_time) {
            Some(chosen) => format!("take EP{}, {}{}", chosen.ep, self.why(chosen, rows), self.others(&advice)),
            None => self.why_none(rows),
        };
        let emulated = if self.origin() == Basis::Emulated { ", emulated" } else { "" };
        advice.reason = format!("{}{emulated}: {verdict}.", phase(tokens));
        advice
    }

    fn why(&self, chosen: &Row, rows: &[Row]) -> String {
        let (time, times) = (layer_time(chosen), &chosen.times);
        let slowest = match times.bottleneck {
            Bottleneck::Compute => "compute",
            Bottleneck::WeightRead => "reading weights",
            Bottleneck::Comm => "communication",
            Bottleneck::Overhead => "overhead",
        };
        let basis = if self.profile.is_some() { format!(" ({})", times.basis) } else { String::new() };
        let whose = if self.profile.iter().any(|profile| profile.fit.knee().is_none()) { "the formula's " } else { "" };
        let mut clauses = vec![format!(
            "where a layer takes {time}{basis}, experts get {} rows ({} × {whose}r*) and {slowest} is the slowest term",
            rows_text(chosen.rows_per_expert),
            rounded(times.r_over_r_star)
        )];
        if let Some(smaller) = rows.iter().rfind(|row| row.ep < chosen.ep) {
            clauses.push(match smaller.fits {
                Some(false) => format!("the weights do not fit at EP{}", smaller.ep),
                _ => format!("EP{} takes {:.0}% longer", smaller.ep, 100.0 * (layer_time(smaller) / time - 1.0)),
            });
        }
        let mut larger = rows.iter().filter(|row| row.ep > chosen.ep);
        clauses.extend(match larger.next() {
            Some(next) if next.reachable && !next.supported => {
                Some(format!("a profile of one EP size cannot time EP{}", next.ep))
            }
            Some(next) if next.reachable => Some("no larger EP is more than 5% faster".into()),
            Some(next) => Some(format!("EP{} is beyond {}", next.ep, self.limit())),
            None => None,
        });
        clauses.join("; ")
    }

    /// The picks under other assumptions, where they differ.
    fn others(&self, advice: &Advice) -> String {
        let differs = |pick: Option<u32>| pick.filter(|_| pick != advice.recommended_ep);
        let mut clauses = Vec::new();
        if let Some((last, others)) = advice.open_eps.split_last() {
            let others = Vec::from_iter(others.iter().map(|ep| format!("EP{ep}"))).join(", ");
            let or = if others.is_empty() { "" } else { " or " };
            clauses.push(format!("; the ranges leave the pick open, and it could be {others}{or}EP{last}"));
        }
        if self.profile.is_some() {
            for (pick, how) in [(advice.serial_ep, "does not overlap"), (advice.overlapped_ep, "overlaps")] {
                clauses.extend(differs(pick).map(|ep| format!("; if communication {how}, take EP{ep}")));
            }
        }
        clauses.concat()
    }

    fn why_none(&self, rows: &[Row]) -> String {
        let Some(largest) = rows.iter().rfind(|row| row.reachable) else {
            return format!("no EP to take, since each one listed is beyond {}", self.limit());
        };
        if let Some(row) = rows.iter().find(|row| row.reachable && row.fits != Some(false)) {
            return format!(
                "no EP to take, since EP{} is wider than the one size that the profile timed; time a second",
                row.ep
            );
        }
        let (needed, budget) = (largest.weight_bytes.unwrap_or_default(), self.machine.budget().unwrap_or_default());
        let way_out = match rows.iter().find(|row| row.fits == Some(true)) {
            Some(row) => format!("EP{} would fit, but is beyond {}", row.ep, self.limit()),
            None => "it needs more GPUs, a narrower precision or a smaller reserve".into(),
        };
        format!("no EP fits, since at EP{} the experts take {needed} of a budget of {budget}; {way_out}", largest.ep)
    }

    fn limit(&self) -> String {
        match self.machine.largest_group() {
            Some(gpus) if Some(gpus) == self.machine.gpus => format!("the {gpus} GPUs"),
            _ if !self.machine.has_link() => "one GPU without a link".into(),
            domain => format!("the NVLink domain of {}", domain.unwrap_or_default()),
        }
    }
}

/// A whole number as it is, and any other to three digits.
pub fn rows_text(rows: f64) -> String {
    if rows.fract() == 0.0 { rows.to_string() } else { rounded(rows) }
}
