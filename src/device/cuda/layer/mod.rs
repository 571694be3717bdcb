//! Whole MoE layers on a GPU, alone or as one rank of a group. All ranks are given the same calls in the same order.

pub(super) mod backend;
pub(super) mod inputs;
pub(super) mod reference;
pub mod registry;
mod stage_checks;
mod swiglu;
mod unfused;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cudarc::driver::{CudaGraph, CudaStream};

use self::backend::{LayerRunner, ReadyLayer};
use super::backend::Context;
use super::buffer::Buffer;
use super::exchange::checks::OutputCheck;
use super::exchange::native::Share;
use super::exchange::routing::{RoutingTable, Token};
use super::status::wait_for;
use super::timer::Timer;
use crate::device::{DeviceError, unplanned};
use crate::spec::hardware::Hardware;
use crate::spec::workload::RankWork;

/// Three, so that each of two alternating buffers is filled, and the first is then reused.
const ITERATIONS_ON_PEERS: u32 = 3;
/// Longer than nearly any layer, so that the other ranks get as far ahead as they can.
const LATENESS: Duration = Duration::from_millis(10);

pub struct Layers {
    /// First, so that it is dropped before the code that it launches.
    current: Option<CurrentLayer>,
    /// By kernel. Each is opened on first use.
    runners: HashMap<String, Box<dyn LayerRunner>>,
    stream: Arc<CudaStream>,
    hardware: Hardware,
    deadline: Duration,
}

struct CurrentLayer {
    layer: Box<dyn ReadyLayer>,
    work: RankWork,
    routing: Rc<RoutingTable>,
    rank: u32,
    has_run: bool,
    /// Stands for the arena where one GPU plays a rank. After the layer, which uses it.
    _private_arena: Option<Buffer>,
}

impl Layers {
    /// A kernel waits at most `deadline` for its peers.
    pub fn new(stream: &Arc<CudaStream>, hardware: &Hardware, deadline: Duration) -> Self {
        Self { current: None, runners: HashMap::new(), stream: stream.clone(), hardware: hardware.clone(), deadline }
    }

    pub fn release(&mut self) {
        self.current = None;
    }

    pub fn is_prepared(&self) -> bool {
        self.current.is_some()
    }

    /// `peers` are this rank and the arenas of its group, which must outlive the layer. Without them the GPU plays a rank.
    pub fn prepare(&mut self, work: &RankWork, peers: Option<(u32, Vec<Buffer>)>) -> Result<(), DeviceError> {
        // The stages of a layer are timed one after another, on the same buffers.
        let is_same = |current: &&mut CurrentLayer| RankWork { stage: work.stage, ..current.work.clone() } == *work;
        if let Some(current) = self.current.as_mut().filter(is_same) {
            current.work.stage = work.stage;
            return Ok(());
        }
        self.release();
        let (backend, routing) = (registry::backend(&work.kernel)?, Rc::new(RoutingTable::of_layer(work)));
        let (rank, arenas, private_arena) = match peers {
            Some((rank, arenas)) => (rank, arenas, None),
            None => {
                let needs = backend.needs(&self.hardware, work, &routing).map_err(DeviceError::Unusable)?;
                let arena = Buffer::new(&self.stream, needs.arena_bytes)?;
                // SAFETY: the arena is kept beside the layer, and dropped after it.
                (0, vec![unsafe { arena.part(0, arena.len()) }?], Some(arena))
            }
        };
        if !self.runners.contains_key(&work.kernel) {
            let context =
                Context { stream: self.stream.clone(), hardware: self.hardware.clone(), precision: work.precision };
            self.runners.insert(work.kernel.clone(), backend.open(context, self.deadline)?);
        }
        let runner = self.runners.get_mut(&work.kernel).expect("it was just opened");
        let layer = runner.prepare(work, Share { rank, arenas, routing: routing.clone() })?;
        let work = work.clone();
        self.current = Some(CurrentLayer { layer, work, routing, rank, has_run: false, _private_arena: private_arena });
        Ok(())
    }

    fn current(&mut self) -> Result<&mut CurrentLayer, DeviceError> {
        self.current.as_mut().ok_or_else(|| unplanned("no layer was prepared"))
    }

    /// Fails if a launch that has ended gave up on a peer.
    pub fn check_signals(&mut self) -> Result<(), DeviceError> {
        self.current()?.layer.check_signals()
    }

    /// Runs the whole layer on its last copy of the weights, `lateness` after its inputs are written.
    fn run_once(&mut self, iteration: u32, lateness: Duration) -> Result<(), DeviceError> {
        let CurrentLayer { layer, work, has_run, .. } = self.current()?;
        layer.feed(iteration)?;
        thread::sleep(lateness);
        layer.launch(work.copies - 1, None)?;
        *has_run = true;
        wait_for(&self.stream)?;
        self.check_signals()
    }

    /// Runs the layer on fresh tokens, with no barrier between the runs. In the second, the last rank is late both to send
    /// and to read. A stage is timed only after its layer has passed, and so has no check of its own.
    pub fn check(&mut self) -> OutputCheck {
        let CurrentLayer { work: RankWork { stage: None, on_peers, ep, .. }, rank, .. } = *self.current()? else {
            return Ok(None);
        };
        let mut wrong = None;
        // Every iteration is run even after a wrong one, since the peers wait for it.
        for iteration in 0..if on_peers { ITERATIONS_ON_PEERS } else { 1 } {
            let lateness = if iteration == 1 && rank + 1 == ep { LATENESS } else { Duration::ZERO };
            self.run_once(iteration, lateness)?;
            thread::sleep(lateness);
            if wrong.is_none() {
                wrong = self.current()?.judge(iteration)?;
            }
        }
        Ok(wrong)
    }

    /// A graph of at least `launches` launches, and how many it took.
    pub fn capture(&mut self, timer: &Timer, launches: u32) -> Result<(CudaGraph, u32), DeviceError> {
        if !self.current()?.has_run {
            self.run_once(0, Duration::ZERO)?;
        }
        let CurrentLayer { layer, work, .. } = self.current()?;
        // A graph freezes its addresses, so it must hold whole turns through the copies, or some would stay cached.
        let copies = if work.stage.is_none_or(|stage| stage.gemm().is_some()) { work.copies } else { 1 };
        let launches = launches.next_multiple_of(copies);
        let graph = timer.capture(|| (0..launches).try_for_each(|launch| layer.launch(launch % copies, work.stage)))?;
        Ok((graph, launches))
    }
}

impl CurrentLayer {
    fn judge(&self, iteration: u32) -> OutputCheck {
        if let Some(wrong) = self.layer.check_stages(iteration)? {
            return Ok(Some(wrong));
        }
        let (operands, tokens) = (self.layer.operands(iteration), self.routing.tokens(self.rank));
        let mut random = fastrand::Rng::with_seed(self.work.seed ^ u64::from(tokens) << 8 ^ u64::from(iteration));
        let mut indices = random.choose_multiple(0..tokens, self.layer.checked_tokens() as usize);
        // Of several, one is the last, which ends a tile, a chunk and the table.
        if let [_, .., last] = &mut indices[..] {
            *last = tokens - 1;
        }
        let judge = |index| {
            let (token, found) = (Token { rank: self.rank, index }, self.layer.output(index)?);
            Ok(reference::judge(&*operands, &self.routing, self.work.precision, token, &found))
        };
        indices.into_iter().map(judge).find_map(Result::transpose).transpose()
    }
}
