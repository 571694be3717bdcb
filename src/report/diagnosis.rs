//! `rstar doctor` in the terminal.

use super::{communication, list, text_table};
use crate::record::diagnosis::{BuiltKernel, Check, DeviceDiagnosis, Diagnosis, LinkCheck, LinkDiagnosis};
use crate::record::result::FailureKind;
use crate::record::setup::Build;

pub fn render(diagnosis: &Diagnosis) -> String {
    let mut sections = vec![build(&diagnosis.build, &diagnosis.built_in)];
    sections.extend(diagnosis.devices.iter().map(device));
    sections.push(match (&diagnosis.links, &diagnosis.nccl) {
        (Some(found), _) => links(found),
        (None, Some(version)) => format!("NCCL {version}"),
        (None, None) => format!("Only links need NCCL. {}", list(&diagnosis.nccl_missing)),
    });
    sections.extend(diagnosis.problems.iter().map(|problem| format!("Problem: {problem}")));
    sections.join("\n\n")
}

fn build(build: &Build, kernels: &[BuiltKernel]) -> String {
    let commit = build.commit.as_ref().map(|commit| format!(" ({commit})")).unwrap_or_default();
    let Some(nvcc) = &build.nvcc else {
        return format!("rstar {}{commit}, built without GPU kernels; `make build` adds them", build.rstar);
    };
    let row = |kernel: &BuiltKernel| {
        let tiles = list(kernel.tiles.iter().map(|tile| tile.name));
        let sms = if kernel.sm_counts.is_empty() { "any SMs".into() } else { list(&kernel.sm_counts) + " SMs" };
        vec![kernel.kernel.into(), kernel.target.clone(), kernel.precision.to_string(), sms, tiles]
    };
    let deepgemm = build.deepgemm.as_ref().map(|version| format!(" and DeepGEMM {version}")).unwrap_or_default();
    format!("rstar {}{commit}, built with nvcc {nvcc}{deepgemm}\n{}", build.rstar, text_table(kernels.iter().map(row)))
}

fn device(device: &DeviceDiagnosis) -> String {
    let mut lines = vec![format!("{}: {}, {} of memory", device.id, device.hardware, device.hardware.memory_bytes)];
    if let Some(gpu) = &device.hardware.gpu {
        let driver = gpu.driver.as_deref().unwrap_or("of unknown version (NVML does not answer)");
        let (major, minor) = gpu.compute_capability;
        lines.push(format!(" driver {driver}, CUDA {}, compute capability {major}.{minor}", gpu.cuda));
        lines.extend(gpu.is_slice.then(|| " a MIG slice: its rates are not compared with the whole GPU's".into()));
    }
    lines.extend(device.tenant.iter().map(|tenant| format!(" {tenant}; `rstar run` gives no r* until it is free")));
    lines.extend(device.notes.iter().map(|note| format!(" {note}")));
    lines.extend((!device.checks.is_empty()).then(|| text_table(device.checks.iter().map(check))));
    lines.join("\n")
}

fn check(check: &Check) -> Vec<String> {
    vec![check.kernel.clone(), check.precision.to_string(), check.tile.clone(), verdict(check.failure, &check.detail)]
}

fn links(links: &LinkDiagnosis) -> String {
    let row = |check: &LinkCheck| {
        vec![
            check.kernel.to_string(),
            format!("EP{}", check.gpus),
            check.scenario.into(),
            verdict(check.failure, &check.detail),
        ]
    };
    let mut lines = vec![format!("Links: {}", communication::roster(&links.roster))];
    lines.extend(links.notes.iter().map(|note| format!(" {note}")));
    lines.extend((!links.checks.is_empty()).then(|| text_table(links.checks.iter().map(row))));
    lines.join("\n")
}

fn verdict(failure: Option<FailureKind>, detail: &Option<String>) -> String {
    failure.map_or("ok".into(), |kind| format!("FAILED, {kind}: {}", list(detail)))
}
