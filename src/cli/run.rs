//! `rstar run`.

mod arguments;

use std::path::Path;
use std::thread;
use std::time::Duration;

pub use arguments::Arguments;

use super::progress::{Bar, Quiet};
use super::{Exit, print, takes_cpu, tell};
use crate::fit::communication::compare_gpus;
use crate::fit::run::fit_run;
use crate::measure::grid::Grid;
use crate::measure::links::Crew;
use crate::measure::links::job::Job;
use crate::measure::links::sweep::LinkSweep;
use crate::measure::preview::preview;
use crate::measure::sweep::Sweep;
use crate::measure::{MeasureError, supervisor};
use crate::record::communication::NodeGpu;
use crate::record::result::{RunResult, write_result};
use crate::report;
use crate::spec::hardware::{DeviceChoice, DeviceId};
use crate::spec::input::InputError;

/// A launcher stops every rank when one fails, so the others leave rank 0 this long to write what it has.
const TIME_FOR_RANK_0: Duration = Duration::from_secs(3);

pub fn run(arguments: &Arguments, json: bool) -> Result<Exit, MeasureError> {
    let job = Job::from_environment()?;
    let id = own_device(arguments, job.as_ref())?;
    let mut grid = Grid::new(arguments.setup(id)?)?;
    grid.warnings.extend(arguments.absences(&grid.setup));
    let crew = crew(arguments, &grid, id, job.clone())?;
    if let Some(Job { rank: 1.., .. }) = job {
        return follow(&grid, crew.filter(|_| !arguments.dry_run));
    }
    grid.warnings.iter().for_each(|warning| tell(&format!("warning: {warning}")));
    if arguments.dry_run {
        print(&preview(&grid, crew.as_ref()), json, report::preview::render)?;
        return Ok(Exit::Done);
    }

    let folder = arguments.folder(id);
    let mut sweep = Sweep::open(&grid, &folder, arguments.resume)?;
    tell(&format!("Sweeping {} points on {id}, {}, into {}", grid.points.len(), grid.setup.device, folder.display()));
    let node = measure(arguments, id, crew, &mut sweep, &folder).inspect_err(|_| {
        tell(&format!(
            "The run stopped. To keep its finished points, repeat it with --resume --out {}",
            folder.display()
        ));
    })?;

    let mut result = fit_run(sweep.measurement());
    result.measurement.node = node;
    // Each is tried whatever becomes of the other, so that one full disk does not lose the result.
    let (written, printed) = (write_result(&result, &folder), print(&result, json, report::result::render));
    tell(&format!("Wrote {}", written?.display()));
    printed.map(|()| exit_for(&result))
}

fn own_device(arguments: &Arguments, job: Option<&Job>) -> Result<DeviceId, MeasureError> {
    Ok(match (arguments.device, job) {
        (DeviceChoice::Cpu | DeviceChoice::All, Some(_)) => {
            return Err(InputError(
                "under srun, mpirun or torchrun each process takes one GPU; leave out --device".into(),
            )
            .into());
        }
        (DeviceChoice::Cuda(Some(index)), _) => DeviceId::Cuda(index),
        // A launcher may show each process all the GPUs of its node, or only its own.
        (_, Some(job)) => DeviceId::Cuda(job.local_rank % supervisor::count_gpus()?.max(1)),
        (choice, None) if takes_cpu(choice) => DeviceId::Cpu,
        (_, None) => DeviceId::Cuda(0),
    })
}

/// The GPUs between which links are measured, if there are two or more.
fn crew(arguments: &Arguments, grid: &Grid, id: DeviceId, job: Option<Job>) -> Result<Option<Crew>, MeasureError> {
    let is_installed = grid.setup.device.gpu.as_ref().is_some_and(|gpu| !gpu.uuid.is_empty());
    Ok(match (id, job) {
        (DeviceId::Cuda(index), Some(job)) => Some(Crew::Launched(job, index)),
        _ if !is_installed || matches!(arguments.device, DeviceChoice::Cuda(Some(_))) => None,
        _ => Some(Crew::Local((0..supervisor::count_gpus()?).collect())).filter(|crew| crew.ranks() >= 2),
    })
}

