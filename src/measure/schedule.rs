//! What is left to do, as a pure function of the grid and the journal so far.
//! That is why a failed variant and a resumed run need no handling of their own.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::grid::{Grid, GridPoint};
use super::sampler::{FEWEST_SAMPLES, Pace};
use crate::record::journal::{Case, Entry};
use crate::record::point::{Series, TileChoice};
use crate::spec::config::Regime;
use crate::spec::hardware::Tile;
use crate::spec::model::Gemm;
use crate::spec::threshold::Rates;
use crate::spec::units::{Micros, Tbps, Tflops};

/// A tile that passes over the weights this many times more often than another cannot be the fastest.
const HOPELESS_PASSES: u32 = 4;
/// Used only to foretell the time of a sweep.
const USUAL_EFFICIENCY: f64 = 0.6;
const VERIFY_TIME: Micros = Micros(10_000.0);
const CEILINGS_TIME: Micros = Micros(150_000.0);

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Verify the case, then time it briefly.
    Trial(Case),
    /// Bring the device to its sustained temperature with this load.
    Heat(Case),
    /// Let the device cool.
    Rest,
    Ceilings {
        round: u32,
    },
    Visit {
        case: Case,
        regime: Regime,
        round: u32,
    },
}

pub struct Schedule<'a> {
    grid: &'a Grid,
    trials: HashMap<Case, Micros>,
    visited: HashSet<(Case, Regime, u32)>,
    ceilings_taken: HashSet<u32>,
    failed_tiles: HashSet<String>,
}

impl Step {
    pub fn phase(&self, rounds: u32) -> Option<String> {
        match self {
            Self::Trial(_) => Some("verifying and choosing tiles".into()),
            Self::Heat(_) => Some("heating".into()),
            Self::Rest => Some("cooling".into()),
            Self::Ceilings { .. } => None,
            Self::Visit { regime, round, .. } => Some(format!("{regime}, round {} of {rounds}", round + 1)),
        }
    }
}

impl<'a> Schedule<'a> {
    pub fn new(grid: &'a Grid, journal: &[Entry]) -> Self {
        let (trials, visited, ceilings_taken, failed_tiles) = Default::default();
        let mut schedule = Self { grid, trials, visited, ceilings_taken, failed_tiles };
        for entry in journal {
            match entry {
                Entry::Trial { case, time_us } => _ = schedule.trials.insert(case.clone(), *time_us),
                Entry::Visit(visit) => _ = schedule.visited.insert((visit.case.clone(), visit.regime, visit.round)),
                Entry::Ceilings { round, .. } => _ = schedule.ceilings_taken.insert(*round),
                Entry::Failure(failure) => _ = schedule.failed_tiles.insert(failure.tile.clone()),
                _ => {}
            }
        }
        schedule
    }

    /// Trials come first. While there are any, the tiles of the visits after them are only guesses.
    pub fn remaining(&self) -> Vec<Step> {
        let all_series = self.grid.setup.series();
        let candidates = all_series
            .iter()
            .flat_map(|series| self.gemms().flat_map(|(point, gemm)| self.candidates(point, gemm, series.tiles)));
        let untried: BTreeSet<_> = candidates.filter(|case| !self.trials.contains_key(case)).collect();
        let mut steps: Vec<_> = untried.into_iter().map(Step::Trial).collect();
        for same_regime in all_series.chunk_by(|a, b| a.regime == b.regime) {
            steps.extend(self.visits(same_regime));
        }
        steps
    }

    /// The fastest working tile at one point.
    pub fn chosen(&self, point: GridPoint, gemm: Gemm, tiles: TileChoice) -> Option<Case> {
        self.candidates(point, gemm, tiles).min_by(|a, b| self.launch_time(a).0.total_cmp(&self.launch_time(b).0))
    }

    pub fn pace(&self, step: &Step, case: &Case) -> Pace {
        let config = &self.grid.setup.config;
        let (settle, budget, idle) = match step {
            Step::Visit { regime: Regime::Sustained, .. } => (config.settle_ms, config.point_ms, None),
            Step::Visit { regime: Regime::Burst, .. } => (0.0, config.point_ms, Some(config.idle_ms)),
            _ => (config.heat_ms, 0.0, None),
        };
        Pace {
            launch: self.launch_time(case),
            sample: Micros::from_millis(config.sample_ms),
            settle: Micros::from_millis(settle),
            budget: Micros::from_millis(budget),
            idle: idle.map(Micros::from_millis),
        }
    }

