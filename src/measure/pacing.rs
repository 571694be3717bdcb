//! How long each step is given, and how long it is expected to take.

use super::sampler::{FEWEST_SAMPLES, Pace};
use super::schedule::{Schedule, Step};
use crate::record::journal::Case;
use crate::spec::config::Regime;
use crate::spec::threshold::Rates;
use crate::spec::units::{Micros, Tbps, Tflops};

/// Used only to foretell the time of a sweep.
const USUAL_EFFICIENCY: f64 = 0.6;
const VERIFY_TIME: Micros = Micros(5_000.0);
const CEILINGS_TIME: Micros = Micros(150_000.0);
/// Another kernel at the same point has already brought the GPU near to this one's power draw.
const SAME_LOAD_SETTLING: f64 = 0.25;

impl Schedule<'_> {
    pub fn pace(&self, step: &Step) -> Pace {
        let (config, kernels) = (&self.grid.setup.config, self.grid.setup.kernels.len() as f64);
        let (settle, budget, regime) = match *step {
            Step::Visit { regime, follows_same_load, .. } => (
                config.settle_ms * if follows_same_load { SAME_LOAD_SETTLING } else { 1.0 },
                config.point_ms / kernels,
                regime,
            ),
            Step::Probe { .. } => (config.settle_ms, config.point_ms, self.grid.setup.regimes()[0]),
            _ => (config.heat_ms, 0.0, Regime::Sustained),
        };
        Pace {
            sample: Micros::from_millis(config.sample_ms),
            settle: Micros::from_millis(if regime == Regime::Sustained { settle } else { 0.0 }),
            budget: Micros::from_millis(budget),
            idle: (regime == Regime::Burst).then(|| Micros::from_millis(config.idle_ms)),
        }
    }

    /// The time that `step` takes if sampling never stops early.
    pub fn planned_time(&self, step: &Step) -> Micros {
        let pace = self.pace(step);
        let sampling = |sample: Micros| {
            pace.settle.max(sample) + pace.budget.max((sample + pace.idle.unwrap_or_default()) * FEWEST_SAMPLES.into())
        };
        match step {
            Step::Rest => pace.settle,
            Step::Ceilings { .. } => CEILINGS_TIME,
            Step::Probe { .. } => sampling(pace.sample),
            Step::Trial(case) => VERIFY_TIME + self.launch_time(case) + self.sample_time(case) * 2.0 + pace.sample,
            Step::Heat(case) | Step::Visit { case, .. } => sampling(self.sample_time(case)),
        }
    }

    /// From the case's trial, or else a guess.
    pub fn launch_time(&self, case: &Case) -> Micros {
        self.trials.get(case).copied().unwrap_or_else(|| {
            let (work, experts) = (self.grid.work(case), f64::from(case.point.experts));
            let (weights, rows) = (work.shape.weights() as f64 * experts, work.padded_rows() as f64 / experts);
            self.guessed_peak().roofline(self.grid.setup.precision, weights, rows) * USUAL_EFFICIENCY.recip()
        })
    }

    fn guessed_peak(&self) -> Rates {
        let setup = &self.grid.setup;
        let processors = f64::from(setup.device.processors);
        let Some(gpu) = &setup.device.gpu else {
            return Rates { tbps: Tbps(0.02 * processors.sqrt()), tflops: Tflops(0.1 * processors) };
        };
        let (sheet, precision) = (setup.datasheet.as_ref(), setup.precision);
        let by_clock = sheet.and_then(|sheet| sheet.tflops_at(precision, setup.device.processors, gpu.max_clock_mhz));
        let tflops =
            by_clock.filter(|rate| rate.0 > 0.0).or(sheet.and_then(|sheet| Some(sheet.peak(precision)?.tflops)));
        Rates { tbps: gpu.memory_tbps.max(Tbps(1e-6)), tflops: tflops.unwrap_or(Tflops(15.0 * processors)) }
    }

    fn sample_time(&self, case: &Case) -> Micros {
        // A GPU's sample holds whole turns through the copies.
        let launches =
            if self.grid.setup.device.gpu.is_some() { self.grid.copies(case.gemm, case.point.experts) } else { 1 };
        Micros::from_millis(self.grid.setup.config.sample_ms).max(self.launch_time(case) * launches.into())
    }
}
