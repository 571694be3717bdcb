//! A workspace's buffers on the GPU, filled there with seeded random data.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use half::bf16;

use super::buffer::Buffer;
use super::built::built;
use super::launch::{Function, argument};
use super::layout::{Layout, Scaled};
use crate::device::DeviceError;
use crate::device::random::{Format, Stream, is_varied};
use crate::spec::workload::{Cell, Work, Workspace};

const FILL_THREADS: u32 = 256;
const FILL_BLOCKS_PER_SM: u32 = 8;

pub struct Operands {
    pub layout: Layout,
    pub tokens: Scaled<Buffer>,
    /// One for each of the workspace's pools.
    pub weights: Vec<Scaled<Buffer>>,
    /// Each row's expert, or -1 for padding.
    pub row_experts: Buffer,
    pub output: Buffer,
}

impl Operands {
    pub fn new(stream: &Arc<CudaStream>, sms: u32, layout: Layout, space: &Workspace) -> Result<Self, DeviceError> {
        let fill = Function::of_probe(stream, &built()?.fill, sms * FILL_BLOCKS_PER_SM, FILL_THREADS)?;
        let random = |source: Stream, distinct_bytes: u64, bytes: u64| -> Result<Buffer, DeviceError> {
            let buffer = Buffer::new(stream, bytes)?;
            fill_start(&fill, &buffer, source, distinct_bytes)?;
            buffer.repeat(distinct_bytes.max(1))?;
            Ok(buffer)
        };

        let scale_words = space.pools.iter().map(|pool| layout.scale_words(pool.shape.k)).max().unwrap_or(0);
        let scale_bytes = space.rows * scale_words * 4;
        let tokens = Scaled {
            values: random(layout.tokens().values, space.inputs, space.inputs)?,
            scales: random(layout.tokens().scales, scale_bytes, scale_bytes)?,
        };
        let mut weights = Vec::new();
        for (index, pool) in space.pools.iter().enumerate() {
            let (source, expert) = (layout.weights(index), layout.expert_bytes(pool.shape));
            let pooled = |source, bytes| random(source, pool.distinct_experts * bytes, pool.experts * bytes);
            weights.push(Scaled {
                values: pooled(source.values, expert.values)?,
                scales: pooled(source.scales, expert.scales)?,
            });
        }
        weights.iter().chain([&tokens]).try_for_each(|operand| check_variety(&operand.values))?;
        let (row_experts, output) = (Buffer::new(stream, space.rows * 4)?, Buffer::new(stream, space.outputs * 2)?);
        Ok(Self { layout, tokens, weights, row_experts, output })
    }

    pub fn route(&self, work: &Work) -> Result<(), DeviceError> {
        let rows_of = |(&rows, expert): (&u32, i32)| {
            (0..rows.next_multiple_of(work.tile.tokens)).map(move |row| if row < rows { expert } else { -1 })
        };
        let table: Vec<i32> = work.rows.iter().zip(0..).flat_map(rows_of).collect();
        if table.is_empty() { Ok(()) } else { self.row_experts.write(bytemuck::cast_slice(&table)) }
    }

    /// All ones is a NaN in BF16.
    pub fn poison_output(&self, work: &Work) -> Result<(), DeviceError> {
        self.output.set(work.padded_rows() * u64::from(work.shape.n) * 2, 0xff)
    }

    pub fn read_output(&self, work: &Work, cell: Cell) -> Result<f64, DeviceError> {
        let row = work.first_row(cell.expert) + u64::from(cell.row);
        let mut bytes = [0; 2];
        self.output.read((row * u64::from(work.shape.n) + u64::from(cell.column)) * 2, &mut bytes)?;
        Ok(bf16::from_le_bytes(bytes).to_f64())
    }
}

fn fill_start(fill: &Function, buffer: &Buffer, source: Stream, bytes: u64) -> Result<(), DeviceError> {
    let words = bytes.div_ceil(8);
    let address = buffer.span(0, words * 8)?;
    let (mask, offset) = source.format.mask_and_offset();
    let is_e4m3 = u32::from(source.format == Format::E4m3);
    let mut arguments = [
        argument(&address),
        argument(&words),
        argument(&source.key),
        argument(&mask),
        argument(&offset),
        argument(&is_e4m3),
    ];
    // SAFETY: these are the parameters of kernels/probe/fill.cu, which writes only the span checked above.
    unsafe { fill.launch(&mut arguments) }
}

fn check_variety(buffer: &Buffer) -> Result<(), DeviceError> {
    let mut tail = [0; 2048];
    let Some(offset) = buffer.len().checked_sub(tail.len() as u64) else { return Ok(()) };
    buffer.read(offset, &mut tail)?;
    if is_varied(&tail) {
        Ok(())
    } else {
        Err(DeviceError::Fault("the random operands read back nearly constant".into()))
    }
}
