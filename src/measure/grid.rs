//! Turns a config into the points that this device will run, and the work of each.

use std::collections::BTreeSet;

use crate::record::journal::Case;
use crate::record::setup::Setup;
use crate::spec::hardware::Tile;
use crate::spec::input::InputError;
use crate::spec::model::Gemm;
use crate::spec::units::Bytes;
use crate::spec::workload::{Work, Workspace};

/// This many caches' worth of other weights is read before any come round again.
const ROTATED_CACHES: f64 = 3.0;
/// Fewer cannot give the interval its term for expert counts.
const FEWEST_EXPERT_COUNTS: usize = 3;
/// A CPU config's expert counts are for this many threads.
const THREADS_PER_SHARE: u32 = 8;
/// A sample is one graph with a launch for each copy.
const MOST_COPIES: u32 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GridPoint {
    pub experts: u32,
    pub rows: u32,
}

pub struct Grid {
    pub setup: Setup,
    pub points: Vec<GridPoint>,
    /// What differs from what was asked, for the user to read.
    pub warnings: Vec<String>,
}

impl Grid {
    pub fn new(mut setup: Setup) -> Result<Self, InputError> {
        keep_chosen_tiles(&mut setup)?;
        let rows = &setup.config.rows;
        let points = expert_counts(&setup)
            .into_iter()
            .flat_map(|experts| rows.iter().map(move |&rows| GridPoint { experts, rows }));
        let mut grid = Self { points: points.collect(), warnings: Vec::new(), setup };
        grid.check_shapes()?;
        grid.drop_what_does_not_fit()?;
        Ok(grid)
    }

    pub fn work(&self, case: &Case) -> Work {
        let tile = self.setup.kernel.tiles.iter().find(|tile| tile.name == case.tile);
        self.work_on(
            case.gemm,
            GridPoint { experts: case.experts, rows: case.rows },
            tile.unwrap_or(&self.setup.kernel.tiles[0]),
        )
    }

    fn work_on(&self, gemm: Gemm, point: GridPoint, tile: &Tile) -> Work {
        Work {
            kernel: self.setup.kernel.name.clone(),
            shape: self.setup.padded_shape(gemm),
            rows: vec![point.rows; point.experts as usize],
            tile: tile.clone(),
            copies: self.copies(gemm, point.experts),
        }
    }

    /// The bytes of one copy of the weights.
    pub fn weight_bytes(&self, gemm: Gemm, experts: u32) -> f64 {
        f64::from(experts)
            * self.setup.padded_shape(gemm).weights() as f64
            * self.setup.kernel.precision.bytes_per_weight()
    }

    pub fn copies(&self, gemm: Gemm, experts: u32) -> u32 {
        let others = ROTATED_CACHES * self.setup.device.cache_bytes.0 as f64 / self.weight_bytes(gemm, experts);
        if self.setup.config.rotate { (others.ceil() + 1.0) as u32 } else { 1 }
    }

    pub fn workspace(&self) -> Workspace {
        self.workspace_for(&self.points)
    }

    fn workspace_for(&self, points: &[GridPoint]) -> Workspace {
        let tiles = &self.setup.kernel.tiles;
        let works = points.iter().flat_map(|&point| {
            let most_padded =
                tiles.iter().max_by_key(|tile| point.rows.next_multiple_of(tile.tokens)).unwrap_or(&tiles[0]);
            Gemm::BOTH.map(|gemm| self.work_on(gemm, point, most_padded))
        });
        Workspace::holding(self.setup.kernel.precision, self.setup.config.seed, works)
    }

