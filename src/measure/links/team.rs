//! All ranks, asked as one. Each request ends in a barrier, and every process sees every reply, so that the processes
//! of a job take the same decisions without a leader.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::job::Job;
use super::meeting;
use crate::device::DeviceError;
use crate::measure::patience::Patience;
use crate::measure::process::{Setback, Worker, start_deadline};
use crate::measure::protocol::{RankRequest, Request};
use crate::spec::config::Sweep;

/// How much longer than a worker's own deadline its reply may take.
const MARGIN: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(1);

/// The GPUs that this process answers for.
#[derive(Clone, Debug)]
pub enum Crew {
    /// All ranks, by their GPUs' indices.
    Local(Vec<u32>),
    /// One rank of a job, and its GPU's index.
    Launched(Job, u32),
}

impl Crew {
    pub fn ranks(&self) -> u32 {
        match self {
            Self::Local(gpus) => gpus.len() as u32,
            Self::Launched(job, _) => job.ranks,
        }
    }

    /// Each rank here, with its GPU's index.
    pub fn own(&self) -> Vec<(u32, u32)> {
        match self {
            Self::Local(gpus) => (0..).zip(gpus.iter().copied()).collect(),
            Self::Launched(job, gpu) => vec![(job.rank, *gpu)],
        }
    }

    fn job(&self) -> Option<&Job> {
        if let Self::Launched(job, _) = self { Some(job) } else { None }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For ranks to arrive and connect.
    pub start: Duration,
    /// For anything else.
    pub step: Duration,
}

impl From<&Sweep> for Limits {
    fn from(config: &Sweep) -> Self {
        Self { start: Duration::from_secs_f64(config.links.start_s), step: Duration::from_secs_f64(config.deadline_s) }
    }
}

pub struct Team {
    workers: Vec<(u32, Worker)>,
    is_launched: bool,
    limits: Limits,
    /// Its version, or why it does not run.
    pub nccl: Result<String, DeviceError>,
}

impl Team {
    /// On one node the team can do without NCCL.
    pub fn start(crew: &Crew, limits: Limits) -> Result<Self, DeviceError> {
        let mut team = Self::open(crew, limits)?;
        let Err(error) = team.start_nccl(crew) else { return Ok(team) };
        match (crew.job(), error) {
            (Some(Job { address, .. }), DeviceError::Fault(cause)) => Err(DeviceError::Unusable(format!(
                "the ranks did not meet at {address} ({cause}); see that all started, have a GPU each and can reach that \
                 address, or name another in NCCL_COMM_ID"
            ))),
            (Some(_), error) | (None, error @ DeviceError::Interrupted(_)) => Err(error),
            (None, error) => {
                // Some workers may still be inside NCCL.
                drop(team);
                let mut team = Self::open(crew, limits)?;
                team.nccl = Err(error);
                Ok(team)
            }
        }
    }

    fn open(crew: &Crew, limits: Limits) -> Result<Self, DeviceError> {
        let nccl = Err(DeviceError::Unusable("it was not started".into()));
        let mut team = Self { workers: Vec::new(), is_launched: crew.job().is_some(), limits, nccl };
        for (rank, gpu) in crew.own() {
            let mut worker = Worker::spawn()?;
            // A kernel gives up first, so that it can name the peer that it waited for.
            worker.send(&Request::OpenRank { gpu, rank, deadline: limits.step / 2 });
            team.workers.push((rank, worker));
        }
        team.collect::<()>(start_deadline(limits.step)).map(|_| team)
    }

    fn start_nccl(&mut self, crew: &Crew) -> Result<(), DeviceError> {
        let (ranks, patience) = (crew.ranks(), self.limits.start);
        let (rank, first) = &mut self.workers[0];
        let mut new_id = || {
            let id = first.ask::<Vec<u8>>(&Request::Rank(RankRequest::NcclId), patience + MARGIN);
            id.map_err(|setback| blame(*rank, setback))
        };
        let id = match crew.job() {
            None => new_id()?,
            Some(job @ Job { rank: 0, .. }) => {
                new_id().and_then(|id| meeting::hand_out(job, &id, patience).map(|()| id))?
            }
            Some(job) => meeting::fetch(job, patience)?,
        };
        self.nccl = Ok(self.ask_own(RankRequest::StartNccl { id, ranks, patience }, patience + MARGIN)?.swap_remove(0));
        Ok(())
    }

