//! A row under a real load: each layer is placed, timed expert by expert, and the layers are averaged.

use rayon::prelude::*;

use super::balance::eplb::{self, Hierarchy};
use super::balance::timed::{LayerCost, PlacementSearch, SlotWeight};
use super::balance::{Balance, unbalanced};
use super::outcome::{Row, Times};
use super::planner::Planner;
use super::slot_times::{SlotTimes, SlowestGpu};
use super::times::{ExpertTimes, GroupStep, times};
use crate::spec::expert_load::{ExpertLoad, LayerLoad};
use crate::spec::placement::Placement;

/// Two times that differ by less than this share are the same but for rounding.
const ROUNDING: f64 = 1e-12;
/// A placement that is less like EPLB's must be faster by this share, since it leans more on the load being right.
const CLEAR_GAIN: f64 = 1e-3;

pub struct PlacedStep<'a> {
    planner: &'a Planner,
    step: GroupStep,
    at_peak: SlotTimes<'a>,
    fitted: Option<SlotTimes<'a>>,
}

impl<'a> PlacedStep<'a> {
    pub fn new(planner: &'a Planner, step: GroupStep) -> Self {
        let loads = planner.load.iter().chain(&planner.placed_from).flat_map(|load| load.layers.values());
        let hottest = loads.map(LayerLoad::hottest).fold(1.0, f64::max);
        let fitted = planner.profile.as_ref().map(|profile| SlotTimes::fitted(planner, step, profile, hottest));
        Self { planner, step, at_peak: SlotTimes::at_peak(planner, step), fitted }
    }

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
        let own = self.planner.model.moe_layers.map_or(usize::MAX, |layers| layers.max(1) as usize);
        let timed = |(placement, load): (&Placement, &LayerLoad)| {
            let at_peak = self.at_peak.slowest(placement, load);
            let gpu = self.fitted.as_ref().map_or(at_peak, |fitted| fitted.slowest(placement, load));
            let communication = self.planner.communication_at_peak(&self.planner.sends_at(self.step, self.lb(&gpu)));
            let peak = times(self.planner.peak_ratio(self.step), &self.experts_at_peak(&at_peak), communication, true);
            ((self.lb(&gpu), gpu.touched), (self.times(&gpu), peak))
        };
        let layers = Vec::from_iter(placements.iter().zip(load.layers.values()).take(own));
        let ((lbs, touched), (times, peaks)): ((Vec<_>, Vec<_>), (Vec<_>, Vec<_>)) =
            layers.into_par_iter().map(timed).unzip();
        let mean = |figures: Vec<f64>| figures.iter().sum::<f64>() / figures.len() as f64;
        self.planner.row_of(self.step, mean(lbs), mean(touched), Times::mean(&times), Times::mean(&peaks))
    }

    fn slots(&self) -> &SlotTimes<'a> {
        self.fitted.as_ref().unwrap_or(&self.at_peak)
    }

    fn lb(&self, gpu: &SlowestGpu) -> f64 {
        gpu.load / self.step.mean_experts(&self.planner.model)
    }

    fn times(&self, gpu: &SlowestGpu) -> Times {
        let Self { planner, step, .. } = *self;
        let communication = planner.fitted_communication(&planner.sends_at(step, self.lb(gpu)));
        let Some(profile) = &planner.profile else {
            return times(planner.peak_ratio(step), &self.experts_at_peak(gpu), communication, true);
        };
        // The range is that of the GPU's mean slot. Its hottest may lie beyond what was timed, too.
        let [mean, hottest] =
            [gpu.load / f64::from(step.slots), gpu.hottest_slot].map(|load| self.slots().around(load));
        let is_extrapolated = [mean, hottest].iter().any(|sides| sides.iter().all(|(_, own)| own.is_extrapolated));
        let factor = mean.iter().filter_map(|(_, own)| own.factor).reduce(f64::max);
        let experts = planner.fitted_experts(profile, step, gpu.parts, factor, is_extrapolated);
        times(step.mean_rows(&planner.model) / planner.r_star(), &experts, communication, planner.overlap)
    }

    /// The shared experts serve the GPU's own tokens. They hide what they can behind the routed ones' other term.
    fn experts_at_peak(&self, gpu: &SlowestGpu) -> ExpertTimes {
        let (routed, peak) = (gpu.parts, self.planner.machine.peak);
        let mut shared = self.planner.shared_at(peak, self.step.tokens.into());
        let least = if shared.weight_read < shared.compute { shared.weight_read } else { shared.compute };
        shared.gemms =
            least.max((routed.weight_read + shared.weight_read).max(routed.compute + shared.compute) - routed.gemms);
        ExpertTimes { routed, shared, factor: None, basis: self.planner.machine.peak_basis }
    }

    /// The fastest placement found whose experts and whose layer both take no longer than under `eplb`.
    fn by_time(&self, load: &LayerLoad, eplb: &Placement) -> Placement {
        let (slots, GroupStep { ep, slots: held, .. }) = (self.slots(), self.step);
        let time = |load: f64| slots.of(load).total().0;
        let search = PlacementSearch { load, gpus: ep as usize, slots: held as usize, time: &time };
        let busiest = slots.slowest(eplb, load);
        let (reference, starts) = (self.times(&busiest), search.starts(eplb));
        let is_no_slower = |own: &Times| {
            (own.layer_us / reference.layer_us).max(own.experts_us / reference.experts_us) <= 1.0 + ROUNDING
        };
        let timed = |own: Placement| (self.times(&slots.slowest(&own, load)), own);
        let [free, capped] = [f64::INFINITY, busiest.load].map(|most| self.layer_cost(&busiest, &reference, most));
        let mut found = Vec::from_iter(starts.iter().map(|start| timed(search.improve(start, &free))));
        // More tokens on one GPU can cost more in communication than they save elsewhere, so these searches forbid them.
        if !found.iter().any(|(own, _)| is_no_slower(own)) {
            found.extend(starts.iter().map(|start| timed(search.improve(start, &capped))));
            found.push(timed(starts[0].clone()));
        }
        // Only where EPLB has an expert twice on a GPU.
        if !found.iter().any(|(own, _)| is_no_slower(own)) {
            let is_enough = |own: &Placement| is_no_slower(&timed(own.clone()).0);
            found.push(timed(search.persist(&found[0].1, &capped, is_enough)));
        }
        let is_better = |own: &Times, best: &Times| match (is_no_slower(own), is_no_slower(best)) {
            (true, true) => own.layer_us < best.layer_us * (1.0 - CLEAR_GAIN),
            (false, false) => own.layer_us < best.layer_us,
            (is_own, _) => is_own,
        };
        let best = found.into_iter().reduce(|best, own| if is_better(&own.0, &best.0) { own } else { best });
        best.map_or_else(|| eplb.clone(), |(_, placement)| placement)
    }

    /// The layer's time near `busiest`, where it is `times`.
    fn layer_cost(&self, busiest: &SlowestGpu, times: &Times, most_load: f64) -> LayerCost {
        let (comm, layer) = (times.comm_us.0, times.layer_us.0);
        let doubled = self.planner.fitted_communication(&self.planner.sends_at(self.step, 2.0 * self.lb(busiest)));
        let comm_per_load = (doubled.time.0 - comm).max(0.0) / busiest.load;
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

impl Planner {
    /// As DeepSeek chooses: hierarchical where the expert groups can be shared out evenly among the group's nodes.
    pub(super) fn hierarchy(&self, ep: u32) -> Hierarchy {
        let groups = self.model.expert_groups.filter(|&groups| groups > 0 && self.model.experts.is_multiple_of(groups));
        let domain = self.machine.domain.or(self.machine.boundary()).filter(|&domain| ep.is_multiple_of(domain));
        match groups.zip(domain.map(|domain| ep / domain)) {
            Some((groups, nodes @ 2..)) if groups.is_multiple_of(nodes) => {
                Hierarchy { groups: groups as usize, nodes: nodes as usize }
            }
            _ => Hierarchy::GLOBAL,
        }
    }
}
