//! A fitted link: t = α + bytes / β, for the bytes that leave one GPU.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::source::{Payload, Source};
use crate::spec::input::InputError;
use crate::spec::units::{Gbps, Micros};

/// The line through one operation's times at one group size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkFit {
    /// The fixed cost.
    pub alpha_us: Micros,
    /// The rate that large messages tend to.
    pub beta_gbps: Gbps,
    /// The best rate of any point. NCCL changes protocol with size, so one line fits it only roughly.
    pub best_gbps: Gbps,
    /// The median relative residual.
    pub residual_median: f64,
    /// The largest relative residual.
    pub residual_max: f64,
    /// The sizes fitted, after duplicates were merged.
    pub points: usize,
}

/// One entry of a result's `links`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// For rstar's own runs, `native` or `nccl`.
    pub kernel: String,
    pub op: LinkOp,
    pub gpus: u32,
    /// The hosts that those GPUs are in, where the source tells. In a rack such as GB200's, several share one NVLink domain.
    #[serde(default)]
    pub nodes: Option<u32>,
    #[serde(flatten)]
    pub fit: LinkFit,
    /// With `payload`, it finds the link's points in `transfers`. `None` in a run.
    #[serde(flatten)]
    pub source: Option<Source>,
    #[serde(flatten)]
    pub payload: Payload,
}

/// What a link was timed doing. It is stored as one word, such as `dispatch_dedup_hot`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct LinkOp {
    pub direction: Direction,
    /// A token was sent once to each GPU, rather than once to each expert.
    pub is_dedup: bool,
    /// One expert was picked far more often than the others.
    pub is_hot: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    /// A plain all-to-all, which stands for both dispatch and combine.
    Both,
    Combine,
    Dispatch,
}

impl LinkOp {
    /// Under even routing, and without deduplication.
    pub fn plain(direction: Direction) -> Self {
        Self { direction, is_dedup: false, is_hot: false }
    }

    /// The operation that brings back what this one sends out. `None` for a combine.
    pub fn reply(self) -> Option<Self> {
        match self.direction {
            Direction::Both => Some(self),
            Direction::Dispatch => Some(Self { direction: Direction::Combine, ..self }),
            Direction::Combine => None,
        }
    }
}

impl fmt::Display for LinkOp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let direction = match self.direction {
            Direction::Both => "alltoall",
            Direction::Combine => "combine",
            Direction::Dispatch => "dispatch",
        };
        let parts = [(true, direction), (self.is_dedup, "_dedup"), (self.is_hot, "_hot")];
        parts.into_iter().filter(|(applies, _)| *applies).try_for_each(|(_, part)| f.write_str(part))
    }
}

impl From<LinkOp> for String {
    fn from(op: LinkOp) -> Self {
        op.to_string()
    }
}

impl TryFrom<String> for LinkOp {
    type Error = InputError;

    fn try_from(name: String) -> Result<Self, InputError> {
        let (is_dedup, is_hot) = (name.contains("_dedup"), name.ends_with("_hot"));
        let candidates = [Direction::Both, Direction::Combine, Direction::Dispatch];
        let mut candidates = candidates.into_iter().map(|direction| Self { direction, is_dedup, is_hot });
        let unknown = || InputError::unknown("operation", &name, ["alltoall", "dispatch", "combine"]);
        candidates.find(|op| op.to_string() == name).ok_or_else(unknown)
    }
}