    /// Every rank's reply, in order.
    pub fn ask<T: DeserializeOwned>(&mut self, request: RankRequest) -> Result<Vec<T>, DeviceError> {
        // NCCL connects lazily, the first time that two ranks talk.
        let connects =
            matches!(request, RankRequest::Prepare(_) | RankRequest::Verify { .. } | RankRequest::MapPeers(_));
        let limit = self.limits.step + if connects { self.limits.start } else { Duration::ZERO };
        let own: Result<Vec<Value>, _> = self.ask_own(request, limit);
        // A rank that failed still tells the others why, if its worker can.
        let shared = self.share_within(&own, if own.is_ok() { limit + MARGIN } else { MARGIN });
        own?;
        let replies: Vec<Vec<Value>> = shared?.into_iter().collect::<Result<_, _>>()?;
        replies.into_iter().flatten().map(|reply| serde_json::from_value(reply).map_err(garbled)).collect()
    }

    /// Every process's `value`, rank 0's first.
    pub fn share<T: Serialize + DeserializeOwned + Clone>(&mut self, value: &T) -> Result<Vec<T>, DeviceError> {
        self.share_within(value, self.limits.start + MARGIN)
    }

    fn share_within<T: Serialize + DeserializeOwned + Clone>(
        &mut self,
        value: &T,
        limit: Duration,
    ) -> Result<Vec<T>, DeviceError> {
        if !self.is_launched {
            return Ok(vec![value.clone()]);
        }
        let request = Request::Rank(RankRequest::Share(serde_json::to_string(value).map_err(garbled)?));
        let (rank, worker) = &mut self.workers[0];
        let messages: Vec<String> = worker.ask(&request, limit).map_err(|setback| match blame(*rank, setback) {
            interrupted @ DeviceError::Interrupted(_) => interrupted,
            cause => {
                DeviceError::Fault(format!("another rank has died or is stuck, and its own output says why ({cause})"))
            }
        })?;
        messages.iter().map(|message| serde_json::from_str(message).map_err(garbled)).collect()
    }

    fn ask_own<T: DeserializeOwned>(&mut self, request: RankRequest, limit: Duration) -> Result<Vec<T>, DeviceError> {
        let request = Request::Rank(request);
        self.workers.iter_mut().for_each(|(_, worker)| worker.send(&request));
        self.collect(limit)
    }

    /// Watches all workers at once, so that a death is seen while the others still wait for the dead.
    fn collect<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<Vec<T>, DeviceError> {
        let mut patience = Patience::new(limit);
        let mut replies: Vec<Option<T>> = self.workers.iter().map(|_| None).collect();
        loop {
            let mut silent = Vec::new();
            for ((rank, worker), reply) in
                self.workers.iter_mut().zip(&mut replies).filter(|(_, reply)| reply.is_none())
            {
                *reply = worker.receive(POLL).transpose().map_err(|setback| blame(*rank, setback))?;
                silent.extend(reply.is_none().then(|| rank.to_string()));
            }
            if silent.is_empty() {
                return Ok(replies.into_iter().flatten().collect());
            }
            if patience.left().is_zero() {
                return Err(blame(silent.join(", "), Setback::hang(limit)));
            }
        }
    }
}

impl Drop for Team {
    /// All are killed before any is waited for, so that none outlives a peer whose memory it writes.
    fn drop(&mut self) {
        self.workers.iter_mut().for_each(|(_, worker)| worker.kill());
    }
}

fn blame(rank: impl std::fmt::Display, setback: Setback) -> DeviceError {
    match setback {
        Setback::Kernel(_, detail) | Setback::Fatal(DeviceError::Fault(detail)) => {
            DeviceError::Fault(format!("rank {rank}: {detail}"))
        }
        Setback::Fatal(DeviceError::Unusable(cause)) => DeviceError::Unusable(format!("rank {rank}: {cause}")),
        Setback::Fatal(interrupted @ DeviceError::Interrupted(_)) => interrupted,
    }
}

fn garbled(error: serde_json::Error) -> DeviceError {
    DeviceError::Unusable(format!(
        "a rank's message cannot be read ({error}); run the same build of rstar on every rank"
    ))
}
