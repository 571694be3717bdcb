//! `rstar doctor`'s check of dispatch and combine, on routings that stress them.

use std::time::Duration;

use super::reach::{connect, own_seats};
use super::sweep::verify;
use super::team::{Crew, Limits, Team};
use crate::device::DeviceError;
use crate::device::cuda::exchange::Areas;
use crate::measure::process::START_DEADLINE;
use crate::measure::protocol::RankRequest;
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

pub fn diagnose(gpus: Vec<u32>, deadline: Duration) -> Result<LinkDiagnosis, DeviceError> {
    let (crew, mut notes) = (Crew::Local(gpus), Vec::new());
    let mut team = Team::start(&crew, Limits { start: START_DEADLINE, step: deadline }, &mut notes)?;
    let seats = own_seats(&crew)?;
    let traffics = (2..=crew.ranks()).flat_map(scenarios);
    let rows_bytes = traffics.map(|(_, traffic, _)| Areas::holding(&traffic).rows_bytes).max().unwrap_or(0);
    let roster = connect(&mut team, &seats, false, rows_bytes, &mut notes)?;

    let kernels = [
        (LinkKernel::Native, roster.reach()),
        (LinkKernel::Nccl, if roster.nccl.is_some() { crew.ranks() } else { 0 }),
    ];
    let mut diagnosis = LinkDiagnosis { roster, notes, checks: Vec::new() };
    for (kernel, gpus) in kernels.into_iter().filter(|&(_, gpus)| gpus >= 2) {
        for (scenario, traffic, late_rank) in scenarios(gpus) {
            let mut check = |op| {
                team.ask::<Option<Volume>>(RankRequest::Prepare(Exchange { kernel, op, traffic: traffic.clone() }))?;
                Ok::<_, DeviceError>(verify(&mut team, late_rank)?.map(|wrong| format!("{op}: {wrong}")))
            };
            let (failure, detail) = match Operation::ALL_TO_ALL.into_iter().find_map(|op| check(op).transpose()) {
                None => (None, None),
                Some(Ok(wrong)) => (Some(FailureKind::WrongOutput), Some(wrong)),
                Some(Err(error)) => (Some(FailureKind::Fault), Some(error.to_string())),
            };
            diagnosis.checks.push(LinkCheck { kernel, gpus, scenario, failure, detail });
            // After a fault, the ranks are no longer in step.
            if failure == Some(FailureKind::Fault) {
                return Ok(diagnosis);
            }
        }
    }
    Ok(diagnosis)
}
