//! Compiles `kernels/` and writes the table that `src/device/cuda/built.rs` embeds.

#[path = "build/compile.rs"]
mod compile;
#[path = "build/toolchain.rs"]
mod toolchain;
#[path = "build/variants.rs"]
mod variants;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use compile::{Compiler, Kernel};
use rayon::prelude::*;
use toolchain::{DeepGemm, Nvcc, setting};
use variants::{Architecture, Variant};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The kernels that need no tensor cores, each with its field in the table.
const PORTABLE: [(&str, &str); 4] = [
    ("fill", "kernels/probe/fill.cu"),
    ("stamp", "kernels/probe/stamp.cu"),
    ("dispatch", "kernels/alltoall/dispatch.cu"),
    ("combine", "kernels/alltoall/combine.cu"),
];

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn build() -> Result<()> {
    watch("kernels");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let kernels = match (Nvcc::find()?, DeepGemm::find()?) {
        (Some(nvcc), Some(deepgemm)) => {
            // OUT_DIR is <target>/<profile>/build/<package>/out, so all profiles share this cache.
            let cache = out.ancestors().nth(4).unwrap_or(&out).join("cubins");
            format!("Ok({})", kernel_table(&Compiler { nvcc, cache }, &deepgemm)?)
        }
        (None, None) => without_kernels("nvcc and the DeepGEMM headers"),
        (None, _) => without_kernels("nvcc"),
        (_, None) => without_kernels("the DeepGEMM headers"),
    };
    fs::write(out.join("kernels.rs"), kernels)?;
    if let Some(commit) = commit() {
        println!("cargo::rustc-env=RSTAR_COMMIT={commit}");
    }
    Ok(())
}

fn without_kernels(missing: &str) -> String {
    println!(
        "cargo::warning=building without GPU kernels, for lack of {missing}; `make build` installs what is missing"
    );
    format!("Err({missing:?})")
}

fn kernel_table(compiler: &Compiler, deepgemm: &DeepGemm) -> Result<String> {
    let threads = env::var("NUM_JOBS")?.parse()?;
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
    let variants = variants::all(&extra_sm_counts()?);
    let rows: Result<Vec<_>> =
        pool.install(|| variants.par_iter().map(|variant| variant_row(compiler, deepgemm, variant)).collect());
    let (major, minor) = compiler.nvcc.release;
    let portable = PORTABLE.map(|(field, source)| Ok(format!("{field}: {},\n", portable_row(compiler, source)?)));
    Ok(format!(
        "Kernels {{ nvcc: {:?}, nvcc_release: ({major}, {minor}), deepgemm: {:?},\n{} variants: &[\n{}] }}",
        compiler.nvcc.version,
        format!("{}+{}", deepgemm.version, &deepgemm.digest[..8]),
        portable.into_iter().collect::<Result<String>>()?,
        rows?.concat(),
    ))
}

fn variant_row(compiler: &Compiler, deepgemm: &DeepGemm, variant: &Variant) -> Result<String> {
    let Variant { architecture, sms, tile_tokens, tile_columns, scale_block, threads, stages, .. } = variant;
    let (source, target) = (variant.source(), architecture.target());
    let compiled =
        compiler.compile(&Kernel { source, target, defines: variant.defines(), deepgemm: Some(deepgemm) })?;
    let precision = if variant.weight_bits == 4 { "Fp4Fp8" } else { "Fp8" };
    Ok(format!(
        "Variant {{ architecture: Architecture::{architecture:?}, precision: Precision::{precision}, sms: {sms}, \
         tile: {:?}, tile_tokens: {tile_tokens}, tile_columns: {tile_columns}, scale_block: {scale_block}, \
         cluster: {}, threads: {threads}, stages: {stages}, shared_bytes: {}, largest_k: {}, entry: {:?}, \
         cubin: include_bytes!({:?}) }},\n",
        variant.tile_name(),
        variant.cluster(),
        variant.shared_bytes,
        variant.largest_k,
        compiled.entry,
        compiled.cubin,
    ))
}

fn portable_row(compiler: &Compiler, source: &str) -> Result<String> {
    let compile = |target| compiler.compile(&Kernel { source, target, defines: Vec::new(), deepgemm: None });
    let portable = compile("80")?;
    Ok(format!(
        "Portable {{ entry: {:?}, blackwell: include_bytes!({:?}), hopper: include_bytes!({:?}), ptx: include_str!({:?}) }}",
        portable.entry,
        compile(Architecture::Blackwell.target())?.cubin,
        compile(Architecture::Hopper.target())?.cubin,
        portable.ptx,
    ))
}

fn extra_sm_counts() -> Result<Vec<u32>> {
    let Some(list) = setting("RSTAR_SM_COUNTS") else { return Ok(Vec::new()) };
    let list = list.to_string_lossy();
    let even_count = |count: &str| count.trim().parse().ok().filter(|&sms: &u32| sms > 0 && sms.is_multiple_of(2));
    let counts: Option<_> = list.split(',').map(even_count).collect();
    counts.ok_or_else(|| format!("RSTAR_SM_COUNTS={list}: give even SM counts, such as 120,144").into())
}

/// The commit being built, marked when the tree differs from it. `None` outside a checkout.
fn commit() -> Option<String> {
    let git = |args: &[&str]| {
        let output = Command::new("git").arg("--no-optional-locks").args(args).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    if !Path::new(".git").exists() {
        return None;
    }
    for path in ["src", "bench-configs", &git(&["rev-parse", "--git-path", "logs/HEAD"])?] {
        watch(path);
    }
    let is_clean = git(&["status", "--porcelain", "--untracked-files=no"])?.is_empty();
    Some(git(&["rev-parse", "--short=12", "HEAD"])? + if is_clean { "" } else { "-dirty" })
}

/// Has Cargo run this script again when `path` changes or appears.
fn watch<P: AsRef<Path> + ?Sized>(path: &P) -> &Path {
    println!("cargo::rerun-if-changed={}", path.as_ref().display());
    path.as_ref()
}
