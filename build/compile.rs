//! Compiles one kernel, through a cache keyed by everything that shapes the result.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};

use crate::Result;
use crate::toolchain::{DeepGemm, Nvcc};

/// These and the register level are the flags that DeepGEMM compiles itself with.
const NVCC_FLAGS: [&str; 4] = ["-std=c++20", "-O3", "--expt-relaxed-constexpr", "--expt-extended-lambda"];
/// `-lineinfo` leaves the machine code as it is, and keeps the PTX in the cubin for the emulator.
const PTXAS_FLAGS: [&str; 2] = ["-lineinfo", "--register-usage-level=10"];
/// The newest PTX that driver 570 compiles. nvcc names its own release's, even for code that needs nothing new.
const PORTABLE_PTX_VERSION: &str = "8.7";

pub struct Compiler {
    pub nvcc: Nvcc,
    pub cache: PathBuf,
}

pub struct Kernel<'a> {
    pub source: &'a str,
    /// What follows `sm_` and `compute_`.
    pub target: &'a str,
    pub defines: Vec<String>,
    pub deepgemm: Option<&'a DeepGemm>,
}

impl Kernel<'_> {
    /// A target with no `a` or `f` is shipped as PTX, for the driver to compile.
    fn ptx_version(&self) -> Option<&'static str> {
        self.target.ends_with(|last: char| last.is_ascii_digit()).then_some(PORTABLE_PTX_VERSION)
    }
}

pub struct Compiled {
    pub ptx: PathBuf,
    pub cubin: PathBuf,
    /// The kernel's symbol.
    pub entry: String,
}

impl Compiler {
    pub fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        let folder = self.cache.join(self.key(kernel)?);
        if !folder.exists() {
            // Built aside and renamed, so that a concurrent or interrupted build never sees half an entry.
            let staging = folder.with_extension(std::process::id().to_string());
            fs::create_dir_all(&staging)?;
            self.compile_into(&staging, kernel)?;
            if fs::rename(&staging, &folder).is_err() {
                fs::remove_dir_all(&staging)?;
            }
        }
        let ptx = folder.join("kernel.ptx");
        let text = fs::read_to_string(&ptx)?;
        let entry = text.split_once(".entry ").and_then(|(_, rest)| rest.split_once('('));
        let entry = entry.ok_or_else(|| format!("{} holds no kernel", kernel.source))?.0.to_owned();
        Ok(Compiled { ptx, cubin: folder.join("kernel.cubin"), entry })
    }

    fn key(&self, kernel: &Kernel) -> Result<String> {
        let headers = kernel.deepgemm.map(|deepgemm| &deepgemm.digest);
        let recipe = (&self.nvcc.version, NVCC_FLAGS, PTXAS_FLAGS, kernel.target, &kernel.defines, headers);
        let mut hash = Sha256::new().chain_update(format!("{recipe:?}"));
        hash.update(kernel.ptx_version().unwrap_or_default());
        hash_with_headers(Path::new(kernel.source), &mut hash)?;
        Ok(hex::encode(&hash.finalize()[..16]))
    }

    fn compile_into(&self, folder: &Path, kernel: &Kernel) -> Result<()> {
        let ptx = folder.join("kernel.ptx");
        let mut to_ptx = Command::new(&self.nvcc.path);
        to_ptx.args(NVCC_FLAGS).args(&kernel.defines).arg(format!("-arch=compute_{}", kernel.target));
        for include in kernel.deepgemm.iter().flat_map(|deepgemm| &deepgemm.includes) {
            to_ptx.arg("-isystem").arg(include);
        }
        run(to_ptx.args(["-ptx", kernel.source, "-o"]).arg(&ptx))?;
        if let Some(version) = kernel.ptx_version() {
            // ptxas then refuses anything that this version lacks.
            fs::write(&ptx, with_version(&fs::read_to_string(&ptx)?, version)?)?;
        }

        let mut to_cubin = Command::new(&self.nvcc.path);
        to_cubin.args(PTXAS_FLAGS.map(|flag| format!("-Xptxas={flag}")));
        to_cubin.arg(format!("-gencode=arch=compute_{0},code=sm_{0}", kernel.target));
        // Relative names keep this machine's paths out of the cubin.
        run(to_cubin.current_dir(folder).args(["-cubin", "kernel.ptx", "-o", "kernel.cubin"]))
    }
}

fn with_version(ptx: &str, version: &str) -> Result<String> {
    let directive = ptx.lines().find(|line| line.starts_with(".version ")).ok_or("nvcc's PTX has no .version")?;
    Ok(ptx.replacen(directive, &format!(".version {version}"), 1))
}

/// The project's own headers are those included in quotes.
fn hash_with_headers(source: &Path, hash: &mut Sha256) -> Result<()> {
    let text = fs::read_to_string(source)?;
    hash.update(&text);
    let mut headers = text.lines().filter_map(|line| line.strip_prefix("#include \"")?.strip_suffix('"'));
    headers.try_for_each(|header| hash_with_headers(&source.with_file_name(header), hash))
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    if !output.status.success() {
        return Err(format!("{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(())
}
