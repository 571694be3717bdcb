//! Checks every kernel variant that a device can run.

use std::collections::BTreeSet;
use std::time::Duration;

use super::links::checks;
use super::process::Setback;
use super::supervisor::{self, Supervisor};
use super::tenants::{self, Occupancy};
use crate::device::cuda::built::{Variant, built};
use crate::device::cuda::cublaslt;
use crate::device::cuda::nccl::Nccl;
use crate::device::{self, DeviceError};
use crate::record::SCHEMA;
use crate::record::diagnosis::{BuiltKernel, BuiltTile, Check, DeviceDiagnosis, Diagnosis};
use crate::record::result::{Moment, Origin};
use crate::record::setup::Build;
use crate::spec::hardware::{DeviceId, Kernel, Tile};
use crate::spec::model::GemmShape;
use crate::spec::precision::Precision;
use crate::spec::workload::{Work, Workspace};

const RANDOM_CELLS: u32 = 1024;
const SEED: u64 = 1;
/// An odd number of tiles each way, and enough along K to go round the deepest pipeline.
const SHAPE: GemmShape = GemmShape { n: 5 * 128, k: 15 * 128 };
/// The pattern of experts is repeated for each so many SMs, so that some CTAs take several tiles.
const SMS_PER_PATTERN: u32 = 28;

/// Which variants to check, and how long each may take.
pub struct Scope {
    pub gemms: bool,
    pub links: bool,
    pub precision: Option<Precision>,
    pub tile: Option<String>,
    pub deadline: Duration,
}

pub fn this_build() -> Build {
    Build {
        rstar: env!("CARGO_PKG_VERSION").into(),
        commit: option_env!("RSTAR_COMMIT").map(Into::into),
        nvcc: built().ok().map(|kernels| kernels.nvcc.into()),
        deepgemm: built().ok().and_then(|kernels| kernels.deepgemm).map(Into::into),
    }
}

/// `devices` may be the reason why there are none; the build is then still described.
pub fn diagnose(devices: Result<Vec<DeviceId>, DeviceError>, scope: &Scope) -> Diagnosis {
    let mut problems: Vec<_> = devices.as_ref().err().map(ToString::to_string).into_iter().collect();
    let mut examined = Vec::new();
    let devices = devices.unwrap_or_default();
    for &id in &devices {
        if let Err(error) = examine(id, scope, &mut examined) {
            problems.push(format!("{id}: {error}"));
        }
    }
    let gpus: Vec<_> =
        devices.iter().filter_map(|id| if let DeviceId::Cuda(index) = id { Some(*index) } else { None }).collect();
    let links = (scope.links && gpus.len() >= 2).then(|| checks::diagnose(gpus, scope.deadline));
    let links = links.and_then(|outcome| outcome.inspect_err(|error| problems.push(format!("links: {error}"))).ok());
    let nccl = Nccl::load().map(|nccl| nccl.version.to_string()).map_err(|error| error.to_string());
    let is_emulated = examined.iter().any(|device| device.hardware.is_emulated());
    let origin = if is_emulated { Origin::Emulated } else { Origin::Measured };
    Diagnosis {
        schema: SCHEMA,
        origin,
        build: this_build(),
        built_in: built_in(),
        devices: examined,
        cublaslt: cublaslt::version().ok(),
        nccl: nccl.clone().ok(),
        nccl_missing: nccl.err(),
        links,
        problems,
    }
}

fn examine(id: DeviceId, scope: &Scope, examined: &mut Vec<DeviceDiagnosis>) -> Result<(), DeviceError> {
    let hardware = supervisor::describe(id)?;
    let tenant = hardware.gpu.as_ref().and_then(|gpu| match tenants::look(&gpu.uuid, Moment::Before) {
        Occupancy::Shared(tenant) => Some(tenant),
        Occupancy::Free | Occupancy::Unknown => None,
    });
    let notes = device::absent_kernels(&hardware, scope.precision);
    let device = examined.push_mut(DeviceDiagnosis { id: id.to_string(), hardware, tenant, notes, checks: Vec::new() });
    if !scope.gemms {
        return Ok(());
    }
    for kernel in device::kernels(&device.hardware)? {
        if scope.precision.is_none_or(|precision| precision == kernel.precision) {
            check_kernel(id, &kernel, scope, device)?;
        }
    }
    if device.checks.is_empty() {
        return Err(DeviceError::Unusable("no kernel runs here that matches --precision and --tile".into()));
    }
    Ok(())
}

fn check_kernel(id: DeviceId, kernel: &Kernel, scope: &Scope, device: &mut DeviceDiagnosis) -> Result<(), DeviceError> {
    let tiles = kernel.tiles.iter().filter(|tile| scope.tile.as_ref().is_none_or(|name| *name == tile.name));
    let works: Vec<_> = tiles.map(|tile| awkward_work(kernel, tile, device.hardware.processors)).collect();
    let mut supervisor = Supervisor::new(id, Workspace::holding(kernel.precision, SEED, works.clone()), scope.deadline);
    for work in works {
        let all_empty = Some(Work { rows: vec![0; 2], ..work.clone() }).filter(|_| !kernel.even_only);
        let (failure, detail) = match supervisor
            .verify(&work, RANDOM_CELLS)
            .and_then(|()| all_empty.map_or(Ok(()), |work| supervisor.verify(&work, 0)))
        {
            Ok(()) => (None, None),
            Err(Setback::Kernel(kind, detail)) => (Some(kind), Some(detail)),
            Err(Setback::Fatal(error)) => return Err(error),
        };
        let (kernel, precision, tile) = (kernel.name.clone(), kernel.precision, work.tile.name);
        device.checks.push(Check { kernel, precision, tile, failure, detail });
    }
    Ok(())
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

fn built_in() -> Vec<BuiltKernel> {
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
