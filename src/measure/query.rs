//! Asks the driver, NVML and NCCL about the machine. A worker makes the calls, since any of them can hang or crash.

use std::sync::OnceLock;
use std::time::Duration;

use super::deadline::Deadlines;
use super::process::{Worker, WorkerError};
use super::protocol::{Call, CountGpus, Describe, FreeMemory, NcclVersion, ReadNvml};
use crate::device::DeviceError;
use crate::device::cuda::nvml::Readings;
use crate::spec::hardware::{DeviceId, Hardware};
use crate::spec::units::Bytes;

/// How NVML hung or crashed. It is then not asked again, as every look would cost another deadline.
static NVML_BREAKDOWN: OnceLock<String> = OnceLock::new();

pub fn trusts_nvml() -> bool {
    NVML_BREAKDOWN.get().is_none()
}

/// Its worker holds no context on a GPU, and serves all questions, so that the driver starts only once.
pub struct Query {
    pub deadlines: Deadlines,
    worker: Option<Worker>,
}

impl Query {
    pub fn new(deadlines: Deadlines) -> Self {
        Self { deadlines, worker: None }
    }

    pub fn count_gpus(&mut self) -> Result<u32, DeviceError> {
        self.ask_driver(CountGpus {})
    }

    pub fn describe(&mut self, id: DeviceId) -> Result<Hardware, DeviceError> {
        let mut hardware = self.ask_driver(Describe { id })?;
        if let Some(gpu) = &mut hardware.gpu {
            let readings = self.read_nvml(&gpu.uuid)?;
            gpu.driver = readings.driver;
            gpu.power_limit_w = readings.power_limit_w;
            gpu.is_slice |= readings.is_partitioned == Some(true);
        }
        Ok(hardware)
    }

    /// This takes a context, so the worker ends with it.
    pub fn free_memory(&mut self, gpu: u32) -> Result<Bytes, DeviceError> {
        self.ask_driver(FreeMemory { gpu }).inspect(|_| self.worker = None)
    }

    pub fn nccl_version(&mut self) -> Result<String, DeviceError> {
        self.ask(NcclVersion {}, self.deadlines.step).map_err(|error| error.while_doing("loading NCCL"))
    }

    /// Whatever becomes of NVML, the answer is readings, with the cause among their refusals.
    pub fn read_nvml(&mut self, uuid: &str) -> Result<Readings, DeviceError> {
        let breakdown = match NVML_BREAKDOWN.get() {
            Some(known) => known,
            None => match self.ask(ReadNvml { uuid: uuid.into() }, self.deadlines.step) {
                Ok(readings) => return Ok(readings),
                Err(WorkerError::Kernel(kind, detail)) => {
                    NVML_BREAKDOWN.get_or_init(|| format!("NVML {kind}: {detail}"))
                }
                Err(WorkerError::Fatal(error)) => return Err(error),
            },
        };
        Ok(Readings { refusals: vec![breakdown.clone()], ..Readings::default() })
    }

    fn ask_driver<C: Call>(&mut self, call: C) -> Result<C::Reply, DeviceError> {
        self.ask(call, self.deadlines.start()).map_err(|error| error.while_doing("starting"))
    }

    fn ask<C: Call>(&mut self, call: C, limit: Duration) -> Result<C::Reply, WorkerError> {
        let mut worker = self.worker.take().map_or_else(|| Worker::spawn(self.deadlines.start()), Ok)?;
        worker.ask(call, limit).inspect(|_| self.worker = Some(worker))
    }
}
