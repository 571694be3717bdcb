//! An NVIDIA GPU as a device.

mod buffer;
// A build without nvcc constructs none of these types.
#[allow(dead_code)]
pub mod built;
#[cfg(test)]
mod cubin_tests;
mod deepgemm;
mod driver;
pub mod exchange;
mod fill;
mod launch;
mod layout;
pub mod nccl;
pub mod nvml;
mod operands;
mod tensor_map;
mod timer;

use std::cell::OnceCell;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaGraph, CudaStream};
pub use deepgemm::kernels;
pub use driver::{count, describe, is_installed};

use self::built::Variant;
use self::deepgemm::Launcher;
use self::driver::CudaVersion;
use self::launch::Function;
use self::layout::Layout;
use self::nvml::Monitor;
use self::operands::Operands;
use self::timer::Timer;
use super::{Batch, Device, DeviceError, Output, pool_for, unplanned};
use crate::spec::threshold::Rates;
use crate::spec::workload::{Cell, Work, Workspace};

pub struct Gpu {
    /// First, so that it is dropped before the memory and the kernels that it names.
    graph: Option<CudaGraph>,
    stream: Arc<CudaStream>,
    driver: CudaVersion,
    /// Each is loaded on first use, so that one which the driver rejects fails alone.
    variants: Vec<(&'static Variant, OnceCell<Function>)>,
    workspace: Workspace,
    operands: Operands,
    timer: Timer,
    monitor: Monitor,
}

/// The one stream that all of a process's work is on.
fn open_stream(index: u32) -> Result<Arc<CudaStream>, DeviceError> {
    let context = CudaContext::new(index as usize).map_err(|error| {
        let fix = "see in nvidia-smi whether another process holds it exclusively or has filled its memory";
        DeviceError::Unusable(format!("cannot open cuda:{index}: {:?}; {fix}", error.0))
    })?;
    // SAFETY: tracking orders work between streams, and there is only one.
    unsafe { context.disable_event_tracking() };
    Ok(context.new_stream()?)
}

impl Gpu {
    pub fn open(index: u32, workspace: &Workspace) -> Result<Self, DeviceError> {
        let hardware = describe(index)?;
        let gpu = hardware.gpu.as_ref().ok_or_else(|| unplanned("a GPU has no details"))?;
        let mut variants = deepgemm::variants(&hardware, gpu)?;
        variants.retain(|variant| variant.precision == workspace.precision);
        let layout =
            Layout::new(variants.first().ok_or_else(|| unplanned("no variant has the precision"))?, workspace.seed);

        let stream = open_stream(index)?;
        Ok(Self {
            graph: None,
            driver: driver::start()?,
            variants: variants.into_iter().map(|variant| (variant, OnceCell::new())).collect(),
            workspace: workspace.clone(),
            monitor: Monitor::start(gpu.uuid.clone()),
            operands: Operands::new(&stream, hardware.processors, layout, workspace)?,
            timer: Timer::new(&stream, hardware.processors)?,
            stream,
        })
    }

    /// Routes the rows of `work`. That outdates any recorded graph, which reads the same table.
    fn launcher<'a>(&'a self, work: &'a Work) -> Result<Launcher<'a>, DeviceError> {
        let found = self.variants.iter().find(|(variant, _)| variant.tile == work.tile.name);
        let (variant, loaded) = found.ok_or_else(|| unplanned("no variant has the tile"))?;
        let function = match loaded.get() {
            Some(function) => function,
            None => {
                let function = Function::of_variant(&self.stream, variant)?;
                loaded.get_or_init(|| function)
            }
        };
        let pool = pool_for(&self.workspace, work)?;
        self.operands.route(work)?;
        Ok(Launcher { variant, function, operands: &self.operands, pool, work, driver: self.driver })
    }
}

impl Device for Gpu {
    fn run_once(&mut self, work: &Work, cells: &[Cell]) -> Result<Vec<Output>, DeviceError> {
        self.graph = None;
        let (launcher, copy) = (self.launcher(work)?, work.copies - 1);
        self.operands.poison_output(work)?;
        launcher.launch(copy)?;
        self.stream.synchronize()?;
        let output = |&cell| {
            let products = self.operands.layout.products(&self.workspace, launcher.pool, copy, work, cell);
            Ok(Output::of_sum(self.operands.read_output(work, cell)?, products, self.workspace.precision))
        };
        cells.iter().map(output).collect()
    }

    fn record(&mut self, work: &Work, launches: u32) -> Result<u32, DeviceError> {
        self.graph = None;
        // A graph freezes its addresses, so it must hold whole turns through the copies, or some would stay cached.
        let launches = launches.next_multiple_of(work.copies);
        let launcher = self.launcher(work)?;
        let graph =
            self.timer.capture(|| (0..launches).try_for_each(|launch| launcher.launch(launch % work.copies)))?;
        self.graph = Some(graph);
        Ok(launches)
    }

    fn replay(&mut self, samples: u32) -> Result<Batch, DeviceError> {
        let graph = self.graph.as_ref().ok_or_else(|| unplanned("nothing was recorded"))?;
        let batch = self.timer.time(graph, samples as usize)?;
        Ok(Batch { sensors: self.monitor.latest(), ..batch })
    }

    fn ceilings(&mut self) -> Option<Rates> {
        None
    }
}
