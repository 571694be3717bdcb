//! An f32 grouped GEMM that streams packed weights past its rows.
//!
//! Weights are packed in panels, two vectors wide. A panel is read from memory once and then serves all rows
//! from cache, while the next panel is prefetched at an even pace. So reads and arithmetic overlap.

use pulp::{Simd, WithSimd};

use super::simd::{LINE_BYTES, prefetch};

pub const PANEL_VECTORS: usize = 2;
/// 6 rows of 2 vectors, the weights and one input fill 15 of AVX2's 16 registers.
const BLOCK_ROWS: usize = 6;

/// A core fetches more from memory over several streams than over one. K must be a multiple of this.
pub const STREAMS: usize = 4;

/// The k that a panel holds at `position`. Successive k lie in different quarters, so the quarters are read together.
pub fn k_at(position: u64, depth: u64) -> u64 {
    let quarter = depth / STREAMS as u64;
    position % quarter * STREAMS as u64 + position / quarter
}

/// One panel times one expert's rows.
pub struct Panel<'a> {
    /// `[position][column]`.
    pub weights: &'a [f32],
    /// `[row][k]`.
    pub inputs: &'a [f32],
    /// `[row][column]`.
    pub outputs: &'a mut [f32],
}

impl WithSimd for Panel<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let weights = S::as_simd_f32s(self.weights).0.as_chunks::<PANEL_VECTORS>().0;
        let outputs = S::as_mut_simd_f32s(self.outputs).0.as_chunks_mut::<PANEL_VECTORS>().0;
        let blocks = outputs.len().div_ceil(BLOCK_ROWS);
        let mut ahead = Prefetcher {
            next: self.weights.as_ptr_range().end.cast(),
            step: (PANEL_VECTORS * size_of::<S::f32s>()).div_ceil(blocks.max(1)),
        };
        let (mut inputs, mut outputs) = (self.inputs, outputs);
        for blocks_left in (1..=blocks).rev() {
            // Even blocks: a lone last row would leave the FMA units waiting on each other.
            let rows = outputs.len().div_ceil(blocks_left);
            let (block_inputs, block_outputs);
            (block_inputs, inputs) = inputs.split_at(rows * weights.len());
            (block_outputs, outputs) = outputs.split_at_mut(rows);
            match rows {
                1 => block::<S, 1>(simd, weights, block_inputs, block_outputs, &mut ahead),
                2 => block::<S, 2>(simd, weights, block_inputs, block_outputs, &mut ahead),
                3 => block::<S, 3>(simd, weights, block_inputs, block_outputs, &mut ahead),
                4 => block::<S, 4>(simd, weights, block_inputs, block_outputs, &mut ahead),
                5 => block::<S, 5>(simd, weights, block_inputs, block_outputs, &mut ahead),
                _ => block::<S, BLOCK_ROWS>(simd, weights, block_inputs, block_outputs, &mut ahead),
            }
        }
    }
}

/// Walks through the quarters of the next panel together, in the time that all blocks take on this one.
struct Prefetcher {
    next: *const u8,
    step: usize,
}

#[inline(always)]
fn block<S: Simd, const ROWS: usize>(
    simd: S,
    weights: &[[S::f32s; PANEL_VECTORS]],
    inputs: &[f32],
    outputs: &mut [[S::f32s; PANEL_VECTORS]],
    ahead: &mut Prefetcher,
) {
    let depth = weights.len();
    let rows: [&[f32]; ROWS] = std::array::from_fn(|row| &inputs[row * depth..][..depth]);
    let mut sums = [[simd.splat_f32s(0.0); PANEL_VECTORS]; ROWS];
    let mut next = ahead.next;
    let rows = rows.map(|row| &row.as_chunks::<STREAMS>().0[..depth / STREAMS]);
    let quarters: [_; STREAMS] = std::array::from_fn(|stream| &weights[depth / STREAMS * stream..][..depth / STREAMS]);
    let quarter = size_of_val(quarters[0]);
    for k in 0..depth / STREAMS {
        for stream in 0..STREAMS {
            let step = &quarters[stream][k];
            for line in 0..size_of_val(step).div_ceil(LINE_BYTES) {
                prefetch(next.wrapping_add(stream * quarter + line * LINE_BYTES));
            }
            for row in 0..ROWS {
                let input = simd.splat_f32s(rows[row][k][stream]);
                for vector in 0..PANEL_VECTORS {
                    sums[row][vector] = simd.mul_add_e_f32s(input, step[vector], sums[row][vector]);
                }
            }
        }
        next = next.wrapping_add(ahead.step);
    }
    ahead.next = next;
    outputs.copy_from_slice(&sums);
}
