//! Graphs: captured work, replayed in order.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Context, Handle};
use crate::error::Result;
use crate::gpu::{Cost, Gpu};
use crate::sm::Launch;

/// What a stream can run now, or capture for later.
#[derive(Clone)]
pub enum Work {
    Launch(Arc<Launch>),
    Copy { to: u64, from: u64, len: usize },
    Fill { to: u64, len: usize, value: u8 },
}

impl Work {
    pub fn run(&self, gpu: &mut Gpu) -> Result<()> {
        match *self {
            Self::Launch(ref launch) => gpu.launch(launch),
            Self::Copy { to, from, len } => {
                gpu.memory.copy(to, from, len).map(|()| gpu.charge_transfer(Some(from), Some(to), len))
            }
            Self::Fill { to, len, value } => {
                gpu.memory.fill(to, len, value).map(|()| gpu.charge_transfer(None, Some(to), len))
            }
        }
    }
}

pub struct Executable {
    /// Each with its cost at the last replay, if it is a launch that need not run again.
    nodes: Vec<(Work, Option<Cost>)>,
    entries: BTreeSet<String>,
}

impl Executable {
    fn replay(&mut self, gpu: &mut Gpu) -> Result<()> {
        self.entries.iter().try_for_each(|entry| gpu.count_replay(entry))?;
        gpu.clock.submit();
        self.nodes.iter_mut().try_for_each(|(work, cost)| match work {
            Work::Launch(launch) => gpu.replay(launch, cost),
            other => other.run(gpu),
        })
    }
}

impl Context {
    pub fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        let work = self.graphs.get(graph)?;
        let entries = work.iter().filter_map(|work| match work {
            Work::Launch(launch) => Some(launch.kernel.name.clone()),
            _ => None,
        });
        let nodes = work.iter().map(|work| (work.clone(), None)).collect();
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
        if let Err(error) = self.executables.get_mut(executable)?.replay(&mut self.gpu) {
            self.fail(error);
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
