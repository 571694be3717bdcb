//! The one formula for a layer's time, from the load of each slot. Even routing is a load like any other.

use super::basis::Basis;
use super::communication::Interconnect;
use super::memory::ExpertMemory;
use super::outcome::Times;
use super::planner::Planner;
use super::predict::costs::TimeParts;
use super::profile::Profile;
use super::slot_times::{SlotTimes, SlowestGpu};
use super::times::{ExpertTimes, GroupStep, times};
use super::traffic::GroupTraffic;
use crate::spec::expert_load::{ExpertLoad, LayerLoad};
use crate::spec::placement::Placement;
use crate::spec::threshold::Rates;

pub struct LayerModel<'a> {
    pub planner: &'a Planner,
    pub step: GroupStep,
    pub(super) traffic: GroupTraffic<'a>,
    pub(super) network: Interconnect<'a>,
    pub(super) memory: ExpertMemory,
    at_peak: SlotTimes<'a>,
    fitted: Option<SlotTimes<'a>>,
}

/// One layer under one placement.
pub struct LayerTimes {
    pub gpu: SlowestGpu,
    pub times: Times,
    /// Each GPU's share of the group's rows.
    pub shares: Vec<f64>,
}

impl<'a> LayerModel<'a> {
    pub fn new(planner: &'a Planner, step: GroupStep) -> Self {
        let fitted = planner.profile.as_ref().map(|profile| {
            let loads = planner.load.iter().chain(&planner.placed_from);
            let hottest = loads.map(ExpertLoad::hottest).fold(planner.hot, f64::max) * planner.lb.unwrap_or(1.0);
            SlotTimes::fitted(planner, step, profile, hottest)
        });
        Self {
            planner,
            step,
            traffic: GroupTraffic::of(planner, step),
            network: Interconnect::of(planner),
            memory: ExpertMemory::of(planner),
            at_peak: SlotTimes::at_peak(planner, step),
            fitted,
        }
    }

    /// From the profile, or without one from the peaks.
    pub fn slots(&self) -> &SlotTimes<'a> {
        self.fitted.as_ref().unwrap_or(&self.at_peak)
    }

    /// The load of each slot, GPU by GPU.
    pub fn slot_loads(&self, placement: &Placement, load: &LayerLoad) -> Vec<Vec<f64>> {
        let mut gpus = placement.slot_loads(load);
        if let Some(lb) = self.planner.lb {
            raise_busiest(&mut gpus, lb);
        }
        gpus
    }

    pub fn time(&self, gpus: &[Vec<f64>]) -> LayerTimes {
        let planner = self.planner;
        let experts = f64::from(planner.model.experts);
        let shares = Vec::from_iter(gpus.iter().map(|loads| loads.iter().sum::<f64>() / experts));
        let gpu = self.slots().slowest(gpus);
        let communication = self.network.time(&self.traffic.sends(&shares));
        let overlaps = planner.overlap || self.fitted.is_none();
        let times = times(self.over(planner.r_star()), &self.experts(self.slots(), &gpu), communication, overlaps);
        LayerTimes { gpu, times, shares }
    }

    /// The same layer as `layer`, with neither a profile nor fitted links.
    pub fn time_at_peak(&self, gpus: &[Vec<f64>], layer: &LayerTimes) -> Times {
        let planner = self.planner;
        let gpu = if self.fitted.is_some() { self.at_peak.slowest(gpus) } else { layer.gpu };
        let sends = self.traffic.sends(&layer.shares);
        let ratio = self.over(planner.machine.peak.threshold(planner.precision));
        times(ratio, &self.experts(&self.at_peak, &gpu), self.network.time_at_peak(&sends), true)
    }

    fn over(&self, r_star: f64) -> f64 {
        self.step.mean_rows(&self.planner.model) / r_star
    }

    fn experts(&self, slots: &SlotTimes, gpu: &SlowestGpu) -> ExpertTimes {
        slots.profile().map_or_else(|| self.experts_at_peak(gpu), |profile| self.fitted_experts(slots, profile, gpu))
    }

    /// The shared experts serve the GPU's own tokens, whatever the load.
    fn shared(&self, rates: Rates) -> TimeParts {
        let model = &self.planner.model;
        let operations = 2.0 * model.shared_experts * model.parameters() * f64::from(self.step.tokens);
        TimeParts::at_rates(rates, self.memory.shared, operations)
    }

    /// The shared experts hide what they can behind the routed ones' other term.
    fn experts_at_peak(&self, gpu: &SlowestGpu) -> ExpertTimes {
        let (routed, machine) = (gpu.parts, &self.planner.machine);
        let mut shared = self.shared(machine.peak);
        let least = if shared.weight_read < shared.compute { shared.weight_read } else { shared.compute };
        let together = (routed.weight_read + shared.weight_read).max(routed.compute + shared.compute);
        shared.gemms = least.max(together - routed.gemms);
        ExpertTimes { routed, shared, factor: None, basis: machine.peak_basis }
    }

    fn fitted_experts(&self, slots: &SlotTimes, profile: &Profile, gpu: &SlowestGpu) -> ExpertTimes {
        // The range is that of the GPU's mean slot. Its hottest may lie beyond what was timed, too.
        let loads = [gpu.load / f64::from(self.step.slots), gpu.hottest_slot];
        let [mean, hottest] = loads.map(|load| slots.around(profile, load).0);
        let is_extrapolated = [mean, hottest].iter().any(|sides| sides.iter().all(|side| side.is_extrapolated));
        let basis = match (is_extrapolated, profile.predictor.has_expert_of(&self.planner.model)) {
            (true, _) => Basis::Extrapolated,
            (false, false) => Basis::Scaled,
            (false, true) => profile.origin,
        };
        let factor = mean.iter().filter_map(|side| side.factor).reduce(f64::max);
        let shared = self.shared(profile.predictor.costs.rates(self.planner.precision));
        ExpertTimes { routed: gpu.parts, shared, factor, basis }
    }
}

/// Moves rows from the others to the busiest GPU, until it has `lb` times the mean, or all of them.
fn raise_busiest(gpus: &mut [Vec<f64>], lb: f64) {
    let totals = Vec::from_iter(gpus.iter().map(|loads| loads.iter().sum::<f64>()));
    let (all, most) = (totals.iter().sum::<f64>(), totals.iter().copied().fold(0.0, f64::max));
    let raised = (lb * all / gpus.len() as f64).min(all);
    let Some(busiest) = totals.iter().position(|&total| total == most).filter(|_| raised > most) else { return };
    for (index, loads) in gpus.iter_mut().enumerate() {
        let factor = if index == busiest { raised / most } else { (all - raised) / (all - most) };
        loads.iter_mut().for_each(|load| *load *= factor);
    }
}
