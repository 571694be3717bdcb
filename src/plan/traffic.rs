//! The token copies that the busiest link carries in dispatch. Combine brings as many back.

use super::balance::Balance;
use super::balance::eplb::Hierarchy;
use super::planner::Planner;
use super::serving::Collective;
use super::times::GroupStep;
use crate::spec::model::Model;
use crate::spec::threshold::LARGEST_DECODE;
use crate::spec::traffic::{Copies, chance_of_visit, chance_within_groups};

pub(super) struct Sends {
    pub ep: u32,
    pub tokens: f64,
    /// Never `Usual`.
    pub copies: Copies,
    /// The GPUs of a whole NVLink domain of the group.
    pub near_gpus: u32,
    /// Over one GPU's NVLink, and over one GPU's NIC.
    pub near: f64,
    pub far: f64,
}

/// How one group's tokens are sent.
pub(super) struct GroupTraffic<'a> {
    model: &'a Model,
    step: GroupStep,
    exchange: Collective,
    /// Never `Usual`.
    pub copies: Copies,
    near_gpus: u32,
    /// The router's limit on groups saves traffic only where the placement keeps each group's experts together.
    gpus_keep_groups: bool,
    domains_keep_groups: bool,
    /// `--hot` and `--lb` do not say which GPU is the busiest.
    is_busiest_anywhere: bool,
}

impl<'a> GroupTraffic<'a> {
    pub fn of(planner: &'a Planner, step: GroupStep) -> Self {
        let near_gpus = planner.machine.boundary().map_or(step.ep, |domain| domain.min(step.ep));
        let copies = match planner.copies {
            Copies::Usual if step.tokens > LARGEST_DECODE && near_gpus < step.ep => Copies::PerNode,
            Copies::Usual => Copies::PerExpert,
            asked => asked,
        };
        let is_in_order = planner.balance == Balance::None && step.redundant == 0;
        let is_hierarchical = planner.balance == Balance::Eplb && planner.hierarchy(step.ep) != Hierarchy::GLOBAL;
        Self {
            model: &planner.model,
            step,
            exchange: planner.exchange,
            copies,
            near_gpus,
            gpus_keep_groups: is_in_order,
            domains_keep_groups: is_in_order || is_hierarchical,
            is_busiest_anywhere: planner.hot != 1.0 || planner.lb.is_some(),
        }
    }

    /// The copies of a token that leave its GPU, under even routing.
    pub fn copies_per_token(&self) -> f64 {
        let (ep, near_gpus) = (f64::from(self.step.ep), f64::from(self.near_gpus));
        let to_gpu = self.copies_to_gpu(ep.recip());
        match self.copies {
            _ if self.exchange == Collective::AllGather => ep - 1.0,
            Copies::PerNode => {
                (near_gpus - 1.0) * to_gpu + ((ep / near_gpus).ceil() - 1.0) * self.copies_to_domain(near_gpus / ep)
            }
            _ => (ep - 1.0) * to_gpu,
        }
    }

    /// `shares` has each GPU's share of the group's rows. Every GPU has as many tokens of its own to send.
    pub fn sends(&self, shares: &[f64]) -> Sends {
        let mut sends = self.sends_in_order(shares);
        // The last domain of a group may be part full, and the busiest GPU may be in it.
        if self.is_busiest_anywhere && !self.step.ep.is_multiple_of(self.near_gpus) {
            let mirrored = self.sends_in_order(&Vec::from_iter(shares.iter().rev().copied()));
            sends.near = sends.near.max(mirrored.near);
            sends.far = sends.far.max(mirrored.far);
        }
        sends
    }

    fn sends_in_order(&self, shares: &[f64]) -> Sends {
        let Self { step, copies, near_gpus, .. } = *self;
        let ep = f64::from(step.ep);
        let domains = Vec::from_iter(shares.chunks(near_gpus as usize).map(|shares| self.domain_of(shares)));
        let into_all: f64 = domains.iter().map(|domain| domain.into_domain).sum();
        let is_forwarded = self.exchange == Collective::AllGather || copies == Copies::PerNode;
        let (mut near, mut far) = (0.0_f64, 0.0_f64);
        for DomainTraffic { gpus, into_busiest_gpu, into_domain } in domains {
            // What enters a domain once is shared among its NICs, and handed on over NVLink.
            let (senders, into_nic) =
                if is_forwarded { (ep / gpus, into_domain / gpus) } else { (1.0, into_busiest_gpu) };
            near = near.max(senders * (gpus - 1.0) * into_busiest_gpu);
            far = far.max((ep - gpus) * into_nic).max(into_all - into_domain);
        }
        let tokens = f64::from(step.tokens);
        Sends { ep: step.ep, tokens, copies, near_gpus, near: tokens * near, far: tokens * far }
    }

    fn domain_of(&self, shares: &[f64]) -> DomainTraffic {
        let gpus = shares.len() as f64;
        if self.exchange == Collective::AllGather {
            return DomainTraffic { gpus, into_busiest_gpu: 1.0, into_domain: 1.0 };
        }
        let to_equal_gpus = |same: &[f64]| same.len() as f64 * self.copies_to_gpu(same[0]);
        let into_domain = match self.copies {
            Copies::PerNode => self.copies_to_domain(shares.iter().sum()),
            _ => shares.chunk_by(|a, b| a == b).map(to_equal_gpus).sum(),
        };
        let busiest = shares.iter().copied().fold(0.0, f64::max);
        DomainTraffic { gpus, into_busiest_gpu: self.copies_to_gpu(busiest), into_domain }
    }

    /// Of one token, to a GPU that gets `share` of all rows.
    fn copies_to_gpu(&self, share: f64) -> f64 {
        match self.copies {
            Copies::PerExpert => (f64::from(self.model.top_k) * share.min(1.0)).min(self.step.slots.into()),
            _ => self.chance_of_visit(share, self.gpus_keep_groups),
        }
    }

    fn copies_to_domain(&self, share: f64) -> f64 {
        self.chance_of_visit(share, self.domains_keep_groups)
    }

    fn chance_of_visit(&self, share: f64, keeps_groups: bool) -> f64 {
        let limit = self.model.groups_per_token.zip(self.model.expert_groups);
        match limit.filter(|&(visited, groups)| keeps_groups && (1..groups).contains(&visited) && groups <= MOST_GROUPS)
        {
            Some(limit) => chance_within_groups(self.model.top_k, share, limit),
            None => chance_of_visit(self.model.top_k, share),
        }
    }
}

/// With more groups than this, the ways to pick among them overflow.
const MOST_GROUPS: u32 = 512;

/// Copies of one token.
struct DomainTraffic {
    gpus: f64,
    into_busiest_gpu: f64,
    into_domain: f64,
}
