//! `rstar doctor` in the terminal.

use super::{communication, list, text_table};
use crate::record::diagnosis::{
    BuiltKernel, Check, DeviceDiagnosis, Diagnosis, Finding, LinkCheck, LinkDiagnosis, Verdict,
};
use crate::record::result::FailureKind;
use crate::record::setup::Build;

pub fn render(diagnosis: &Diagnosis) -> String {
    let mut sections = vec![build(&diagnosis.build, &diagnosis.built_in), findings(&diagnosis.findings)];
    sections.extend(diagnosis.devices.iter().map(device));
    sections.extend(diagnosis.links.iter().map(links));
    sections.push(match (diagnosis.has_failures(), diagnosis.problems.is_empty()) {
        (true, _) => "Something failed. For a bug report, send the output of `rstar doctor --json`.".into(),
        (false, false) => "Not ready: see each PROBLEM above.".into(),
        (false, true) => format!("Ready for `rstar run`. The checks took {:.1} s.", diagnosis.duration_s),
    });
    sections.join("\n\n")
}

fn label(verdict: Verdict) -> String {
    match verdict {
        Verdict::Ok => "ok",
        Verdict::Note => "note",
        Verdict::Problem => "PROBLEM",
        Verdict::Failed => "FAILED",
    }
    .into()
}

fn findings(findings: &[Finding]) -> String {
    text_table(findings.iter().map(|finding| vec![label(finding.verdict), finding.topic.clone(), finding.text.clone()]))
}

fn build(build: &Build, kernels: &[BuiltKernel]) -> String {
    let commit = build.commit.as_ref().map(|commit| format!(" ({commit})")).unwrap_or_default();
    let Some(nvcc) = &build.nvcc else {
        return format!("rstar {}{commit}, built without GPU kernels", build.rstar);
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
    let mut lines = vec![format!("{}: {}", device.id, device.hardware), findings(&device.findings)];
    let is_alike = |a: &Check, b: &Check| {
        (&a.kernel, a.precision) == (&b.kernel, b.precision) && a.failure.is_none() && b.failure.is_none()
    };
    lines.extend((!device.checks.is_empty()).then(|| text_table(device.checks.chunk_by(is_alike).map(variants))));
    lines.join("\n")
}

/// One variant that failed, or a run of those of one kernel that did not.
fn variants(checks: &[Check]) -> Vec<String> {
    let (first, tiles) = (&checks[0], list(checks.iter().map(|check| &check.tile)));
    let fix = "`rstar run` leaves it out; please report it";
    row([first.kernel.clone(), first.precision.to_string()], tiles, first.failure, &first.detail, fix)
}

fn links(links: &LinkDiagnosis) -> String {
    let row = |check: &LinkCheck| {
        let fix = "see `nvidia-smi topo -p2p w`, and report it if that shows OK";
        row(
            [check.kernel.to_string(), format!("EP{}", check.gpus)],
            check.scenario.into(),
            check.failure,
            &check.detail,
            fix,
        )
    };
    let mut lines = vec![format!("Links: {}", communication::roster(&links.roster))];
    lines.extend((!links.checks.is_empty()).then(|| text_table(links.checks.iter().map(row))));
    lines.join("\n")
}

fn row(
    names: [String; 2],
    case: String,
    failure: Option<FailureKind>,
    detail: &Option<String>,
    fix: &str,
) -> Vec<String> {
    let (verdict, text) = match failure {
        None => (Verdict::Ok, case),
        Some(kind) => (Verdict::Failed, format!("{case} {kind}: {}; {fix}", list(detail))),
    };
    [label(verdict)].into_iter().chain(names).chain([text]).collect()
}
