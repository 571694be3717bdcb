//! What a kernel of a whole layer implements to be offered and run on a GPU.

use std::time::Duration;

use super::reference::LayerOperands;
use crate::device::DeviceError;
use crate::device::cuda::backend::Context;
use crate::device::cuda::exchange::checks::OutputCheck;
use crate::device::cuda::exchange::native::Share;
use crate::device::cuda::exchange::routing::RoutingTable;
use crate::device::cuda::jit::CompileJob;
use crate::spec::hardware::Hardware;
use crate::spec::precision::Precision;
use crate::spec::workload::{LayerStage, RankWork};

pub trait LayerBackend {
    /// As `--kernel` takes it.
    fn name(&self) -> &'static str;

    /// Whether it is one kernel, which has no stages to time apart.
    fn is_fused(&self) -> bool;

    /// Its version, or why this GPU does not get it in `precision`, with the fix if there is one.
    fn offer(&self, hardware: &Hardware, precision: Precision, jit: bool) -> Result<String, String>;

    /// What `work` needs, or why the kernel cannot take it. This needs no GPU.
    fn needs(&self, hardware: &Hardware, work: &RankWork, routing: &RoutingTable) -> Result<Needs, String>;

    /// A kernel waits at most `deadline` for its peers.
    fn open(&self, context: Context, deadline: Duration) -> Result<Box<dyn LayerRunner>, DeviceError>;
}

/// On the fullest rank.
pub struct Needs {
    /// The memory that peers can write.
    pub arena_bytes: u64,
    /// The rest, weights included.
    pub private_bytes: u64,
    /// What must be compiled first.
    pub jobs: Vec<CompileJob>,
}

/// A backend that is open on one GPU. It keeps the code that it has loaded.
pub trait LayerRunner {
    /// The arenas hold whatever the last case left. No rank launches before all have prepared, so this is the place to
    /// zero its own, and to wait until that is done.
    fn prepare(&mut self, work: &RankWork, share: Share) -> Result<Box<dyn ReadyLayer>, DeviceError>;
}

/// One rank's part of a layer, with its weights and its top-k table in place.
pub trait ReadyLayer {
    /// Writes this rank's tokens, which differ in each iteration.
    fn feed(&self, iteration: u32) -> Result<(), DeviceError>;

    /// Queues the layer on copy `copy` of the weights, or one stage of a layer that has run whole before.
    fn launch(&self, copy: u32, stage: Option<LayerStage>) -> Result<(), DeviceError>;

    /// Fails if a launch that has ended gave up on a peer.
    fn check_signals(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Every rank's tokens and weights in that iteration.
    fn operands(&self, iteration: u32) -> Box<dyn LayerOperands + '_>;

    /// The layer's output for one of this rank's tokens.
    fn output(&self, token: u32) -> Result<Vec<f32>, DeviceError>;

    /// How many tokens a check compares with the reference. Each costs the host a pass over `top_k` experts' weights.
    fn checked_tokens(&self) -> u32;

    /// Judges each stage by the inputs that it really had.
    fn check_stages(&self, _iteration: u32) -> OutputCheck {
        Ok(None)
    }
}
