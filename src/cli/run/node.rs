//! `--device all`: the GEMM sweep on every GPU of a node at once.

use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use super::arguments::Order;
use super::{conclude, store};
use crate::cli::progress::{Bar, Quiet};
use crate::fit::communication::compare_gpus;
use crate::fit::run::fit_run;
use crate::measure::MeasureError;
use crate::measure::sweep::Sweep;
use crate::record::communication::NodeGpu;
use crate::record::journal::Journal;
use crate::record::result::RunResult;
use crate::spec::hardware::DeviceId;

/// Each GPU but the first has a folder of its own within `folder`. One that fails costs the others nothing.
pub fn sweep_all(order: &Order, gpus: &[u32], first: &mut Sweep, folder: &Path) -> Result<Vec<NodeGpu>, MeasureError> {
    let ids: Vec<_> = gpus.iter().copied().map(DeviceId::Cuda).collect();
    let (own, others) = thread::scope(|scope| {
        let threads: Vec<_> = ids[1..].iter().map(|&id| scope.spawn(move || sweep_other(order, id, folder))).collect();
        let own = first.run(ids[0], &mut Bar::new());
        (
            own,
            Vec::from_iter(
                threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))),
            ),
        )
    });
    own?;
    let mut results = vec![(ids[0].to_string(), fit_run(first.measurement()))];
    for (id, outcome) in ids[1..].iter().zip(others) {
        match outcome {
            Ok(result) => {
                first.notes.faults.extend(result.measurement.failures.iter().map(|failure| format!("{id}: {failure}")));
                results.push((id.to_string(), result));
            }
            Err(error) => first.notes.stop(format!("{id}: {error}")),
        }
    }
    Ok(compare_gpus(&results))
}

fn sweep_other(order: &Order, id: DeviceId, parent: &Path) -> Result<RunResult, MeasureError> {
    let (folder, mut scout) = (parent.join(id.to_string().replace(':', "")), order.scout());
    let grid = order.grid(order.setup(id, &mut scout)?, id, &folder, scout)?;
    let mut sweep = Sweep::open(&grid, &folder, order.arguments.resume && Journal::exists_in(&folder))?;
    let outcome = sweep.run(id, &mut Quiet(Some(id)));
    let result = conclude(&mut sweep, &outcome);
    outcome.and(store(&result, &folder)).map(|_| result)
}
