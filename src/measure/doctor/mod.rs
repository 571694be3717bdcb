//! Examines a machine: its driver, libraries and GPUs, and every kernel variant that they can run.

mod findings;
mod host;
mod scope;
mod variants;

use std::panic::resume_unwind;
use std::thread;
use std::time::Instant;

pub use self::scope::Scope;
use super::deadline::Deadlines;
use super::group::Ranks;
use super::links::checks;
use super::query::Query;
use super::tenants;
use crate::device::DeviceError;
use crate::device::cuda::built::built;
use crate::device::cuda::cublaslt;
use crate::record::SCHEMA;
use crate::record::diagnosis::{DeviceDiagnosis, Diagnosis};
use crate::record::result::{Moment, Origin};
use crate::record::setup::Build;
use crate::spec::hardware::DeviceId;

pub fn this_build() -> Build {
    Build {
        rstar: env!("CARGO_PKG_VERSION").into(),
        commit: crate::spec::commit::commit().map(Into::into),
        nvcc: built().ok().map(|kernels| kernels.nvcc.into()),
        deepgemm: built().ok().and_then(|kernels| kernels.deepgemm).map(Into::into),
    }
}

/// Whatever fails becomes a finding, and all that does not depend on it is still examined.
pub fn diagnose(scope: &Scope) -> Diagnosis {
    let started = Instant::now();
    // It lives to the end, which keeps a driver without persistence mode awake for the other workers.
    let mut query = Query::new(Deadlines::of_step(scope.deadline));
    let mut findings = vec![findings::build()];
    let every_gpu = |query: &mut Query| query.count_gpus().map(|count| (0..count.max(1)).map(DeviceId::Cuda).collect());
    let ids: Result<Vec<_>, _> = scope.device.map_or_else(|| every_gpu(&mut query), |id| Ok(vec![id]));
    let ids = ids.inspect_err(|error| findings.push(findings::error("driver", error))).unwrap_or_default();

    let mut devices = Vec::new();
    for id in ids {
        match describe(id, scope, &mut query) {
            Ok(device) => devices.push((id, device)),
            Err(error) => findings.push(findings::error(&id.to_string(), &error)),
        }
    }
    findings.extend(devices.iter().find_map(|(_, device)| device.hardware.gpu.as_ref()).map(findings::driver));
    if scope.gemms {
        check_all_at_once(&mut devices, scope);
    }

    let (cublaslt, nccl) = (cublaslt::version(), query.nccl_version());
    let gpus = devices.iter().filter_map(|(id, _)| if let DeviceId::Cuda(index) = id { Some(*index) } else { None });
    let gpus: Vec<_> = gpus.collect();
    let checked = (scope.links && gpus.len() >= 2).then(|| checks::diagnose(&Ranks::local(gpus.clone()), &mut query));
    let checked =
        checked.and_then(|outcome| outcome.inspect_err(|error| findings.push(findings::error("links", error))).ok());
    let (links, started_nccl) = checked.unzip();
    if scope.device != Some(DeviceId::Cpu) {
        findings.extend([findings::cublaslt(&cublaslt), findings::nccl(started_nccl.as_ref().unwrap_or(&nccl))]);
        findings.extend(findings::peer_access(gpus.len(), links.as_ref()));
    }

    let devices: Vec<_> = devices.into_iter().map(|(_, device)| device).collect();
    Diagnosis {
        schema: SCHEMA,
        origin: if devices.iter().any(|device| device.hardware.is_emulated()) {
            Origin::Emulated
        } else {
            Origin::Measured
        },
        build: this_build(),
        host: host::describe(),
        findings,
        built_in: variants::built_in(),
        devices,
        cublaslt: cublaslt.ok(),
        nccl: nccl.clone().ok(),
        nccl_missing: nccl.err().map(|error| error.to_string()),
        links,
        duration_s: started.elapsed().as_secs_f64(),
    }
}

fn describe(id: DeviceId, scope: &Scope, query: &mut Query) -> Result<DeviceDiagnosis, DeviceError> {
    let hardware = query.describe(id)?;
    let occupancy = hardware.gpu.as_ref().map(|gpu| tenants::look(query, &gpu.uuid, Moment::Before)).transpose()?;
    Ok(DeviceDiagnosis {
        id: id.to_string(),
        findings: findings::of_device(&hardware, occupancy.as_ref(), scope.jit),
        hardware,
        sensors: occupancy.as_ref().map(|seen| seen.readings.sensors.clone()),
        tenant: occupancy.and_then(|seen| seen.tenant),
        checks: Vec::new(),
    })
}

/// Each device has a worker of its own, so a node takes about as long as one GPU.
fn check_all_at_once(devices: &mut [(DeviceId, DeviceDiagnosis)], scope: &Scope) {
    let check = |(id, device): &mut (DeviceId, DeviceDiagnosis)| {
        let outcome = variants::check(*id, &device.hardware, scope, &mut device.checks);
        device.findings.extend(outcome.err().map(|error| findings::error("kernels", &error)));
    };
    thread::scope(|threads| {
        let running: Vec<_> = devices.iter_mut().map(|device| threads.spawn(|| check(device))).collect();
        running.into_iter().for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
    });
}
