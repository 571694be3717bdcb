//! What tells one curve or link from another: its source, its tokens and its range.

use serde::{Deserialize, Serialize};

use crate::spec::precision::Precision;

/// Where timings come from. What the file does not say is `None`, and a run's own have an empty `file`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Source {
    pub file: String,
    pub device: Option<String>,
    /// The framework and its version.
    pub version: Option<String>,
}

/// The tokens that were sent. A plain all-to-all has none of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Payload {
    pub precision: Option<Precision>,
    pub hidden: Option<u32>,
    pub top_k: Option<u32>,
    pub experts: Option<u32>,
}

/// The ranges of rows and experts that a fit was made from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SweptRange {
    pub rows_per_expert: (f64, f64),
    pub experts: (f64, f64),
}

impl Source {
    pub fn device_name(&self) -> &str {
        self.device.as_deref().unwrap_or("unnamed GPU")
    }
}

impl Payload {
    /// Each part that is known, in words.
    pub fn descriptions(&self) -> impl Iterator<Item = String> {
        let parts = [
            self.precision.map(|precision| precision.to_string()),
            self.hidden.map(|hidden| format!("hidden {hidden}")),
            self.top_k.zip(self.experts).map(|(top_k, experts)| format!("{top_k} of {experts}")),
        ];
        parts.into_iter().flatten()
    }
}

impl SweptRange {
    /// Of pairs of rows per expert and experts. `None` for no pairs.
    pub fn of(points: impl Iterator<Item = (f64, f64)>) -> Option<Self> {
        let widest = |a: (f64, f64), b: (f64, f64)| (a.0.min(b.0), a.1.max(b.1));
        points.map(|(rows, experts)| Self { rows_per_expert: (rows, rows), experts: (experts, experts) }).reduce(
            |a, b| Self {
                rows_per_expert: widest(a.rows_per_expert, b.rows_per_expert),
                experts: widest(a.experts, b.experts),
            },
        )
    }

    pub fn holds(&self, rows: f64, experts: f64) -> bool {
        let within = |value, (least, most): (f64, f64)| (least..=most).contains(&value);
        within(rows, self.rows_per_expert) && within(experts, self.experts)
    }
}
