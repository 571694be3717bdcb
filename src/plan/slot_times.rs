//! The time of one slot at any load. A GPU's time is the sum over its slots.

use std::sync::OnceLock;

use super::memory::ExpertMemory;
use super::planner::Planner;
use super::predict::costs::TimeParts;
use super::predict::predictor::Prediction;
use super::predict::work::ExpertWork;
use super::profile::Profile;
use super::serving::Collective;
use super::times::GroupStep;
use crate::spec::units::Micros;

/// A profile is asked at loads this many to a doubling, from 2 to the power of `LOWEST_OCTAVE`. Even load is among them.
const STEPS_PER_OCTAVE: f64 = 6.0;
const LOWEST_OCTAVE: f64 = -6.0;
/// Loads that differ by less than this share are the same but for rounding.
const ROUNDING: f64 = 1e-9;

pub struct SlotTimes<'a> {
    planner: &'a Planner,
    step: GroupStep,
    expert_bytes: f64,
    /// `None` at the peaks.
    profile: Option<&'a Profile>,
    /// By rising load, from 0: a GPU whose slots all have that load. Each is predicted when it is first needed.
    predicted: Vec<(f64, OnceLock<Prediction>)>,
}

/// What a layer waits for, of the GPUs of a group.
#[derive(Clone, Copy, Default)]
pub struct SlowestGpu {
    /// `weight_read` and `compute` are each the longest on any GPU.
    pub parts: TimeParts,
    pub touched: f64,
    /// The loads of the busiest GPU and of the busiest slot.
    pub load: f64,
    pub hottest_slot: f64,
}

impl<'a> SlotTimes<'a> {
    pub fn at_peak(planner: &'a Planner, step: GroupStep) -> Self {
        Self { planner, step, expert_bytes: ExpertMemory::of(planner).routed, profile: None, predicted: Vec::new() }
    }

    /// For loads up to `hottest`.
    pub fn fitted(planner: &'a Planner, step: GroupStep, profile: &'a Profile, hottest: f64) -> Self {
        let powers = (LOWEST_OCTAVE * STEPS_PER_OCTAVE) as i32..=(hottest.log2() * STEPS_PER_OCTAVE).ceil() as i32;
        let loads = [0.0].into_iter().chain(powers.map(|power| (f64::from(power) / STEPS_PER_OCTAVE).exp2()));
        let predicted = loads.map(|load| (load, OnceLock::new())).collect();
        Self { profile: Some(profile), predicted, ..Self::at_peak(planner, step) }
    }

    pub fn profile(&self) -> Option<&'a Profile> {
        self.profile
    }

    fn rows(&self, load: f64) -> f64 {
        load * self.step.mean_rows(&self.planner.model)
    }

    /// The chance that the slot gets a row, so that its weights are read.
    fn touched(&self, load: f64) -> f64 {
        self.planner.routing.chance_of_row(self.rows(load), f64::from(self.step.tokens) * f64::from(self.step.ep))
    }

    fn predict(&self, profile: &Profile, index: usize) -> &Prediction {
        let (load, prediction) = &self.predicted[index];
        prediction.get_or_init(|| {
            if index == 0 {
                // A slot without rows leaves only its share of the overhead.
                let lowest = self.predict(profile, 1);
                return Prediction {
                    parts: TimeParts { overhead: lowest.parts.overhead, ..TimeParts::default() },
                    ..*lowest
                };
            }
            // Only a table's layer has routed all the group's tokens, and other timings have no such cost to take off.
            let is_spared = profile.includes_group_routing && self.planner.exchange == Collective::AllToAll;
            let (held, touched) = (f64::from(self.step.slots), self.touched(*load));
            profile.predictor.predict(&ExpertWork {
                size: profile.predictor.size_of(&self.planner.model),
                held,
                touched: held * touched,
                rows: (self.rows(*load) / touched).max(1.0),
                tokens: f64::from(self.step.tokens) * if is_spared { 1.0 } else { self.step.ep.into() },
            })
        })
    }

    /// The predictions on either side of `load`, and how far it lies from the first to the second.
    pub fn around(&self, profile: &Profile, load: f64) -> ([&Prediction; 2], f64) {
        let above = self.predicted.partition_point(|(known, _)| *known < load * (1.0 - ROUNDING));
        let above = above.clamp(1, self.predicted.len() - 1);
        let (low, high) = (self.predicted[above - 1].0, self.predicted[above].0);
        if (load / high - 1.0).abs() <= ROUNDING {
            return ([self.predict(profile, above); 2], 0.0);
        }
        ([above - 1, above].map(|index| self.predict(profile, index)), (load - low) / (high - low))
    }

    pub fn of(&self, load: f64) -> TimeParts {
        let Some(profile) = self.profile else {
            let Planner { model, machine, .. } = self.planner;
            let bytes = self.touched(load) * self.expert_bytes;
            return TimeParts::at_rates(machine.peak, bytes, 2.0 * model.parameters() * self.rows(load));
        };
        let at = |load: f64| {
            let ([below, above], share) = self.around(profile, load);
            (below.parts.scaled(1.0 - share) + above.parts.scaled(share)).scaled(f64::from(self.step.slots).recip())
        };
        // A kernel's time may dip at some row count, which a hot expert's varying rows cannot count on.
        if load > 1.0 { at(load).slower(at(1.0)) } else { at(load) }
    }

    fn of_gpu(&self, loads: &[f64]) -> TimeParts {
        let slots = f64::from(self.step.slots);
        let empty_slots = slots - loads.len() as f64;
        let start = if empty_slots > 0.0 { self.of(0.0).scaled(empty_slots) } else { TimeParts::default() };
        let sum =
            loads.chunk_by(|a, b| a == b).fold(start, |sum, same| sum + self.of(same[0]).scaled(same.len() as f64));
        // With every expert at work, uneven rows are never faster than even ones.
        let has_floor =
            self.profile.is_some() && empty_slots == 0.0 && loads.iter().all(|&load| self.touched(load) == 1.0);
        if has_floor { sum.slower(self.of(loads.iter().sum::<f64>() / slots).scaled(slots)) } else { sum }
    }

    /// `gpus` has the load of each slot, GPU by GPU.
    pub fn slowest(&self, gpus: &[Vec<f64>]) -> SlowestGpu {
        let mut most = SlowestGpu::default();
        let (mut weight_read, mut compute) = (Micros(0.0), Micros(0.0));
        for loads in gpus.chunk_by(|a, b| a == b).map(|same| &same[0]) {
            let parts = self.of_gpu(loads);
            weight_read = weight_read.max(parts.weight_read);
            compute = compute.max(parts.compute);
            if parts.total() > most.parts.total() {
                most.parts = parts;
                most.touched = loads.iter().map(|&load| self.touched(load)).sum();
            }
            most.load = most.load.max(loads.iter().sum());
            most.hottest_slot = loads.iter().copied().fold(most.hottest_slot, f64::max);
        }
        SlowestGpu { parts: TimeParts { weight_read, compute, ..most.parts }, ..most }
    }
}
