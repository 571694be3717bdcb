//! One result, alike whether rstar took its timings or imported them: where it comes from, its curves and its links.

pub mod choice;
pub mod curve;
mod from_stored;
pub mod kernels;
pub mod link;

use serde::Serialize;

use self::curve::KernelCurve;
use self::link::FittedLink;
use crate::record::caveat::{Caveat, CaveatKind};
use crate::record::communication::{GroupSummary, NodeGpu, Topology};
use crate::record::derived::{NativeSpeed, ProbeCeilings, Slowdown};
use crate::record::fit::{Doubt, Fit, Reason};
use crate::record::layer::{HiddenShare, LayerPoint};
use crate::record::result::{Origin, StoredResult};
use crate::record::setup::Setup;
use crate::record::stored::Timings;
use crate::record::tables::{ProfileSource, TableFile};
use crate::spec::hardware::GpuDetails;
use crate::spec::model::Model;
use crate::spec::units::Micros;

/// It serialises as the `result.json` that it was made from.
pub struct BenchResult {
    pub origin: Origin,
    pub provenance: Provenance,
    /// The headline comes first.
    pub curves: Vec<KernelCurve>,
    pub links: Vec<FittedLink>,
    pub extras: Extras,
    /// Tokens per GPU in a decode step.
    pub decode_tokens: u32,
    stored: StoredResult<Timings>,
}

/// Where the timings come from. A field is empty if the source does not record it.
#[derive(Default)]
pub struct Provenance {
    pub setup: Option<Setup>,
    /// RFC 3339, in UTC.
    pub started: Option<String>,
    pub duration_s: Option<f64>,
    pub files: Vec<TableFile>,
    /// What a profile says of the result that it was made from.
    pub of_profile: Option<ProfileSource>,
    /// Who took the timings, from `rstar report --credit`.
    pub credit: Option<String>,
    /// Each reason for leaving rows out of the fits, and how many rows it applied to.
    pub left_out: Vec<(String, usize)>,
    /// Each kernel variant, GPU or rank that failed, in words.
    pub failures: Vec<String>,
}

/// Measurements other than curves and links. Each is empty unless it was taken.
#[derive(Default)]
pub struct Extras {
    pub ceilings: ProbeCeilings,
    /// The bytes and the time of each read probe.
    pub reads: Vec<(f64, Micros)>,
    pub native_speed: Option<NativeSpeed>,
    pub slowdowns: Vec<Slowdown>,
    /// The ranks between which links were timed.
    pub ranks: Option<Topology>,
    /// Why their timings cannot be quoted, if so.
    pub link_disturbance: Option<String>,
    /// How many GPUs could write to each other's memory.
    pub domain: Option<u32>,
    pub groups: Vec<GroupSummary>,
    /// With `--device all`, each GPU of the node.
    pub node: Vec<NodeGpu>,
    pub layers: Vec<LayerPoint>,
    pub hidden_shares: Vec<HiddenShare>,
}

impl BenchResult {
    pub fn caveats(&self) -> &[Caveat] {
        &self.stored.caveats
    }

    /// The caveats that a page does not show in a place of their own.
    pub fn notes(&self) -> impl Iterator<Item = &str> {
        let is_origin = |caveat: &&Caveat| caveat.kind == CaveatKind::Emulated && self.origin == Origin::Emulated;
        self.caveats().iter().filter(move |caveat| !is_origin(caveat)).map(|caveat| caveat.text.as_str())
    }

    pub fn is_partial(&self) -> bool {
        self.caveats().iter().any(|caveat| caveat.kind == CaveatKind::Partial)
    }

    /// The model that was timed, unless a config resized its experts or a table gave only their shape.
    pub fn whole_model(&self) -> Option<&Model> {
        self.curves.iter().map(|curve| &curve.model).find(|model| model.moe_layers.is_some())
    }

    /// In `fits`. `None` for a curve of another result.
    pub fn position_of(&self, wanted: &KernelCurve) -> Option<usize> {
        self.curves.iter().position(|curve| std::ptr::eq(curve, wanted))
    }

    pub fn fits(&self) -> Vec<&Fit> {
        self.curves.iter().map(|curve| &curve.fit).collect()
    }

    /// The curves of real kernels, in the order of their source.
    pub fn kernel_curves(&self) -> Vec<&KernelCurve> {
        let mut curves: Vec<_> = self.curves.iter().filter(|curve| !curve.is_envelope).collect();
        curves.sort_by_key(|curve| curve.position);
        curves
    }

    /// Why none of its timings can be trusted.
    pub fn disturbance(&self) -> Option<Reason> {
        self.curves
            .iter()
            .flat_map(|curve| curve.fit.reasons())
            .copied()
            .find(|reason| reason.doubt() == Doubt::Disturbed)
    }

    pub fn gpu(&self) -> Option<&GpuDetails> {
        self.provenance.setup.as_ref()?.device.gpu.as_ref()
    }
}

impl Serialize for BenchResult {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.stored.serialize(serializer)
    }
}
