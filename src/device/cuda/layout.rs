//! Where DeepGEMM expects each operand and scale, and so what any output should be.
//!
//! Tokens are `[row][k]` and weights `[expert][column][k]`. Scales differ by architecture.

use super::built::{Architecture, Variant};
use crate::device::random::{Format, Stream};
use crate::spec::model::GemmShape;
use crate::spec::precision::Precision;
use crate::spec::workload::{Cell, Work, Workspace};

/// A tensor of values and the tensor of their scales.
#[derive(Clone, Copy)]
pub struct Scaled<T> {
    pub values: T,
    pub scales: T,
}

#[derive(Clone, Copy)]
pub struct Layout {
    architecture: Architecture,
    precision: Precision,
    scale_block: u64,
    seed: u64,
}

impl Layout {
    pub fn new(variant: &Variant, seed: u64) -> Self {
        let Variant { architecture, precision, scale_block, .. } = *variant;
        Self { architecture, precision, scale_block: scale_block.into(), seed }
    }

    pub fn tokens(self) -> Scaled<Stream> {
        self.streams(0, Format::E4m3)
    }

    pub fn weights(self, pool: usize) -> Scaled<Stream> {
        self.streams(1 + pool as u64, if self.precision == Precision::Fp4Fp8 { Format::E2m1 } else { Format::E4m3 })
    }

    fn streams(self, tensor: u64, values: Format) -> Scaled<Stream> {
        let scales =
            if self.architecture == Architecture::Blackwell { Format::ExponentScale } else { Format::FloatScale };
        Scaled {
            values: Stream::new(self.seed, 2 * tensor, values),
            scales: Stream::new(self.seed, 2 * tensor + 1, scales),
        }
    }

    /// The scales in one 32-bit word.
    fn scales_per_word(self) -> u64 {
        32 / self.tokens().scales.format.bits()
    }

    /// The 32-bit words that hold the scales of one row of length `k`.
    pub fn scale_words(self, k: u32) -> u64 {
        u64::from(k).div_ceil(self.scale_block * self.scales_per_word())
    }

    /// The bytes of one expert.
    pub fn expert_bytes(self, shape: GemmShape) -> Scaled<u64> {
        let scaled_rows = match self.architecture {
            Architecture::Blackwell => u64::from(shape.n),
            Architecture::Hopper => u64::from(shape.n) / self.scale_block,
        };
        Scaled {
            values: self.weights(0).values.format.bytes(shape.weights()),
            scales: scaled_rows * self.scale_words(shape.k) * 4,
        }
    }

    /// Scales for each row lie `[word][row]`, so that a tile's are adjacent.
    fn row_scale_index(self, row: u64, rows: u64, block: u64) -> u64 {
        let per_word = self.scales_per_word();
        (block / per_word * rows + row) * per_word + block % per_word
    }

    fn weight_scale_index(self, shape: GemmShape, expert: u64, column: u64, block: u64) -> u64 {
        let first = expert * self.expert_bytes(shape).scales / 4 * self.scales_per_word();
        match self.architecture {
            Architecture::Blackwell => first + self.row_scale_index(column, shape.n.into(), block),
            // One scale serves a square of weights, and they lie `[column][k]`.
            Architecture::Hopper => first + column / self.scale_block * self.scale_words(shape.k) + block,
        }
    }

    /// The terms that sum to `cell`, when `work` runs on copy `copy` of pool `pool`.
    pub fn products(
        self,
        space: &Workspace,
        pool: usize,
        copy: u32,
        work: &Work,
        cell: Cell,
    ) -> impl Iterator<Item = f64> {
        let (shape, rows) = (work.shape, work.padded_rows());
        let (k, column) = (u64::from(shape.k), u64::from(cell.column));
        let row = work.first_row(cell.expert) + u64::from(cell.row);
        let expert = u64::from(copy) * u64::from(work.experts()) + u64::from(cell.expert);
        let expert = expert % space.pools[pool].distinct_experts;
        let (tokens, weights) = (self.tokens(), self.weights(pool));
        (0..k / self.scale_block).flat_map(move |block| {
            let scale = tokens.scales.value(self.row_scale_index(row, rows, block))
                * weights.scales.value(self.weight_scale_index(shape, expert, column, block));
            let start = block * self.scale_block;
            let inputs = tokens.values.values(row * k + start, self.scale_block);
            let factors = weights.values.values(expert * shape.weights() + column * k + start, self.scale_block);
            inputs.zip(factors).map(move |(input, factor)| input * factor * scale)
        })
    }
}
