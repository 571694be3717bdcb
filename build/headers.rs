//! Gathers the headers that NVRTC needs to compile DeepGEMM, so that a copied binary needs only the library.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use sha2::{Digest, Sha256};

use crate::Result;
use crate::compile::Compiler;
use crate::pack::blob;
use crate::toolchain::DeepGemm;

/// Our stand-ins for what NVRTC lacks. They come first in the search.
const STAND_INS: &str = "kernels/gemm/nvrtc";
/// Those of the toolkit's own headers that DeepGEMM needs. Attachment A of the CUDA EULA lets an application pass each on.
const DISTRIBUTABLE: [&str; 11] = [
    "cuda_fp16.h",
    "cuda_bf16.h",
    "cuda_fp8.h",
    "cuda_fp6.h",
    "cuda_fp4.h",
    "cuComplex.h",
    "cuda.h",
    "crt/host_defines.h",
    "device_types.h",
    "vector_functions.h",
    "vector_types.h",
];
/// libcu++ is under Apache-2.0 with LLVM exceptions, in whichever folder of the toolkit it lies.
const OPEN_SOURCE_FOLDERS: [&str; 2] = ["cuda/", "nv/"];

/// A Rust expression for `built::Headers`, holding all that `sources` can include.
pub fn table(compiler: &Compiler, deepgemm: &DeepGemm, sources: &BTreeSet<String>) -> Result<String> {
    let own = [&[fs::canonicalize(STAND_INS)?][..], &deepgemm.includes].concat();
    let toolkit = compiler.nvcc.include_folders()?;
    let find = |name: &str| {
        // The EULA also lists the `.hpp` that goes with each floating-point header.
        let is_allowed = DISTRIBUTABLE.contains(&name)
            || name.starts_with("cuda_") && DISTRIBUTABLE.contains(&name.trim_end_matches("pp"))
            || OPEN_SOURCE_FOLDERS.iter().any(|folder| name.starts_with(folder));
        let folders = own.iter().chain(toolkit.iter().filter(|_| is_allowed));
        folders.map(|folder| folder.join(name)).find(|path| path.is_file())
    };

    let mut wanted: Vec<_> = sources.iter().flat_map(|source| includes(source)).chain(["prelude.cuh".into()]).collect();
    let (mut found, mut hash) = (BTreeMap::<String, String>::new(), Sha256::new());
    while let Some(name) = wanted.pop() {
        // Conditions are not evaluated, so many names are the host's headers, which NVRTC never reaches.
        let Some(path) = find(name.trim_start_matches("cccl/")).filter(|_| !found.contains_key(&name)) else {
            continue;
        };
        let text = fs::read_to_string(&path)?;
        wanted.extend(includes(&text));
        hash.update(&text);
        found.insert(name, text + "\0");
    }
    let digest = hex::encode(hash.finalize());
    let (names, texts): (Vec<_>, String) = found.into_iter().unzip();
    // As one file they pack far smaller, and NVRTC takes them all at once.
    let file = compiler.out.join(format!("{digest}.headers"));
    fs::write(&file, texts)?;
    Ok(format!("Headers {{ digest: {digest:?}, names: &{names:?}, texts: {} }}", blob(&file)?))
}

fn includes(text: &str) -> Vec<String> {
    let names = |line: &str| {
        let operand = line.trim().strip_prefix('#')?.trim().strip_prefix("include")?.trim();
        Some(match operand.strip_prefix("CUDA_STD_HEADER(") {
            // This macro of CUTLASS gives the first name under NVRTC 12, and the second under 13.
            Some(rest) => {
                ["", "cccl/"].map(|at| format!("{at}cuda/std/{}", rest.split(')').next().unwrap_or(rest))).into()
            }
            None => vec![operand.split(['<', '>', '"']).nth(1)?.to_owned()],
        })
    };
    text.lines().filter_map(names).flatten().collect()
}
