//! Checks every kernel variant that a device can run.

use std::collections::BTreeSet;
use std::time::Duration;

use super::scope::Scope;
use crate::device::cuda::built::{Variant, built};
use crate::device::cuda::jit::compile_all;
use crate::device::{self, DeviceError, select};
use crate::measure::deadline::Deadlines;
use crate::measure::failures::foregone;
use crate::measure::interrupt;
use crate::measure::process::WorkerError;
use crate::measure::protocol::{HuntRaces, Verify, Workload};
use crate::measure::supervisor::Supervisor;
use crate::record::diagnosis::{BuiltKernel, BuiltTile, Check};
use crate::record::result::{Failure, FailureKind};
use crate::spec::hardware::{DeviceId, Hardware, Kernel, Tile};
use crate::spec::model::GemmShape;
use crate::spec::precision::Precision;
use crate::spec::workload::{Work, Workspace};

const RANDOM_CELLS: u32 = 1024;
const SEED: u64 = 1;
/// An odd number of tiles each way, and enough along K to go round the deepest pipeline.
const SHAPE: GemmShape = GemmShape { n: 5 * 128, k: 15 * 128 };
/// Each cluster takes this many tiles or more, so that its ring of stages and its accumulators are reused.
const TILES_PER_CLUSTER: u32 = 4;
/// The fewest output tiles in one pattern of experts: 7 token tiles, by 3 column tiles of up to 256.
const TILES_PER_PATTERN: u32 = 7 * 3;
/// How long each routing is launched over and over. That is several hundred launches on a GPU.
const RACE_HUNT: Duration = Duration::from_millis(40);

/// Adds a check for each variant in `scope`. One worker runs them all, unless one fails.
pub fn check(id: DeviceId, hardware: &Hardware, scope: &Scope, checks: &mut Vec<Check>) -> Result<(), DeviceError> {
    let compiled = select::kernels(hardware, scope.jit)?.into_iter().filter(|kernel| kernel.compiled_shape);
    let mut planned = Vec::new();
    for kernel in select::kernels(hardware, false)?.into_iter().chain(compiled) {
        let tiles = kernel.tiles.iter().filter(|tile| scope.tile.as_ref().is_none_or(|name| *name == tile.name));
        let works: Vec<_> = tiles.map(|tile| awkward_works(&kernel, tile, hardware)).collect();
        if !works.is_empty() && scope.precision.is_none_or(|precision| precision == kernel.precision) {
            planned.push((kernel, works));
        }
    }
    // A kernel that does not compile here fails again in the worker, as its check.
    let all = planned.iter().flat_map(|(kernel, works)| works.iter().flatten().map(|work| (kernel.precision, work)));
    compile_all(device::cuda::jobs(hardware, all)?, &mut |_| interrupt::check())?;

    let (mut supervisor, mut hung) =
        (None, Vec::from_iter(scope.hung.iter().map(|(precision, failure)| in_precision(failure.clone(), *precision))));
    for (kernel, works) in planned {
        let mut workspace = Workspace::holding(kernel.precision, SEED, works.concat());
        // The copies must differ, or a launch could pass on what the one before it left behind.
        workspace.pools.iter_mut().for_each(|pool| pool.distinct_experts = pool.experts);
        let previous = supervisor.take();
        let supervisor =
            supervisor.insert(Supervisor::of_device(id, workspace, Deadlines::of_step(scope.deadline), previous));
        for works in works {
            let (name, tile) = (kernel.name.clone(), works[0].tile.name.clone());
            let check = match foregone(hung.iter(), &name, &variant_name(&tile, kernel.precision)) {
                Some(Failure { kind, detail, .. }) => {
                    let (failure, detail) = (Some(kind), Some(detail));
                    Check { kernel: name, precision: kernel.precision, tile, repeats: 0, failure, detail }
                }
                None => check_variant(supervisor, &kernel, &works)?,
            };
            let own = check.as_failure().filter(|failure| failure.kind == FailureKind::Hang);
            hung.extend(own.map(|failure| in_precision(failure, kernel.precision)));
            checks.push(check);
        }
    }
    if checks.is_empty() {
        return Err(DeviceError::Unusable("no kernel runs here that matches --precision and --tile".into()));
    }
    Ok(())
}

