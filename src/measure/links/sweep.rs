//! Sets up the ranks for the links and the layers on peers, and hands both to the engine. Every process of a job runs this.

use std::time::Duration;

use serde_json::json;

use super::suite::LinkSuite;
use super::topology::{RankInfo, connect, describe_own};
use crate::device::DeviceError;
use crate::measure::deadline::Deadlines;
use crate::measure::engine::Engine;
use crate::measure::group::Ranks;
use crate::measure::layers::suite::LayerSuite;
use crate::measure::layers::sweep;
use crate::measure::query::Query;
use crate::measure::supervisor::Supervisor;
use crate::measure::{MeasureError, tenants};
use crate::record::entry::Entry;
use crate::record::result::{Moment, Tenant};
use crate::record::setup::Setup;
use crate::spec::input::InputError;

/// How much longer than this rank another may take to compile, as when only this one has the kernels cached.
const COMPILING: Duration = Duration::from_secs(1800);

pub fn measure(engine: &mut Engine, setup: &Setup, mut ranks: Ranks) -> Result<(), MeasureError> {
    let deadlines = Deadlines::from(&setup.config);
    check_agreement(setup, &ranks, deadlines)?;
    let mut query = Query::new(deadlines);
    let mut own = describe_own(&ranks, &mut query)?;
    let mut tenants = find_tenants(&ranks, &own, &mut query, Moment::Before)?;
    if !engine.is_job && !setup.config.ignore_tenants && !tenants.is_empty() {
        // On a node that others use too, their GPUs are left alone.
        for (rank, tenant) in tenants.drain(..).rev() {
            engine.warn(format!("cuda:{} is left out of the links, as {tenant}", ranks.own.remove(rank as usize).1));
        }
        if ranks.own.len() < 2 {
            engine.warn("links were not measured, as fewer than two GPUs are free".into());
            return Ok(());
        }
        ranks = Ranks::local(ranks.own.iter().map(|&(_, gpu)| gpu));
        own = describe_own(&ranks, &mut query)?;
    }
    // Only rank 0 has the journal of an earlier attempt, and all must follow the same schedule.
    engine.journal.entries = ranks.share(engine.journal.entries.clone(), deadlines.connect)?.swap_remove(0);
    note_tenants(engine, tenants)?;
    run(engine, setup, &ranks, &own)?;
    // Every rank's workers have ended once all ranks are here, so no teardown is taken for a tenant.
    ranks.share((), deadlines.connect)?;
    note_tenants(engine, find_tenants(&ranks, &own, &mut query, Moment::After)?)
}

fn run(engine: &mut Engine, setup: &Setup, ranks: &Ranks, own: &[RankInfo]) -> Result<(), MeasureError> {
    let deadlines = Deadlines::from(&setup.config);
    let all = ranks.share(own.to_vec(), deadlines.connect)?.concat();
    // Only the GPU of the GEMMs was asked how much of its memory is free.
    let is_swept = |info: &RankInfo| setup.device.gpu.as_ref().is_some_and(|gpu| gpu.uuid == info.uuid);
    let usable = own.iter().map(|info| if is_swept(info) { setup.usable_memory() } else { info.memory }).min();
    let memory = ranks.share(usable, deadlines.connect)?.into_iter().flatten().min().unwrap_or_default();
    let suite = LinkSuite::new(setup, ranks.count, memory);
    suite.dropped().into_iter().for_each(|warning| engine.warn(warning));
    if suite.tokens.is_empty() {
        return Ok(());
    }

    let layers = LayerSuite::on_peers(setup, ranks.count, memory, suite.arena());
    if !layers.jobs.is_empty() {
        engine.compile(layers.jobs.clone())?;
        ranks.share((), COMPILING)?;
    }

    let bytes = layers.arena_bytes;
    let start = || connect(ranks, &all, bytes, deadlines);
    let connection = start()?;
    match connection.nccl {
        Ok(_) => {}
        Err(DeviceError::Fault(cause)) => engine.fail(format!("NCCL is not timed: {cause}")),
        Err(lack) => engine.warn(format!("NCCL is not timed: {lack}")),
    }
    connection.warnings.into_iter().for_each(|warning| engine.warn(warning));
    let topology = connection.topology;
    suite.beyond_native(&topology).into_iter().for_each(|cause| engine.warn(format!("only NCCL is timed: {cause}")));
    if topology.reach() == 0 && topology.nccl.is_none() {
        engine.warn("links were not measured, for lack of both peer memory and NCCL".into());
    }
    if engine.journal.topology() != Some(&topology) {
        let has_begun = |entry: &Entry| match entry {
            Entry::Trial { case, .. } => case.is_collective(),
            _ => entry.visit().is_some_and(|visit| visit.case.is_collective()),
        };
        if engine.journal.entries.iter().any(has_begun) {
            let cause =
                "the GPUs, their transport or NCCL differ from those that the finished link points were taken on";
            return Err(InputError(format!("{cause}; restore them, or choose another --out")).into());
        }
        engine.journal.append(Entry::Topology(topology.clone()))?;
    }
    let mut supervisor = Supervisor::new("a rank", Some(connection.group), || start().map(|again| again.group));
    engine.run(&suite.on(&topology), &mut supervisor)?;
    layers.warnings().for_each(|warning| engine.warn(warning));
    if layers.points().any(|case| case.ep > topology.reach()) {
        engine
            .warn(format!("layers need peer memory, so none is timed on more than {} GPU(s)", topology.reach().max(1)));
    }
    sweep::run(engine, &layers.within(topology.reach()), &mut supervisor)
}

/// Compared as plain JSON, which any build can read.
fn check_agreement(setup: &Setup, ranks: &Ranks, deadlines: Deadlines) -> Result<(), DeviceError> {
    const PARTS: [&str; 5] = ["build of rstar", "config", "model", "precision", "choice of layer kernels, or GPU"];
    let on_peers = setup.layer_kernels.iter().filter(|kernel| !kernel.peer_groups.is_empty());
    let layers = Vec::from_iter(on_peers.map(|kernel| (kernel, setup.device.processors, setup.device.cache_bytes)));
    let all =
        ranks.share(json!([setup.build, setup.config, setup.model, setup.precision, layers]), deadlines.connect)?;
    for (rank, values) in all.iter().enumerate() {
        if let Some(index) = (0..PARTS.len()).find(|&index| values[index] != all[0][index]) {
            let (part, fix) = (PARTS[index], "start every rank with the same binary, flags and files");
            return Err(DeviceError::Unusable(format!("rank {rank} has another {part} than rank 0; {fix}")));
        }
    }
    Ok(())
}

/// The tenants of every rank's GPU, on whichever node.
fn find_tenants(
    ranks: &Ranks,
    own: &[RankInfo],
    query: &mut Query,
    moment: Moment,
) -> Result<Vec<(u32, Tenant)>, DeviceError> {
    let mut found = Vec::new();
    for info in own {
        found.extend(tenants::look(query, &info.uuid, moment)?.tenant.map(|tenant| (info.rank, tenant)));
    }
    Ok(ranks.share(found, query.deadlines.step + query.deadlines.connect)?.concat())
}

fn note_tenants(engine: &mut Engine, tenants: Vec<(u32, Tenant)>) -> Result<(), MeasureError> {
    Ok(tenants
        .into_iter()
        .try_for_each(|(rank, tenant)| engine.journal.append(Entry::Tenant { tenant, rank: Some(rank) }))?)
}
