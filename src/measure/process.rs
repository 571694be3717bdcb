//! A worker process, and the pipes to it.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::protocol::{Request, WORKER_COMMAND, parse_reply};
use crate::device::DeviceError;
use crate::record::result::FailureKind;

/// A driver without persistence mode takes many seconds to wake a node's GPUs.
pub const START_DEADLINE: Duration = Duration::from_secs(120);
/// A process stuck in the kernel cannot be reaped, and must not hold up the report.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

/// Why a request was not carried out.
#[derive(Debug)]
pub enum Setback {
    /// The kernel is to blame, and others may work.
    Kernel(FailureKind, String),
    /// The run cannot go on.
    Fatal(DeviceError),
}

impl Setback {
    pub fn hang(limit: Duration) -> Self {
        Self::Kernel(FailureKind::Hang, format!("no answer within {:.0} s", limit.as_secs_f64()))
    }

    /// For a request that ran no kernel under test, so that there is none to blame.
    pub fn while_doing(self, what: &str) -> DeviceError {
        match self {
            Self::Kernel(kind, detail) => DeviceError::Fault(format!("the device {kind} while {what}: {detail}")),
            Self::Fatal(error) => error,
        }
    }
}

pub struct Worker {
    process: Child,
    requests: ChildStdin,
    lines: Receiver<String>,
}

impl Worker {
    /// `rendezvous` is where the worker's NCCL is to meet the other ranks'.
    pub fn spawn(rendezvous: Option<&str>) -> Result<Self, DeviceError> {
        let start = || {
            let mut command = Command::new(std::env::current_exe()?);
            command.env_remove("NCCL_COMM_ID").envs(rendezvous.map(|address| ("NCCL_COMM_ID", address)));
            let mut process = command.arg(WORKER_COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            let pipes = process.stdin.take().zip(process.stdout.take());
            let (requests, output) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
            let (sender, lines) = mpsc::channel();
            thread::spawn(move || {
                let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
                lines.map(|line| String::from_utf8_lossy(&line).into_owned()).try_for_each(|line| sender.send(line))
            });
            Ok(Self { process, requests, lines })
        };
        start().map_err(|error: io::Error| {
            DeviceError::Unusable(format!("cannot start a worker process: {error}; was the binary moved while it ran?"))
        })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request, limit: Duration) -> Result<T, Setback> {
        self.send(request);
        self.receive(limit).unwrap_or_else(|| Err(Setback::hang(limit)))
    }

    /// A failure shows as a missing reply.
    pub fn send(&mut self, request: &Request) {
        _ = serde_json::to_string(request).map(|line| self.requests.write_all((line + "\n").as_bytes()));
    }

    /// `None` if no reply has come within `limit`.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: Duration) -> Option<Result<T, Setback>> {
        let deadline = Instant::now() + limit;
        let fault = |detail| Some(Err(Setback::Kernel(FailureKind::Fault, detail)));
        loop {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => match parse_reply(&line) {
                    Some(Ok(Ok(reply))) => return Some(Ok(reply)),
                    Some(Ok(Err(DeviceError::Fault(detail)))) => return fault(detail),
                    Some(Ok(Err(unusable))) => return Some(Err(Setback::Fatal(unusable))),
                    Some(Err(error)) => return fault(format!("the worker's reply is garbled: {error}")),
                    None => _ = writeln!(io::stderr(), "worker: {}", line.replace(char::is_control, " ")),
                },
                Err(RecvTimeoutError::Timeout) => return None,
                Err(RecvTimeoutError::Disconnected) => return fault(format!("the worker died ({})", self.stop())),
            }
        }
    }

    pub fn kill(&mut self) {
        _ = self.process.kill();
    }

    /// Kills the process, and tells how it ended.
    fn stop(&mut self) -> String {
        self.kill();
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
