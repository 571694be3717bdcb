//! Compiles `kernels/` and writes the table that `src/device/cuda/built.rs` embeds.

use std::path::{Path, PathBuf};
use std::{env, fs};

use rayon::prelude::*;

use crate::compile::{Compiled, Compiler, Kernel};
use crate::gemm::{Architecture, Pipeline, Precision, Variant, define};
use crate::pack::blob;
use crate::tables::deepgemm::Instance;
use crate::toolchain::{DeepGemm, Nvcc, watch};
use crate::{Result, headers, native, targets};

/// The kernels that need no tensor cores, each with its field in the table.
const PORTABLE: [(&str, &str); 10] = [
    ("fill", "kernels/probe/fill.cu"),
    ("stamp", "kernels/probe/stamp.cu"),
    ("read", "kernels/probe/read.cu"),
    ("gather", "kernels/probe/gather.cu"),
    ("checksum", "kernels/probe/checksum.cu"),
    ("route", "kernels/alltoall/route.cu"),
    ("dispatch", "kernels/alltoall/dispatch.cu"),
    ("combine", "kernels/alltoall/combine.cu"),
    ("peer_copy", "kernels/alltoall/peer_copy.cu"),
    ("swiglu", "kernels/layer/swiglu.cu"),
];

/// It is only ever compiled on the node, so only its headers are embedded.
const MEGA_MOE: &str = "#include <deep_gemm/impls/sm100_fp8_fp4_mega_moe.cuh>\n";

pub fn build() -> Result<()> {
    watch("kernels");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let kernels = match Nvcc::find()? {
        Some(nvcc) => {
            // OUT_DIR is <target>/<profile>/build/<package>/out, so all profiles share this cache.
            let cache = out.ancestors().nth(4).unwrap_or(&out).join("cubins");
            format!("Some({})", kernel_table(&Compiler { nvcc, cache, out: out.clone() }, DeepGemm::find()?.as_ref())?)
        }
        None => {
            println!("cargo::warning=building without GPU kernels, for lack of nvcc; `make build` installs it");
            "None".into()
        }
    };
    fs::write(out.join("kernels.rs"), kernels)?;
    // Unpacked inside some other repository, the sources must not take on that one's commit.
    if Path::new(".git").exists() {
        println!("cargo::rustc-env=RSTAR_IN_CHECKOUT=1");
    }
    Ok(())
}

fn kernel_table(compiler: &Compiler, deepgemm: Option<&DeepGemm>) -> Result<String> {
    rayon::ThreadPoolBuilder::new().num_threads(env::var("NUM_JOBS")?.parse()?).build_global()?;
    let (deepgemm_rows, headers) = match deepgemm {
        Some(deepgemm) => {
            let instances = crate::deepgemm::all(&targets::chosen()?);
            let sources = instances.iter().map(Instance::preamble).chain([MEGA_MOE.into()]).collect();
            let headers = headers::table(compiler, deepgemm, &sources)?;
            let by_template = instances.par_chunk_by(|a, b| (a.sms, a.preamble()) == (b.sms, b.preamble()));
            let rows = by_template.map(|instances| deepgemm_rows(compiler, deepgemm, instances));
            (rows.collect::<Result<String>>()?, format!("Some({headers})"))
        }
        None => {
            println!("cargo::warning=building without DeepGEMM, for lack of its headers; `make build` adds them");
            (String::new(), "None".into())
        }
    };
    let native_rows: Result<String> = native::all().par_iter().map(|variant| variant_row(compiler, variant)).collect();
    let precisions_of =
        |architecture: Architecture| architecture.target().precisions.iter().map(move |&it| (architecture, it));
    let kinds: Vec<_> = Architecture::ALL.into_iter().flat_map(precisions_of).collect();
    let matrix_loops: Result<String> = kinds.par_iter().map(|&kind| matrix_loop_row(compiler, kind)).collect();
    let portable =
        PORTABLE.par_iter().map(|(field, source)| Ok(format!("{field}: {},\n", portable_row(compiler, source)?)));
    Ok(format!(
        "Kernels {{ nvcc: {:?}, nvcc_release: {:?}, deepgemm: {:?}, headers: {headers},\n{}\
         variants: vec![\n{deepgemm_rows}{}].leak(),\nmatrix_loops: &[\n{}] }}",
        compiler.nvcc.version,
        compiler.nvcc.release,
        deepgemm.map(|deepgemm| format!("{}+{}", deepgemm.version, &deepgemm.digest[..8])),
        portable.collect::<Result<String>>()?,
        native_rows?,
        matrix_loops?,
    ))
}

