//! An NVIDIA GPU as a device.

mod backend;
mod blob;
mod buffer;
// A build without nvcc constructs none of these types.
#[allow(dead_code)]
pub mod built;
#[cfg(test)]
mod cubin_tests;
pub mod cublaslt;
mod deepgemm;
mod driver;
mod embedded;
#[cfg(test)]
mod emulated_tests;
pub mod exchange;
mod fill;
mod gemm;
mod host_clock;
pub mod jit;
mod launch;
pub mod layer;
mod layout;
mod library;
mod megamoe;
mod native;
pub mod nccl;
pub mod nvml;
mod operands;
mod padding;
mod probe;
mod readback;
mod registry;
mod status;
mod tensor_map;
mod timer;

use std::cell::{self, OnceCell};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaGraph, CudaStream};
pub use deepgemm::compiler;
pub use driver::{count, describe, is_installed};
use rayon::prelude::*;
pub use registry::{absent_kernels, jobs, kernels, tiles_for};

use self::backend::{Context, GemmRunner, Launcher};
use self::layer::Layers;
use self::layout::Layout;
use self::nvml::Monitor;
use self::operands::Operands;
use self::probe::{Multiplier, Reader};
use self::readback::Readback;
use self::status::{Named, refusal, wait_for};
use self::timer::Timer;
use super::{Batch, Device, DeviceError, Output, Reference, Replays, pool_for, unplanned};
use crate::spec::hardware::Hardware;
use crate::spec::threshold::Rates;
use crate::spec::units::{Bytes, Micros};
use crate::spec::workload::{Cell, Probe, RankWork, Work, Workspace};

/// While a graph is built, the one before it stays queued for this many times what the build should take.
const BUILD_MARGIN: f64 = 2.0;

pub struct Gpu {
    /// First, so that its graphs are dropped before the memory and the kernels that they name.
    timer: Timer,
    stream: Arc<CudaStream>,
    hardware: Hardware,
    workspace: Workspace,
    operands: Operands,
    readback: Readback,
    /// By kernel. These and the probes are made on first use.
    runners: HashMap<String, Box<dyn GemmRunner>>,
    layers: Layers,
    reader: OnceCell<Reader>,
    multiplier: OnceCell<Option<Multiplier>>,
    monitor: Monitor,
    /// What the host took for each launch of the last graph that it built.
    build_time: cell::Cell<Micros>,
}

/// What `cells` should be on `gpu`, as a check computes them. It needs no GPU.
pub fn references(
    gpu: &Hardware,
    space: &Workspace,
    work: &Work,
    cells: &[Cell],
) -> Result<Vec<Reference>, DeviceError> {
    let (layout, pool) = (Layout::of_workspace(embedded::architecture(gpu), space), pool_for(space, work)?);
    Ok(cells.par_iter().map(|&cell| layout.reference(space, pool, work.copies - 1, work, cell)).collect())
}

