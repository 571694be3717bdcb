//! Which pairs of tiles an unfused layer is tried with. Its two GEMMs share their rows, and so their token tile.

use crate::device::cuda;
use crate::device::cuda::layer::registry::padded;
use crate::measure::shortlist::Pruning;
use crate::record::setup::Setup;
use crate::spec::hardware::{Kernel, Tile};
use crate::spec::model::Gemm;

/// Stricter than for a GEMM, since each pair is a whole layer to build and check.
const PRUNING: Pruning = Pruning { most_passes: 2, drops_padding: true };

pub fn name([gate_up, down]: &[Tile; 2]) -> String {
    if gate_up == down { gate_up.name.clone() } else { format!("{}+{}", gate_up.name, down.name) }
}

/// For `experts` experts of `rows` rows each, or of that many on average unless `is_even`.
pub fn candidates(setup: &Setup, kernel: &Kernel, experts: u32, rows: u32, is_even: bool) -> Vec<[Tile; 2]> {
    let model = padded(&setup.device, &setup.model, kernel.precision);
    let [gate_up, down] = Gemm::BOTH.map(|gemm| {
        let compiled = cuda::tiles_for(&setup.device, kernel, model.shape(gemm), experts, rows);
        let compiled = compiled
            .filter(|_| kernel.compiled_shape)
            .map(|shortlist| [shortlist.production, shortlist.others].concat());
        compiled.unwrap_or_else(|| kernel.tiles.clone())
    });
    let pair = |first: Tile| {
        let second = down.iter().filter(|second| second.tokens == first.tokens).min_by_key(|second| **second != first);
        Some([first, second?.clone()])
    };
    let mut pairs: Vec<_> = gate_up.into_iter().filter_map(pair).collect();
    let is_chosen = |[tile, _]: &[Tile; 2]| setup.config.token_tiles.contains(&tile.tokens);
    if pairs.iter().any(is_chosen) {
        pairs.retain(is_chosen);
    }

    let offered: Vec<_> = pairs.iter().map(|[tile, _]| tile.tokens).collect();
    let can_win = |tokens, rows| PRUNING.keeps(tokens, rows, &offered);
    pairs.retain(|[tile, _]| can_win(tile.tokens, rows) || !is_even && can_win(tile.tokens, 2 * rows));
    pairs
}
