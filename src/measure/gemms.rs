//! The GEMMs and the ceiling probes of one device, as a suite.

use std::collections::BTreeMap;

use super::grid::Grid;
use super::protocol::Workload;
use super::sampler::Pace;
use super::shortlist::{HOPELESS_PASSES, Pruning};
use super::suite::{CaseGroup, Suite, TileCandidates};
use crate::record::case::{Case, GemmCase, GridPoint};
use crate::record::point::{Series, TileChoice};
use crate::spec::config::{Regime, Sweep};
use crate::spec::hardware::{Kernel, Tile};
use crate::spec::model::Gemm;
use crate::spec::routing::Routing;
use crate::spec::units::Micros;
use crate::spec::workload::Probe;

/// The shares of the peaks that a kernel reaches. They only foretell the time of a sweep.
const USUAL_READ_SHARE: f64 = 0.9;
const USUAL_ARITHMETIC_SHARE: f64 = 0.65;

impl Grid {
    /// Each kernel's series, with each of its points.
    pub fn places(&self) -> impl Iterator<Item = (&Kernel, Series, GridPoint)> {
        let first = Series { regime: self.setup.regimes()[0], tiles: TileChoice::Tuned };
        self.setup.series().into_iter().flat_map(move |(kernel, series)| {
            let takes =
                move |point: &&GridPoint| point.routing == Routing::Even || (series == first && !kernel.even_only);
            self.points.iter().filter(takes).map(move |&point| (kernel, series, point))
        })
    }

    /// The tiles that are tried for one GEMM of a place.
    pub fn slot(
        &self,
        (kernel, series, point): (&Kernel, Series, GridPoint),
        gemm: Gemm,
        can_run: &dyn Fn(&Case) -> bool,
    ) -> TileCandidates {
        let case =
            |tile: &Tile| Case::Gemm(GemmCase { gemm, point, kernel: kernel.name.clone(), tile: tile.name.clone() });
        let mut tiles = self.tiles_at(kernel, series.tiles, point, gemm);
        tiles.retain(|tile| can_run(&case(tile)));
        let offered = Vec::from_iter(tiles.iter().map(|tile| tile.tokens));
        let pruning = Pruning { most_passes: HOPELESS_PASSES, drops_padding: false };
        tiles.into_iter().filter(|tile| pruning.keeps(tile.tokens, point.rows, &offered)).map(case).collect()
    }
}

impl Suite for Grid {
    fn config(&self) -> &Sweep {
        &self.setup.config
    }

    fn regimes(&self) -> Vec<(Regime, String)> {
        self.setup.regimes().into_iter().map(|regime| (regime, regime.to_string())).collect()
    }

    fn rounds(&self) -> u32 {
        self.setup.config.rounds
    }

    /// The kernels take their turn at a point together. The probes run in the first regime.
    fn case_groups(&self, regime: Regime, can_run: &dyn Fn(&Case) -> bool) -> Vec<CaseGroup> {
        let mut turns = BTreeMap::<_, CaseGroup>::new();
        for place in self.places().filter(|(_, series, _)| series.regime == regime) {
            for gemm in Gemm::BOTH {
                turns.entry((gemm, place.2)).or_default().push(self.slot(place, gemm, can_run));
            }
        }
        let has_probes = regime == self.setup.regimes()[0] && !self.needs_ceilings();
        let probes =
            self.probes().into_iter().map(|probe| Case::Probe { probe }).filter(|case| has_probes && can_run(case));
        turns.into_values().chain(probes.map(|case| vec![vec![case]])).collect()
    }

    fn pace(&self, regime: Regime) -> Pace {
        Pace::of(&self.setup.config, regime, self.setup.kernels.len())
    }

    fn workload(&self, case: &Case) -> Workload {
        match case {
            Case::Gemm(case) => Workload::Gemm(self.work(case)),
            Case::Probe { probe } => Workload::Probe(*probe),
            _ => unreachable!("a grid has only GEMMs and probes"),
        }
    }

    fn guess(&self, case: &Case) -> (Micros, u32) {
        let Case::Gemm(case) = case else { return (Micros::from_millis(self.setup.config.sample_ms), 1) };
        let (work, experts) = (self.work(case), f64::from(case.point.experts));
        let (weights, rows) = (work.shape.weights() as f64 * experts, work.padded_rows() as f64 / experts);
        let peak = self.setup.guessed_peak(self.setup.precision);
        let read = peak.tbps.time_for(weights * self.setup.precision.bytes_per_weight()).0 / USUAL_READ_SHARE;
        let arithmetic = peak.tflops.time_for(2.0 * weights * rows).0 / USUAL_ARITHMETIC_SHARE;
        // A real knee is rounded, which spreads the loads over several bands.
        let launch = Micros(read.hypot(arithmetic));
        // A GPU's sample holds whole turns through the copies.
        (launch, if self.needs_ceilings() { 1 } else { work.copies })
    }

    /// Padding rows are zero, and draw next to no power.
    fn flops(&self, case: &Case) -> f64 {
        match case {
            Case::Gemm(case) => {
                let work = self.work(case);
                2.0 * work.shape.weights() as f64 * work.rows.iter().copied().map(f64::from).sum::<f64>()
            }
            Case::Probe { probe: Probe::Matrix } => f64::INFINITY,
            _ => 0.0,
        }
    }

    fn needs_ceilings(&self) -> bool {
        self.setup.device.gpu.is_none()
    }
}
