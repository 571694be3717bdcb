//! Which tiles are candidates at each point.
//!
//! They are chosen when a run is planned and stored in its setup, so that a journal replays without a GPU or NVRTC.

use std::collections::BTreeSet;
use std::iter::repeat;

use crate::device::cuda;
use crate::record::point::TileChoice;
use crate::record::setup::Setup;
use crate::spec::hardware::{Kernel, Shortlist, Tile};
use crate::spec::model::Gemm;

/// A tile that passes over the weights this many times more often than another cannot be the fastest.
pub const HOPELESS_PASSES: u32 = 4;

/// Which token tiles are not worth a trial.
pub struct Pruning {
    /// One that passes over the weights more than this many times as often as another.
    pub most_passes: u32,
    /// Also one that makes as many passes as a smaller tile, and so only adds padding.
    pub drops_padding: bool,
}

impl Pruning {
    pub fn keeps(&self, tokens: u32, rows: u32, offered: &[u32]) -> bool {
        let passes = rows.div_ceil(tokens);
        offered.iter().all(|&other| {
            let only_pads = self.drops_padding && other < tokens && rows.div_ceil(other) == passes;
            passes <= self.most_passes * rows.div_ceil(other) && !only_pads
        })
    }
}

/// Asks each kernel's backend for its tiles at every point.
pub fn choose(setup: &mut Setup, expert_counts: &BTreeSet<u32>) {
    for index in 0..setup.kernels.len() {
        let (Setup { device, config, .. }, kernel) = (&*setup, &setup.kernels[index]);
        if !kernel.compiled_shape && !config.production_tile {
            continue;
        }
        let (mut shortlists, mut tiles) = (Vec::new(), Vec::new());
        for gemm in Gemm::BOTH {
            let shape = setup.padded_shape(&kernel.name, gemm);
            for (&experts, &rows) in expert_counts.iter().flat_map(|count| repeat(count).zip(&config.rows)) {
                let Some(choices) = cuda::tiles_for(device, kernel, shape, experts, rows) else { continue };
                let names = |tiles: &[Tile]| tiles.iter().map(|tile| tile.name.clone()).collect();
                let (production, others) = (names(&choices.production), names(&choices.others));
                shortlists.push(Shortlist { gemm, experts, rows, production, others });
                tiles.extend(choices.production.into_iter().chain(choices.others));
            }
        }
        let kernel = &mut setup.kernels[index];
        kernel.shortlists = shortlists;
        if kernel.compiled_shape {
            tiles.sort_by_key(|tile| (tile.tokens, tile.name.clone()));
            tiles.dedup();
            kernel.tiles = tiles;
        }
    }
}

/// Whether the production series uses `tile` at some point.
pub fn serves_production(kernel: &Kernel, tile: &Tile) -> bool {
    match kernel.shortlists.as_slice() {
        [] => kernel.production_tokens == Some(tile.tokens),
        lists => lists.iter().any(|list| list.production.contains(&tile.name)),
    }
}

/// The tiles of `kernel` that may serve one GEMM with `rows` rows per expert, or that many on average unless `is_even`.
pub fn tiles_at(
    kernel: &Kernel,
    choice: TileChoice,
    (gemm, experts, rows): (Gemm, u32, u32),
    is_even: bool,
) -> Vec<&Tile> {
    let list = kernel.shortlists.iter().find(|list| (list.gemm, list.experts, list.rows) == (gemm, experts, rows));
    let is_production = |tile: &Tile| {
        list.map_or(kernel.production_tokens == Some(tile.tokens), |list| list.production.contains(&tile.name))
    };
    let mut tiles = Vec::from_iter(&kernel.tiles);
    if choice == TileChoice::Production {
        tiles.retain(|tile| is_production(tile));
    } else if kernel.compiled_shape {
        tiles.retain(|tile| is_production(tile) || list.is_some_and(|list| list.others.contains(&tile.name)));
        // Each tile takes seconds to compile, so those that cannot win are left out.
        let offered = Vec::from_iter(tiles.iter().map(|tile| tile.tokens));
        let pruning = Pruning { most_passes: HOPELESS_PASSES, drops_padding: is_even };
        tiles.retain(|tile| is_production(tile) || pruning.keeps(tile.tokens, rows, &offered));
    }
    tiles
}
