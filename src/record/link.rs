//! A fitted link: t = α + bytes / β, for the bytes that leave one GPU.

use serde::{Deserialize, Serialize};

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
    /// For rstar's own runs `dispatch` or `combine`, then `_dedup` for one copy a GPU, then `_hot` for hot routing.
    pub op: String,
    pub gpus: u32,
    #[serde(flatten)]
    pub fit: LinkFit,
}
