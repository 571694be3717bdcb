//! The host's cores as a device.

mod ceilings;
mod contention;
mod gemm;
mod host;
mod prefetch;
mod simd;

use std::time::Instant;

pub use host::describe;
use pulp::Arch;
use rayon::prelude::*;

use self::contention::Contention;
use self::gemm::{CHUNK_DEPTH, PANEL_COLUMNS, Panel, pack_inputs};
use self::simd::{Floats, lanes};
use super::random::{Format, Stream};
use super::{Batch, Device, DeviceError, Output, Replays, pool_for, unplanned};
use crate::spec::hardware::{Kernel, Role, Sensors, Tile};
use crate::spec::model::GemmShape;
use crate::spec::precision::Precision;
use crate::spec::threshold::Rates;
use crate::spec::units::Micros;
use crate::spec::workload::{Cell, Work, Workspace};

pub fn kernel() -> Kernel {
    // Any row count is computed without padding.
    let tiles = vec![Tile::new(&format!("1x{PANEL_COLUMNS}"), 1)];
    let shape_multiple = GemmShape { n: PANEL_COLUMNS as u32, k: CHUNK_DEPTH as u32 };
    let version = format!("{}-bit vectors, L1-blocked", lanes() * 32);
    Kernel::new("simd", Role::Native, &version, Precision::F32, tiles, shape_multiple)
}

pub struct Cpu {
    workspace: Workspace,
    inputs: Floats,
    /// `[expert][panel][row][column]`, so that each thread writes a range of its own.
    outputs: Floats,
    /// For each pool, `[expert][panel][k][column]`.
    weights: Vec<Floats>,
    /// For each thread, room for the packed inputs of one expert.
    packed_inputs: Vec<Floats>,
    /// For each pool, the next expert to read, so that the rotation of weight copies goes on from sample to sample.
    cursors: Vec<usize>,
    recorded: Option<(Work, u32)>,
    /// Over the samples since the last `record`.
    contention: Contention,
}

fn input_stream(workspace: &Workspace) -> Stream {
    Stream::new(workspace.seed, 0, Format::Float)
}

/// The weight as the model holds it, before packing.
fn weight(workspace: &Workspace, pool: usize, expert: u64, column: u64, k: u64) -> f64 {
    let (shape, expert) = (workspace.pools[pool].shape, expert % workspace.pools[pool].distinct_experts);
    let index = expert * shape.weights() + column * u64::from(shape.k) + k;
    Stream::new(workspace.seed, 1 + pool as u64, Format::Float).value(index)
}

fn packed_weights(workspace: &Workspace, pool: usize) -> Result<Floats, DeviceError> {
    let (shape, width) = (workspace.pools[pool].shape, PANEL_COLUMNS as u64);
    let (n, depth) = (u64::from(shape.n), u64::from(shape.k));
    Floats::new((workspace.pools[pool].experts * shape.weights()) as usize, |index| {
        let (step, lane) = (index as u64 / width, index as u64 % width);
        let column = step / depth * width + lane;
        weight(workspace, pool, column / n, column % n, step % depth) as f32
    })
}

impl Cpu {
    pub fn open(workspace: &Workspace) -> Result<Self, DeviceError> {
        let pools = 0..workspace.pools.len();
        Ok(Self {
            inputs: Floats::new(workspace.inputs as usize, |index| input_stream(workspace).value(index as u64) as f32)?,
            outputs: Floats::new(workspace.outputs as usize, |_| f32::NAN)?,
            weights: pools.clone().map(|pool| packed_weights(workspace, pool)).collect::<Result<_, _>>()?,
            cursors: vec![0; pools.len()],
            workspace: workspace.clone(),
            packed_inputs: Vec::new(),
            recorded: None,
            contention: Contention::default(),
        })
    }

    /// Allocates what `launch` needs for `work`, so that no sample pays for it.
    fn make_room(&mut self, work: &Work) -> Result<(), DeviceError> {
        let len = work.rows.iter().max().map_or(0, |&rows| rows as usize * work.shape.k as usize);
        if self.packed_inputs.first().is_none_or(|packed| packed.get().len() < len) {
            let threads = 0..rayon::current_num_threads();
            self.packed_inputs = threads.map(|_| Floats::new(len, |_| 0.0)).collect::<Result<_, _>>()?;
        }
        Ok(())
    }

