//! A row of a plan: each layer's experts are placed, the layer is timed, and the layers are averaged.

use rayon::prelude::*;

use super::balance::eplb;
use super::balance::timed::{LayerCost, PlacementSearch, SlotWeight};
use super::balance::{Balance, unbalanced};
use super::layer::{LayerModel, LayerTimes};
use super::outcome::{Row, Times};
use super::profile::Profile;
use super::times::GroupStep;
use crate::spec::expert_load::{ExpertLoad, LayerLoad};
use crate::spec::placement::Placement;
use crate::spec::units::Bytes;

/// Two times that differ by less than this share are the same but for rounding.
const ROUNDING: f64 = 1e-12;
/// A placement that is less like EPLB's must be faster by this share, since it leans more on the load being right.
const CLEAR_GAIN: f64 = 1e-3;
/// Communication is taken as a line through its times at a load and at this share more.
const LOAD_STEP: f64 = 0.01;

impl LayerModel<'_> {
    /// One for each of the load's layers.
    pub fn place(&self, load: &ExpertLoad) -> Vec<Placement> {
        let GroupStep { ep, slots, redundant, .. } = self.step;
        let by_tokens = |load| eplb::place(load, ep as usize, slots as usize, self.planner.hierarchy(ep));
        let place = |load| match self.planner.balance {
            Balance::None => unbalanced(self.planner.model.experts, ep, redundant),
            Balance::Eplb => by_tokens(load),
            Balance::Time => self.by_time(load, &by_tokens(load)),
        };
        Vec::from_iter(load.layers.values()).into_par_iter().map(place).collect()
    }

    /// A layer that drafts tokens is placed, but is not one of the model's own, which are averaged.
    pub fn row(&self, placements: &[Placement], load: &ExpertLoad) -> Row {
        let Self { planner, step, .. } = *self;
        let counted = planner.model.moe_layers.map_or(usize::MAX, |layers| layers.max(1) as usize);
        let timed = |(placement, load): (&Placement, &LayerLoad)| {
            let gpus = self.slot_loads(placement, load);
            let layer = self.time(&gpus);
            let peak = self.time_at_peak(&gpus, &layer);
            ((layer.gpu.load / step.mean_experts(&planner.model), layer.gpu.touched), (layer.times, peak))
        };
        let layers = Vec::from_iter(placements.iter().zip(load.layers.values()).take(counted));
        let ((lbs, touched), (times, peaks)): ((Vec<_>, Vec<_>), (Vec<_>, Vec<_>)) =
            layers.into_par_iter().map(timed).unzip();
        let mean = |figures: Vec<f64>| figures.iter().sum::<f64>() / figures.len() as f64;
        let supports = |profile: &Profile| {
            profile.predictor.supports(f64::from(step.slots) * profile.predictor.size_of(&planner.model).parameters)
        };
        Row {
            ep: step.ep,
            tokens: step.tokens,
            rows_per_expert: step.mean_rows(&planner.model),
            experts_per_gpu: step.slots,
            redundant: step.redundant,
            touched_experts: mean(touched),
            copies: self.traffic.copies_per_token(),
            lb: mean(lbs),
            weight_bytes: self.memory.bytes(step.slots),
            fits: self.memory.fits(step.slots, Bytes(0)),
            reachable: planner.machine.largest_group().is_none_or(|largest| step.ep <= largest),
            supported: planner.profile.iter().all(supports),
            times: Times::mean(&times),
            peak: Times::mean(&peaks),
        }
    }

    /// The fastest placement found whose experts and whose layer both take no longer than under `eplb`.
    fn by_time(&self, load: &LayerLoad, eplb: &Placement) -> Placement {
        let (slots, GroupStep { ep, slots: held, .. }) = (self.slots(), self.step);
        let time = |load: f64| slots.of(load).total().0;
        let search = PlacementSearch { load, gpus: ep as usize, slots: held as usize, time: &time };
        let under_eplb = self.time(&self.slot_loads(eplb, load));
        let (reference, starts) = (&under_eplb.times, search.starts(eplb));
        let is_no_slower = |times: &Times| {
            (times.layer_us / reference.layer_us).max(times.experts_us / reference.experts_us) <= 1.0 + ROUNDING
        };
        let timed = |placement: Placement| (self.time(&self.slot_loads(&placement, load)).times, placement);
        let [free, capped] = [f64::INFINITY, under_eplb.gpu.load].map(|most| self.layer_cost(&under_eplb, most));
        let mut found = Vec::from_iter(starts.iter().map(|start| timed(search.improve(start, &free))));
        // More tokens on one GPU can cost more in communication than they save elsewhere, so these searches forbid them.
        if !found.iter().any(|(times, _)| is_no_slower(times)) {
            found.extend(starts.iter().map(|start| timed(search.improve(start, &capped))));
            found.push(timed(starts[0].clone()));
        }
        // Only where EPLB has an expert twice on a GPU.
        if !found.iter().any(|(times, _)| is_no_slower(times)) {
            let is_enough = |placement: &Placement| is_no_slower(&timed(placement.clone()).0);
            found.push(timed(search.persist(&found[0].1, &capped, is_enough)));
        }
        let is_better = |times: &Times, best: &Times| match (is_no_slower(times), is_no_slower(best)) {
            (true, true) => times.layer_us < best.layer_us * (1.0 - CLEAR_GAIN),
            (false, false) => times.layer_us < best.layer_us,
            (is_fast_enough, _) => is_fast_enough,
        };
        let best = found.into_iter().reduce(|best, other| if is_better(&other.0, &best.0) { other } else { best });
        best.map_or_else(|| eplb.clone(), |(_, placement)| placement)
    }

    /// The layer's time near that of `layer`.
    fn layer_cost(&self, layer: &LayerTimes, most_load: f64) -> LayerCost {
        let LayerTimes { gpu: busiest, times, shares } = layer;
        let (comm, layer) = (times.comm_us.0, times.layer_us.0);
        let raised = Vec::from_iter(shares.iter().map(|share| share * (1.0 + LOAD_STEP)));
        let raised = self.network.time(&self.traffic.sends(&raised));
        let comm_per_load = (raised.time.0 - comm).max(0.0) / (LOAD_STEP * busiest.load);
        let beside = (times.experts_us + times.shared_us).0;
        LayerCost {
            shared: times.shared_us.0,
            comm_fixed: comm - comm_per_load * busiest.load,
            comm_per_load,
            exposed: if comm > 0.0 && layer > comm { (layer - beside) / comm } else { 0.0 },
            most: SlotWeight { time: times.experts_us.0, load: most_load },
        }
    }
}
