//! The driver's objects and rules, as safe Rust. A [`Context`] is the primary context of one GPU.

mod backlog;
mod event;
mod graph;
mod handles;
mod image;
mod launch;
mod peer;
mod stream;
mod transfer;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use self::backlog::Step;
use self::event::Event;
use self::graph::{Executable, Work};
pub use self::handles::Handle;
pub(crate) use self::handles::Table;
pub use self::image::{ELF_MAGIC, ElfHeader, elf_len};
use self::launch::Function;
use self::stream::Stream;
pub use self::stream::{CaptureMode, DEFAULT_STREAM};
use crate::config::Config;
use crate::error::{Error, Result, Status};
pub use crate::gpu::Completion;
use crate::gpu::Gpu;
use crate::memory::Segment;
pub use crate::memory::{GRANULARITY, SHAREABLE_BYTES};
pub use crate::sm::Shape;

pub struct Context {
    gpu: Gpu,
    /// The error that ended this context. Every later call returns its status.
    failure: Option<Error>,
    /// The functions of each module.
    modules: Table<Vec<Handle>>,
    functions: Table<Function>,
    streams: Table<Stream>,
    events: Table<Event>,
    graphs: Table<Vec<Work>>,
    executables: Table<Executable>,
    /// What `cuMemCreate` made, and what was imported.
    segments: Table<Arc<Segment>>,
    /// The allocations that were made on a stream.
    pooled: HashSet<u64>,
    backlog: VecDeque<Step>,
}

impl Context {
    /// A context on the GPU at this physical index.
    pub fn new(config: Arc<Config>, index: usize) -> Self {
        Self {
            gpu: Gpu::new(config, index),
            failure: None,
            modules: Table::default(),
            functions: Table::default(),
            streams: Table::default(),
            events: Table::default(),
            graphs: Table::default(),
            executables: Table::default(),
            segments: Table::default(),
            pooled: HashSet::new(),
            backlog: VecDeque::new(),
        }
    }

    pub fn config(&self) -> &Config {
        &self.gpu.config
    }

    pub fn physical_index(&self) -> usize {
        self.gpu.index
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn check_health(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(failure.status.into()))
    }

    /// Reports the error and makes it sticky.
    pub fn fail(&mut self, error: Error) -> Status {
        error.print();
        self.failure.get_or_insert(error).status
    }

    pub fn synchronize(&mut self) -> Result<Completion> {
        self.check_health()?;
        self.interrupt_captures("synchronising the context", |_| true)?;
        let completion = self.completion()?;
        Ok(self.wait_until(completion))
    }

    /// Of all the work so far.
    fn completion(&mut self) -> Result<Completion> {
        self.require_no_backlog()?;
        self.gpu.previous_launch.finish();
        Ok(self.gpu.clock.completion())
    }

    /// The host's virtual time.
    pub fn host_ns(&self) -> f64 {
        self.gpu.clock.host_ns()
    }

    pub fn spend_on_host(&mut self, nanoseconds: f64) {
        self.gpu.clock.spend_on_host(nanoseconds);
    }

    pub fn wait_until(&mut self, completion: Completion) -> Completion {
        self.gpu.clock.wait_until(completion)
    }

    /// Gives `NotReady` until the host's clock has reached `completion`.
    pub fn require_passed(&self, completion: Completion) -> Result<()> {
        self.gpu.clock.has_passed(completion).then_some(()).ok_or(Status::NotReady.into())
    }
}