fn get_or_make<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T, DeviceError>) -> Result<&T, DeviceError> {
    match cell.get() {
        Some(made) => Ok(made),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}

/// The one stream that all of a process's work is on.
fn open_stream(index: u32) -> Result<Arc<CudaStream>, DeviceError> {
    let fix = "see in nvidia-smi whether another process holds it exclusively or has filled its memory";
    let calls = "cuDevicePrimaryCtxRetain (or cuInit, cuDeviceGet, cuDeviceGetAttribute or cuCtxSetCurrent)";
    let context = CudaContext::new(index as usize).named(calls);
    let context = context.map_err(refusal(&format!("cannot open cuda:{index}"), fix))?;
    // SAFETY: tracking orders work between streams, and the others only copy what has ended.
    unsafe { context.disable_event_tracking() };
    context.new_stream().named("cuStreamCreate")
}

/// The memory that a process can allocate once it has its context.
pub fn free_memory(index: u32) -> Result<Bytes, DeviceError> {
    driver::start()?;
    let (free, _) = open_stream(index)?.context().mem_get_info().named("cuMemGetInfo")?;
    Ok(Bytes(free as u64))
}

impl Gpu {
    /// Succeeds only on a GPU that can fill, copy, replay and time, so that a later fault is a kernel's own.
    pub fn open(index: u32, workspace: &Workspace, with_sensors: bool) -> Result<Self, DeviceError> {
        let hardware = describe(index)?;
        let gpu = hardware.gpu.as_ref().ok_or_else(|| unplanned("a GPU has no details"))?;
        let layout = Layout::of_workspace(embedded::architecture(&hardware), workspace);

        let stream = open_stream(index)?;
        Ok(Self {
            workspace: workspace.clone(),
            monitor: Monitor::of(with_sensors.then_some(gpu)),
            operands: Operands::new(&stream, hardware.processors, layout, workspace)?,
            readback: Readback::load(&stream, hardware.processors)?,
            runners: HashMap::new(),
            // Alone, no kernel waits for a peer.
            layers: Layers::new(&stream, &hardware, Duration::ZERO),
            build_time: cell::Cell::default(),
            reader: OnceCell::new(),
            multiplier: OnceCell::new(),
            timer: Timer::new(&stream, hardware.processors)?.checked()?,
            hardware,
            stream,
        })
    }

    /// Loads the kernel of `work` and routes its rows. That outdates any recorded graph, which reads the same table.
    fn prepare(&mut self, work: &Work) -> Result<(), DeviceError> {
        pool_for(&self.workspace, work)?;
        if !self.runners.contains_key(&work.kernel) {
            let (stream, hardware) = (self.stream.clone(), self.hardware.clone());
            let context = Context { stream, hardware, precision: self.workspace.precision };
            self.runners.insert(work.kernel.clone(), registry::backend(&work.kernel)?.open(context)?);
        }
        self.runners.get_mut(&work.kernel).map_or(Ok(()), |runner| runner.load(work))?;
        self.operands.route(work)
    }

    /// `work` must be the one last prepared.
    fn launcher<'a>(&'a self, work: &'a Work) -> Result<Launcher<'a>, DeviceError> {
        self.runners[&work.kernel].launcher(&self.operands, pool_for(&self.workspace, work)?, work)
    }

    /// A graph of `launches` launches, which take `copies` copies in turn.
    fn capture(&self, launches: u32, copies: u32, launcher: Launcher) -> Result<CudaGraph, DeviceError> {
        let started = host_clock::now();
        let graph = self.timer.capture(|| (0..launches).try_for_each(|launch| launcher(launch % copies)))?;
        self.build_time
            .set(Micros::from(host_clock::now().saturating_sub(started)) * f64::from(launches.max(1)).recip());
        Ok(graph)
    }

    /// The graph, its launches, and the bytes of each.
    fn capture_reads(&self, bytes: u64, launches: u32) -> Result<Option<(CudaGraph, u32, f64)>, DeviceError> {
        let pools = self.operands.weights.iter().map(|pool| &pool.values);
        let Some(pool) = pools.max_by_key(|pool| pool.len()) else { return Ok(None) };
        let bytes = (bytes / Reader::VECTOR_BYTES).max(1) * Reader::VECTOR_BYTES;
        let rotation = probe::read_rotation(bytes, pool.len(), self.hardware.cache_bytes.0, launches);
        let Some((slots, launches)) = rotation else { return Ok(None) };
        let reader = get_or_make(&self.reader, || Reader::load(&self.stream, self.hardware.processors))?;
        let graph = self.capture(launches, slots, Box::new(|slot| reader.launch(pool, slot, bytes)))?;
        Ok(Some((graph, launches, bytes as f64)))
    }

    /// The graph, its launches, and the FLOPs of each.
    fn capture_matrix_loops(&self, launches: u32) -> Result<Option<(CudaGraph, u32, f64)>, DeviceError> {
        let (sms, architecture) = (self.hardware.processors, embedded::architecture(&self.hardware));
        let load = || Multiplier::load(&self.stream, sms, architecture, self.workspace.precision, self.operands.layout);
        let Some(multiplier) = get_or_make(&self.multiplier, load)? else { return Ok(None) };
        let launches = launches.max(1);
        Ok(Some((self.capture(launches, 1, Box::new(|_| multiplier.launch()))?, launches, multiplier.flops)))
    }
}

impl Device for Gpu {
    fn run_once(&mut self, work: &Work, cells: &[Cell]) -> Result<Vec<Output>, DeviceError> {
        self.timer.unload();
        let (pool, copy) = (pool_for(&self.workspace, work)?, work.copies - 1);
        self.prepare(work)?;
        let launcher = self.launcher(work)?;
        self.operands.poison_output(work)?;
        launcher(copy)?;
        wait_for(&self.stream)?;
        let (layout, scale) = self.runners[&work.kernel].scaling(self.operands.layout);
        let indices: Vec<_> = cells.iter().map(|&cell| Operands::output_index(work, cell)).collect();
        let (values, space) = (self.readback.values(&self.operands.output, &indices)?, &self.workspace);
        let output = |(&cell, value)| {
            layout.reference(space, pool, copy, work, cell).scaled(scale).judge(value, space.precision)
        };
        Ok(cells.par_iter().zip(values).map(output).collect())
    }

    fn checksums(&mut self, work: &Work, count: u32, between: u32) -> Result<Vec<u64>, DeviceError> {
        self.prepare(work)?;
        let launcher = self.launcher(work)?;
        let output = (&self.operands.output, work.padded_rows() * u64::from(work.shape.n) * 2);
        let launches_before = |index: u32| index.saturating_sub(1) * between..index * between;
        let launch = |index| launches_before(index).try_for_each(|launch| launcher(launch % work.copies));
        self.readback.checksums(output, count + 1, launch)
    }

    fn record(&mut self, work: &Work, launches: u32) -> Result<u32, DeviceError> {
        // A graph freezes its addresses, so it must hold whole turns through the copies, or some would stay cached.
        let launches = launches.next_multiple_of(work.copies);
        self.timer.stay_busy_for(self.build_time.get() * (BUILD_MARGIN * f64::from(launches)))?;
        self.timer.unload();
        self.prepare(work)?;
        let launcher = self.launcher(work)?;
        let graph = self.capture(launches, work.copies, launcher)?;
        self.timer.load(graph);
        Ok(launches)
    }

    fn record_probe(&mut self, probe: Probe, launches: u32) -> Result<Option<(u32, f64)>, DeviceError> {
        self.timer.unload();
        let captured = match probe {
            Probe::Read(bytes) => self.capture_reads(bytes.0, launches)?,
            Probe::Matrix => self.capture_matrix_loops(launches)?,
        };
        Ok(captured.map(|(graph, launches, amount)| {
            self.timer.load(graph);
            (launches, amount)
        }))
    }

    fn prepare_layer(&mut self, work: &RankWork) -> Result<bool, DeviceError> {
        self.timer.unload();
        self.layers.prepare(work, None).map(|()| true)
    }

    fn check_layer(&mut self) -> Result<Option<String>, DeviceError> {
        self.layers.check()
    }

    fn record_layer(&mut self, launches: u32) -> Result<u32, DeviceError> {
        self.timer.unload();
        let (graph, launches) = self.layers.capture(&self.timer, launches)?;
        self.timer.load(graph);
        Ok(launches)
    }

    fn replay(&mut self, replays: Replays) -> Result<Batch, DeviceError> {
        let batch = self.timer.replay(replays)?;
        Ok(Batch { sensors: self.monitor.latest(), ..batch })
    }

    fn rest(&mut self, time: Duration) -> Result<(), DeviceError> {
        self.timer.rest(time)
    }

    fn ceilings(&mut self) -> Option<Rates> {
        None
    }
}
