//! What every exported function that can fail passes first: the list of calls, and the faults planted in them.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::{Code, process};
use crate::config::{CallFault, Config, Fault};

/// How often this process has made each call.
static COUNTS: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());

/// Returns from the exported function of this name, given without its `_v2`, if a fault is planted in it.
macro_rules! gate {
    ($name:ident) => {
        if let Some(code) = $crate::abi::gate::planted_failure(stringify!($name)) {
            return code;
        }
    };
}

pub(super) use gate;

pub fn planted_failure(name: &'static str) -> Option<Code> {
    let config = process::config().ok()?;
    let count = {
        let mut counts = COUNTS.lock().unwrap_or_else(PoisonError::into_inner);
        *counts.entry(name).and_modify(|count| *count += 1).or_insert(1)
    };
    if count.is_power_of_two() {
        list(config, format_args!("{name} {count}"));
    }
    let struck = config.faults.iter().find_map(|fault| match fault {
        Fault::Call { kind, call, from } if call == name && count >= *from => Some((*kind, *from)),
        _ => None,
    });
    if let Some((kind, from)) = struck {
        if count == from {
            list(config, format_args!("{name} struck"));
        }
        match kind {
            CallFault::Fail => return Some(status(name, false)),
            CallFault::Abort => std::process::abort(),
            CallFault::Lose => _ = config.lost_flag.as_ref().map(File::create),
            CallFault::Pause => config.pause_flag.iter().filter(|_| count == from).for_each(|flag| pause(flag)),
            CallFault::Stall => loop {
                std::thread::park();
            },
        }
    }
    // These only look up a constant, and so work without a GPU.
    let needs_gpu = !["cuGetErrorName", "cuGetErrorString", "cuDriverGetVersion", "ncclGetVersion"].contains(&name);
    (needs_gpu && config.lost_flag.as_ref().is_some_and(|flag| flag.exists())).then(|| status(name, true))
}

fn pause(flag: &Path) {
    _ = File::create(flag);
    while flag.exists() {
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The vaguest error of the function's library.
fn status(name: &str, is_lost: bool) -> Code {
    const NVML_GPU_IS_LOST: Code = 15;
    const CUBLAS_INTERNAL_ERROR: Code = 14;
    const NCCL_INTERNAL_ERROR: Code = 3;
    const UNKNOWN: Code = 999;
    match name {
        _ if name.starts_with("nvml") && is_lost => NVML_GPU_IS_LOST,
        _ if name.starts_with("cublas") => CUBLAS_INTERNAL_ERROR,
        _ if name.starts_with("nccl") => NCCL_INTERNAL_ERROR,
        _ => UNKNOWN,
    }
}

/// One write a line, since several processes append to the file.
fn list(config: &Config, line: std::fmt::Arguments) {
    let Some(path) = &config.calls else { return };
    let file = OpenOptions::new().append(true).create(true).open(path);
    if let Err(error) = file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes())) {
        eprintln!("rstar-emulator: cannot append to {}: {error}", path.display());
    }
}