/// A rank other than 0 takes part in the links, and writes nothing.
fn follow(grid: &Grid, crew: Option<Crew>) -> Result<Exit, MeasureError> {
    let Some(crew) = crew.filter(|_| !grid.setup.config.links.tokens.is_empty()) else { return Ok(Exit::Done) };
    let sweep =
        LinkSweep { setup: &grid.setup, crew, journal: None, progress: &mut Quiet(None), warnings: &mut Vec::new() };
    sweep.run().inspect_err(|_| thread::sleep(TIME_FOR_RANK_0)).map(|()| Exit::Done)
}

fn measure(
    arguments: &Arguments,
    id: DeviceId,
    crew: Option<Crew>,
    sweep: &mut Sweep,
    folder: &Path,
) -> Result<Vec<NodeGpu>, MeasureError> {
    if let Some(Crew::Launched(..)) = crew {
        // Links come first, so that the other ranks need not wait through rank 0's GEMMs.
        if sweep.run_links(crew, &mut Bar::new())? {
            sweep.run(id, &mut Bar::new())?;
        }
        return Ok(Vec::new());
    }
    let node = match &crew {
        Some(Crew::Local(gpus)) if arguments.device == DeviceChoice::All => sweep_node(arguments, gpus, sweep, folder)?,
        _ => sweep.run(id, &mut Bar::new()).map(|()| Vec::new())?,
    };
    sweep.run_links(crew, &mut Bar::new()).map(|_| node)
}

/// Sweeps all GPUs at once. Each but the first has a folder of its own within `folder`.
fn sweep_node(
    arguments: &Arguments,
    gpus: &[u32],
    first: &mut Sweep,
    folder: &Path,
) -> Result<Vec<NodeGpu>, MeasureError> {
    let ids: Vec<_> = gpus.iter().copied().map(DeviceId::Cuda).collect();
    let grids: Vec<_> =
        ids[1..].iter().map(|&id| Ok(Grid::new(arguments.setup(id)?)?)).collect::<Result<_, MeasureError>>()?;
    let sweep_other = |id: DeviceId, grid: &Grid| {
        let folder = folder.join(id.to_string().replace(':', ""));
        let mut sweep = Sweep::open(grid, &folder, arguments.resume && folder.exists())?;
        sweep.run(id, &mut Quiet(Some(id)))?;
        let result = fit_run(sweep.measurement());
        write_result(&result, &folder).map(|_| result).map_err(MeasureError::from)
    };
    let (own, others) = thread::scope(|scope| {
        let threads: Vec<_> =
            ids[1..].iter().zip(&grids).map(|(&id, grid)| scope.spawn(move || sweep_other(id, grid))).collect();
        let own = first.run(ids[0], &mut Bar::new());
        (
            own,
            Vec::from_iter(
                threads
                    .into_iter()
                    .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
            ),
        )
    });
    own?;
    let mut results = vec![(ids[0].to_string(), fit_run(first.measurement()))];
    for (id, outcome) in ids[1..].iter().zip(others) {
        match outcome {
            Ok(result) => {
                first.faults.extend(result.measurement.failures.iter().map(|failure| format!("{id}: {failure}")));
                results.push((id.to_string(), result));
            }
            Err(error) => first.faults.push(format!("{id}: {error}")),
        }
    }
    Ok(compare_gpus(&results))
}

pub fn exit_for(result: &RunResult) -> Exit {
    if !result.measurement.failures.is_empty() || !result.measurement.faults.is_empty() {
        Exit::Failed
    } else if result.fits.iter().all(|fit| fit.r_star.is_none()) {
        Exit::Inconclusive
    } else {
        Exit::Done
    }
}
