//! Graphs: captured work, replayed in order.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::backlog::Step;
use super::{Context, Handle};
use crate::error::Result;
use crate::gpu::{Cost, Gpu, Matmul};
use crate::nccl::Exchange;
use crate::sm::Launch;

/// What a stream can run now, or capture for later.
#[derive(Clone)]
pub enum Work {
    Launch(Arc<Launch>),
    Matmul(Arc<Matmul>),
    Copy { to: u64, from: u64, len: usize },
    Fill { to: u64, len: usize, value: u8 },
    Exchange(Exchange),
}

impl Work {
    /// Returns whether it is done. Only an exchange may need more calls.
    pub fn run(&mut self, gpu: &mut Gpu) -> Result<bool> {
        let outcome = match *self {
            Self::Exchange(ref mut exchange) => return exchange.advance(gpu),
            Self::Launch(ref launch) => gpu.launch(launch),
            Self::Matmul(ref matmul) => gpu.matmul(matmul),
            Self::Copy { to, from, len } => {
                gpu.memory.copy(to, from, len).map(|()| gpu.charge_transfer(Some(from), Some(to), len))
            }
            Self::Fill { to, len, value } => {
                gpu.memory.fill(to, len, value).map(|()| gpu.charge_transfer(None, Some(to), len))
            }
        };
        outcome.map(|()| true)
    }

    /// The same as part of a graph, where a launch or a product may only be charged.
    pub fn replay(&mut self, gpu: &mut Gpu, known: &mut Option<Cost>) -> Result<bool> {
        match self {
            Self::Launch(launch) => gpu.replay(launch, known).map(|()| true),
            Self::Matmul(matmul) => gpu.charge_matmul(matmul).map(|()| true),
            other => other.run(gpu),
        }
    }
}

pub struct Executable {
    /// Each with its cost at the last replay, if it is a launch that need not run again.
    nodes: Vec<(Work, Option<Cost>)>,
    entries: BTreeSet<String>,
}

impl Executable {
    fn has_exchange(&self) -> bool {
        self.nodes.iter().any(|(work, _)| matches!(work, Work::Exchange(_)))
    }

    /// The quick way, for when nothing has to wait for another rank.
    fn replay(&mut self, gpu: &mut Gpu) -> Result<()> {
        gpu.clock.submit();
        self.nodes.iter_mut().try_for_each(|(work, cost)| work.replay(gpu, cost).map(drop))
    }

    fn steps(&self) -> Vec<Step> {
        self.nodes.iter().map(|(work, _)| Step::Replay(work.clone())).collect()
    }
}

impl Context {
    pub fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        let work = self.graphs.get(graph)?;
        let entries = work.iter().filter_map(|work| match work {
            Work::Launch(launch) => Some(launch.kernel.name.clone()),
            Work::Matmul(_) => Some(Matmul::ENTRY.into()),
            _ => None,
        });
        let nodes: Vec<_> = work.iter().map(|work| (work.clone(), None)).collect();
        self.gpu.clock.spend_on_host(nodes.len() as f64 * self.gpu.config.call_ns());
        Ok(self.executables.insert(Executable { nodes, entries: entries.collect() }))
    }

    /// There is nothing to upload, but the call has its rules.
    pub fn upload_graph(&mut self, executable: Handle, stream: Handle) -> Result<()> {
        self.executables.get(executable)?;
        self.forbid_capture(stream, "uploading a graph")
    }

    pub fn launch_graph(&mut self, executable: Handle, stream: Handle) -> Result<()> {
        self.check_health()?;
        self.forbid_capture(stream, "launching a graph")?;
        self.note_work(stream);
        let (graph, link_uses) = (self.executables.get_mut(executable)?, self.gpu.link_uses);
        self.gpu.previous_launch.finish();
        let has_exchange = graph.has_exchange();
        let mut outcome = graph.entries.iter().try_for_each(|entry| self.gpu.count_replay(entry));
        if outcome.is_ok() {
            if has_exchange || !self.backlog.is_empty() {
                let steps = graph.steps();
                self.submit(steps);
            } else {
                outcome = graph.replay(&mut self.gpu);
            }
        }
        if let Err(error) = outcome {
            self.fail(error);
        } else if has_exchange || self.gpu.link_uses > link_uses {
            self.gpu.count_peer_replay();
        }
        Ok(())
    }

    pub fn destroy_graph(&mut self, graph: Handle) -> Result<()> {
        self.graphs.remove(graph).map(drop)
    }

    pub fn destroy_executable(&mut self, executable: Handle) -> Result<()> {
        self.executables.remove(executable).map(drop)
    }
}
