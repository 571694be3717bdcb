//! Turns one job into a cubin, from the cache if it is there.

use std::{env, fmt, io};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::cache::Cache;
use super::nvrtc::{Cubin, Nvrtc, SETTING};
use crate::device::cuda::built::{Headers, built};

const FLAGS: [&str; 7] = [
    "-std=c++20",
    // DeepGEMM's headers call unmarked constexpr functions from device code, and use 128-bit integers.
    "-default-device",
    "--device-int128",
    // DeepGEMM passes this to nvcc.
    "--ptxas-options=--register-usage-level=10",
    // This leaves the machine code as it is, and keeps the PTX in the cubin for the emulator.
    "--ptxas-options=-lineinfo",
    "--disable-warnings",
    // NVRTC's own cache goes through the driver, which every compiling process would then have to start.
    "--no-cache",
];

/// One kernel to compile.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CompileJob {
    /// Such as `sm_90a`.
    pub target: String,
    pub source: String,
    /// The C++ name of the kernel, with its template arguments.
    pub expression: String,
}

pub struct Compiler {
    nvrtc: Nvrtc,
    headers: &'static Headers,
    cache: Cache,
}

impl Compiler {
    pub fn is_turned_off() -> bool {
        env::var_os(SETTING).is_some_and(|value| value == "none")
    }

    pub fn load() -> Result<Self, String> {
        let headers = built().ok().and_then(|kernels| kernels.headers.as_ref());
        let headers = headers.ok_or("this rstar was built without DeepGEMM's headers")?;
        Ok(Self { nvrtc: Nvrtc::load()?, headers, cache: Cache::of_this_user() })
    }

    pub fn is_cached(&self, job: &CompileJob) -> bool {
        self.cache.get(&self.key(job)).is_some()
    }

    /// A job that is not in the cache is compiled in this process, which takes seconds.
    pub fn cubin(&self, job: &CompileJob) -> Result<Cubin, String> {
        self.cache.get(&self.key(job)).map_or_else(|| self.compile(job), Ok)
    }

    pub fn compile(&self, job: &CompileJob) -> Result<Cubin, String> {
        let (source, target) = (format!("#include <prelude.cuh>\n{}", job.source), format!("-arch={}", job.target));
        let texts = self.headers.texts.text();
        let headers = Vec::from_iter(self.headers.names.iter().copied().zip(texts.split('\0')));
        let cubin = self.nvrtc.compile(&source, &job.expression, &headers, &[&FLAGS[..], &[&target]].concat());
        cubin.map_err(|cause| format!("{self} failed with {cause}"))
    }

    fn key(&self, job: &CompileJob) -> String {
        let inputs = (self.nvrtc.release, self.headers.digest, FLAGS, &job.target, &job.source, &job.expression);
        hex::encode(&Sha256::digest(format!("{inputs:?}"))[..16])
    }
}

impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "NVRTC {}.{}", self.nvrtc.release.0, self.nvrtc.release.1)
    }
}

/// The whole work of a compiling process: it puts the job on its standard input into the cache.
pub fn serve() -> Result<(), String> {
    let job: CompileJob =
        serde_json::from_reader(io::stdin()).map_err(|error| format!("no job to compile: {error}"))?;
    let compiler = Compiler::load()?;
    compiler.cache.put(&compiler.key(&job), &compiler.compile(&job)?)
}
