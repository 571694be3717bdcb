//! Drives a worker process under a deadline, and replaces it after a fault or a hang.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::protocol::{Request, WORKER_COMMAND, parse_reply};
use super::sampler::Pace;
use crate::device::DeviceError;
use crate::record::journal::Samples;
use crate::record::result::FailureKind;
use crate::spec::hardware::{DeviceId, Hardware};
use crate::spec::threshold::Rates;
use crate::spec::units::Micros;
use crate::spec::workload::{Work, Workspace};

/// A driver without persistence mode takes many seconds to wake a node's GPUs.
const START_DEADLINE: Duration = Duration::from_secs(120);
/// A process stuck in the kernel cannot be reaped, and must not hold up the report.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

/// Why a request was not carried out.
#[derive(Debug)]
pub enum Setback {
    /// The kernel variant is to blame, and others may work.
    Variant(FailureKind, String),
    /// The run cannot go on.
    Fatal(DeviceError),
}

impl Setback {
    /// For a request that ran no kernel under test, so that there is no variant to blame.
    fn while_doing(self, what: &str) -> DeviceError {
        match self {
            Self::Variant(kind, detail) => DeviceError::Fault(format!("the device {kind} while {what}: {detail}")),
            Self::Fatal(error) => error,
        }
    }
}

pub fn count_gpus() -> Result<u32, DeviceError> {
    Worker::spawn()?.ask(&Request::CountGpus, START_DEADLINE).map_err(|setback| setback.while_doing("starting"))
}

pub fn describe(id: DeviceId) -> Result<Hardware, DeviceError> {
    Worker::spawn()?.ask(&Request::Describe(id), START_DEADLINE).map_err(|setback| setback.while_doing("starting"))
}

/// A device behind a worker, which is started when it is first needed.
pub struct Supervisor {
    id: DeviceId,
    workspace: Workspace,
    /// How long a request may overrun its planned time.
    grace: Duration,
    worker: Option<Worker>,
}

impl Supervisor {
    pub fn new(id: DeviceId, workspace: Workspace, grace: Duration) -> Self {
        Self { id, workspace, grace, worker: None }
    }

    pub fn verify(&mut self, work: &Work, random_cells: u32) -> Result<(), Setback> {
        let wrong: Option<String> = self.ask(&Request::Verify { work: work.clone(), random_cells }, Micros(0.0))?;
        wrong.map_or(Ok(()), |detail| {
            // A kernel that writes the wrong values may also have written to the wrong place.
            self.worker = None;
            Err(Setback::Variant(FailureKind::WrongOutput, detail))
        })
    }

    pub fn trial(&mut self, work: &Work, sample: Micros) -> Result<Micros, Setback> {
        self.ask(&Request::Trial { work: work.clone(), sample }, Micros(0.0))
    }

    pub fn sample(&mut self, work: &Work, pace: Pace, planned: Micros) -> Result<Samples, Setback> {
        self.ask(&Request::Sample { work: work.clone(), pace }, planned)
    }

    pub fn ceilings(&mut self) -> Result<Option<Rates>, DeviceError> {
        self.ask(&Request::Ceilings, Micros(0.0)).map_err(|setback| setback.while_doing("measuring its ceilings"))
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request, planned: Micros) -> Result<T, Setback> {
        let mut worker = self.worker.take().map_or_else(|| self.open().map_err(Setback::Fatal), Ok)?;
        let reply = worker.ask(request, self.grace + planned.duration())?;
        self.worker = Some(worker);
        Ok(reply)
    }

    fn open(&self) -> Result<Worker, DeviceError> {
        let mut worker = Worker::spawn()?;
        let opened = worker.ask(&Request::Open(self.id, self.workspace.clone()), START_DEADLINE.max(self.grace));
        opened.map(|()| worker).map_err(|setback| setback.while_doing("filling its buffers"))
    }
}

struct Worker {
    process: Child,
    requests: ChildStdin,
    lines: Receiver<String>,
}

impl Worker {
    fn spawn() -> Result<Self, DeviceError> {
        let start = || {
            let mut command = Command::new(std::env::current_exe()?);
            let mut process = command.arg(WORKER_COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            let pipes = process.stdin.take().zip(process.stdout.take());
            let (requests, output) = pipes.ok_or(std::io::ErrorKind::BrokenPipe)?;
            let (sender, lines) = mpsc::channel();
            thread::spawn(move || {
                let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
                lines.map(|line| String::from_utf8_lossy(&line).into_owned()).try_for_each(|line| sender.send(line))
            });
            Ok(Self { process, requests, lines })
        };
        start().map_err(|error: std::io::Error| {
            DeviceError::Unusable(format!("cannot start a worker process: {error}; was the binary moved while it ran?"))
        })
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request, limit: Duration) -> Result<T, Setback> {
        let deadline = Instant::now() + limit;
        let fault = |detail| Setback::Variant(FailureKind::Fault, detail);
        let line = serde_json::to_string(request).map_err(|error| fault(error.to_string()))?;
        // A dead worker shows as the end of its output, below.
        _ = self.requests.write_all((line + "\n").as_bytes());
        loop {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => match parse_reply(&line) {
                    Some(Ok(Ok(reply))) => return Ok(reply),
                    Some(Ok(Err(DeviceError::Fault(detail)))) => return Err(fault(detail)),
                    Some(Ok(Err(unusable))) => return Err(Setback::Fatal(unusable)),
                    Some(Err(error)) => return Err(fault(format!("the worker's reply is garbled: {error}"))),
                    None => _ = writeln!(std::io::stderr(), "worker: {}", line.escape_debug()),
                },
                Err(RecvTimeoutError::Timeout) => {
                    let detail = format!("no answer within {:.0} s", limit.as_secs_f64());
                    return Err(Setback::Variant(FailureKind::Hang, detail));
                }
                Err(RecvTimeoutError::Disconnected) => return Err(fault(format!("the worker died ({})", self.stop()))),
            }
        }
    }

    /// Kills the process, and tells how it ended.
    fn stop(&mut self) -> String {
        _ = self.process.kill();
        let deadline = Instant::now() + EXIT_DEADLINE;
        while Instant::now() < deadline {
            match self.process.try_wait() {
                Ok(Some(status)) => return status.to_string(),
                Ok(None) => thread::sleep(Duration::from_millis(2)),
                Err(error) => return error.to_string(),
            }
        }
        "stuck in the kernel".into()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}
