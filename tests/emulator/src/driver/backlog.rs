//! Work runs as it is submitted, unless an exchange before it waits for another rank. Then it joins the backlog.

use super::graph::Work;
use super::{Context, Handle};
use crate::error::{Result, Status, ensure};
use crate::nccl::Exchange;

pub enum Step {
    Run(Work),
    /// Work in a graph.
    Replay(Work),
    Record(Handle),
    Upload {
        to: u64,
        bytes: Vec<u8>,
    },
    Free(u64),
}

impl Context {
    pub(crate) fn exchange(&mut self, exchange: Exchange, stream: Handle) -> Result<()> {
        self.enqueue(stream, Work::Exchange(exchange))
    }

    pub(super) fn submit(&mut self, steps: impl IntoIterator<Item = Step>) {
        self.backlog.extend(steps);
        self.work_off_backlog();
    }

    /// Goes as far as the other ranks allow, and never waits for them.
    pub fn work_off_backlog(&mut self) {
        while let Some(mut step) = self.backlog.pop_front() {
            match self.take_step(&mut step) {
                Ok(true) => {}
                Ok(false) => return self.backlog.push_front(step),
                Err(error) => {
                    self.fail(error);
                    self.backlog.clear();
                }
            }
        }
    }

    /// Gives `NotReady` while there is one, on which a blocking call waits and tries again.
    pub(super) fn require_no_backlog(&mut self) -> Result<()> {
        self.work_off_backlog();
        self.check_health()?;
        ensure!(self.backlog.is_empty(), Status::NotReady);
        Ok(())
    }

    /// Returns whether the step is done.
    fn take_step(&mut self, step: &mut Step) -> Result<bool> {
        match step {
            Step::Run(work) => {
                self.gpu.clock.submit();
                return work.run(&mut self.gpu);
            }
            Step::Replay(work) => {
                self.gpu.clock.submit();
                return work.replay(&mut self.gpu, &mut None);
            }
            Step::Record(event) => self.reach_event(*event),
            Step::Upload { to, bytes } => self.upload(*to, bytes)?,
            Step::Free(address) => self.gpu.memory.free(*address)?,
        }
        Ok(true)
    }
}
