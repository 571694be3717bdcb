//! Blackwell's tensor cores: multiplication from shared memory into tensor memory.

use std::ops::Range;

use super::cluster::Cluster;
use super::instruction_descriptor::InstructionDescriptor;
use super::log::cta_group;
use super::matrix::{self, Descriptor, Operand};
use super::shared::{in_block, rank_of, ranks_in};
use super::tensor_memory::LANES;
use super::warp::{Lanes, WARP_SIZE, Warp};
use crate::config::{Fault, Model};
use crate::error::{Result, ensure, unsupported};
use crate::ptx::instruction::{Instruction, LoadShape, MmaKind, Tcgen05Op};

const ELEMENTS_PER_SCALE: usize = 32;

/// Work that a thread has issued. It is done in order of issue.
pub enum Job {
    CopyScales { ranks: Range<u32>, column: usize, from: Descriptor },
    Multiply(Product),
    Commit { mbarrier: u32, receivers: u16 },
}

pub struct Product {
    /// The blocks that take part. Each holds 128 rows of A and of the result, and its share of the rows of B.
    ranks: Range<u32>,
    column: usize,
    n: usize,
    a: Operand,
    b: Operand,
    /// Those of A and of B.
    scales: Option<(Scales, Scales)>,
    accumulate: bool,
}

/// Where an operand's scale factors are in tensor memory, and at which byte of each cell they start.
#[derive(Clone, Copy)]
struct Scales {
    column: usize,
    byte: usize,
}

