//! A worker process, and the pipes to it.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM};

use super::interrupt;
use super::patience::Patience;
use super::protocol::{Request, SUPERVISOR_VARIABLE, WORKER_COMMAND, parse_reply};
use crate::device::DeviceError;
use crate::record::result::FailureKind;

/// A process stuck in the kernel cannot be reaped, and must not hold up the report.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

const GRAPH_MIXING: &str = "NCCL_GRAPH_MIXING_SUPPORT";

/// The deadline for starting the driver, given that of a step. Without persistence mode, a node's GPUs take many
/// seconds to wake.
pub fn start_deadline(step: Duration) -> Duration {
    4 * step
}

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
    /// The last thing that it printed during this request, such as a kernel's failed assertion.
    last_words: Option<String>,
}

impl Worker {
    pub fn spawn() -> Result<Self, DeviceError> {
        let start = || {
            // A binary that was rebuilt or moved meanwhile can still be started through its process.
            let program = std::env::current_exe().ok().filter(|path| path.exists());
            let mut command = Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()));
            command.env(SUPERVISOR_VARIABLE, std::process::id().to_string());
            // The supervisors meet at that address, and NCCL must not try to as well.
            command.env_remove("NCCL_COMM_ID");
            // Or NCCL adds a graph node to each launch, to order work on several streams that rstar does not have.
            command.env(GRAPH_MIXING, std::env::var_os(GRAPH_MIXING).unwrap_or_else(|| "0".into()));
            let mut process = command.arg(WORKER_COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            let pipes = process.stdin.take().zip(process.stdout.take());
            let (requests, output) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
            let (sender, lines) = mpsc::channel();
            thread::spawn(move || {
                let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
                lines.map(|line| String::from_utf8_lossy(&line).into_owned()).try_for_each(|line| sender.send(line))
            });
            Ok(Self { process, requests, lines, last_words: None })
        };
        start().map_err(|error: io::Error| {
            DeviceError::Unusable(format!(
                "cannot start a worker process: {error}; check the limits on processes and memory"
            ))
        })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request, limit: Duration) -> Result<T, Setback> {
        self.send(request);
        self.receive(limit).unwrap_or_else(|| Err(Setback::hang(limit)))
    }

    /// A failure shows as a missing reply.
    pub fn send(&mut self, request: &Request) {
        self.last_words = None;
        _ = serde_json::to_string(request).map(|line| self.requests.write_all((line + "\n").as_bytes()));
    }

    /// `None` if no reply has come within `limit`.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: Duration) -> Option<Result<T, Setback>> {
        let mut patience = Patience::new(limit);
        loop {
            let line = self.lines.recv_timeout(patience.left().min(interrupt::LATENCY));
            // Ctrl-C also ends the worker, which is then no fault of its own.
            if let Err(interrupted) = interrupt::check() {
                return Some(Err(Setback::Fatal(interrupted)));
            }
            match line {
                Ok(line) => match parse_reply(&line) {
                    Some(Ok(Ok(reply))) => return Some(Ok(reply)),
                    Some(Ok(Err(DeviceError::Fault(detail)))) => return Some(Err(self.fault(detail))),
                    Some(Ok(Err(unusable))) => return Some(Err(Setback::Fatal(unusable))),
                    Some(Err(error)) => {
                        return Some(Err(self.fault(format!("the worker's reply is garbled: {error}"))));
                    }
                    None => {
                        let words = self.last_words.insert(line.replace(char::is_control, " "));
                        _ = writeln!(io::stderr(), "worker: {words}");
                    }
                },
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Some(Err(self.death())),
            }
            // Checked after every line too, or a worker that prints for ever would never count as hung.
            if patience.left().is_zero() {
                return None;
            }
        }
    }

    fn fault(&mut self, detail: String) -> Setback {
        let words = self.last_words.take().map(|words| format!(", after printing `{words}`")).unwrap_or_default();
        Setback::Kernel(FailureKind::Fault, detail + &words)
    }

    fn death(&mut self) -> Setback {
        match self.stop() {
            // No kernel raises these, so none loses its points for them.
            Some(status) if matches!(status.signal(), Some(SIGHUP | SIGINT | SIGKILL | SIGTERM)) => {
                let suspect = "something else ended it, such as a scheduler or the out-of-memory killer";
                Setback::Fatal(DeviceError::Fault(format!("the worker died ({status}): {suspect}")))
            }
            Some(status) => self.fault(format!("the worker died ({status})")),
            None => self.fault("the worker is stuck in the kernel".into()),
        }
    }

    pub fn kill(&mut self) {
        _ = self.process.kill();
    }

    /// Kills the process, and tells how it ended.
    fn stop(&mut self) -> Option<ExitStatus> {
        self.kill();
        let deadline = Instant::now() + EXIT_DEADLINE;
        while Instant::now() < deadline {
            match self.process.try_wait().ok()? {
                Some(status) => return Some(status),
                None => thread::sleep(Duration::from_millis(2)),
            }
        }
        None
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}
