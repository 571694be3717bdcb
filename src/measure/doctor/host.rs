//! The circumstances on the host that a bug report needs.

use std::{env, fs};

use crate::device::cpu;
use crate::record::diagnosis::Host;

/// Only variables that steer rstar, the loader or NVIDIA's libraries, since others may hold secrets.
const VARIABLE_PREFIXES: [&str; 6] = ["CUDA_", "NCCL_", "NVIDIA_", "RSTAR_", "LD_LIBRARY_PATH", "LD_PRELOAD"];
const SECRET_WORDS: [&str; 4] = ["KEY", "TOKEN", "SECRET", "PASSWORD"];

pub fn describe() -> Host {
    let first_line = |path| Some(fs::read_to_string(path).ok()?.lines().next()?.to_owned());
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let is_telling = |name: &str| {
        VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            && !SECRET_WORDS.iter().any(|word| name.contains(word))
    };
    let variables = env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string()));
    Host {
        arguments: env::args_os().skip(1).map(|argument| argument.display().to_string()).collect(),
        system: system.map(|name| name.trim_matches('"').into()),
        linux: first_line("/proc/sys/kernel/osrelease"),
        architecture: env::consts::ARCH,
        cpu: cpu::describe(),
        nvidia_module: first_line("/proc/driver/nvidia/version"),
        environment: variables.filter(|(name, _)| is_telling(name)).collect(),
    }
}