impl<'a> Cluster<'a, '_> {
    pub fn tcgen05(
        &mut self,
        warp: &mut Warp,
        op: Tcgen05Op,
        instruction: &'a Instruction,
        lanes: Lanes,
    ) -> Result<()> {
        let config = self.device.config;
        ensure!(config.model == Model::B200, IllegalInstruction, "only the sm_100 family has this instruction");
        let word = |n: usize, lane| warp.registers.get_u32(instruction.sources[n], lane);
        let (tensor_memory, leader) = (&mut self.tensor_memory[warp.rank as usize], lanes.first());
        match op {
            Tcgen05Op::Allocate => {
                let column = tensor_memory.allocate(word(1, leader) as usize)? as u32;
                self.shared.write(word(0, leader), &column.to_le_bytes())?;
            }
            Tcgen05Op::Free => tensor_memory.free(word(0, leader) as usize, word(1, leader) as usize)?,
            Tcgen05Op::Load(shape) => self.load_tensor_memory(warp, shape, instruction, lanes)?,
            Tcgen05Op::CopyScales { pair } => {
                for lane in lanes.iter() {
                    let from = Descriptor::decode(warp.registers.get(instruction.sources[1], lane), config)?;
                    self.device.activity.note_mode(|| format!("tcgen05.cp 32x128b.warpx4 {} {from}", cta_group(pair)));
                    let job = Job::CopyScales { ranks: self.group(warp, pair)?, column: word(0, lane) as usize, from };
                    self.math.push_back((instruction, job));
                }
            }
            Tcgen05Op::Multiply { kind, pair } => {
                for lane in lanes.iter() {
                    let operand = |n: usize| warp.registers.get(instruction.sources[n], lane);
                    let product = self.product(kind, self.group(warp, pair)?, operand)?;
                    let (m, a, b) = (LANES * product.ranks.len(), product.a, product.b);
                    let mode = || format!("tcgen05.mma {kind:?} {} M={m} A({a}) B({b})", cta_group(pair));
                    self.device.activity.note_mode(mode);
                    self.math.push_back((instruction, Job::Multiply(product)));
                }
            }
            Tcgen05Op::Commit { multicast } => {
                for lane in lanes.iter() {
                    let mbarrier = word(0, lane);
                    self.shared.slice(mbarrier, 8)?;
                    let receivers = if multicast { word(1, lane) as u16 } else { 1 << rank_of(mbarrier) };
                    self.math.push_back((instruction, Job::Commit { mbarrier, receivers }));
                }
            }
        }
        Ok(())
    }

    /// The ranks of the warp's own block, or of its pair.
    fn group(&self, warp: &Warp, pair: bool) -> Result<Range<u32>> {
        let ranks = if pair { warp.rank & !1..(warp.rank | 1) + 1 } else { warp.rank..warp.rank + 1 };
        ensure!(ranks.end <= self.launch.shape.blocks_per_cluster(), IllegalInstruction, "the block has no peer");
        Ok(ranks)
    }

    /// The operands are D, A, B, the descriptor, the scales of A and B if there are any, and whether to accumulate.
    fn product(&self, kind: MmaKind, ranks: Range<u32>, operand: impl Fn(usize) -> u64) -> Result<Product> {
        let descriptor = InstructionDescriptor::new(kind, operand(3) as u32)?;
        let ((m, n), blocks) = (descriptor.shape(), ranks.len());
        ensure!(m == LANES * blocks, unsupported!("M = {m} on {blocks} blocks"));
        let valid = n.is_multiple_of(8 * blocks) && (8..=256).contains(&n);
        ensure!(valid, IllegalInstruction, "N cannot be {n} on {blocks} blocks");

        let column = |index: usize| operand(index) as u32 as usize;
        let (scales, accumulate) = if kind == MmaKind::F16 {
            (None, operand(4))
        } else {
            let (a, b) = descriptor.scale_bytes()?;
            (Some((Scales { column: column(4), byte: a }, Scales { column: column(5), byte: b })), operand(6))
        };
        let (a_element, b_element) = descriptor.elements()?;
        Ok(Product {
            ranks,
            column: column(0),
            n,
            a: Operand { descriptor: Descriptor::decode(operand(1), self.device.config)?, element: a_element },
            b: Operand { descriptor: Descriptor::decode(operand(2), self.device.config)?, element: b_element },
            scales,
            accumulate: accumulate & 1 == 1,
        })
    }

    pub fn finish_job(&mut self, job: &Job) -> Result<()> {
        match job {
            Job::CopyScales { ranks, column, from } => {
                ranks.clone().try_for_each(|rank| self.copy_scales(rank, *column, from))
            }
            Job::Multiply(product) => self.multiply(product),
            Job::Commit { mbarrier, receivers } => {
                ranks_in(*receivers).try_for_each(|rank| self.shared.signal(in_block(*mbarrier, rank), 1, 0))
            }
        }
    }

    /// `.32x128b.warpx4`: 32 rows of 16 bytes fill four columns, the same in each quarter of the lanes.
    fn copy_scales(&mut self, rank: u32, column: usize, from: &Descriptor) -> Result<()> {
        let columns = self.tensor_memory[rank as usize].columns(column, 4)?;
        for row in 0..WARP_SIZE {
            let bytes = from.chunk(&self.shared, rank, row as u32, 0)?;
            for (column, word) in columns.iter_mut().zip(bytes.as_chunks().0) {
                column[row..].iter_mut().step_by(WARP_SIZE).for_each(|cell| *cell = f32::from_le_bytes(*word));
            }
        }
        Ok(())
    }

    fn multiply(&mut self, product: &Product) -> Result<()> {
        let (element, depth) = (product.a.element, product.a.element.depth());
        let mut all_of_b = Vec::with_capacity(product.n * depth);
        for rank in product.ranks.clone() {
            all_of_b.extend(product.b.rows(&self.shared, rank, 0..product.n / product.ranks.len())?);
        }
        for rank in product.ranks.clone() {
            let (mut a, mut b) = (product.a.rows(&self.shared, rank, 0..LANES)?, all_of_b.clone());
            if let Some((a_scales, b_scales)) = product.scales {
                self.apply_scales(rank, a_scales, &mut a, depth)?;
                self.apply_scales(rank, b_scales, &mut b, depth)?;
            }
            let d = self.tensor_memory[rank as usize].columns(product.column, product.n)?.as_flattened_mut();
            let flops = matrix::multiply(&a, &b, depth, d, product.accumulate);
            self.device.activity.count_product(flops, self.device.config.model.relative_cost(element));
        }
        Ok(())
    }

    /// The scales of row `r` are in lane `r % 32` of column `r / 32`.
    fn apply_scales(&mut self, rank: u32, scales: Scales, matrix: &mut [f32], depth: usize) -> Result<()> {
        let rows = matrix.chunks_exact_mut(depth);
        let first_column_only = self.device.config.has(&Fault::ScaleColumn);
        let columns = self.tensor_memory[rank as usize].columns(scales.column, rows.len().div_ceil(WARP_SIZE))?;
        for (index, row) in rows.enumerate() {
            let cell = columns[if first_column_only { 0 } else { index / WARP_SIZE }][index % WARP_SIZE];
            let blocks = row.as_chunks_mut::<ELEMENTS_PER_SCALE>().0;
            for (block, code) in blocks.iter_mut().zip(&cell.to_le_bytes()[scales.byte..]) {
                let scale = ue8m0(*code);
                block.iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(())
    }

    /// A warp reads only its own quarter of the lanes, whatever quarter the address names.
    fn load_tensor_memory(
        &mut self,
        warp: &mut Warp,
        shape: LoadShape,
        load: &Instruction,
        lanes: Lanes,
    ) -> Result<()> {
        let address = warp.registers.get_u32(load.sources[0], lanes.first()) as usize;
        let (first_lane, first_column) = ((address >> 16) % WARP_SIZE, address & 0xffff);
        let (name, height, width) = match shape {
            LoadShape::Lanes32Bits32 => ("32x32b", 32, load.targets.len()),
            LoadShape::Lanes16Bits256 => ("16x256b", 16, 2 * load.targets.len()),
        };
        ensure!(first_lane.is_multiple_of(height), IllegalAddress, "{height} lanes cannot start at {first_lane}");
        self.device.activity.note_mode(|| format!("tcgen05.ld {name}"));

        let top = warp.index as usize * WARP_SIZE % LANES + first_lane;
        let columns = self.tensor_memory[warp.rank as usize].columns(first_column, width)?;
        for (register, target) in load.targets.iter().enumerate() {
            warp.registers.set(*target, lanes, |lane| {
                let (row, column) = match shape {
                    LoadShape::Lanes32Bits32 => (lane, register),
                    LoadShape::Lanes16Bits256 => matrix::fragment_position(register, lane),
                };
                columns[column][top + row].to_bits().into()
            });
        }
        Ok(())
    }
}

/// A bare exponent, biased by 127.
fn ue8m0(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}
