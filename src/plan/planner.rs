//! The inputs of a plan.

use super::balance::eplb::Hierarchy;
use super::balance::{Balance, Redundant};
use super::basis::Basis;
use super::links::Links;
use super::machine::Machine;
use super::profile::Profile;
use super::serving::{Collective, TokenRouting};
use super::throughput::demand::Demand;
use crate::record::caveat::{Caveat, CaveatKind, add_new};
use crate::spec::expert_load::ExpertLoad;
use crate::spec::model::Model;
use crate::spec::precision::Precision;
use crate::spec::threshold::{DECODE_TOKENS, PREFILL_TOKENS};
use crate::spec::traffic::Copies;

/// A model, a machine and a load. Make one with [`Planner::new`], and change its fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Planner {
    /// The model to serve.
    pub model: Model,
    /// The format of its routed experts.
    pub precision: Precision,
    /// The GPUs to serve it on.
    pub machine: Machine,
    /// Tokens per GPU and step; 32,768 and 256 unless changed.
    pub tokens: Vec<u32>,
    /// The EP sizes to compare. If empty: 1, 2, 4, … 128, or the sizes that the machine's GPUs allow.
    pub eps: Vec<u32>,
    /// How often a token goes to a GPU that holds several of its experts; as engines do unless changed.
    pub copies: Copies,
    /// Tokens are dispatched as BF16 if this has BF16 activations, and else as FP8. If `None`, `precision` decides.
    pub dispatch: Option<Precision>,
    /// Fitted links, in place of any that the profile has.
    pub(crate) links: Option<Links>,
    /// How the GPUs exchange tokens; an all-to-all unless changed.
    pub exchange: Collective,
    /// How tokens fall on the experts; evenly unless changed.
    pub routing: TokenRouting,
    /// One expert gets this many times the mean load.
    pub hot: f64,
    /// The busiest GPU's tokens over the mean, as the user measured it.
    pub(crate) lb: Option<f64>,
    /// A real load, which must be this model's, and the one that the placement is made from if that is another.
    pub(crate) load: Option<ExpertLoad>,
    pub(crate) placed_from: Option<ExpertLoad>,
    pub(crate) balance: Balance,
    pub(crate) redundant: Redundant,
    /// For tokens a second. With it, `tokens` may be empty, and the rows are then those of its requests.
    pub(crate) demand: Option<Demand>,
    /// A kernel's timings. Where given, the advice is based on them rather than on the peaks.
    pub profile: Option<Profile>,
    /// With a profile, whether communication overlaps the experts. From peaks it always does.
    pub overlap: bool,
}

impl Planner {
    /// Prefill and decode under even routing, from the peaks.
    pub fn new(model: Model, precision: Precision, machine: Machine) -> Self {
        let (tokens, eps) = (vec![PREFILL_TOKENS, DECODE_TOKENS], Vec::new());
        Self {
            model,
            precision,
            machine,
            tokens,
            eps,
            copies: Copies::Usual,
            dispatch: None,
            links: None,
            exchange: Collective::default(),
            routing: TokenRouting::default(),
            hot: 1.0,
            lb: None,
            load: None,
            placed_from: None,
            balance: Balance::None,
            redundant: Redundant::AtLeast(0),
            demand: None,
            profile: None,
            overlap: false,
        }
    }

    /// The fitted links, whether they came alone or with the profile.
    pub(super) fn fitted_links(&self) -> Option<&Links> {
        self.links.as_ref().or(self.profile.as_ref().and_then(|profile| profile.links.as_ref()))
    }

    /// As DeepSeek chooses: hierarchical where the expert groups can be shared out evenly among the group's nodes.
    pub(super) fn hierarchy(&self, ep: u32) -> Hierarchy {
        let groups = self.model.expert_groups.filter(|&groups| groups > 0 && self.model.experts.is_multiple_of(groups));
        let domain = self.machine.domain.filter(|&domain| ep.is_multiple_of(domain));
        match groups.zip(domain.map(|domain| ep / domain)) {
            Some((groups, nodes @ 2..)) if groups.is_multiple_of(nodes) => {
                Hierarchy { groups: groups as usize, nodes: nodes as usize }
            }
            _ => Hierarchy::GLOBAL,
        }
    }

    pub(super) fn origin(&self) -> Basis {
        match &self.profile {
            _ if self.caveats().iter().any(|caveat| caveat.kind == CaveatKind::Emulated) => Basis::Emulated,
            Some(profile) => profile.origin,
            None => self.machine.peak_basis,
        }
    }

    pub(super) fn r_star(&self) -> f64 {
        let fitted = self.profile.as_ref().and_then(|profile| profile.fit.r_star());
        fitted.unwrap_or(self.machine.peak.threshold(self.precision))
    }

    /// Those of the results that its timings and its links come from.
    pub(super) fn caveats(&self) -> Vec<Caveat> {
        let mut caveats = self.profile.as_ref().map(|profile| profile.caveats.clone()).unwrap_or_default();
        add_new(&mut caveats, self.links.iter().flat_map(|links| links.caveats.clone()));
        caveats
    }
}
