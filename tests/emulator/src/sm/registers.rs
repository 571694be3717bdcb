//! A warp's registers: 64 bits a lane, whatever the type.
//!
//! The bits above a register's width are unspecified, so every reader narrows what it reads.

use super::warp::{Lanes, WARP_SIZE};
use crate::ptx::instruction::{Instruction, Slot, Source};

pub type Row = [u64; WARP_SIZE];

pub struct Registers {
    cells: Vec<u64>,
    /// The address of the block's shared memory within the cluster.
    shared_base: u32,
}

/// Register files for reuse. An unrolled kernel names megabytes of registers a warp and touches few,
/// so clearing them would cost more than running it.
#[derive(Default)]
pub struct RegisterPool(Vec<Vec<u64>>);

impl RegisterPool {
    pub(super) fn take(&mut self, registers: usize, shared_base: u32) -> Registers {
        let len = registers * WARP_SIZE;
        let cells = self.0.pop().filter(|cells| cells.len() >= len).unwrap_or_else(|| vec![0; len]);
        Registers { cells, shared_base }
    }

    pub(super) fn put_back(&mut self, registers: Registers) {
        self.0.push(registers.cells);
    }
}

impl Registers {
    #[inline]
    pub fn get(&self, source: Source, lane: usize) -> u64 {
        match source {
            Source::Register(slot, offset) => self.row(slot)[lane].wrapping_add_signed(offset),
            Source::Not(slot) => !self.row(slot)[lane],
            Source::Constant(value) => value,
            Source::Shared(offset) => self.shared_base.wrapping_add(offset).into(),
        }
    }

    #[inline]
    pub fn get_u32(&self, source: Source, lane: usize) -> u32 {
        self.get(source, lane) as u32
    }

    #[inline]
    pub fn get_all(&self, source: Source) -> Row {
        match source {
            Source::Register(slot, 0) => *self.row(slot),
            Source::Constant(value) => [value; WARP_SIZE],
            _ => std::array::from_fn(|lane| self.get(source, lane)),
        }
    }

    /// Those of `lanes` in which the predicate holds.
    pub fn holding(&self, predicate: Source, lanes: Lanes) -> Lanes {
        Lanes(lanes.iter().fold(0, |mask, lane| mask | (self.get_u32(predicate, lane) & 1) << lane))
    }

    #[inline]
    pub fn row(&self, slot: Slot) -> &Row {
        &self.cells.as_chunks().0[slot as usize]
    }

    #[inline]
    pub fn row_mut(&mut self, slot: Slot) -> &mut Row {
        &mut self.cells.as_chunks_mut().0[slot as usize]
    }

    #[inline]
    pub fn set(&mut self, slot: Slot, lanes: Lanes, value: impl Fn(usize) -> u64) {
        let row = self.row_mut(slot);
        lanes.iter().for_each(|lane| row[lane] = value(lane));
    }

    /// Sets the first target to a function of the first `N` sources. A source that is not there reads as zero.
    #[inline]
    pub fn compute<const N: usize>(
        &mut self,
        instruction: &Instruction,
        lanes: Lanes,
        function: impl Fn([u64; N]) -> u64,
    ) {
        let sources: [Source; N] = std::array::from_fn(|n| *instruction.sources.get(n).unwrap_or(&Source::Constant(0)));
        let target = instruction.targets[0];
        if lanes == Lanes::ALL {
            let inputs = sources.map(|source| self.get_all(source));
            for (lane, cell) in self.row_mut(target).iter_mut().enumerate() {
                *cell = function(std::array::from_fn(|n| inputs[n][lane]));
            }
        } else {
            for lane in lanes.iter() {
                self.row_mut(target)[lane] = function(sources.map(|source| self.get(source, lane)));
            }
        }
    }
}