    fn check_shapes(&mut self) -> Result<(), InputError> {
        let (kernel, fewest_experts) = (&self.setup.kernel, self.points[0].experts);
        for gemm in Gemm::BOTH {
            let (asked, padded) = (self.setup.model.shape(gemm), self.setup.padded_shape(gemm));
            if padded.k > kernel.largest_k {
                return Err(InputError(format!(
                    "the {gemm} GEMM has K = {}, and {} takes at most {} on this GPU; \
                     measure one tensor-parallel shard by setting `expert_size`",
                    padded.k, kernel.name, kernel.largest_k
                )));
            }
            if self.copies(gemm, fewest_experts) > MOST_COPIES {
                return Err(InputError(format!(
                    "{fewest_experts} expert(s) of {padded} are too small to rotate past a cache of {}; \
                     use larger experts, or more of them",
                    self.setup.device.cache_bytes
                )));
            }
            if asked != padded {
                let extra = 100.0 * (padded.weights() as f64 / asked.weights() as f64 - 1.0);
                self.warnings.push(format!(
                    "the {gemm} GEMM is padded from {asked} to {padded} ({extra:.1}% more weights), as {} needs; \
                     times and rates include the padding",
                    kernel.name
                ));
            }
        }
        Ok(())
    }

    /// Takes points from the smallest up, while their shared buffers fit.
    fn drop_what_does_not_fit(&mut self) -> Result<(), InputError> {
        let device = &self.setup.device;
        // The rest is for the driver, or for whatever else the host runs.
        let budget = Bytes((device.memory_bytes.0 as f64 * if device.gpu.is_some() { 0.9 } else { 0.5 }) as u64);
        let fits = |points: &[GridPoint]| {
            let workspace = self.workspace_for(points);
            // Tile coordinates are 32-bit, though the addresses made from them are not.
            let coordinates = workspace.pools.iter().map(|pool| pool.distinct_experts * u64::from(pool.shape.n));
            workspace.bytes() <= budget && coordinates.chain([workspace.rows]).all(|largest| largest < 1 << 31)
        };
        let mut points = self.points.clone();
        points.sort_by_cached_key(|&point| self.workspace_for(&[point]).bytes());
        let counts: Vec<_> = (1..=points.len()).collect();
        let kept = counts.partition_point(|&count| fits(&points[..count]));
        if kept == 0 {
            let needed = self.workspace_for(&points[..1]).bytes();
            let fix = "use a smaller model or fewer experts";
            return Err(InputError(format!(
                "the smallest point needs {needed}, and the device has {budget} to spare; {fix}"
            )));
        }
        let dropped: BTreeSet<_> = points.drain(kept..).collect();
        if !dropped.is_empty() {
            let names: Vec<_> = dropped.iter().map(|point| format!("{}×{}", point.experts, point.rows)).collect();
            self.warnings.push(format!(
                "these points (experts×rows) do not fit in {budget}, and are left out: {}",
                names.join(", ")
            ));
            self.points.retain(|point| !dropped.contains(point));
        }
        Ok(())
    }
}

fn keep_chosen_tiles(setup: &mut Setup) -> Result<(), InputError> {
    let (chosen, kernel) = (&setup.config.token_tiles, &mut setup.kernel);
    // The CPU kernel pads nothing, so it has no tile to choose.
    if chosen.is_empty() || setup.device.gpu.is_none() {
        return Ok(());
    }
    let offered: BTreeSet<_> = kernel.tiles.iter().map(|tile| tile.tokens).collect();
    let held = kernel.production_tokens.filter(|_| setup.config.production_tile);
    if !chosen.iter().any(|tokens| offered.contains(tokens)) {
        return Err(InputError(format!(
            "`token_tiles` names no tile of {} on this GPU; choose from {offered:?}",
            kernel.name
        )));
    }
    kernel.tiles.retain(|tile| chosen.contains(&tile.tokens) || held == Some(tile.tokens));
    Ok(())
}

fn expert_counts(setup: &Setup) -> BTreeSet<u32> {
    let (config, total) = (&setup.config, setup.model.experts);
    let shares = if setup.device.gpu.is_some() { 1 } else { setup.device.processors.div_ceil(THREADS_PER_SHARE) };
    let by_ep = config.ep.iter().map(|&ep| total.div_ceil(ep));
    let mut counts: BTreeSet<_> = config.experts.iter().map(|experts| experts * shares).chain(by_ep).collect();
    // With few experts, several EP sizes give the same count. Narrower EP makes up the number.
    while counts.len() < config.ep.len().min(FEWEST_EXPERT_COUNTS) {
        counts.insert(2 * counts.last().unwrap_or(&1));
    }
    counts
}
