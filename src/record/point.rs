//! A measured point: one row count on one expert count, as the sum of its two GEMMs.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::spec::config::Regime;
use crate::spec::hardware::Sensors;
use crate::spec::model::{Gemm, GemmShape};
use crate::spec::routing::Routing;
use crate::spec::units::{Bytes, Mhz, Micros};
use crate::spec::workload::Probe;

/// How a point's tile was chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TileChoice {
    /// The fastest at that point.
    Tuned,
    /// Held at the token tile that production serves with.
    Production,
}

/// The points that are fitted together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series {
    pub regime: Regime,
    pub tiles: TileChoice,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub kernel: String,
    #[serde(flatten)]
    pub series: Series,
    pub routing: Routing,
    pub experts: u32,
    /// The smallest EP size at which a device holds no more than `experts`.
    pub ep: u32,
    pub rows_per_expert: u32,
    pub time_us: Micros,
    /// The mean of its rounds'.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub busy_share: Option<f64>,
    pub gemms: Vec<GemmTiming>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GemmTiming {
    pub gemm: Gemm,
    /// Padding included.
    pub shape: GemmShape,
    pub tile: String,
    pub weight_copies: u32,
    /// The weights that are read before the same ones come round again.
    pub rotated_bytes: Bytes,
    /// The median of the rounds' medians.
    pub time_us: Micros,
    pub rounds: Vec<Round>,
    /// Nanoseconds and count, over all samples, to three significant digits.
    pub histogram_ns: Vec<(u64, u64)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub at_s: f64,
    /// The median of the samples, throttled ones included.
    pub time_us: Micros,
    /// The sample that would show it if the host queued a replay too late.
    pub first_sample_us: Option<Micros>,
    pub samples: usize,
    pub throttled_samples: usize,
    pub launches_per_sample: u32,
    /// The device's timer over the host's, where both were read.
    pub timer_ratio: Option<f64>,
    /// The share of the time since the visit before in which the GPU was replaying a graph.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub busy_share: Option<f64>,
    pub clock_mhz: Option<Mhz>,
    #[serde(flatten)]
    pub sensors: Sensors,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbePoint {
    pub probe: Probe,
    /// The bytes or operations of one launch.
    pub amount: f64,
    /// The median of the rounds' medians.
    pub time_us: Micros,
    pub rounds_us: Vec<Micros>,
    /// The highest of the rounds' SM clocks.
    pub clock_mhz: Option<Mhz>,
}

/// How the SM clock moved while one case was held.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heating {
    pub held_s: f64,
    pub first_clock_mhz: Mhz,
    pub settled_clock_mhz: Mhz,
    /// False if the clock still moved when the time for heating ran out.
    pub is_steady: bool,
}

/// Whether a band of heavy points was sampled at the clock that its heaviest case settles to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SettledBand {
    pub case: String,
    #[serde(flatten)]
    pub heating: Heating,
    pub sampled_clock_mhz: Mhz,
    /// The sampled clock over the settled one, less 1.
    pub clock_gap: f64,
}

impl SettledBand {
    /// Beyond this gap, the band is heated and sampled again.
    pub const LARGEST_GAP: f64 = 0.01;
}

impl Point {
    pub fn rounds(&self) -> impl Iterator<Item = &Round> {
        self.gemms.iter().flat_map(|gemm| &gemm.rounds)
    }

    /// The time of both GEMMs in one round.
    pub fn time_in_round(&self, round: usize) -> Option<Micros> {
        self.gemms.iter().map(|gemm| gemm.rounds.get(round).map(|round| round.time_us)).sum()
    }

    pub fn highest_clock(&self) -> Option<Mhz> {
        self.rounds().filter_map(|round| round.clock_mhz).reduce(Mhz::max)
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.tiles {
            TileChoice::Tuned => write!(f, "{}, tuned tiles", self.regime),
            TileChoice::Production => write!(f, "{}, production tile", self.regime),
        }
    }
}
