//! Starts an adapter as a group of one.

use std::io::ErrorKind;

use super::program::{AdapterProgram, PYTHON_VARIABLE};
use crate::device::DeviceError;
use crate::measure::deadline::Deadlines;
use crate::measure::group::Group;
use crate::measure::process::{Worker, WorkerError};
use crate::measure::protocol::{ADAPTER_VERSION, Description, Hello, OpenAdapter};
use crate::spec::hardware::{DeviceId, Hardware};

/// Without `id`, the adapter only describes itself. What the user must mend first is `DeviceError::Unusable`.
pub fn open(
    program: &AdapterProgram,
    (id, device): (Option<DeviceId>, &Hardware),
    deadlines: Deadlines,
) -> Result<(Group, Description), WorkerError> {
    let (mut command, folder) = program.command().map_err(|cause| {
        DeviceError::Unusable(format!("cannot write rstar's Python package: {cause}; check TMPDIR and its free space"))
    })?;
    let mut worker = Worker::of_adapter(&mut command, &program.file_name(), folder).map_err(|cause| {
        let fix = match cause.kind() {
            _ if program.is_python() => format!("install Python 3 with PyTorch, or name one in {PYTHON_VARIABLE}"),
            ErrorKind::PermissionDenied => "make it executable, or if it is Python, end its name in .py".into(),
            _ => {
                "check its first line, which must name an installed interpreter and not end in a carriage return".into()
            }
        };
        DeviceError::Unusable(format!("cannot start {}: {cause}; {fix}", command.get_program().display()))
    })?;
    // None of the user's Python has run yet, and importing PyTorch from a network's disk can take a minute.
    let limit = if program.is_python() { deadlines.start().max(deadlines.connect) } else { deadlines.start() };
    match worker.ask(Hello {}, limit) {
        Ok(ADAPTER_VERSION) => {}
        Ok(other) => {
            let cause =
                format!("it speaks protocol {other}, and this rstar {ADAPTER_VERSION}; see docs/adapter-protocol.md");
            return Err(DeviceError::Unusable(cause).into());
        }
        Err(WorkerError::Kernel(_, detail)) if program.is_python() => {
            return Err(DeviceError::Unusable(format!("Python did not start: {detail}")).into());
        }
        Err(error) => return Err(error),
    }
    let threads = if device.gpu.is_some() { 1 } else { device.processors };
    let description = worker.ask(OpenAdapter { device: id.map(|id| id.to_string()), threads }, deadlines.start())?;
    Ok((Group::of_adapter(worker, deadlines), description))
}