    /// Runs one launch on each of `copies`. A thread keeps its panels throughout, so launches need no barrier.
    ///
    /// Inputs are new to a real layer each time, so every launch packs them again, on the clock.
    fn launch(&mut self, work: &Work, pool: usize, copies: &[usize]) {
        let (width, depth) = (PANEL_COLUMNS, work.shape.k as usize);
        let panels_per_expert = work.shape.n as usize / width;
        let (mut inputs, mut outputs) = (self.inputs.get(), self.outputs.get_mut());
        let mut panels = Vec::new();
        for (expert, &rows) in work.rows.iter().enumerate().filter(|(_, rows)| **rows > 0) {
            let (expert_inputs, expert_outputs);
            (expert_inputs, inputs) = inputs.split_at(rows as usize * depth);
            (expert_outputs, outputs) = outputs.split_at_mut(rows as usize * work.shape.n as usize);
            let numbered = expert_outputs.chunks_mut(rows as usize * width).zip(expert * panels_per_expert..);
            panels.extend(numbered.map(|(outputs, panel)| (panel, expert_inputs, outputs)));
        }
        let (arch, weights) = (Arch::new(), self.weights[pool].get());
        let share = panels.len().div_ceil(rayon::current_num_threads()).max(1);
        panels.par_chunks_mut(share).zip(&mut self.packed_inputs).for_each(|(panels, packed)| {
            for copy in copies {
                for of_expert in panels.chunk_by_mut(|a, b| a.0 / panels_per_expert == b.0 / panels_per_expert) {
                    let unpacked = of_expert[0].1;
                    let inputs = packed.get_mut()[..unpacked.len()].as_chunks_mut().0;
                    pack_inputs(unpacked, unpacked.len() / depth, inputs);
                    for (panel, _, outputs) in of_expert {
                        let first = (copy * work.rows.len() * panels_per_expert + *panel) * width * depth;
                        arch.dispatch(Panel { weights: &weights[first..][..width * depth], inputs, outputs });
                    }
                }
            }
        });
    }

    fn next_copy(&mut self, work: &Work, pool: usize) -> usize {
        let copy = self.cursors[pool].div_ceil(work.rows.len());
        let copy = if copy < work.copies as usize { copy } else { 0 };
        self.cursors[pool] = (copy + 1) * work.rows.len();
        copy
    }

    fn output(&self, work: &Work, pool: usize, copy: u32, cell: Cell) -> Output {
        let (width, depth) = (PANEL_COLUMNS as u64, u64::from(work.shape.k));
        let (row, column) = (u64::from(cell.row), u64::from(cell.column));
        let (first_row, rows) = (work.first_row(cell.expert), u64::from(work.rows[cell.expert as usize]));
        let index = first_row * u64::from(work.shape.n) + (column / width * rows + row) * width + column % width;
        let expert = u64::from(copy) * u64::from(work.experts()) + u64::from(cell.expert);
        let inputs = input_stream(&self.workspace).values((first_row + row) * depth, depth);
        let products = inputs.zip(0..).map(|(input, k)| input * weight(&self.workspace, pool, expert, column, k));
        Output::of_sum(self.outputs.get()[index as usize].into(), products, Precision::F32)
    }
}

impl Device for Cpu {
    fn run_once(&mut self, work: &Work, cells: &[Cell]) -> Result<Vec<Output>, DeviceError> {
        let (pool, copy) = (pool_for(&self.workspace, work)?, work.copies - 1);
        self.make_room(work)?;
        self.outputs.get_mut().fill(f32::NAN);
        self.launch(work, pool, &[copy as usize]);
        Ok(cells.iter().map(|&cell| self.output(work, pool, copy, cell)).collect())
    }

    fn record(&mut self, work: &Work, launches: u32) -> Result<u32, DeviceError> {
        self.make_room(work)?;
        (self.recorded, self.contention) = (Some((work.clone(), launches)), Contention::default());
        Ok(launches)
    }

    fn replay(&mut self, Replays { samples, .. }: Replays) -> Result<Batch, DeviceError> {
        let (work, launches) = self.recorded.clone().ok_or_else(|| unplanned("nothing was recorded"))?;
        let pool = pool_for(&self.workspace, &work)?;
        let mut contention = std::mem::take(&mut self.contention);
        let sample = |_| {
            let copies: Vec<_> = (0..launches).map(|_| self.next_copy(&work, pool)).collect();
            let started = Instant::now();
            self.launch(&work, pool, &copies);
            Micros::from(started.elapsed())
        };
        let (times, host_time) = contention.watch(|| {
            let started = Instant::now();
            // Inside the pool, so that no sample waits for a sleeping thread to wake.
            (rayon::scope(|_| (0..samples).map(sample).collect()), started.elapsed().into())
        });
        let sensors = Sensors { core_wait_share: contention.share(), ..Sensors::default() };
        self.contention = contention;
        Ok(Batch { times, host_time, sensors, ..Batch::default() })
    }

    fn ceilings(&mut self) -> Option<Rates> {
        self.weights.iter().map(Floats::get).max_by_key(|pool| pool.len()).map(ceilings::measure)
    }
}
