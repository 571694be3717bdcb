//! A new result set against its baselines, as `rstar compare --json` prints it.

use std::fmt;

use serde::Serialize;

use super::result::Origin;

/// From the most harmless to the least, so that the largest of several stands for them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Same,
    Better,
    Inconclusive,
    Worse,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Gate {
    pub schema: u32,
    /// That of the new result.
    pub origin: Origin,
    pub device: String,
    pub verdict: Verdict,
    pub tolerance: f64,
    pub baselines: usize,
    /// What bears on the verdict beside the figures.
    pub objections: Vec<Objection>,
    pub figures: Vec<Judged>,
    pub thresholds: Vec<Threshold>,
    pub changes: Vec<Difference>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Objection {
    pub verdict: Verdict,
    pub detail: String,
}

/// One figure of one kernel or link.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Judged {
    pub subject: String,
    pub figure: &'static str,
    pub name: String,
    pub unit: &'static str,
    pub base: f64,
    pub new: f64,
    /// New over base, less 1. A fixed cost's change is a share of a short step's time.
    pub change: f64,
    /// How far noise could have moved it, at 95%. `None` where that cannot be told.
    pub noise: Option<f64>,
    pub verdict: Verdict,
}

/// r* gets no verdict: it stays put when both rates fall, and falls when bandwidth rises.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Threshold {
    pub subject: String,
    pub base: f64,
    pub new: f64,
}

/// A circumstance that is not the same in both.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    pub what: String,
    pub base: String,
    pub new: String,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}
