//! The command line: parse, call, print.

mod doctor;
mod fit;
mod plan;
mod progress;
mod run;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use serde::Serialize;

use crate::device::{DeviceError, cuda};
use crate::measure::protocol::WORKER_COMMAND;
use crate::measure::{MeasureError, worker};
use crate::spec::hardware::DeviceChoice;

/// Measures r*: the rows per expert at which a mixture-of-experts layer stops waiting for weights
#[derive(Parser)]
#[command(name = "rstar", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON document in place of the tables
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Sweep rows per expert and EP size, and fit r*
    Run(run::Arguments),
    /// Fit r* and links to another tool's timings, or to a stored result again
    Fit(fit::Arguments),
    /// Say which term is slowest at each EP size, and which EP to take
    Plan(Box<plan::Arguments>),
    /// List the driver, GPUs and built-in kernels, and check each kernel's output
    Doctor(doctor::Arguments),
    #[command(name = WORKER_COMMAND, hide = true)]
    Worker,
}

const EXIT_CODES: &str = "\
Exit codes:
  0  done
  1  a kernel gave wrong output, faulted or hung
  2  bad usage, bad input, or a machine that cannot do it
  3  inconclusive: every fit was refused";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Done = 0,
    Failed = 1,
    CannotRun = 2,
    Inconclusive = 3,
}

/// Runs `rstar` on this process's arguments.
pub fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    let outcome = match command {
        Command::Run(arguments) => run::run(&arguments, json),
        Command::Fit(arguments) => fit::run(&arguments, json),
        Command::Plan(arguments) => plan::run(&arguments, json),
        Command::Doctor(arguments) => doctor::run(arguments, json),
        Command::Worker => Ok(worker::serve().map_or(Exit::CannotRun, |()| Exit::Done)),
    };
    let exit = outcome.unwrap_or_else(|error| {
        tell(&format!("error: {error}"));
        if matches!(error, MeasureError::Device(DeviceError::Fault(_))) { Exit::Failed } else { Exit::CannotRun }
    });
    ExitCode::from(exit as u8)
}

/// Settles `auto`, and says so when that means the CPU.
fn takes_cpu(choice: DeviceChoice) -> bool {
    let falls_back = choice == DeviceChoice::Auto && !cuda::is_installed();
    if falls_back {
        tell("No NVIDIA driver is installed, so this uses the CPU. Its figures say nothing about a GPU.");
    }
    falls_back || choice == DeviceChoice::Cpu
}

/// Writes to standard error, where a failure has nowhere left to be reported.
fn tell(message: &str) {
    _ = writeln!(io::stderr(), "{message}");
}

/// Prints `record` as JSON or as text. A reader that has gone away is no error.
fn print<T: Serialize>(record: &T, json: bool, render: fn(&T) -> String) -> Result<(), MeasureError> {
    let text = if json { serde_json::to_string_pretty(record).map_err(io::Error::from) } else { Ok(render(record)) };
    match text.and_then(|text| writeln!(io::stdout(), "{text}")) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(crate::record::StoreError::Io { path: "standard output".into(), cause }.into())
        }
        _ => Ok(()),
    }
}
