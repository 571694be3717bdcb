//! Finds how many ranks can write to each other's memory, and sets that memory up.

use serde::{Deserialize, Serialize};

use super::team::{Crew, Team};
use crate::device::DeviceError;
use crate::measure::protocol::RankRequest;
use crate::measure::scout::Scout;
use crate::record::communication::{Member, Roster};
use crate::spec::exchange::Transport;
use crate::spec::hardware::DeviceId;
use crate::spec::units::Bytes;

/// Where a rank's GPU is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seat {
    pub rank: u32,
    /// The kernel's boot id, which containers on one node share while their host names differ.
    node: String,
    gpu: String,
    pub uuid: String,
    clique: Option<String>,
    pub memory: Bytes,
}

pub fn own_seats(crew: &Crew, scout: &mut Scout) -> Result<Vec<Seat>, DeviceError> {
    let node = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let seat = |(rank, gpu)| {
        let hardware = scout.describe(DeviceId::Cuda(gpu))?;
        let uuid = hardware.gpu.map(|gpu| gpu.uuid).unwrap_or_default();
        Ok(Seat {
            rank,
            node: node.clone(),
            gpu: hardware.name,
            clique: scout.read_nvml(&uuid)?.clique,
            uuid,
            memory: hardware.memory_bytes,
        })
    };
    crew.own().into_iter().map(seat).collect()
}

/// Gives every rank an arena, shared by the widest transport that works.
pub fn connect(
    team: &mut Team,
    seats: &[Seat],
    is_launched: bool,
    rows_bytes: u64,
    warnings: &mut Vec<String>,
) -> Result<Roster, DeviceError> {
    let like_first = |alike: fn(&Seat, &Seat) -> bool| seats.iter().take_while(|seat| alike(seat, &seats[0])).count();
    let in_clique = if is_launched { like_first(|a, b| a.clique.is_some() && a.clique == b.clique) } else { 0 };
    let attempts = [(Transport::Fabric, in_clique), (Transport::Ipc, like_first(|a, b| a.node == b.node))];
    let mut found = (Transport::NcclOnly, 0);
    for (transport, hopeful) in attempts.into_iter().filter(|&(_, hopeful)| hopeful >= 2) {
        let (reach, cause) = try_transport(team, transport, hopeful as u32, rows_bytes)?;
        warnings.extend(cause.map(|cause| format!("{transport} reaches {} of {hopeful} ranks: {cause}", reach.max(1))));
        if reach >= 2 {
            found = (transport, reach);
            break;
        }
    }
    if found.1 == 0 {
        allocate(team, Transport::NcclOnly, 0, rows_bytes)?.into_iter().collect::<Result<Vec<_>, _>>()?;
    }

    let mut nodes = Vec::new();
    let member = |seat: &Seat| {
        if !nodes.contains(&seat.node) {
            nodes.push(seat.node.clone());
        }
        Member {
            rank: seat.rank,
            node: nodes.iter().take_while(|node| **node != seat.node).count() as u32,
            gpu: seat.gpu.clone(),
            uuid: seat.uuid.clone(),
            transport: if seat.rank < found.1 { found.0 } else { Transport::NcclOnly },
            clique: seat.clique.clone(),
        }
    };
    Ok(Roster { ranks: seats.iter().map(member).collect(), nccl: team.nccl.clone().ok() })
}

/// Each rank's handle. Only the first `sharing` ranks make memory that can be shared.
fn allocate(
    team: &mut Team,
    transport: Transport,
    sharing: u32,
    rows_bytes: u64,
) -> Result<Vec<Result<Vec<u8>, DeviceError>>, DeviceError> {
    team.ask(RankRequest::Allocate { rows_bytes, transport, sharing })
}

/// The number of ranks, from 0 on, that all reach each other, and why it is not `hopeful`.
fn try_transport(
    team: &mut Team,
    transport: Transport,
    hopeful: u32,
    rows_bytes: u64,
) -> Result<(u32, Option<String>), DeviceError> {
    let mut handles = match allocate(team, transport, hopeful, rows_bytes)?.into_iter().collect::<Result<Vec<_>, _>>() {
        Ok(handles) => handles,
        Err(cause) => return Ok((0, Some(cause.to_string()))),
    };
    handles.truncate(hopeful as usize);
    let failures: Vec<Option<(u32, String)>> = team.ask(RankRequest::MapPeers(handles))?;
    let limits = (0..).zip(failures).filter_map(|(rank, failure): (u32, _)| {
        failure.map(|(peer, cause)| (rank.max(peer), Some(format!("from rank {rank} to rank {peer}, {cause}"))))
    });
    Ok(limits.min_by_key(|(reach, _)| *reach).unwrap_or((hopeful, None)))
}
