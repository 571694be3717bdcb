//! Hopper's warpgroup multiplication. Each warp computes its own 16 rows, and only when it waits for them.

use super::cluster::Cluster;
use super::matrix::{self, Descriptor, Operand};
use super::warp::{Lanes, Warp};
use crate::config::Model;
use crate::error::{Result, ensure};
use crate::ptx::instruction::{Instruction, WgmmaOp};

const ROWS_PER_WARP: usize = 16;
const WARPS_PER_GROUP: usize = 4;

pub struct Product<'a> {
    /// Its targets are the accumulators.
    instruction: &'a Instruction,
    a: Operand,
    b: Operand,
    accumulate: bool,
}

/// Where a lane's accumulator lies in the warp's tile, which is stored column by column.
fn tile_index(accumulator: usize, lane: usize) -> usize {
    let (row, column) = matrix::fragment_position(accumulator, lane);
    column * ROWS_PER_WARP + row
}

impl<'a> Cluster<'a, '_> {
    pub fn wgmma(
        &mut self,
        warp: &mut Warp<'a>,
        op: WgmmaOp,
        instruction: &'a Instruction,
        lanes: Lanes,
    ) -> Result<()> {
        let config = self.device.config;
        ensure!(config.model == Model::H100, IllegalInstruction, "only sm_90a has this instruction");
        ensure!(lanes == Lanes::ALL, IllegalInstruction, "every lane of the warp must take part");
        let source = |n: usize| warp.registers.get(instruction.sources[n], 0);
        match op {
            WgmmaOp::Fence => {}
            WgmmaOp::Multiply { a, b } => {
                let a = Operand { descriptor: Descriptor::decode(source(0), config)?, element: a };
                let b = Operand { descriptor: Descriptor::decode(source(1), config)?, element: b };
                self.device.activity.note_mode(|| format!("wgmma A({a}) B({b})"));
                warp.products.push(Product { instruction, a, b, accumulate: source(2) & 1 == 1 });
            }
            WgmmaOp::Commit => warp.products.commit(),
            WgmmaOp::Wait => {
                let due: Vec<_> = warp.products.take_due(source(0) as usize).collect();
                for chain in due.chunk_by(|one, next| one.instruction.targets == next.instruction.targets) {
                    self.finish_products(warp, chain).map_err(|error| error.within(chain[0].instruction))?;
                }
            }
        }
        Ok(())
    }

    /// Runs products that all have the same accumulators.
    fn finish_products(&mut self, warp: &mut Warp, chain: &[Product]) -> Result<()> {
        let accumulators = &chain[0].instruction.targets;
        let (first_row, columns) = (warp.index as usize % WARPS_PER_GROUP * ROWS_PER_WARP, 2 * accumulators.len());
        let mut tile = vec![0.0; ROWS_PER_WARP * columns];
        for (accumulator, slot) in accumulators.iter().enumerate() {
            for (lane, bits) in warp.registers.row(*slot).iter().enumerate() {
                tile[tile_index(accumulator, lane)] = f32::from_bits(*bits as u32);
            }
        }
        for product in chain {
            let a = product.a.rows(&self.shared, warp.rank, first_row..first_row + ROWS_PER_WARP)?;
            let b = product.b.rows(&self.shared, warp.rank, 0..columns)?;
            let element = product.a.element;
            let flops = matrix::multiply(&a, &b, element.depth(), &mut tile, product.accumulate);
            self.device.activity.count_product(flops, self.device.config.model.relative_cost(element));
        }
        for (accumulator, slot) in accumulators.iter().enumerate() {
            *warp.registers.row_mut(*slot) =
                std::array::from_fn(|lane| tile[tile_index(accumulator, lane)].to_bits().into());
        }
        Ok(())
    }
}
