//! Links, and the GPUs of a node, in the terminal.

use std::collections::BTreeSet;

use super::{header, list, or_dash, table};
use crate::record::communication::{Communication, GroupSummary, NodeGpu, Roster};
use crate::record::link::Link;
use crate::record::result::RunResult;
use crate::spec::exchange::{LinkKernel, Operation};
use crate::spec::units::rounded;

pub fn sections(result: &RunResult) -> Vec<String> {
    let run = &result.measurement;
    let mut sections = Vec::from_iter((!run.node.is_empty()).then(|| node(&run.node)));
    if let Some(communication) = &run.communication {
        sections.push(fits(communication, &result.links));
        sections.extend((!result.groups.is_empty()).then(|| groups(&result.groups)));
    }
    sections
}

pub fn roster(roster: &Roster) -> String {
    let nodes = roster.ranks.iter().map(|member| member.node).collect::<BTreeSet<_>>().len();
    let peers = match (roster.reach() as usize, roster.ranks.first()) {
        (0, _) | (_, None) => "no peer memory, so NCCL only".into(),
        (reach, Some(first)) if reach == roster.ranks.len() => format!("peer memory by {}", first.transport),
        (reach, Some(first)) => {
            format!("peer memory by {} among the first {reach}, and NCCL only beyond", first.transport)
        }
    };
    let nccl = roster.nccl.as_ref().map_or("no NCCL".into(), |version| format!("NCCL {version}"));
    format!("{} GPUs on {nodes} node(s); {peers}; {nccl}", roster.ranks.len())
}

fn fits(communication: &Communication, links: &[Link]) -> String {
    let title = format!("Links: {}", roster(&communication.roster));
    if links.is_empty() {
        let cause = match communication.tenants.first() {
            Some((rank, tenant)) => format!("on rank {rank}, {tenant}"),
            None => "a fit needs three token counts whose times differ by 2 × or more".into(),
        };
        return format!("{title}\nNo link was fitted: {cause}.");
    }
    let cell = |gpus, op: String, kernel: LinkKernel| {
        let link = links.iter().find(|link| link.gpus == gpus && link.op == op && link.kernel == kernel.to_string());
        or_dash(link.map(|Link { fit, .. }| {
            format!("{} + {} (best {})", fit.alpha_us, fit.beta_gbps, rounded(fit.best_gbps.0))
        }))
    };
    let row = |gpus: u32, op: Operation| {
        let hot = links.iter().find(|link| link.gpus == gpus && link.op == format!("{op}_hot"));
        let hot = hot.map(|link| format!("{} {}", link.kernel, link.fit.beta_gbps));
        let fits = [LinkKernel::Native, LinkKernel::Nccl].map(|kernel| cell(gpus, op.to_string(), kernel));
        [format!("EP{gpus}"), op.to_string()].into_iter().chain(fits).chain([or_dash(hot)]).collect()
    };
    let sizes: BTreeSet<_> = links.iter().map(|link| link.gpus).collect();
    let rows = sizes.into_iter().flat_map(|gpus| Operation::ALL_TO_ALL.map(|op| row(gpus, op)));
    let names = header(&["", "", "native: α + β", "NCCL: α + β", "β with a hot expert"]);
    format!("{title}\n{}", table([names].into_iter().chain(rows), 2))
}

fn groups(groups: &[GroupSummary]) -> String {
    let copies = |group: &GroupSummary| {
        let pairs = group.copies.iter().map(|copies| format!("{:.2} ({:.2})", copies.measured, copies.formula));
        [format!("EP{}", group.gpus), or_dash(group.ceiling_gbps)].into_iter().chain(pairs).collect()
    };
    let names = header(&["", "peer-copy ceiling", "copies per token", "with dedup"]);
    let copies = table([names].into_iter().chain(groups.iter().map(copies)), 1);

    let steps = groups.iter().flat_map(|group| {
        group.steps.iter().map(|step| {
            let ratios =
                [step.comm_over_compute, step.comm_over_compute_formula].map(|ratio| or_dash(ratio.map(rounded)));
            vec![
                format!("EP{}", group.gpus),
                group.kernel.to_string(),
                step.tokens.to_string(),
                step.comm_us.to_string(),
                format!("{} ({})", ratios[0], ratios[1]),
                or_dash(step.speed_over_nccl.map(|speed| format!("{speed:.2} ×"))),
                or_dash(step.share_of_ceiling.map(|share| format!("{:.0}%", 100.0 * share))),
            ]
        })
    });
    let names = header(&["", "", "tokens", "dispatch + combine", "over compute", "speed over NCCL", "of the ceiling"]);
    format!(
        "Under uniform routing, with the formula's figure in brackets:\n{copies}\n\n{}",
        table([names].into_iter().chain(steps), 2)
    )
}

fn node(gpus: &[NodeGpu]) -> String {
    let row = |gpu: &NodeGpu| {
        let off = or_dash(gpu.off_median.map(|off| format!("{:+.1}%", 100.0 * off)));
        vec![
            gpu.device.clone(),
            or_dash(gpu.r_star.map(rounded)),
            or_dash(gpu.plateau_tbps),
            or_dash(gpu.tail_tflops),
            off,
        ]
    };
    let names = header(&["", "r*", "at the fewest rows", "at the most rows", "off the median"]);
    let outliers = list(gpus.iter().filter(|gpu| gpu.is_outlier).map(|gpu| &gpu.device));
    let verdict = if outliers.is_empty() { "none".into() } else { outliers };
    format!(
        "All GPUs at once:\n{}\nMore than 5% off the median: {verdict}",
        table([names].into_iter().chain(gpus.iter().map(row)), 1)
    )
}
