//! What the backends whose kernels `build.rs` embeds have in common: which variants a GPU gets, and loading them.

use super::backend::Context;
use super::built::{Architecture, Variant, built};
use super::driver::{self, CudaVersion};
use super::gemm::BoundGemm;
use super::launch::{Function, LaunchShape};
use super::operands::Operands;
use crate::device::{DeviceError, unplanned};
use crate::spec::hardware::{Hardware, Kernel, Role, Tile};
use crate::spec::model::GemmShape;
use crate::spec::tables::target::EMULATED_SMS;
use crate::spec::workload::Work;

pub fn architecture(hardware: &Hardware) -> Option<Architecture> {
    Architecture::of(hardware.gpu.as_ref()?.compute_capability)
}

/// The variants of `family` that run on this GPU, by precision.
pub fn variants(family: &str, hardware: &Hardware) -> Vec<&'static Variant> {
    // A dry run launches nothing, and every SM count has the same tiles, so it can plan with those of any count.
    let is_planned = !hardware.is_installed_gpu() && hardware.processors.is_multiple_of(2);
    let sms = if is_planned { EMULATED_SMS } else { hardware.processors };
    let fits = |variant: &&Variant| {
        (variant.family, Some(variant.architecture)) == (family, architecture(hardware))
            && variant.sms.is_none_or(|compiled| compiled == sms)
    };
    let mut variants: Vec<_> = built().into_iter().flat_map(|kernels| kernels.variants).filter(fits).collect();
    variants.sort_by_key(|variant| variant.precision);
    variants
}

pub fn kernels(family: &str, role: Role, version: &str, hardware: &Hardware) -> Vec<Kernel> {
    let kernel = |variants: &[&Variant]| {
        let Variant { architecture, precision, largest_k, .. } = *variants[0];
        let tiles = variants.iter().map(|variant| Tile::new(variant.tile, variant.tile_tokens));
        let shape_multiple = GemmShape { n: architecture.target().column_multiple, k: precision.step_k() };
        let compiler = built().ok().map(|kernels| format!("nvcc {}", kernels.nvcc));
        Kernel {
            largest_k,
            compiler,
            dependent_launch: true,
            ..Kernel::new(family, role, version, precision, tiles.collect(), shape_multiple)
        }
    };
    variants(family, hardware).chunk_by(|a, b| a.precision == b.precision).map(kernel).collect()
}

/// The note for a GPU that no variant is built for.
pub fn wrong_architecture(family: &str, hardware: &Hardware) -> Option<String> {
    let (major, minor) = hardware.gpu.as_ref().filter(|_| architecture(hardware).is_none())?.compute_capability;
    Some(format!(
        "{family} is left out: {} has compute capability {major}.{minor}, and it runs only on Hopper (9.0) and \
         data-centre Blackwell (10.x)",
        hardware.name
    ))
}

/// The variants that are loaded on one GPU.
pub struct Loaded {
    pub context: Context,
    driver: CudaVersion,
    functions: Vec<(&'static Variant, Function)>,
}

impl Loaded {
    pub fn new(context: Context) -> Result<Self, DeviceError> {
        Ok(Self { context, driver: driver::start()?, functions: Vec::new() })
    }

    pub fn load(&mut self, work: &Work) -> Result<(), DeviceError> {
        let Context { hardware, precision, .. } = &self.context;
        if self.find(work).is_none() {
            let is_wanted = |variant: &&Variant| variant.precision == *precision && variant.tile == work.tile.name;
            let found = variants(&work.kernel, hardware).into_iter().find(is_wanted);
            let variant = found.ok_or_else(|| unplanned("no variant has the kernel and the tile"))?;
            self.functions.push((variant, self.function(variant)?));
        }
        Ok(())
    }

    /// Hands the cubin of `variant` to the driver.
    pub fn function(&self, variant: &Variant) -> Result<Function, DeviceError> {
        let grid = LaunchShape::filling(
            self.context.hardware.processors,
            variant.cluster,
            variant.threads,
            variant.shared_bytes,
        );
        Function::of_cubin(&self.context.stream, &variant.cubin.bytes(), variant.entry, grid.with_dependent_launch())
    }

    pub fn gemm<'a>(
        &'a self,
        operands: &'a Operands,
        pool: usize,
        work: &'a Work,
    ) -> Result<BoundGemm<'a>, DeviceError> {
        let (variant, function) = self.find(work).ok_or_else(|| unplanned("a variant was not loaded"))?;
        Ok(self.bind(variant, function, operands, pool, work))
    }

    pub fn bind<'a>(
        &self,
        variant: &'a Variant,
        function: &'a Function,
        operands: &'a Operands,
        pool: usize,
        work: &'a Work,
    ) -> BoundGemm<'a> {
        BoundGemm { variant, function, operands, pool, work, driver: self.driver }
    }

    fn find(&self, work: &Work) -> Option<&(&'static Variant, Function)> {
        self.functions.iter().find(|(variant, _)| variant.tile == work.tile.name)
    }
}
