//! The lines of a journal, after its header.

use serde::{Deserialize, Serialize};

use super::case::{Case, Size};
use super::communication::Topology;
use super::point::Heating;
use super::result::{Failure, Tenant};
use crate::spec::config::Regime;
use crate::spec::hardware::Sensors;
use crate::spec::threshold::Rates;
use crate::spec::units::{Mhz, Micros};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "about half of all entries are visits")]
pub enum Entry {
    /// One launch took this long. Round 0 follows the check of the output, and later rounds rank the tiles.
    Trial {
        case: Case,
        #[serde(default)]
        round: u32,
        time_us: Micros,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        check_us: Option<Micros>,
    },
    /// This device cannot run the case.
    Skipped {
        case: Case,
    },
    /// The heaviest case of a band of heavy ones was held until the clock settled.
    Heat {
        case: Case,
        heating: Heating,
    },
    /// These cases, a band, were not sampled at its settled clock. Their visits are made again.
    Unsettled {
        cases: Vec<Case>,
    },
    Visit(Visit),
    Ceilings {
        round: u32,
        rates: Rates,
    },
    Failure(Failure),
    /// `rank` is given for the GPUs of the links.
    Tenant {
        #[serde(flatten)]
        tenant: Tenant,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        rank: Option<u32>,
    },
    Topology(Topology),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Visit {
    pub case: Case,
    /// `None` for the GEMMs of a schema 1 journal.
    #[serde(default)]
    pub size: Option<Size>,
    pub regime: Regime,
    pub round: u32,
    /// Seconds since the run first started.
    pub at_s: f64,
    pub samples: Samples,
}

/// The samples of one visit to a case.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Samples {
    pub launches_per_sample: u32,
    /// Each sample's time for one launch, on the slowest rank.
    pub times_us: Vec<Micros>,
    /// The positions of the samples taken while the device was throttled.
    pub throttled: Vec<usize>,
    /// The device's timer over the host's, for the same work, where both were read.
    pub timer_ratio: Option<f64>,
    /// The share of the time since the visit before in which the GPU was replaying a graph.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub busy_share: Option<f64>,
    pub clock_mhz: Option<Mhz>,
    pub sensors: Sensors,
}

impl Entry {
    pub fn visit(&self) -> Option<&Visit> {
        if let Self::Visit(visit) = self { Some(visit) } else { None }
    }
}