    /// The time that `step` takes if sampling never stops early.
    pub fn planned_time(&self, step: &Step) -> Micros {
        match step {
            Step::Rest => Micros::from_millis(self.grid.setup.config.heat_ms),
            Step::Ceilings { .. } => CEILINGS_TIME,
            Step::Trial(case) => VERIFY_TIME + self.launch_time(case) + self.sample_time(case) * 3.0,
            Step::Heat(case) | Step::Visit { case, .. } => {
                let (pace, sample) = (self.pace(step, case), self.sample_time(case));
                let fewest = (sample + pace.idle.unwrap_or_default()) * FEWEST_SAMPLES.into();
                pace.settle.max(sample) + pace.budget.max(fewest)
            }
        }
    }

    fn gemms(&self) -> impl Iterator<Item = (GridPoint, Gemm)> {
        self.grid.points.iter().flat_map(|&point| Gemm::BOTH.map(|gemm| (point, gemm)))
    }

    fn candidates(&self, point: GridPoint, gemm: Gemm, tiles: TileChoice) -> impl Iterator<Item = Case> {
        let kernel = &self.grid.setup.kernel;
        let is_allowed = move |tile: &&Tile| {
            !self.failed_tiles.contains(&tile.name)
                && (tiles == TileChoice::Tuned || Some(tile.tokens) == kernel.production_tokens)
        };
        let passes = move |tile: &Tile| point.rows.div_ceil(tile.tokens);
        let fewest_passes = kernel.tiles.iter().filter(is_allowed).map(passes).min().unwrap_or(1);
        let hopeful =
            kernel.tiles.iter().filter(is_allowed).filter(move |tile| passes(tile) <= HOPELESS_PASSES * fewest_passes);
        hopeful.map(move |tile| Case { gemm, experts: point.experts, rows: point.rows, tile: tile.name.clone() })
    }

    /// Series that choose the same tile at a point share its visits.
    fn visits(&self, same_regime: &[Series]) -> Vec<Step> {
        let (setup, regime) = (&self.grid.setup, same_regime[0].regime);
        let chosen = same_regime
            .iter()
            .flat_map(|series| self.gemms().filter_map(|(point, gemm)| self.chosen(point, gemm, series.tiles)));
        let mut cases = Vec::from_iter(chosen.collect::<BTreeSet<_>>());
        let heaviest = cases.iter().max_by_key(|case| (case.rows, std::cmp::Reverse(case.experts))).cloned();
        let mut random = fastrand::Rng::with_seed(setup.config.seed);
        let mut steps = Vec::new();
        for round in 0..setup.config.rounds {
            if setup.device.gpu.is_none() && regime == setup.series()[0].regime && !self.ceilings_taken.contains(&round)
            {
                steps.push(Step::Ceilings { round });
            }
            random.shuffle(&mut cases);
            let unvisited = cases.iter().filter(|&case| !self.visited.contains(&(case.clone(), regime, round)));
            steps.extend(unvisited.map(|case| Step::Visit { case: case.clone(), regime, round }));
        }
        if let Some(heaviest) = heaviest.filter(|_| !steps.is_empty()) {
            steps.insert(0, if regime == Regime::Sustained { Step::Heat(heaviest) } else { Step::Rest });
        }
        steps
    }

    /// From the case's trial, or else a guess.
    fn launch_time(&self, case: &Case) -> Micros {
        self.trials.get(case).copied().unwrap_or_else(|| {
            let (setup, work) = (&self.grid.setup, self.grid.work(case));
            let weights = work.shape.weights() as f64 * f64::from(case.experts);
            let rows = case.rows.next_multiple_of(work.tile.tokens).into();
            self.guessed_peak().roofline(setup.kernel.precision, weights, rows) * USUAL_EFFICIENCY.recip()
        })
    }

    fn guessed_peak(&self) -> Rates {
        let setup = &self.grid.setup;
        let processors = f64::from(setup.device.processors);
        let Some(gpu) = &setup.device.gpu else {
            return Rates { tbps: Tbps(0.02 * processors.sqrt()), tflops: Tflops(0.1 * processors) };
        };
        let (sheet, precision) = (setup.datasheet.as_ref(), setup.kernel.precision);
        let by_clock = sheet.and_then(|sheet| sheet.tflops_at(precision, setup.device.processors, gpu.max_clock_mhz));
        let tflops =
            by_clock.filter(|rate| rate.0 > 0.0).or(sheet.and_then(|sheet| Some(sheet.peak(precision)?.tflops)));
        Rates { tbps: gpu.memory_tbps.max(Tbps(1e-6)), tflops: tflops.unwrap_or(Tflops(15.0 * processors)) }
    }

    fn sample_time(&self, case: &Case) -> Micros {
        // A GPU's sample holds whole turns through the copies.
        let launches = if self.grid.setup.device.gpu.is_some() { self.grid.copies(case.gemm, case.experts) } else { 1 };
        Micros::from_millis(self.grid.setup.config.sample_ms).max(self.launch_time(case) * launches.into())
    }
}
