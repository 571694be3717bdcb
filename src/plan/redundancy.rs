//! How many slots each GPU gets, and the row that follows.

use super::balance::{Balance, Redundant};
use super::layer::LayerModel;
use super::memory::ExpertMemory;
use super::outcome::Row;
use super::planner::Planner;
use super::times::GroupStep;
use crate::spec::expert_load::{ExpertLoad, LayerLoad};
use crate::spec::placement::Placement;
use crate::spec::units::Bytes;

/// `auto` adds a slot to each GPU only if a layer is then faster by more than this factor.
const WORTH_A_SLOT: f64 = 1.005;
/// It stops after this many slots in a row that are not, or at `MOST_SPARE_SLOTS` on each GPU.
const PATIENCE: u32 = 2;
const MOST_SPARE_SLOTS: u32 = 16;

impl Planner {
    /// `kv` is the memory that the KV cache needs beside the experts.
    pub(super) fn row(&self, tokens: u32, ep: u32, kv: Bytes) -> Row {
        self.placed_row(tokens, ep, kv).0
    }

    /// With the placement of each layer of the load.
    pub(super) fn placed_row(&self, tokens: u32, ep: u32, kv: Bytes) -> (Row, Vec<Placement>) {
        let asked = if let Redundant::AtLeast(count) = self.redundant { count } else { 0 };
        let fewest = self.step(tokens, ep, asked);
        let load = match &self.load {
            Some(load) => load,
            None => &ExpertLoad::of_layer(LayerLoad::hot(self.model.experts, self.hot)),
        };
        // The count is chosen, like the placement, without a look at the load that it is judged on.
        let known = self.placed_from.as_ref().unwrap_or(load);
        let place = |step| {
            let placed = LayerModel::new(self, step);
            let placements = placed.place(known);
            (placed.row(&placements, known), placements, placed)
        };
        let mut best = place(fewest);
        let most_slots = if self.redundant == Redundant::Auto { fewest.slots + MOST_SPARE_SLOTS } else { 0 };
        for slots in fewest.slots + 1..=most_slots.min(self.model.experts) {
            let step = self.step(tokens, ep, slots * ep - self.model.experts);
            if slots > best.0.experts_per_gpu + PATIENCE || ExpertMemory::of(self).fits(slots, kv) == Some(false) {
                break;
            }
            let next = place(step);
            let worth = WORTH_A_SLOT.powf((slots - best.0.experts_per_gpu).into());
            if next.0.times.layer_us * worth < best.0.times.layer_us {
                best = next;
            }
        }
        let (row, placements, placed) = best;
        (if self.placed_from.is_some() { placed.row(&placements, load) } else { row }, placements)
    }

    /// Every GPU has as many slots, so `redundant` is rounded up. Only experts in order may be dealt unevenly.
    pub(super) fn step(&self, tokens: u32, ep: u32, redundant: u32) -> GroupStep {
        let experts = self.model.experts;
        let slots = (experts + redundant).div_ceil(ep).min(experts);
        let is_even = redundant > 0 || self.balance != Balance::None;
        GroupStep { tokens, ep, slots, redundant: if is_even { slots * ep - experts } else { 0 } }
    }
}
