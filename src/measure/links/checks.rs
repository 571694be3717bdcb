//! `rstar doctor`'s check of dispatch and combine, on routings that stress them.

use std::time::Duration;

use super::reach::{connect, own_seats};
use super::sweep::verify;
use super::team::{Crew, Limits, Team};
use crate::device::DeviceError;
use crate::device::cuda::exchange::Areas;
use crate::measure::process::start_deadline;
use crate::measure::protocol::RankRequest;
use crate::measure::scout::Scout;
use crate::record::diagnosis::{LinkCheck, LinkDiagnosis};
use crate::record::result::FailureKind;
use crate::spec::exchange::{Exchange, LinkKernel, Operation, Traffic, Volume};

/// The name, the traffic and the rank that is late.
fn scenarios(gpus: u32) -> [(&'static str, Traffic, Option<u32>); 4] {
    // Rows are longer than one warp's piece and no multiple of it, and the experts do not divide evenly.
    let plain = Traffic {
        tokens: vec![19; gpus as usize],
        experts: 2 * gpus + 1,
        top_k: 4,
        hot: 1.0,
        dispatch_bytes: 2304,
        combine_bytes: 2064,
        seed: 1,
    };
    let some_empty =
        Traffic { tokens: (0..gpus).map(|rank| rank % 2 * (5 + rank)).collect(), seed: 2, ..plain.clone() };
    let one_expert = Traffic { top_k: 1, hot: plain.experts.into(), seed: 3, ..plain.clone() };
    let late = Traffic { seed: 4, ..plain.clone() };
    [
        ("uniform", plain, None),
        ("empty ranks", some_empty, None),
        ("one expert", one_expert, None),
        ("late rank", late, Some(gpus - 1)),
    ]
}

/// Also returns NCCL's version, or why it did not start.
pub fn diagnose(
    gpus: Vec<u32>,
    scout: &mut Scout,
    deadline: Duration,
) -> Result<(LinkDiagnosis, Result<String, DeviceError>), DeviceError> {
    let (crew, mut notes) = (Crew::Local(gpus), Vec::new());
    let seats = own_seats(&crew, scout)?;
    let traffics = (2..=crew.ranks()).flat_map(scenarios);
    let rows_bytes = traffics.map(|(_, traffic, _)| Areas::holding(&traffic).rows_bytes).max().unwrap_or(0);
    let start = |notes: &mut Vec<String>| {
        let mut team = Team::start(&crew, Limits { start: start_deadline(deadline), step: deadline })?;
        connect(&mut team, &seats, false, rows_bytes, notes).map(|roster| (team, roster))
    };
    let (team, roster) = start(&mut notes)?;
    let (nccl, mut in_step, mut checks) = (team.nccl.clone(), Some(team), Vec::new());

    let kernels =
        [(LinkKernel::Native, roster.reach()), (LinkKernel::Nccl, if nccl.is_ok() { crew.ranks() } else { 0 })];
    for (kernel, gpus) in kernels.into_iter().filter(|&(_, gpus)| gpus >= 2) {
        let mut team = in_step.take().map_or_else(|| start(&mut Vec::new()).map(|(team, _)| team), Ok)?;
        // After a fault, the ranks are no longer in step.
        in_step = check_kernel(&mut team, kernel, gpus, &mut checks).then_some(team);
    }
    Ok((LinkDiagnosis { roster, notes, checks }, nccl))
}

/// Returns whether it went without a fault.
fn check_kernel(team: &mut Team, kernel: LinkKernel, gpus: u32, checks: &mut Vec<LinkCheck>) -> bool {
    scenarios(gpus).into_iter().all(|(scenario, traffic, late_rank)| {
        let mut check = |op| {
            team.ask::<Option<Volume>>(RankRequest::Prepare(Exchange { kernel, op, traffic: traffic.clone() }))?;
            Ok::<_, DeviceError>(verify(team, late_rank)?.map(|wrong| format!("{op}: {wrong}")))
        };
        let (failure, detail) = match Operation::ALL_TO_ALL.into_iter().find_map(|op| check(op).transpose()) {
            None => (None, None),
            Some(Ok(wrong)) => (Some(FailureKind::WrongOutput), Some(wrong)),
            Some(Err(error)) => (Some(FailureKind::Fault), Some(error.to_string())),
        };
        checks.push(LinkCheck { kernel, gpus, scenario, failure, detail });
        failure != Some(FailureKind::Fault)
    })
}