/// A tile is another variant in each precision.
fn variant_name(tile: &str, precision: Precision) -> String {
    format!("{precision} {tile}")
}

fn in_precision(failure: Failure, precision: Precision) -> Failure {
    Failure { tile: variant_name(&failure.tile, precision), ..failure }
}

fn check_variant(supervisor: &mut Supervisor, kernel: &Kernel, works: &[Work]) -> Result<Check, DeviceError> {
    let mut repeats = 0;
    let outcome = works.iter().try_for_each(|work| {
        supervisor.attempt(|group| {
            group.prepare(Workload::Gemm(work.clone()))?;
            group.verify(Verify { random_cells: RANDOM_CELLS, late_rank: None })?;
            if work.rows.iter().any(|&rows| rows > 0) {
                let hunted = group.ask(HuntRaces { time: RACE_HUNT }, 2 * group.deadlines.step)?.swap_remove(0);
                repeats += hunted.map_err(|race| WorkerError::Kernel(FailureKind::WrongOutput, race))?;
            }
            Ok(())
        })
    });
    let (failure, detail) = match outcome.map_err(|error| supervisor.confirm(error)) {
        Ok(()) => (None, None),
        Err(WorkerError::Kernel(kind, detail)) => (Some(kind), Some(detail)),
        Err(WorkerError::Fatal(error)) => return Err(error),
    };
    let (precision, tile) = (kernel.precision, works[0].tile.name.clone());
    Ok(Check { kernel: kernel.name.clone(), precision, tile, repeats, failure, detail })
}

/// Experts that are empty, ragged, exactly one tile, and more than one: enough of them for several waves, then so few
/// that tiles are split along K, and then only empty ones.
fn awkward_works(kernel: &Kernel, tile: &Tile, hardware: &Hardware) -> Vec<Work> {
    let tokens = tile.tokens.max(6);
    let pattern = if kernel.even_only { [11; 7] } else { [0, 1, tokens + 5, 0, tokens, 2 * tokens - 1, 3] };
    let patterns = (TILES_PER_CLUSTER * hardware.processors).div_ceil(TILES_PER_PATTERN);
    let mut routings = vec![pattern.repeat(if hardware.gpu.is_some() { patterns as usize } else { 1 }), pattern.into()];
    routings.dedup();
    // Each expert count would be a kernel of its own.
    routings.truncate(if kernel.compiled_shape { 1 } else { 2 });
    routings.extend((!kernel.even_only).then(|| vec![0; 2]));
    let shape = SHAPE.padded_to(kernel.shape_multiple);
    let work = |rows| Work { kernel: kernel.name.clone(), shape, rows, tile: tile.clone(), copies: 2 };
    routings.into_iter().map(work).collect()
}

pub fn built_in() -> Vec<BuiltKernel> {
    let variants = built().map_or(&[][..], |kernels| kernels.variants);
    let kind = |variant: &Variant| (variant.architecture.to_string(), variant.precision, variant.family);
    let mut variants = Vec::from_iter(variants);
    variants.sort_by_key(|variant| kind(variant));
    let tile = |variant: &&Variant| BuiltTile {
        name: variant.tile,
        cluster: variant.cluster,
        stages: variant.stages,
        shared_bytes: variant.shared_bytes,
        weight_bytes_in_flight: variant.weight_bytes_in_flight(),
    };
    let describe = |variants: &[&Variant]| {
        let (target, precision, family) = kind(variants[0]);
        let sm_counts = Vec::from_iter(variants.iter().filter_map(|variant| variant.sms).collect::<BTreeSet<_>>());
        let tiles = variants.iter().filter(|variant| variant.sms == variants[0].sms).map(tile).collect();
        BuiltKernel { kernel: family, target, precision, sm_counts, tiles }
    };
    variants.chunk_by(|a, b| kind(a) == kind(b)).map(describe).collect()
}
