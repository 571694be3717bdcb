//! What a journal already knows about links.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::record::communication::{LinkCase, Roster};
use crate::record::journal::Entry;
use crate::spec::exchange::LinkKernel;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Earlier {
    pub roster: Option<Roster>,
    visited: HashSet<(LinkCase, u32)>,
    failed: HashSet<LinkKernel>,
}

impl Earlier {
    pub fn of(journal: &[Entry]) -> Self {
        let mut earlier = Self::default();
        for entry in journal {
            match entry {
                Entry::Roster(roster) => earlier.roster = Some(roster.clone()),
                Entry::LinkVisit(visit) => _ = earlier.visited.insert((visit.case, visit.round)),
                Entry::LinkFailure { kernel, .. } => _ = earlier.failed.insert(*kernel),
                _ => {}
            }
        }
        earlier
    }

    pub fn left_of(&self, mut visits: Vec<(LinkCase, u32)>) -> Vec<(LinkCase, u32)> {
        visits.retain(|visit| !self.visited.contains(visit) && !self.failed.contains(&visit.0.kernel));
        visits
    }

    /// Whether points taken by `roster` can stand beside the earlier ones.
    pub fn admits(&self, roster: &Roster) -> bool {
        self.visited.is_empty() || self.roster.as_ref() == Some(roster)
    }
}
