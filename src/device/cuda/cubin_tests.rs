//! What the machine code must hold. The emulator runs PTX, so it sees none of this.

use std::process::Command;

use rayon::prelude::*;

use super::built::{Architecture, built};
use crate::spec::catalogue::Catalogue;

fn cuobjdump(image: &[u8], flag: &str) -> String {
    let tools = concat!(env!("CARGO_MANIFEST_DIR"), "/.toolchain/disassembler");
    let cubin = tempfile::Builder::new().suffix(".cubin").tempfile().unwrap();
    std::fs::write(&cubin, image).unwrap();
    let output =
        Command::new(format!("{tools}/cuobjdump")).env("NVDISASM_PATH", tools).arg(flag).arg(cubin.path()).output();
    let output = output.expect("`make test` installs cuobjdump");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_cubin_uses_tensor_cores_and_bulk_copies_without_spills() {
    built().unwrap().variants.par_iter().for_each(|variant| {
        let name = format!("{} {} {} on {} SMs", variant.architecture, variant.precision, variant.tile, variant.sms);
        let sass = cuobjdump(variant.cubin, "--dump-sass");
        let holds = |opcode| sass.split([' ', '.', '\t']).any(|word| word == opcode);
        let multiply = if variant.architecture == Architecture::Blackwell { "UTCQMMA" } else { "QGMMA" };
        for opcode in [multiply, "UTMALDG", "UTMASTG"] {
            assert!(holds(opcode), "{name} lacks {opcode}");
        }
        assert!(!holds("LDL") && !holds("STL"), "{name} uses local memory");
        let usage = cuobjdump(variant.cubin, "--dump-resource-usage");
        assert!(usage.contains("STACK:0 ") && usage.contains("LOCAL:0 "), "{name}: {usage}");
    });
}

#[test]
fn dispatch_and_combine_store_16_bytes_a_thread_and_fence_at_system_scope_without_spills() {
    let kernels = built().unwrap();
    for cubin in [&kernels.dispatch, &kernels.combine].into_iter().flat_map(|kernel| [kernel.blackwell, kernel.hopper])
    {
        let sass = cuobjdump(cubin, "--dump-sass");
        for opcode in ["LDG.E.128", "STG.E.128", "MEMBAR.ALL.SYS", "STRONG.SYS"] {
            assert!(sass.contains(opcode), "no {opcode}");
        }
        assert!(cuobjdump(cubin, "--dump-resource-usage").contains("STACK:0 "));
    }
}

#[test]
fn every_blackwell_and_hopper_gpu_of_the_catalogue_has_its_kernels() {
    let catalogue = Catalogue::load(None).unwrap();
    let gpus: Vec<_> = catalogue.all().filter(|gpu| Architecture::of(gpu.compute_capability).is_some()).collect();
    assert_eq!(gpus.len(), 9);
    for gpu in gpus {
        let kernels = crate::device::kernels(&gpu.as_hardware()).unwrap();
        let precisions: Vec<_> = kernels.iter().map(|kernel| kernel.precision.name()).collect();
        assert_eq!(precisions, if gpu.fp4_tflops.is_some() { &["fp4-fp8", "fp8"][..] } else { &["fp8"] });
        assert!(kernels.iter().all(|kernel| (2..=8).contains(&kernel.tiles.len())), "{}", gpu.name);
    }
}
