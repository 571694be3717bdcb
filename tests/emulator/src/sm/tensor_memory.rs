//! One block's tensor memory: 512 columns of 128 lanes, handed out 32 columns at a time.

use std::ops::Range;

use crate::error::{Result, ensure, error};

pub const LANES: usize = 128;
const COLUMNS: usize = 512;
const COLUMNS_PER_UNIT: usize = 32;

/// The cells are stored column by column, and made at the first allocation.
#[derive(Default)]
pub struct TensorMemory {
    allocated: [bool; COLUMNS / COLUMNS_PER_UNIT],
    cells: Vec<f32>,
}

impl TensorMemory {
    pub fn is_free(&self) -> bool {
        !self.allocated.contains(&true)
    }

    /// Returns the first column.
    pub fn allocate(&mut self, columns: usize) -> Result<usize> {
        let valid = columns.is_power_of_two() && (COLUMNS_PER_UNIT..=COLUMNS).contains(&columns);
        ensure!(
            valid,
            IllegalInstruction,
            "tensor memory comes in powers of two from 32 to 512 columns, not {columns}"
        );
        let mut runs = self.allocated.chunks_mut(columns / COLUMNS_PER_UNIT).enumerate();
        let free = runs.find(|(_, run)| !run.contains(&true));
        let (index, run) =
            free.ok_or_else(|| error!(LaunchFailed, "no {columns} columns of tensor memory are free"))?;
        run.fill(true);
        self.cells.resize(COLUMNS * LANES, f32::from_bits(u32::MAX));
        Ok(index * columns)
    }

    pub fn free(&mut self, first: usize, columns: usize) -> Result<()> {
        let units = self.units(first, columns)?;
        self.allocated[units].fill(false);
        Ok(())
    }

    pub fn columns(&mut self, first: usize, columns: usize) -> Result<&mut [[f32; LANES]]> {
        self.units(first, columns)?;
        Ok(&mut self.cells.as_chunks_mut().0[first..first + columns])
    }

    fn units(&self, first: usize, columns: usize) -> Result<Range<usize>> {
        let units = first / COLUMNS_PER_UNIT..(first + columns).div_ceil(COLUMNS_PER_UNIT);
        let held = self.allocated.get(units.clone()).is_some_and(|units| !units.contains(&false));
        ensure!(held, IllegalAddress, "{columns} columns of tensor memory at {first:#x} are not allocated");
        Ok(units)
    }
}
