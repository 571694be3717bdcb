//! The process that touches the device. A fault poisons its CUDA context, so it is simply replaced.

use std::io::{self, BufRead, Write};

use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::{Value, json};

use super::protocol::{Request, reply_line};
use super::sampler::{sample, trial};
use super::verify::verify;
use crate::device::{self, Device, DeviceError};

/// Answers requests until standard input ends.
pub fn serve() -> io::Result<()> {
    // A worker stuck in the driver would never notice that its input has ended.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut open = None;
    for line in io::stdin().lock().lines() {
        let reply = answer(serde_json::from_str(&line?)?, &mut open);
        writeln!(io::stdout(), "{}", reply_line(&reply)?)?;
    }
    Ok(())
}

fn answer(request: Request, open: &mut Option<Box<dyn Device>>) -> Result<Value, DeviceError> {
    Ok(match (request, open.as_deref_mut()) {
        (Request::CountGpus, _) => json!(device::cuda::count()?),
        (Request::Describe(id), _) => json!(device::describe(id)?),
        (Request::Open(id, workspace), _) => {
            *open = Some(device::open(id, &workspace)?);
            Value::Null
        }
        (Request::Verify { work, random_cells }, Some(device)) => json!(verify(device, &work, random_cells)?),
        (Request::Trial { work, sample }, Some(device)) => json!(trial(device, &work, sample)?),
        (Request::Sample { work, pace }, Some(device)) => json!(sample(device, &work, pace)?),
        (Request::Ceilings, Some(device)) => json!(device.ceilings()),
        (_, None) => return Err(DeviceError::Unusable("the worker was given work before a device".into())),
    })
}