fn deepgemm_rows(compiler: &Compiler, deepgemm: &DeepGemm, instances: &[Instance]) -> Result<String> {
    let row = |(instance, compiled): (&Instance, Compiled)| {
        let Instance { architecture, precision, sms, tile_tokens, tile_columns, multicast, .. } = instance;
        Ok(format!(
            "Variant::of_deepgemm(Instance {{ architecture: Architecture::{architecture:?}, \
             precision: Precision::{precision:?}, sms: {sms}, tile_tokens: {tile_tokens}, tile_columns: {tile_columns}, \
             multicast: crate::spec::tables::deepgemm::Multicast::{multicast:?}, problem: None }}, \
             {:?}, {}),\n",
            compiled.entry,
            blob(&compiled.cubin)?,
        ))
    };
    instances.iter().zip(compiler.compile_deepgemm(deepgemm, instances)?).map(row).collect()
}

fn variant_row(compiler: &Compiler, variant: &Variant) -> Result<String> {
    let Variant { family, architecture, precision, sms, tile, tile_tokens, tile_columns, .. } = variant;
    let Variant { cluster, threads, pipeline: Pipeline { stages, shared_bytes }, largest_k, .. } = variant;
    let compiled = compiler.compile(&Kernel {
        source: variant.source,
        target: architecture.target().code,
        defines: variant.defines.clone(),
    })?;
    Ok(format!(
        "Variant {{ family: {:?}, architecture: Architecture::{architecture:?}, \
         precision: Precision::{precision:?}, sms: {sms:?}, tile: {tile:?}, tile_tokens: {tile_tokens}, \
         tile_columns: {tile_columns}, cluster: {cluster}, threads: {threads}, stages: {stages}, \
         shared_bytes: {shared_bytes}, largest_k: {largest_k}, entry: {:?}, cubin: {} }},\n",
        format!("{family:?}").to_lowercase(),
        compiled.entry,
        blob(&compiled.cubin)?,
    ))
}

fn matrix_loop_row(compiler: &Compiler, (architecture, precision): (Architecture, Precision)) -> Result<String> {
    let entry = format!("matrix_{}_{}", architecture.label(), precision.label());
    let compiled = compiler.compile(&Kernel {
        source: &format!("kernels/probe/matrix_{}.cu", architecture.label()),
        target: architecture.target().code,
        defines: vec![define("ENTRY", &entry), define("PRECISION", format!("k{precision:?}"))],
    })?;
    Ok(format!(
        "MatrixLoop {{ architecture: Architecture::{architecture:?}, precision: Precision::{precision:?}, \
         entry: {entry:?}, cubin: {} }},\n",
        blob(&compiled.cubin)?,
    ))
}

fn portable_row(compiler: &Compiler, source: &str) -> Result<String> {
    let compile = |target| compiler.compile(&Kernel { source, target, defines: Vec::new() });
    let portable = compile("80")?;
    Ok(format!(
        "Portable {{ entry: {:?}, blackwell: {}, hopper: {}, ptx: {} }}",
        portable.entry,
        blob(&compile(Architecture::Blackwell.target().code)?.cubin)?,
        blob(&compile(Architecture::Hopper.target().code)?.cubin)?,
        blob(&portable.ptx)?,
    ))
}
