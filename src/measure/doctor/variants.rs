//! Checks every kernel variant that a device can run.

use std::collections::BTreeSet;

use super::Scope;
use crate::device::cuda::built::{Variant, built};
use crate::device::{self, DeviceError};
use crate::measure::process::Setback;
use crate::measure::supervisor::Supervisor;
use crate::record::diagnosis::{BuiltKernel, BuiltTile, Check};
use crate::spec::hardware::{DeviceId, Hardware, Kernel, Tile};
use crate::spec::model::GemmShape;
use crate::spec::workload::{Work, Workspace};

const RANDOM_CELLS: u32 = 1024;
const SEED: u64 = 1;
/// An odd number of tiles each way, and enough along K to go round the deepest pipeline.
const SHAPE: GemmShape = GemmShape { n: 5 * 128, k: 15 * 128 };
/// The pattern of experts is repeated for each so many SMs, so that some CTAs take several tiles.
const SMS_PER_PATTERN: u32 = 28;

/// Adds a check for each variant in `scope`. One worker runs them all, unless one fails.
pub fn check(id: DeviceId, hardware: &Hardware, scope: &Scope, checks: &mut Vec<Check>) -> Result<(), DeviceError> {
    let mut supervisor = None;
    for kernel in device::kernels(hardware)? {
        let tiles = kernel.tiles.iter().filter(|tile| scope.tile.as_ref().is_none_or(|name| *name == tile.name));
        let works: Vec<_> = tiles.map(|tile| awkward_work(&kernel, tile, hardware.processors)).collect();
        if works.is_empty() || scope.precision.is_some_and(|precision| precision != kernel.precision) {
            continue;
        }
        let workspace = Workspace::holding(kernel.precision, SEED, works.clone());
        let supervisor = supervisor.get_or_insert_with(|| Supervisor::new(id, workspace.clone(), scope.deadline));
        supervisor.switch_to(workspace)?;
        for work in works {
            checks.push(check_variant(supervisor, &kernel, work)?);
        }
    }
    if checks.is_empty() {
        return Err(DeviceError::Unusable("no kernel runs here that matches --precision and --tile".into()));
    }
    Ok(())
}

fn check_variant(supervisor: &mut Supervisor, kernel: &Kernel, work: Work) -> Result<Check, DeviceError> {
    let all_empty = Some(Work { rows: vec![0; 2], ..work.clone() }).filter(|_| !kernel.even_only);
    let outcome = supervisor.verify(&work, RANDOM_CELLS);
    let (failure, detail) = match outcome.and_then(|()| all_empty.map_or(Ok(()), |work| supervisor.verify(&work, 0))) {
        Ok(()) => (None, None),
        Err(Setback::Kernel(kind, detail)) => (Some(kind), Some(detail)),
        Err(Setback::Fatal(error)) => return Err(error),
    };
    Ok(Check { kernel: kernel.name.clone(), precision: kernel.precision, tile: work.tile.name, failure, detail })
}

/// Experts that are empty, ragged, exactly one tile, and more than one.
fn awkward_work(kernel: &Kernel, tile: &Tile, processors: u32) -> Work {
    let tokens = tile.tokens.max(6);
    let pattern = if kernel.even_only { [11; 7] } else { [0, 1, tokens + 5, 0, tokens, 2 * tokens - 1, 3] };
    let rows = pattern.repeat(processors.div_ceil(SMS_PER_PATTERN) as usize);
    Work {
        kernel: kernel.name.clone(),
        shape: SHAPE.padded_to(kernel.shape_multiple),
        rows,
        tile: tile.clone(),
        copies: 2,
    }
}

pub fn built_in() -> Vec<BuiltKernel> {
    let variants = built().map_or(&[][..], |kernels| kernels.variants);
    let kind = |variant: &Variant| (variant.architecture.to_string(), variant.precision, variant.family);
    let mut variants = Vec::from_iter(variants);
    variants.sort_by_key(|variant| kind(variant));
    let tile = |variant: &&Variant| BuiltTile {
        name: variant.tile,
        stages: variant.stages,
        shared_bytes: variant.shared_bytes,
        weight_bytes_in_flight: variant.weight_bytes_in_flight(),
    };
    let describe = |variants: &[&Variant]| {
        let (target, precision, family) = kind(variants[0]);
        let sm_counts = Vec::from_iter(variants.iter().filter_map(|variant| variant.sms).collect::<BTreeSet<_>>());
        let tiles = variants.iter().filter(|variant| variant.sms == variants[0].sms).map(tile).collect();
        BuiltKernel { kernel: family.name(), target, precision, sm_counts, tiles }
    };
    variants.chunk_by(|a, b| kind(a) == kind(b)).map(describe).collect()
}
