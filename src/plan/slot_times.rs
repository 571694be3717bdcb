//! The time of one slot at any load. A GPU's time is the sum over its slots.

use super::planner::Planner;
use super::predict::costs::TimeParts;
use super::predict::predictor::Prediction;
use super::predict::work::ExpertWork;
use super::profile::Profile;
use super::times::GroupStep;
use crate::spec::expert_load::LayerLoad;
use crate::spec::placement::Placement;
use crate::spec::units::Micros;

/// A profile is asked at loads this many to a doubling, from 2 to the power of `LOWEST_OCTAVE`.
const STEPS_PER_OCTAVE: f64 = 6.0;
const LOWEST_OCTAVE: f64 = -6.0;

pub struct SlotTimes<'a> {
    planner: &'a Planner,
    step: GroupStep,
    /// By rising load, from 0: a GPU whose slots all have that load. Empty at the peaks.
    predicted: Vec<(f64, Prediction)>,
}

/// What a layer waits for, of the GPUs of a group.
#[derive(Clone, Copy)]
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
        Self { planner, step, predicted: Vec::new() }
    }

    /// For loads up to `hottest`.
    pub fn fitted(planner: &'a Planner, step: GroupStep, profile: &Profile, hottest: f64) -> Self {
        let (own, held) = (Self::at_peak(planner, step), f64::from(step.slots));
        let predict = |load: f64| {
            let touched = own.touched(load);
            profile.predictor.predict(&ExpertWork {
                size: profile.predictor.size_of(&planner.model),
                held,
                touched: held * touched,
                rows: (own.rows(load) / touched).max(1.0),
                tokens: planner.routed_tokens(profile, step),
            })
        };
        let powers = (LOWEST_OCTAVE * STEPS_PER_OCTAVE) as i32..=(hottest.log2() * STEPS_PER_OCTAVE).ceil() as i32;
        let loads = powers.map(|power| (f64::from(power) / STEPS_PER_OCTAVE).exp2());
        let mut predicted = Vec::from_iter(loads.map(|load| (load, predict(load))));
        // A slot without rows leaves only its share of the overhead.
        let lowest = &predicted[0].1;
        let parts = TimeParts { overhead: lowest.parts.overhead, ..TimeParts::default() };
        predicted.insert(0, (0.0, Prediction { parts, ..*lowest }));
        Self { predicted, ..own }
    }

    fn rows(&self, load: f64) -> f64 {
        load * self.step.mean_rows(&self.planner.model)
    }

    /// The chance that the slot gets a row, so that its weights are read.
    fn touched(&self, load: f64) -> f64 {
        self.planner.routing.chance_of_row(self.rows(load), f64::from(self.step.tokens) * f64::from(self.step.ep))
    }

    /// The predictions on either side of `load`.
    pub fn around(&self, load: f64) -> &[(f64, Prediction)] {
        let above = self.predicted.partition_point(|(own, _)| *own < load).max(1).min(self.predicted.len().max(2) - 1);
        self.predicted.get(above - 1..=above).unwrap_or_default()
    }

    pub fn of(&self, load: f64) -> TimeParts {
        let [(low, below), (high, above)] = self.around(load) else {
            let Planner { model, precision, machine, .. } = self.planner;
            let bytes = self.touched(load) * model.parameters() * precision.bytes_per_weight();
            return TimeParts::at_rates(machine.peak, bytes, 2.0 * model.parameters() * self.rows(load));
        };
        let share = (load - low) / (high - low);
        (below.parts.scaled(1.0 - share) + above.parts.scaled(share)).scaled(f64::from(self.step.slots).recip())
    }

    pub fn slowest(&self, placement: &Placement, load: &LayerLoad) -> SlowestGpu {
        let mut most = SlowestGpu { parts: TimeParts::default(), touched: 0.0, load: 0.0, hottest_slot: 0.0 };
        let (mut weight_read, mut compute) = (Micros(0.0), Micros(0.0));
        for mut loads in placement.slot_loads(load) {
            loads.resize(self.step.slots as usize, 0.0);
            let parts = loads.iter().fold(TimeParts::default(), |sum, &load| sum + self.of(load));
            (weight_read, compute) = (weight_read.max(parts.weight_read), compute.max(parts.compute));
            if parts.total() > most.parts.total() {
                (most.parts, most.touched) = (parts, loads.iter().map(|&load| self.touched(load)).sum());
            }
            most.load = most.load.max(loads.iter().sum());
            most.hottest_slot = loads.into_iter().fold(most.hottest_slot, f64::max);
        }
        SlowestGpu { parts: TimeParts { weight_read, compute, ..most.parts }, ..most }
    }
}
