//! A workspace's buffers on the GPU, filled there with seeded random data.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::buffer::Buffer;
use super::fill::Filler;
use super::layout::{Layout, Scaled};
use super::padding::Padding;
use crate::device::DeviceError;
use crate::device::random::{Stream, is_varied};
use crate::spec::workload::{Cell, WeightPool, Work, Workspace};

pub struct Operands {
    pub layout: Layout,
    pub tokens: Scaled<Buffer>,
    /// One for each of the workspace's pools.
    pub weights: Vec<Scaled<Buffer>>,
    /// Tells a kernel which rows are whose, in the form of its [`RowLayout`].
    pub routing: Buffer,
    padding: Padding,
    pub output: Buffer,
}

impl Operands {
    pub fn new(stream: &Arc<CudaStream>, sms: u32, layout: Layout, space: &Workspace) -> Result<Self, DeviceError> {
        let filler = Filler::load(stream, sms)?;
        let scale_words = space.pools.iter().map(|pool| layout.scale_words(pool.shape.k)).max().unwrap_or(0);
        let (value_bytes, scale_bytes) =
            (layout.tokens().values.format.bytes(space.inputs), space.rows * scale_words * 4);
        let tokens = Scaled {
            values: random(stream, &filler, layout.tokens().values, value_bytes, value_bytes)?,
            scales: random(stream, &filler, layout.tokens().scales, scale_bytes, scale_bytes)?,
        };
        let pool = |(index, pool)| weight_pool(stream, &filler, layout, layout.weights(index), pool);
        let weights: Vec<_> = space.pools.iter().enumerate().map(pool).collect::<Result<_, _>>()?;
        weights.iter().chain([&tokens]).try_for_each(|operand| check_variety(&operand.values))?;
        let entries = space.pools.iter().map(|pool| pool.distinct_experts).fold(space.rows, u64::max);
        let (routing, output) = (Buffer::new(stream, entries * 4)?, Buffer::new(stream, space.outputs * 2)?);
        Ok(Self { layout, tokens, weights, routing, padding: Padding::new(stream)?, output })
    }

    /// For one GEMM of a layer, whose tokens and routing table an earlier kernel writes. Its weights are pool 0.
    pub fn of_parts(
        stream: &Arc<CudaStream>,
        layout: Layout,
        tokens: Scaled<Buffer>,
        weights: Scaled<Buffer>,
        routing: Buffer,
        output: Buffer,
    ) -> Result<Self, DeviceError> {
        Ok(Self { layout, tokens, weights: vec![weights], routing, padding: Padding::new(stream)?, output })
    }

    /// One row of the tokens as it is on the device, with its scales applied.
    pub fn token_row(&self, work: &Work, row: u64) -> Result<Vec<f32>, DeviceError> {
        let (Scaled { values, scales }, words) = (self.layout.tokens(), self.layout.scale_words(work.shape.k));
        let row_bytes = values.format.bytes(work.shape.k.into());
        let own = self.tokens.values.items(row * row_bytes, row_bytes as usize)?;
        let word = |word| self.tokens.scales.items(4 * work.scale_word(row, word, words), 4);
        let own_scales = (0..words).map(word).collect::<Result<Vec<_>, _>>()?.concat();
        let own_scales = Vec::from_iter(scales.format.values_of(&own_scales));
        let own = values.format.values_of(&own).map(|value| value as f32).collect();
        Ok(self.layout.dequantise(own, |block| own_scales[block as usize]))
    }

    /// Writes the routing table of `work`, and zeroes its padding rows. Both follow the launches that are queued.
    pub fn route(&mut self, work: &Work) -> Result<(), DeviceError> {
        let row_bytes = self.layout.tokens().values.format.bytes(work.shape.k.into());
        let mut padding = Vec::new();
        for (&rows, first) in work.rows.iter().zip(work.first_rows()) {
            let padded = rows.next_multiple_of(work.tile.tokens);
            let [start, end] = [rows, padded].map(|row| (first + u64::from(row)) * row_bytes);
            padding.extend((start < end).then_some(start..end));
        }
        self.padding.move_to(&self.tokens.values, padding)?;
        self.routing.queue_write(0, bytemuck::cast_slice(&work.row_table()))
    }

    /// Fills the output with NaNs, which is all ones in BF16, so that an element that is never written fails its check.
    pub fn poison_output(&self, work: &Work) -> Result<(), DeviceError> {
        self.output.set(work.padded_rows() * u64::from(work.shape.n) * 2, 0xff)
    }

    /// Where `cell` is in the output, counted in values.
    pub fn output_index(work: &Work, cell: Cell) -> u64 {
        (work.first_row(cell.expert) + u64::from(cell.row)) * u64::from(work.shape.n) + u64::from(cell.column)
    }
}

/// The first `distinct_bytes` of `source`, repeated to fill `bytes`.
fn random(
    stream: &Arc<CudaStream>,
    filler: &Filler,
    source: Stream,
    distinct_bytes: u64,
    bytes: u64,
) -> Result<Buffer, DeviceError> {
    let buffer = Buffer::new(stream, bytes)?;
    if distinct_bytes > 0 {
        filler.fill(&buffer, 0, distinct_bytes, source)?;
        buffer.repeat(distinct_bytes)?;
    }
    Ok(buffer)
}

pub fn weight_pool(
    stream: &Arc<CudaStream>,
    filler: &Filler,
    layout: Layout,
    source: Scaled<Stream>,
    pool: &WeightPool,
) -> Result<Scaled<Buffer>, DeviceError> {
    let expert = layout.expert_bytes(pool.shape);
    let pooled = |source, bytes| random(stream, filler, source, pool.distinct_experts * bytes, pool.experts * bytes);
    Ok(Scaled { values: pooled(source.values, expert.values)?, scales: pooled(source.scales, expert.scales)? })
}

pub fn check_variety(buffer: &Buffer) -> Result<(), DeviceError> {
    let mut tail = [0; 2048];
    let Some(offset) = buffer.len().checked_sub(tail.len() as u64) else { return Ok(()) };
    buffer.read(offset, &mut tail)?;
    if is_varied(&tail) {
        Ok(())
    } else {
        Err(DeviceError::Fault("the random operands read back nearly constant".into()))
    }
}
